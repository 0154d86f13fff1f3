//! A RAM image: a folder of files that never change, and a manifest with their checksums and what
//! may load them.
//!
//! Images share files by hard link, so none depends on another and the last one to go frees the
//! space.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checksums::Checksums;
use super::{BASE, PAGES, pages};
use crate::Error;
use crate::fingerprint::{Fingerprint, Mismatch};

const MANIFEST: &str = "manifest.json";
const FORMAT: u32 = 2;

/// Why an image can never be loaded here. The text completes "the saved RAM …".
#[derive(Debug, thiserror::Error)]
pub enum UnusableRam {
    #[error("is missing")]
    Missing,
    #[error("has format {format}, and this release reads up to {}", FORMAT)]
    UnknownFormat { format: u32 },
    #[error(transparent)]
    Incompatible(Mismatch),
    #[error("is a VM's, and this is the `container` driver")]
    ContainerDriver,
    #[error("is damaged (its manifest cannot be read)")]
    BadManifest,
    #[error("is damaged (`{file}` is missing or has the wrong size)")]
    WrongSize { file: String },
    #[error("is damaged (`{file}` has the wrong checksum)")]
    WrongChecksum { file: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest<Sums = Checksums> {
    format: u32,
    fingerprint: String,
    #[serde(default)]
    features: BTreeSet<String>,
    files: BTreeMap<String, Sums>,
}

/// How format 1 describes a file.
#[derive(Deserialize)]
struct WholeFile {
    bytes: u64,
    crc32: u32,
}

#[derive(Debug, Clone)]
pub struct Image {
    folder: PathBuf,
    manifest: Manifest,
}

/// The files of a save, which have no manifest yet. The machine may run on while they are sealed.
#[must_use]
pub struct Unsealed {
    pub(crate) folder: PathBuf,
    pub(crate) fingerprint: Fingerprint,
}

impl Unsealed {
    /// Writes the manifest. The image is whole when this returns, and durable after
    /// [`Image::sync`].
    pub fn seal(self) -> io::Result<Image> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            files.insert(name, Checksums::of(&entry.path())?);
        }
        let Fingerprint { name, features } = self.fingerprint;
        let manifest = Manifest {
            format: FORMAT,
            fingerprint: name,
            features,
            files,
        };
        fs::write(self.folder.join(MANIFEST), serde_json::to_vec(&manifest)?)?;
        Ok(Image {
            folder: self.folder,
            manifest,
        })
    }
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(text).map_err(|_| Error::Unusable(UnusableRam::BadManifest))
}

impl Manifest {
    fn read(folder: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let text = match fs::read(folder.join(MANIFEST)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Error::Unusable(UnusableRam::Missing));
            }
            text => text?,
        };
        match parse::<Header>(&text)?.format {
            FORMAT => parse(&text),
            1 => Ok(Self::from_format_1(parse(&text)?)),
            format => Err(Error::Unusable(UnusableRam::UnknownFormat { format })),
        }
    }

    fn from_format_1(old: Manifest<WholeFile>) -> Self {
        let files = old
            .files
            .into_iter()
            .map(|(name, file)| (name, Checksums::of_one_chunk(file.bytes, file.crc32)));
        Self {
            format: FORMAT,
            fingerprint: old.fingerprint,
            features: old.features,
            files: files.collect(),
        }
    }
}

impl Image {
    /// Opens an image, and refuses one that a driver with this `fingerprint` cannot load. Only
    /// [`Image::verify`] reads the content.
    pub fn open(folder: &Path, fingerprint: &Fingerprint) -> Result<Self, Error> {
        let manifest = Manifest::read(folder)?;
        fingerprint
            .admit(&manifest.fingerprint, &manifest.features)
            .map_err(|mismatch| Error::Unusable(UnusableRam::Incompatible(mismatch)))?;

        for (name, checksums) in &manifest.files {
            let metadata = fs::metadata(folder.join(name));
            if !metadata.is_ok_and(|metadata| metadata.len() == checksums.bytes) {
                let file = name.clone();
                return Err(Error::Unusable(UnusableRam::WrongSize { file }));
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            manifest,
        })
    }

    /// Checks the content of every file against the manifest.
    pub fn verify(&self) -> Result<(), Error> {
        for (name, checksums) in &self.manifest.files {
            if !checksums.matches(&self.path(name))? {
                let file = name.clone();
                return Err(Error::Unusable(UnusableRam::WrongChecksum { file }));
            }
        }
        Ok(())
    }

    /// Makes `to` the same image as `from`, in whatever condition that is. It takes no room, and is
    /// not yet durable.
    pub fn link(from: &Path, to: &Path) -> io::Result<()> {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            fs::hard_link(entry.path(), to.join(entry.file_name()))?;
        }
        Ok(())
    }

    /// Makes `to` an image of the same RAM with no pages beside its base, as a VMM by itself would
    /// have saved it.
    pub fn flatten(&self, to: &Path) -> io::Result<Self> {
        fs::create_dir(to)?;
        for name in self.manifest.files.keys() {
            match name.as_str() {
                PAGES => {}
                BASE if self.has(PAGES) => {
                    pages::merge(&self.path(BASE), &self.path(PAGES), &to.join(BASE))?
                }
                name => fs::hard_link(self.path(name), to.join(name))?,
            }
        }

        let fingerprint = Fingerprint {
            name: self.manifest.fingerprint.clone(),
            features: self.manifest.features.clone(),
        };
        let unsealed = Unsealed {
            folder: to.to_owned(),
            fingerprint,
        };
        unsealed.seal()
    }

    /// Makes the image in `folder` durable.
    pub fn sync(folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            fs::File::open(entry?.path())?.sync_all()?;
        }
        fs::File::open(folder)?.sync_all()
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
    use crate::ram::STATE;

    fn fingerprint(name: &str) -> Fingerprint {
        Fingerprint {
            name: name.into(),
            features: BTreeSet::new(),
        }
    }

    fn check(folder: &Path, name: &str) -> Result<(), Error> {
        Image::open(folder, &fingerprint(name))?.verify()
    }

    /// The folder of an image that has only a state, and the fingerprint `ours`.
    fn sealed_image() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(STATE), "whole").unwrap();
        let unsealed = Unsealed {
            folder: folder.path().into(),
            fingerprint: fingerprint("ours"),
        };
        unsealed.seal().unwrap();
        folder
    }

    #[test]
    fn an_image_opens_only_under_its_own_fingerprint() {
        let folder = sealed_image();
        check(folder.path(), "ours").unwrap();
        let error = check(folder.path(), "another").unwrap_err();
        assert_eq!(
            error.to_string(),
            "the saved RAM is from ours, and this is another"
        );
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        type Damage = fn(&Path) -> io::Result<()>;
        let damages: [(Damage, &str); 6] = [
            (
                |folder| fs::remove_file(folder.join(MANIFEST)),
                "is missing",
            ),
            (
                |folder| fs::write(folder.join(MANIFEST), "{"),
                "manifest cannot be read",
            ),
            (
                |folder| fs::write(folder.join(MANIFEST), r#"{"format": 3}"#),
                "has format 3",
            ),
            (
                |folder| fs::remove_file(folder.join(STATE)),
                "`state` is missing",
            ),
            (|folder| fs::write(folder.join(STATE), "who"), "wrong size"),
            (
                |folder| fs::write(folder.join(STATE), "whale"),
                "wrong checksum",
            ),
        ];
        for (damage, expected) in damages {
            let folder = sealed_image();
            damage(folder.path()).unwrap();
            let error = check(folder.path(), "ours").unwrap_err();
            assert!(matches!(error, Error::Unusable(_)), "{error}");
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    fn image_of_format_1() -> tempfile::TempDir {
        use std::os::unix::fs::FileExt;

        let folder = tempfile::tempdir().unwrap();
        let base = std::fs::File::create(folder.path().join(BASE)).unwrap();
        base.set_len(16 << 20).unwrap();
        base.write_all_at(b"early", 5000).unwrap();
        base.write_all_at(b"late", 9 << 20).unwrap();
        fs::write(folder.path().join(STATE), "whole").unwrap();
        let manifest = r#"{"format": 1, "fingerprint": "ours", "files": {
            "base.ram": {"bytes": 16777216, "crc32": 4141222834},
            "state": {"bytes": 5, "crc32": 219125968}
        }}"#;
        fs::write(folder.path().join(MANIFEST), manifest).unwrap();
        folder
    }

    #[test]
    fn an_image_of_format_1_opens() {
        check(image_of_format_1().path(), "ours").unwrap();
    }

    #[test]
    fn damage_to_an_image_of_format_1_is_seen() {
        let folder = image_of_format_1();
        fs::write(folder.path().join(STATE), "whale").unwrap();
        let error = check(folder.path(), "ours").unwrap_err().to_string();
        assert!(error.contains("`state` has the wrong checksum"), "{error}");
    }
}
