//! The `[vmm]` section: which driver runs sandboxes, and where its programs are.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use dormouse_vmm::{Container, Firecracker, Qemu, SaveRam};
use serde::Deserialize;

use super::values;
use crate::firecracker::Release;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vmm {
    pub driver: Driver,
    pub acceleration: Acceleration,
    pub save_ram: SaveRam,
    qemu: Option<PathBuf>,
    firecracker: Option<PathBuf>,
    #[serde(deserialize_with = "values::firecracker_release")]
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

impl FromStr for Driver {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(text))
    }
}

impl Vmm {
    pub fn qemu(&self, home: &Path) -> PathBuf {
        program(self.qemu.as_deref(), Qemu::program(), home)
    }

    pub fn runc(&self, home: &Path) -> PathBuf {
        program(self.runc.as_deref(), Container::PROGRAM, home)
    }

    pub fn firecracker(&self, home: &Path) -> PathBuf {
        match self.firecracker_release(home) {
            Some(release) => release.program(),
            None => program(self.firecracker.as_deref(), Firecracker::PROGRAM, home),
        }
    }

    /// The release to fetch and use, unless the operator has a Firecracker of their own.
    pub fn firecracker_release(&self, home: &Path) -> Option<Release> {
        let usual_name = Path::new(Firecracker::PROGRAM);
        let named = self.firecracker.as_deref();
        if named.is_some_and(|program| program != usual_name) {
            return None;
        }
        if let Some(version) = &self.firecracker_release {
            return Some(Release::new(home, version));
        }
        let is_on_path = dormouse_vmm::locate(usual_name).is_some();
        if is_on_path {
            return None;
        }
        Some(Release::new(home, Firecracker::RECOMMENDED))
    }
}

/// A bare name is left to be looked for on `PATH`. Any other path is relative to `home`.
fn program(configured: Option<&Path>, default: &str, home: &Path) -> PathBuf {
    match configured {
        Some(path) if path.components().count() > 1 => home.join(path),
        Some(name) => name.to_owned(),
        None => PathBuf::from(default),
    }
}
