//! What a later server must know of a running machine in order to adopt it. This is a stored
//! format.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Driver;
use crate::cgroup::ContainerCgroup;
use crate::fingerprint::Fingerprint;
use crate::folder::{Folder, RECORD};
use crate::spec::{MachineSpec, SaveRam};

/// The Firecracker driver's name.
pub const FIRECRACKER: &str = "firecracker";

/// A machine that has no record gets the default one, which is that of a QEMU whose RAM cannot be
/// saved.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub driver: String,
    /// The name of the machine's [`Fingerprint`], if its RAM can be saved.
    pub fingerprint: Option<String>,
    /// The features of the machine's [`Fingerprint`].
    pub features: BTreeSet<String>,
    pub ram_mib: u64,
    pub save: SaveRam,
    /// For Firecracker: whether the base in its folder is the file that it maps, and its own pages
    /// are ours to copy.
    pub maps_base: bool,
    /// For Firecracker: whether no other image had that base when it was loaded.
    pub owns_base: bool,
    /// For a VMM in a jail: the jail's root, relative to the machine's folder, and the user that
    /// the VMM runs as.
    pub jail: Option<(PathBuf, u32)>,
    /// The cgroup of a VMM that has one.
    pub cgroup: Option<PathBuf>,
    pub container: Option<ContainerRecord>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerRecord {
    pub cgroup: ContainerCgroup,
    /// The name of the writable disk's file.
    pub disk: String,
    /// The number of the device that `disk` is mounted from.
    pub device: u64,
}

impl Record {
    pub fn new(driver: &dyn Driver, spec: &MachineSpec) -> Self {
        let Fingerprint { name, features } = driver.fingerprint();
        Self {
            driver: driver.name().into(),
            fingerprint: Some(name),
            features,
            ram_mib: spec.ram_mib,
            save: driver.saves(),
            ..Self::default()
        }
    }

    /// The record in `folder`, or the default one if there is none that can be read.
    pub fn read(folder: &Path) -> Self {
        let Ok(text) = std::fs::read(folder.join(RECORD)) else {
            return Self::default();
        };
        serde_json::from_slice(&text).unwrap_or_else(|error| {
            tracing::warn!(folder = %folder.display(), %error, "a machine's record is damaged");
            Self::default()
        })
    }

    pub fn store(&self, folder: &Folder) -> io::Result<()> {
        fs_err::write(folder.path(RECORD), serde_json::to_vec(self)?)
    }

    pub fn is_firecracker(&self) -> bool {
        self.driver == FIRECRACKER
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            name: self.fingerprint.clone().unwrap_or_default(),
            features: self.features.clone(),
        }
    }

    /// For Firecracker: whether it counts the pages that the guest writes, which slows the guest.
    pub fn tracks_dirty_pages(&self) -> bool {
        self.save == SaveRam::Changed && !self.maps_base
    }

    /// The VMM's working folder, relative to the machine's folder.
    pub fn working_folder(&self) -> &Path {
        match &self.jail {
            Some((root, _user)) => root,
            None => Path::new(""),
        }
    }

    /// The user that the VMM runs as, if it is in a jail.
    pub fn jail_user(&self) -> Option<u32> {
        self.jail.as_ref().map(|&(_, user)| user)
    }
}
