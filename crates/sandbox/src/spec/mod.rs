//! What sandboxes and snapshots are made of, as it is stored, and the limits on that.
//!
//! These are stored formats: add fields with defaults, and change none.

mod image;
mod lifetime;
mod snapshot;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use dormouse_api::tools::ToolRules;
use dormouse_base::{EndUserId, MemoryId};
use dormouse_gateway::{Fence, Policy};
use dormouse_store::specs::Sizes;
use serde::{Deserialize, Serialize};

pub use self::image::{Image, Ready, Service, Start};
pub use self::lifetime::{AtEnd, Lifetime};
pub use self::snapshot::{Seed, Snapshot, SnapshotSpec};
use crate::error::Error;

/// The key in a sandbox's metadata that says which of its owner's end users it is for.
pub const END_USER: &str = "dormouse.user";
const MAX_TEXT_BYTES: u64 = 128 * 1024;
const MAX_RULES: usize = 1000;
const MAX_IDLE_SECONDS: u64 = 365 * 24 * 3600;
const DEFAULT_RAM_MIB: u64 = 2048;
const DEFAULT_DISK_MIB: u64 = 256 * 1024;

/// How many CPUs the server may use. It is read once, so that defaults hold while the server runs.
pub static HOST_CPUS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spec {
    pub template: String,
    pub template_digest: String,
    /// The snapshot, or the `NAME:TAG` that is not the default, that the sandbox was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    pub extra_disks: Vec<ExtraDisk>,
    /// The guest's user that commands run as unless they say otherwise.
    pub user: String,
    pub cpus: u32,
    pub ram_mib: u64,
    pub disk_mib: u64,
    /// How long the sandbox stays awake while unused. `None` follows the server's setting.
    pub idle_ms: Option<u64>,
    /// Whether the sandbox is deleted, rather than put to sleep, when it falls idle.
    pub throwaway: bool,
    pub policy: Policy,
    /// The names of some of the owner's secrets. One that does not exist is skipped until it does.
    pub secrets: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The user's own notes.
    pub metadata: BTreeMap<String, String>,
    /// The notes of whichever part of the server made the sandbox.
    pub labels: BTreeMap<String, String>,
    /// The guest's machine id, which is set at creation. Without one, the id on its disk stays.
    #[serde(default)]
    pub machine_id: Option<String>,
    /// Whether the sandbox's ports are open to anyone who knows its id.
    #[serde(default)]
    pub public: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forge: Option<ForgeGrant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryGrant>,
    /// Which tools the sandbox may call, if it belongs to no chat.
    #[serde(default, skip_serializing_if = "ToolRules::is_empty")]
    pub tools: ToolRules,
    /// When `tools` was given. The rules allow no connection that was removed or replaced since.
    #[serde(default)]
    pub tools_granted_at: i64,
    #[serde(default, skip_serializing_if = "Image::is_plain")]
    pub image: Image,
    /// A sandbox with a lifetime follows E2B's rules, and never falls idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<Lifetime>,
    /// The `Host` header that requests to the sandbox's ports get, with `${PORT}` filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_host: Option<String>,
    /// Whether the sandbox runs one step of a template's build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_layer: bool,
    /// Whether the sandbox is being made ahead of need. Its owner does not see it, and is not
    /// charged for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spare: bool,
}

/// A sandbox's right to use a forge's token for one repository.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ForgeGrant {
    /// The name of the owner's sealed value that holds the token. While there is no such value,
    /// the placeholder is sent as it is.
    pub token: String,
    pub placeholder: String,
    pub fence: Fence,
}

/// A sandbox's right to a clone of a memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryGrant {
    pub id: MemoryId,
    /// Whether the sandbox is given credentials for the memory's mirror and observations.
    pub credentials: bool,
}

/// A read-only disk besides the template's, such as a harness.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExtraDisk {
    pub digest: String,
    pub mount: String,
}

impl Spec {
    /// The spec of a sandbox that may reach nothing and has no secret.
    pub fn new(
        template: &str,
        template_digest: &str,
        user: &str,
        sizes: &Sizes,
        accelerated: bool,
    ) -> Self {
        Self {
            template: template.into(),
            template_digest: template_digest.into(),
            user: user.into(),
            cpus: sizes.cpus.unwrap_or_else(|| default_cpus(accelerated)),
            ram_mib: sizes.ram_mib.unwrap_or_else(default_ram_mib),
            disk_mib: sizes.disk_mib.unwrap_or(DEFAULT_DISK_MIB),
            idle_ms: sizes.idle_ms,
            ..Self::default()
        }
    }

    /// The end user that the sandbox is for, if it is not its owner's own.
    pub fn end_user(&self) -> Option<EndUserId> {
        self.metadata.get(END_USER).cloned().map(EndUserId::from)
    }

    /// Whether the sandbox is for exactly this end user, or with `None` for its owner.
    pub(crate) fn is_for(&self, end_user: Option<&EndUserId>) -> bool {
        let own = self.metadata.get(END_USER).map(String::as_str);
        own == end_user.map(EndUserId::as_str)
    }

    /// Refuses a spec that is past a limit, or that has a variable which cannot be set.
    pub fn check(&self) -> Result<(), Error> {
        Self::check_policy(&self.policy)?;
        self.check_sizes()?;
        self.check_variables()
    }

    pub(crate) fn check_policy(policy: &Policy) -> Result<(), Error> {
        let mut count = policy.rules().count() + policy.ports.len();
        for rule in &policy.headers {
            if let Err(error) = rule.check() {
                return Err(Error::Invalid(error.to_string()));
            }
            count += rule.set.len().max(1);
        }
        Self::check_rule_count(count)
    }

    pub fn check_rule_count(count: usize) -> Result<(), Error> {
        if count > MAX_RULES {
            return Err(Error::Invalid(format!(
                "a policy may have up to {MAX_RULES} rules, not {count}"
            )));
        }
        Ok(())
    }

    fn check_sizes(&self) -> Result<(), Error> {
        check_range("CPUs", u64::from(self.cpus), 1..=64)?;
        check_range("MiB of RAM", self.ram_mib, 256..=host_ram_mib())?;
        check_range("MiB of disk", self.disk_mib, 64..=(4 << 20))?;
        if let Some(idle_ms) = self.idle_ms {
            check_range("seconds of idle time", idle_ms / 1000, 1..=MAX_IDLE_SECONDS)?;
        }
        check_range("extra disks", self.extra_disks.len() as u64, 0..=8)?;
        check_range("secrets", self.secrets.len() as u64, 0..=100)?;

        let entries = self.env.iter().chain(&self.image.env).chain(&self.metadata);
        let bytes: usize = entries.map(|(name, value)| name.len() + value.len()).sum();
        check_range(
            "bytes of variables and metadata",
            bytes as u64,
            0..=MAX_TEXT_BYTES,
        )
    }

    fn check_variables(&self) -> Result<(), Error> {
        for (name, value) in &self.env {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(Error::Invalid(format!(
                    "the variable `{}` cannot be set",
                    name.escape_debug()
                )));
            }
        }
        Ok(())
    }
}

fn check_range(unit: &str, given: u64, allowed: RangeInclusive<u64>) -> Result<(), Error> {
    if allowed.contains(&given) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Error::Invalid(format!(
        "a sandbox may have from {least} to {most} {unit}, not {given}"
    )))
}

/// How many CPUs a sandbox gets by default. A second CPU costs more than it gives if it is
/// emulated, or if both must run on one of the host's.
pub fn default_cpus(accelerated: bool) -> u32 {
    if accelerated && *HOST_CPUS > 1 { 2 } else { 1 }
}

fn default_ram_mib() -> u64 {
    host_ram_mib().min(DEFAULT_RAM_MIB)
}

pub fn host_ram_mib() -> u64 {
    rustix::system::sysinfo().totalram >> 20
}
