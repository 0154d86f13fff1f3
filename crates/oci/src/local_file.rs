//! A user's own file, which a build reads where it is instead of taking an upload.
//!
//! Unlike a blob, the file may change meanwhile, so what was made of it must be checked.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;

use crate::blobs::Limits;
use crate::layer::Data;

pub struct LocalFile {
    file: Arc<File>,
    stamp_at_open: Stamp,
}

/// What shows that a file has been written to. It leaves out the inode's own time, which moves when
/// a name of the file is added or removed.
#[derive(PartialEq)]
struct Stamp {
    size: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            size: metadata.len(),
            modified: metadata.modified()?,
        })
    }
}

impl LocalFile {
    /// Returns `None` if the file cannot serve as it is. An upload of it is then decompressed, or
    /// refused with the cause.
    pub fn open(path: &Path, limits: &Limits) -> Option<Self> {
        // Opening a pipe would block.
        if !path.symlink_metadata().ok()?.is_file() {
            return None;
        }
        let file = File::open(path).ok()?;
        let stamp_at_open = Stamp::of(&file).ok()?;
        limits.check(stamp_at_open.size).ok()?;

        let lent = Self {
            file: Arc::new(file),
            stamp_at_open,
        };
        if lent.data().is_compressed() {
            return None;
        }
        Some(lent)
    }

    pub fn data(&self) -> Data {
        Data::in_file(self.file.clone(), self.stamp_at_open.size)
    }

    pub fn check_unchanged(&self) -> anyhow::Result<()> {
        ensure!(
            Stamp::of(&self.file)? == self.stamp_at_open,
            "its archive or weights were written to during the build; \
             build again once the file is whole"
        );
        Ok(())
    }
}
