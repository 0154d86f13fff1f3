//! Folders for work in progress. Whatever a crash leaves here, machines too, is removed at the next start.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use crate::{Error, blocking};

#[derive(Clone)]
pub struct Scratch(PathBuf);

/// It is removed when this is dropped, unless it has been moved away. End any machine in it first.
pub struct ScratchFolder(PathBuf);

impl Scratch {
    pub async fn open(root: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(&root).map_err(Error::host)?;
        for entry in fs::read_dir(&root).map_err(Error::host)?.flatten() {
            if let Some(stray) = dormouse_vmm::adopt(&entry.path()).await? {
                stray.kill().await;
            }
            blocking(move || {
                fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()))
            })
            .await?;
        }
        Ok(Self(root))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn folder(&self) -> Result<ScratchFolder, Error> {
        let path = self.0.join(dormouse_base::new_id('t'));
        fs::create_dir(&path)
            .map(|()| ScratchFolder(path))
            .map_err(Error::host)
    }

    /// Takes a folder out of its place in one step. It needs no room on the disk to speak of.
    pub fn take(&self, folder: &Path) -> io::Result<ScratchFolder> {
        let path = self.0.join(dormouse_base::new_id('t'));
        fs::rename(folder, &path).map(|()| ScratchFolder(path))
    }
}

impl ScratchFolder {
    /// Returns once it has gone.
    pub async fn remove(mut self) {
        let path = std::mem::take(&mut self.0);
        let _ = blocking(|| fs::remove_dir_all(path)).await; // The next start tries again.
    }
}

impl std::ops::Deref for ScratchFolder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| std::fs::remove_dir_all(path));
        }
    }
}
