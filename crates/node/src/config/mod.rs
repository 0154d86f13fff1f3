//! Reads `config.toml`, and turns its sections into the settings of the other crates.
//!
//! Every key is optional. A new key needs a field in its section, and a line in `keys.rs`.

mod gateway;
pub mod https;
mod keys;
mod memory;
mod sandbox;
mod server;
mod text_file;
mod values;
mod vmm;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_api::home::Home;
use dormouse_memory::{Allowance, Summariser};
use serde::Deserialize;

pub use self::gateway::{Gateway, GatewaySetup};
pub use self::memory::Memory;
pub use self::sandbox::{Limits, Quota, Sandbox, Templates};
pub use self::server::{InvalidPreviewDomain, PreviewDomain, Server};
pub use self::values::{
    InvalidAddress, InvalidDomain, parse_domain, parse_https_listen, parse_listen,
};
pub use self::vmm::{Acceleration, Driver, Vmm};

const MAX_FILE_BYTES: u64 = 1 << 20;
const DEFAULT_FORGE_POLL: Duration = Duration::from_secs(60);
const DEFAULT_SPEECH_MODEL: &str = "gpt-4o-mini-tts";
const DEFAULT_VOICE: &str = "alloy";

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
    pub gateway: Gateway,
    pub memory: Memory,
    pub speech: Speech,
    storage: memory::Storage,
    /// The name of the file's code page, if it was not Unicode.
    #[serde(skip)]
    guessed_encoding: Option<&'static str>,
}

impl Config {
    /// Reads the file at `path`. If there is none, every key has its default.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        if !path.try_exists()? {
            return Ok(Self::default());
        }
        Self::read(path).with_context(|| format!("cannot use {}", path.display()))
    }

    /// Loads a home's configuration, and makes every check of it that a start would make.
    pub fn check(home: &Home) -> anyhow::Result<Self> {
        let config = Self::load(&home.config_file())?;
        config.gateway.resolve(&home.root)?;
        https::Plan::of(&config.server, &home.root)?;
        config.storage.bucket()?;
        config.memory.zone()?;
        Ok(config)
    }

    /// Warnings about settings that are valid, but may not be what the operator wants.
    pub fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if self.storage.is_unsigned() {
            notices.push("[storage] has no access_key_id, so requests to S3 are not signed".into());
        }
        if let Some(encoding) = self.guessed_encoding {
            notices.push(format!(
                "config.toml is not UTF-8, and is read as {encoding}"
            ));
        }
        notices
    }

    pub fn memory_settings(
        &self,
        home: &Path,
        summariser: Option<Arc<dyn Summariser>>,
        allowance: Arc<dyn Allowance>,
    ) -> anyhow::Result<dormouse_memory::Settings> {
        let mut extra_roots = Vec::new();
        for path in &self.gateway.extra_ca {
            extra_roots.push(fs_err::read(home.join(path))?);
        }
        Ok(dormouse_memory::Settings {
            folder: home.join("memory"),
            storage: self.storage.open(home, &extra_roots)?,
            max_size: self.memory.max_bytes(),
            mirror_after: self.memory.mirror_after(),
            zone: self.memory.zone()?,
            summariser,
            allowance,
        })
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let size = fs_err::metadata(path)?.len();
        ensure!(size <= MAX_FILE_BYTES, "it is over 1 MiB");

        let decoded = text_file::decode_toml(&fs_err::read(path)?)?;
        if let Some(encoding) = decoded.guessed_encoding {
            tracing::warn!(path = %path.display(), encoding, "file's encoding guessed");
        }
        Ok(Self {
            guessed_encoding: decoded.guessed_encoding,
            ..Self::parse(&decoded.text)?
        })
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        keys::check(&text.parse::<toml::Table>()?)?;
        Ok(toml::from_str(text)?)
    }
}

/// The `[forges]` section.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Forges {
    #[serde(deserialize_with = "values::duration")]
    poll: Option<Duration>,
}

impl Forges {
    /// How often watched pull requests are polled.
    pub fn poll_interval(&self) -> Duration {
        self.poll.unwrap_or(DEFAULT_FORGE_POLL)
    }
}

/// The `[speech]` section, which names a text-to-speech service.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Speech {
    pub url: Option<String>,
    model: Option<String>,
    voice: Option<String>,
    /// The name of the operator's secret that has the service's key.
    pub secret: Option<String>,
}

impl Speech {
    pub fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_SPEECH_MODEL)
    }

    pub fn voice(&self) -> &str {
        self.voice.as_deref().unwrap_or(DEFAULT_VOICE)
    }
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
        let latin1 = b"[sandbox]\ridle = 90 # caf\xE9";
        for bytes in [text.as_bytes(), &utf16, latin1] {
            let config = Config::parse(&text_file::decode_toml(bytes).unwrap().text).unwrap();
            assert_eq!(config.sandbox.idle(), Duration::from_secs(90));
        }
    }

    #[test]
    fn a_duration_may_have_a_no_break_space() {
        let config = Config::parse("[sandbox]\nidle = '1m\u{A0}30s'").unwrap();
        assert_eq!(config.sandbox.idle(), Duration::from_secs(90));
    }

    fn load_bytes(bytes: &[u8]) -> anyhow::Result<Config> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        fs_err::write(&path, bytes).unwrap();
        Config::load(&path)
    }

    #[test]
    fn a_guessed_encoding_is_named_in_a_notice() {
        let config = load_bytes(b"# Gr\xFC\xDFe aus dem Caf\xE9\n# \xE0 bient\xF4t\n").unwrap();
        let notice = "config.toml is not UTF-8, and is read as windows-1252";
        assert_eq!(config.notices(), [notice]);
    }

    #[test]
    fn a_file_that_could_be_misread_is_refused_by_name() {
        let loaded = load_bytes(b"# caf\xE9\n[speech]\nvoice = 'Ren\xC3\xA9'\n");
        let error = format!("{:#}", loaded.err().unwrap());
        assert!(
            error.contains("config.toml: it is only partly UTF-8"),
            "{error}"
        );
    }
}
