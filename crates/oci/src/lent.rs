//! A user's own file, read where it is. Unlike a blob it may change meanwhile, so what was made of it must be checked.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;

use crate::{Data, Limits};

pub struct Lent {
    file: Arc<File>,
    size: u64,
    modified: SystemTime,
}

impl Lent {
    /// `None` if it cannot serve as it is. An upload of it is then expanded, or refused with the cause.
    pub fn open(path: &Path, limits: &Limits) -> Option<Self> {
        // Opening a pipe would block.
        path.symlink_metadata()
            .ok()
            .filter(|about| about.is_file())?;
        let file = File::open(path).ok()?;
        let (size, modified) = state(&file).ok()?;
        let lent = Self {
            file: file.into(),
            size,
            modified,
        };
        (limits.check(size).is_ok() && !lent.data().is_compressed()).then_some(lent)
    }

    pub fn data(&self) -> Data {
        Data::in_file(self.file.clone(), self.size)
    }

    pub fn check_unchanged(&self) -> anyhow::Result<()> {
        ensure!(
            state(&self.file)? == (self.size, self.modified),
            "its archive or weights were written to during the build; build again once the file is whole"
        );
        Ok(())
    }
}

/// Without the inode's own time, which moves when a name of the file is added or removed.
fn state(file: &File) -> io::Result<(u64, SystemTime)> {
    let about = file.metadata()?;
    Ok((about.len(), about.modified()?))
}
