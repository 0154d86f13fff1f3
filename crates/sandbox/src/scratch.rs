//! Folders for work in progress. The next start removes whatever a crash leaves here, and ends
//! any machine that runs in it.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use crate::error::{Error, host_io};

/// The folder that holds the [`ScratchFolder`]s.
#[derive(Clone)]
pub struct Scratch {
    root: PathBuf,
}

/// A folder that is removed when this is dropped, unless it has been moved away. End any machine
/// in it first.
pub struct ScratchFolder {
    path: PathBuf,
}

impl Scratch {
    /// Makes `root`, or empties it.
    pub async fn open(root: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(&root).map_err(Error::host)?;
        for entry in fs::read_dir(&root).map_err(Error::host)?.flatten() {
            let path = entry.path();
            if let Some(stray) = dormouse_vmm::adopt(&path).await? {
                stray.kill().await;
            }
            host_io(move || fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path))).await?;
        }
        Ok(Self { root })
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Makes an empty folder.
    pub fn folder(&self) -> Result<ScratchFolder, Error> {
        let path = self.unused_path();
        fs::create_dir(&path).map_err(Error::host)?;
        Ok(ScratchFolder { path })
    }

    /// Moves `folder` here in one step. That needs almost no room on the disk.
    pub fn take(&self, folder: &Path) -> io::Result<ScratchFolder> {
        let path = self.unused_path();
        fs::rename(folder, &path)?;
        Ok(ScratchFolder { path })
    }

    fn unused_path(&self) -> PathBuf {
        self.root.join(dormouse_base::new_id('t'))
    }
}

impl ScratchFolder {
    /// Removes the folder, and unlike a drop waits until it has gone.
    pub async fn remove(mut self) {
        let path = std::mem::take(&mut self.path);
        if let Err(error) = host_io(|| fs::remove_dir_all(path)).await {
            tracing::warn!(%error, "a scratch folder stays until the next start");
        }
    }
}

impl std::ops::Deref for ScratchFolder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| std::fs::remove_dir_all(path));
        }
    }
}
