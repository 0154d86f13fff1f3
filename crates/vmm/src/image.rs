//! A RAM image: a folder of files that never change, and a manifest with their checksums and what may load them.
//!
//! Images share files by hard link, so none depends on another and the last one to go frees the space. It all blocks.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::{Error, sparse};

/// All of the guest's RAM, sparse. Machines map it privately, and so share the pages that they have not written.
pub const BASE: &str = "base.ram";
/// The pages that differ from [`BASE`].
pub const PAGES: &str = "pages";
/// The CPUs and devices, in the VMM's own format.
pub const STATE: &str = "state";
/// QEMU's full migration, in place of the three above.
pub const STREAM: &str = "stream";
const MANIFEST: &str = "manifest.json";
const FORMAT: u32 = 1;
const MAX_REMEMBERED: usize = 4096;

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    fingerprint: String,
    files: BTreeMap<String, Content>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Content {
    bytes: u64,
    crc32: u32,
}

#[derive(Debug, Clone)]
pub struct Image {
    folder: PathBuf,
    manifest: Manifest,
}

/// The files of a save. The machine may run on while they are sealed.
#[must_use]
pub struct Unsealed {
    pub(crate) folder: PathBuf,
    pub(crate) fingerprint: String,
}

impl Unsealed {
    /// The image is whole and durable when this returns.
    pub fn seal(self) -> io::Result<Image> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            files.insert(entry.file_name().to_string_lossy().into_owned(), measure(&entry.path())?);
        }
        let manifest = Manifest { format: FORMAT, fingerprint: self.fingerprint, files };
        fs::File::create(self.folder.join(MANIFEST))?.write_all(&serde_json::to_vec(&manifest)?)?;
        let image = Image { folder: self.folder, manifest };
        image.names().try_for_each(|name| fs::File::open(image.path(name))?.sync_all())?;
        fs::File::open(&image.folder)?.sync_all().map(|()| image)
    }
}

/// A base is large and serves many machines, so it is read again only if it has been written to.
fn measure(path: &Path) -> io::Result<Content> {
    static KNOWN: Mutex<BTreeMap<(u64, u64, i64, i64), u32>> = Mutex::new(BTreeMap::new());
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let file = fs::File::open(path)?;
    let about = file.metadata()?;
    let key = (about.dev(), about.ino(), about.mtime(), about.mtime_nsec());
    let remembered = known().get(&key).copied().filter(|_| path.ends_with(BASE));
    let crc32 = remembered.map_or_else(|| sparse::checksum(&file), Ok)?;
    if path.ends_with(BASE) {
        let mut known = known();
        if known.len() == MAX_REMEMBERED {
            known.clear();
        }
        known.insert(key, crc32);
    }
    Ok(Content { bytes: about.len(), crc32 })
}

fn damaged(what: impl std::fmt::Display) -> Error {
    Error::Unusable(format!("is damaged ({what})"))
}

impl Image {
    /// Refuses one that a driver with this `fingerprint` cannot load. Only [`Image::verify`] reads the content.
    pub fn open(folder: &Path, fingerprint: &str) -> Result<Self, Error> {
        let manifest: Manifest = match fs::read(folder.join(MANIFEST)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::Unusable("is missing".into())),
            text => serde_json::from_slice(&text?).map_err(|_| damaged("its manifest cannot be read"))?,
        };
        if manifest.format != FORMAT {
            return Err(Error::Unusable(format!("has format {}, and this release reads {FORMAT}", manifest.format)));
        }
        if manifest.fingerprint != fingerprint {
            return Err(Error::Unusable(format!("is from {}, and this is {fingerprint}", manifest.fingerprint)));
        }
        for (name, content) in &manifest.files {
            if !fs::metadata(folder.join(name)).is_ok_and(|file| file.len() == content.bytes) {
                return Err(damaged(format_args!("`{name}` is missing or has the wrong size")));
            }
        }
        Ok(Self { folder: folder.to_owned(), manifest })
    }

    pub fn verify(&self) -> Result<(), Error> {
        for (name, content) in &self.manifest.files {
            if measure(&self.path(name))? != *content {
                return Err(damaged(format_args!("`{name}` has the wrong checksum")));
            }
        }
        Ok(())
    }

    /// Makes `to` the same image as `from`, in whatever condition that is. It takes no room, and is not yet durable.
    pub fn link(from: &Path, to: &Path) -> io::Result<()> {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            fs::hard_link(entry.path(), to.join(entry.file_name()))?;
        }
        Ok(())
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.manifest.files.keys().map(String::as_str).chain([MANIFEST])
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.manifest.files.contains_key(name)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_damage_is_named() {
        type Damage = fn(&Path) -> io::Result<()>;
        let damages: [(Damage, &str); 5] = [
            (|folder| fs::remove_file(folder.join(MANIFEST)), "is missing"),
            (|folder| fs::write(folder.join(MANIFEST), "{"), "manifest cannot be read"),
            (|folder| fs::remove_file(folder.join(STATE)), "`state` is missing"),
            (|folder| fs::write(folder.join(STATE), "who"), "wrong size"),
            (|folder| fs::write(folder.join(STATE), "whale"), "wrong checksum"),
        ];
        for (damage, expected) in damages {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(STATE), "whole").unwrap();
            Unsealed { folder: folder.path().into(), fingerprint: "ours".into() }.seal().unwrap();
            let check = |fingerprint| Image::open(folder.path(), fingerprint).and_then(|image| image.verify());
            check("ours").unwrap();
            assert_eq!(check("another").unwrap_err().to_string(), "the saved RAM is from ours, and this is another");
            damage(folder.path()).unwrap();
            assert!(matches!(check("ours"), Err(Error::Unusable(why)) if why.contains(expected)), "{expected}");
        }
    }
}
