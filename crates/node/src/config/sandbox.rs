//! The sections about sandboxes and what they may take of the host: `[sandbox]`, `[limits]`,
//! `[quota]` and `[templates]`. Every size is in MiB.

use std::time::Duration;

use serde::Deserialize;

use super::values;

const DEFAULT_IDLE: Duration = Duration::from_secs(300);
const DEFAULT_BACKGROUND: Duration = Duration::from_secs(4 * 3600);
const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(90);
const DEFAULT_COLD_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
const DEFAULT_KEEP_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
const DEFAULT_SPARES: u8 = 1;
const DEFAULT_TEMPLATE_MIB: u64 = 32 * 1024;
const DEFAULT_CACHE_RESERVE_MIB: u64 = 1024;

/// The `[sandbox]` section.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sandbox {
    #[serde(deserialize_with = "values::duration")]
    idle: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    background: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    pub boot_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    cold_after: Option<Duration>,
    /// How many machines are kept ready for each shape in use.
    pub pool: u32,
    spares: Option<u8>,
    #[serde(deserialize_with = "values::duration")]
    keep_unused: Option<Duration>,
}

impl Sandbox {
    /// How long an unused sandbox stays awake.
    pub fn idle(&self) -> Duration {
        self.idle.unwrap_or(DEFAULT_IDLE)
    }

    /// How long after its last use a guest's own work may keep it awake.
    pub fn background(&self) -> Duration {
        self.background.unwrap_or(DEFAULT_BACKGROUND)
    }

    pub fn boot_timeout(&self) -> Duration {
        self.boot_timeout.unwrap_or(DEFAULT_BOOT_TIMEOUT)
    }

    /// How long a sleeping sandbox keeps its saved RAM.
    pub fn cold_after(&self) -> Duration {
        self.cold_after.unwrap_or(DEFAULT_COLD_AFTER)
    }

    /// How many sleeping sandboxes are kept ready for each agent.
    pub fn spares(&self) -> u8 {
        self.spares.unwrap_or(DEFAULT_SPARES)
    }

    /// How long something cached may go unused before it is removed.
    pub fn keep_unused(&self) -> Duration {
        self.keep_unused.unwrap_or(DEFAULT_KEEP_UNUSED)
    }
}

/// The `[limits]` section, which is for all sandboxes together.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    #[serde(deserialize_with = "values::size")]
    ram: Option<u64>,
    #[serde(deserialize_with = "values::size")]
    ram_reserve: Option<u64>,
    #[serde(deserialize_with = "values::size")]
    disk_reserve: Option<u64>,
}

impl Limits {
    pub fn for_host(&self) -> dormouse_sandbox::Limits {
        dormouse_sandbox::Limits {
            ram_mib: self.ram,
            ram_reserve_mib: self.ram_reserve,
            disk_reserve_mib: self.disk_reserve,
        }
    }
}

/// The `[quota]` section, which is for each user except the operator.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Quota {
    awake: Option<u64>,
    #[serde(deserialize_with = "values::size")]
    ram: Option<u64>,
    #[serde(deserialize_with = "values::size")]
    disk: Option<u64>,
}

impl Quota {
    pub fn for_each_user(&self) -> dormouse_sandbox::Quota {
        dormouse_sandbox::Quota {
            awake: self.awake,
            ram_mib: self.ram,
            disk_mib: self.disk,
        }
    }
}

/// The `[templates]` section.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Templates {
    #[serde(deserialize_with = "values::size")]
    max_size: Option<u64>,
}

impl Templates {
    /// The limits of a template's build, in bytes.
    pub fn limits(&self, host: &Limits) -> dormouse_templates::Limits {
        dormouse_templates::Limits {
            size: self.max_size.unwrap_or(DEFAULT_TEMPLATE_MIB) << 20,
            reserve: host.disk_reserve.unwrap_or(DEFAULT_CACHE_RESERVE_MIB) << 20,
        }
    }
}
