//! What a sandbox is made of, as it is stored, and the limits on that.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dormouse_api::tools::ToolRules;
use dormouse_gateway::{Fence, Policy};
use dormouse_store::specs::Sizes;
use serde::{Deserialize, Serialize};

use crate::{Error, Lifetime, MemoryGrant, Ready, Service, Start};

/// In a sandbox's metadata: which of its owner's end users it is for.
pub const END_USER: &str = "dormouse.user";
const MAX_TEXT: usize = 128 * 1024;
const MAX_RULES: usize = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spec {
    pub template: String,
    pub template_digest: String,
    /// The snapshot, or the `NAME:TAG` that is not the default, that it was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    pub extra_disks: Vec<ExtraDisk>,
    /// Who commands run as unless they say otherwise.
    pub user: String,
    pub cpus: u32,
    pub ram_mib: u64,
    pub disk_mib: u64,
    /// `None` follows the server's setting.
    pub idle_ms: Option<u64>,
    /// Deleted, rather than put to sleep, when it falls idle.
    pub throwaway: bool,
    pub policy: Policy,
    /// Names among its owner's secrets. One that does not exist is passed over until it does.
    pub secrets: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The user's own notes.
    pub metadata: BTreeMap<String, String>,
    /// Notes of whichever part of the server made it.
    pub labels: BTreeMap<String, String>,
    /// Set when it is made. One that has none keeps the id that is on its disk.
    #[serde(default)]
    pub machine_id: Option<String>,
    /// Whether its ports are open to anyone who knows its id.
    #[serde(default)]
    pub public: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forge: Option<ForgeGrant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryGrant>,
    /// Which tools it may call, if it is no chat's.
    #[serde(default, skip_serializing_if = "ToolRules::is_empty")]
    pub tools: ToolRules,
    /// When `tools` was given. It does not allow a connection that has been removed or replaced since.
    #[serde(default)]
    pub tools_granted_at: i64,
    #[serde(default, skip_serializing_if = "Image::is_plain")]
    pub image: Image,
    /// With one it follows E2B's rules, and never falls idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<Lifetime>,
    /// The `Host` that requests to its ports get, in which `${PORT}` is filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_host: Option<String>,
    /// Whether it runs one step of a template's build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_layer: bool,
    /// Whether it is being made ahead of need. Its owner does not see it, and is not charged for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spare: bool,
}

/// What a template says of how its files are used. A stored format: add fields, and change none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Image {
    pub env: BTreeMap<String, String>,
    /// Where commands run unless they say otherwise. With none, the user's home.
    pub workdir: Option<String>,
    /// One that has systemd or services has this too.
    pub start: Option<Start>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub systemd: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Service>,
    /// Whether its sandboxes reach nothing at all, whatever their policy says.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub offline: bool,
}

impl Image {
    /// One whose only work at a boot is its services.
    pub fn serving(services: Vec<Service>, ready: Ready) -> Self {
        Self {
            services,
            start: Some(Start {
                argv: Vec::new(),
                ready,
            }),
            ..Self::default()
        }
    }

    pub fn has_service(&self, name: &str) -> bool {
        self.services.iter().any(|service| service.name == name)
    }

    /// Refuses a policy that would promise what an offline sandbox does not get.
    pub fn check_reach(&self, policy: &Policy) -> Result<(), Error> {
        match self.offline && !(policy.allow.is_empty() && policy.exceptions.is_empty() && policy.once.is_empty()) {
            true => Err(Error::Invalid(
                "a model's sandbox reaches no host, and none can be allowed; copy files in with `dormouse cp`".into(),
            )),
            false => Ok(()),
        }
    }

    fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

/// A forge's token, for one repository.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ForgeGrant {
    /// The name of the owner's sealed value that holds it. While there is none, the placeholder is sent as it is.
    pub token: String,
    pub placeholder: String,
    pub fence: Fence,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExtraDisk {
    pub digest: String,
    pub mount: String,
}

impl Spec {
    /// A sandbox that may reach nothing and has no secret.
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
            ram_mib: sizes.ram_mib.unwrap_or_else(|| host_ram_mib().min(2048)),
            disk_mib: sizes.disk_mib.unwrap_or(256 * 1024),
            idle_ms: sizes.idle_ms,
            ..Self::default()
        }
    }

    pub fn end_user(&self) -> Option<&str> {
        self.metadata.get(END_USER).map(String::as_str)
    }

    pub(crate) fn check_policy(policy: &Policy) -> Result<(), Error> {
        policy
            .headers
            .iter()
            .try_for_each(|rule| rule.check())
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let headers: usize = policy
            .headers
            .iter()
            .map(|rule| rule.set.len().max(1))
            .sum();
        Self::check_rule_count(policy.rules().count() + policy.ports.len() + headers)
    }

    pub fn check_rule_count(count: usize) -> Result<(), Error> {
        match count {
            ..=MAX_RULES => Ok(()),
            given => Err(Error::Invalid(format!(
                "a policy may have up to {MAX_RULES} rules, not {given}"
            ))),
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        Self::check_policy(&self.policy)?;
        let text = self
            .env
            .iter()
            .chain(&self.image.env)
            .chain(&self.metadata)
            .map(|(name, value)| name.len() + value.len())
            .sum::<usize>();
        let limits = [
            ("CPUs", u64::from(self.cpus), 1, 64),
            ("MiB of RAM", self.ram_mib, 256, host_ram_mib()),
            ("MiB of disk", self.disk_mib, 64, 4 << 20),
            (
                "seconds of idle time",
                self.idle_ms.unwrap_or(1000) / 1000,
                1,
                365 * 24 * 3600,
            ),
            ("extra disks", self.extra_disks.len() as u64, 0, 8),
            ("secrets", self.secrets.len() as u64, 0, 100),
            (
                "bytes of variables and metadata",
                text as u64,
                0,
                MAX_TEXT as u64,
            ),
        ];
        if let Some((what, given, least, most)) = limits
            .into_iter()
            .find(|(_, given, least, most)| given < least || given > most)
        {
            return Err(Error::Invalid(format!(
                "a sandbox may have from {least} to {most} {what}, not {given}"
            )));
        }
        match self.env.iter().find(|(name, value)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        }) {
            Some((name, _)) => Err(Error::Invalid(format!(
                "the variable `{}` cannot be set",
                name.escape_debug()
            ))),
            None => Ok(()),
        }
    }
}

/// A second CPU costs more than it gives if it is emulated, or if both must run on one of the host's.
pub fn default_cpus(accelerated: bool) -> u32 {
    if accelerated && *HOST_CPUS > 1 { 2 } else { 1 }
}

/// How many CPUs the server may use. It is read once, so that defaults hold while the server runs.
pub(crate) static HOST_CPUS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub fn host_ram_mib() -> u64 {
    rustix::system::sysinfo().totalram >> 20
}
