//! `config.toml`. Every key is optional; an unknown one is an error that names it and the nearest known key.

mod gateway;
mod memory;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_api::units;
use dormouse_gateway::{Host, Ports};
use dormouse_vmm::{Container, Firecracker, Qemu, SaveRam};
use serde::Deserialize;

pub use self::memory::Memory;
use self::values::{
    contact, domain, duration, firecracker_release, https_listen, listen, origin, size,
};
pub use self::values::{parse_domain, parse_https_listen, parse_listen};
use crate::firecracker::Release;

const KEYS: &[&str] = &[
    "server.listen",
    "server.public_url",
    "server.domain",
    "server.https_listen",
    "server.acme_directory",
    "server.certificate",
    "server.private_key",
    "server.push_contact",
    "server.preview_domain",
    "server.preview_ports",
    "sandbox.idle",
    "sandbox.background",
    "sandbox.boot_timeout",
    "sandbox.cold_after",
    "sandbox.pool",
    "sandbox.spares",
    "sandbox.keep_unused",
    "vmm.driver",
    "vmm.acceleration",
    "vmm.qemu",
    "vmm.firecracker",
    "vmm.firecracker_release",
    "vmm.runc",
    "vmm.save_ram",
    "limits.ram",
    "limits.ram_reserve",
    "limits.disk_reserve",
    "quota.awake",
    "quota.ram",
    "quota.disk",
    "templates.max_size",
    "forges.poll",
    "gateway.extra_ca",
    "gateway.mapped_only",
    "gateway.hosts",
    "gateway.groups",
    "gateway.allow_private",
    "gateway.exempt",
    "gateway.proxy",
    "gateway.proxy_resolves",
    "gateway.no_proxy",
    "gateway.name_servers",
    "gateway.connections",
    "gateway.rate",
    "storage.url",
    "storage.endpoint",
    "storage.region",
    "storage.access_key_id",
    "storage.secret_access_key",
    "storage.role_arn",
    "storage.sts_endpoint",
    "memory.max_size",
    "memory.mirror_after",
    "memory.time_zone",
    "memory.model",
    "memory.model_api",
    "memory.model_url",
    "memory.model_secret",
    "speech.url",
    "speech.model",
    "speech.voice",
    "speech.secret",
];
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub server: Server,
    pub sandbox: Sandbox,
    pub vmm: Vmm,
    pub limits: Limits,
    pub quota: Quota,
    pub templates: Templates,
    pub forges: Forges,
    pub gateway: gateway::Gateway,
    pub memory: Memory,
    pub speech: Speech,
    storage: memory::Storage,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Speech {
    pub url: Option<String>,
    pub model: Option<String>,
    pub voice: Option<String>,
    /// One of the operator's.
    pub secret: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Server {
    #[serde(deserialize_with = "listen")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "origin")]
    pub public_url: Option<String>,
    #[serde(deserialize_with = "domain")]
    pub domain: Option<String>,
    #[serde(deserialize_with = "https_listen")]
    pub https_listen: Option<SocketAddr>,
    pub acme_directory: Option<String>,
    pub certificate: Option<PathBuf>,
    pub private_key: Option<PathBuf>,
    #[serde(deserialize_with = "contact")]
    pub push_contact: Option<String>,
    pub preview_domain: Option<PreviewDomain>,
    pub preview_ports: Option<Ports>,
}

/// A name whose wildcard leads to this server. With a scheme it leads to a proxy in front, and may have that one's port.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct PreviewDomain {
    pub scheme: Option<String>,
    pub name: String,
}

impl TryFrom<String> for PreviewDomain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().trim_end_matches('/');
        let (scheme, rest) = text
            .split_once("://")
            .map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
        let (host, port) = rest
            .trim_start_matches("*.")
            .split_once(':')
            .unwrap_or((rest.trim_start_matches("*."), ""));
        let name = match (
            scheme,
            host.parse::<Host>()
                .ok()
                .filter(|host| host.address().is_none()),
            port.parse::<u16>(),
        ) {
            (None | Some("http" | "https"), Some(host), _) if port.is_empty() => host.to_string(),
            (Some("http" | "https"), Some(host), Ok(port)) => format!("{host}:{port}"),
            _ => {
                return Err(
                    "write it as `previews.example.com`, or behind a proxy as `https://previews.example.com`",
                );
            }
        };
        Ok(Self {
            scheme: scheme.map(str::to_owned),
            name,
        })
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sandbox {
    #[serde(deserialize_with = "duration")]
    pub idle: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub background: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub boot_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub cold_after: Option<Duration>,
    pub pool: u32,
    pub spares: Option<u8>,
    #[serde(deserialize_with = "duration")]
    pub keep_unused: Option<Duration>,
}

/// For each user but the operator. Sizes are in MiB.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub awake: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub ram: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub disk: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Templates {
    /// In MiB.
    #[serde(deserialize_with = "size")]
    pub max_size: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Forges {
    #[serde(deserialize_with = "duration")]
    pub poll: Option<Duration>,
}

/// In MiB.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    #[serde(deserialize_with = "size")]
    pub ram: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub ram_reserve: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub disk_reserve: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vmm {
    pub driver: Driver,
    pub acceleration: Acceleration,
    pub save_ram: SaveRam,
    qemu: Option<PathBuf>,
    firecracker: Option<PathBuf>,
    #[serde(deserialize_with = "firecracker_release")]
    firecracker_release: Option<String>,
    runc: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    #[default]
    Auto,
    Qemu,
    Firecracker,
    Container,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Acceleration {
    #[default]
    Auto,
    Kvm,
    Emulation,
}

impl std::str::FromStr for Driver {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(text))
    }
}

/// A bare name is looked for on `PATH`; any other path is relative to `home`.
fn program(given: Option<&Path>, default: &str, home: &Path) -> PathBuf {
    match given {
        Some(path) if path.components().count() > 1 => home.join(path),
        name => name.unwrap_or(Path::new(default)).to_owned(),
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            ensure!(
                fs_err::metadata(path)?.len() <= MAX_BYTES,
                "it is over 1 MiB"
            );
            Self::parse(&units::text(&fs_err::read(path)?))
        };
        if path.try_exists()? {
            read().with_context(|| format!("cannot use {}", path.display()))
        } else {
            Ok(Self::default())
        }
    }

    /// Loads it, and tries all that a start would refuse it for.
    pub fn check(home: &Home) -> anyhow::Result<Self> {
        let config = Self::load(&home.config_file())?;
        config
            .gateway
            .settings(&home.root)
            .and(config.gateway.network())?;
        crate::https::Plan::of(&config.server, &home.root)?;
        config.storage.bucket().and(config.memory.zone())?;
        Ok(config)
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let is_section = |name: &str| KEYS.iter().any(|key| key.split('.').next() == Some(name));
        for (section, value) in text.parse::<toml::Table>()? {
            let names = match value.as_table() {
                Some(table) if !table.is_empty() => {
                    table.keys().map(|key| format!("{section}.{key}")).collect()
                }
                _ if is_section(&section) => Vec::new(),
                _ => vec![section],
            };
            if let Some(unknown) = names.iter().find(|name| !KEYS.contains(&name.as_str())) {
                bail!(
                    "unknown key `{unknown}`; did you mean `{}`?",
                    nearest(unknown)
                );
            }
        }
        Ok(toml::from_str(text)?)
    }

    pub fn qemu(&self, home: &Path) -> PathBuf {
        program(self.vmm.qemu.as_deref(), Qemu::program(), home)
    }

    pub fn firecracker(&self, home: &Path) -> PathBuf {
        match self.firecracker_release(home) {
            Some(release) => release.program(),
            None => program(self.vmm.firecracker.as_deref(), Firecracker::PROGRAM, home),
        }
    }

    /// The release to fetch and use, unless the operator has a Firecracker of their own.
    pub fn firecracker_release(&self, home: &Path) -> Option<Release> {
        let is_on_path = || dormouse_vmm::locate(Path::new(Firecracker::PROGRAM)).is_some();
        let is_named = self
            .vmm
            .firecracker
            .as_ref()
            .is_some_and(|program| program != Path::new(Firecracker::PROGRAM));
        match &self.vmm.firecracker_release {
            _ if is_named => None,
            Some(version) => Some(Release::new(home, version)),
            None if is_on_path() => None,
            None => Some(Release::new(home, Firecracker::RECOMMENDED)),
        }
    }

    pub fn runc(&self, home: &Path) -> PathBuf {
        program(self.vmm.runc.as_deref(), Container::PROGRAM, home)
    }
}

/// A key in the wrong section, or in none, is nearest to itself in the right one.
fn nearest(unknown: &str) -> &'static str {
    let leaf = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    let distance = |key: &&str| {
        (
            strsim::damerau_levenshtein(&leaf(unknown), &leaf(key)),
            strsim::damerau_levenshtein(unknown, key),
        )
    };
    KEYS.iter()
        .copied()
        .min_by_key(distance)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            (
                "[sandbox]\nidel = '5m'",
                "unknown key `sandbox.idel`; did you mean `sandbox.idle`?",
            ),
            (
                "[sandbx]\nidle = '5m'",
                "unknown key `sandbx.idle`; did you mean `sandbox.idle`?",
            ),
            (
                "mapped_only = true",
                "unknown key `mapped_only`; did you mean `gateway.mapped_only`?",
            ),
            ("[sandbox]\nidle = 'soon'", "`soon` is not a duration"),
            (
                "[vmm]\nfirecracker_release = '../1'",
                "write it as `1.15.1`",
            ),
            ("[vmm]\nfirecracker_release = '1.15.0'", "clock jump"),
            ("[sandbox]\nidle = 0", "from a second to a year"),
            (
                "[server]\npreview_domain = '10.0.0.1'",
                "write it as `previews.example.com`",
            ),
            ("[server]\npreview_ports = '9-1'", "not a port"),
            ("[limits]\nram = 8", "a size with its unit"),
            ("[server]\ndomain = '*.example.com'", "no port or wildcard"),
            ("[server]\ndomain = '192.0.2.1'", "not a domain name"),
            ("[vmm]\nsave_ram = 'fast'", "expected `changed` or `full`"),
            ("\n[gateway]\nmapped_only = 'yes'", "line 3"),
        ] {
            let error = format!("{:#}", Config::parse(text).err().unwrap());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{FEFF}[sandbox]\r\nidle\u{A0}= \"90s\" # café\r\n";
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16, b"[sandbox]\ridle = 90 # caf\xE9"] {
            assert_eq!(
                Config::parse(&units::text(bytes)).unwrap().sandbox.idle,
                Some(Duration::from_secs(90))
            );
        }
    }
}
