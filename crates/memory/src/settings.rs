//! Room on the host's disk, which a memory shares with all else that its owner stores.

use async_trait::async_trait;

use crate::repository::size_of;
use crate::{Memory, Result};

/// Keeps room set aside until it is dropped.
pub type Room = Box<dyn Send + Sync>;

#[async_trait]
pub trait Allowance: Send + Sync {
    /// Fails with [`crate::Error::OverQuota`] or [`crate::Error::DiskFull`].
    async fn take(&self, owner: &str, bytes: u64) -> Result<Room>;
}

impl Memory {
    /// Sets room aside for a change of this size, if the memory's own limit and its owner's allow it.
    pub(crate) async fn take_room(&self, bytes: u64) -> Result<Room> {
        self.repository.check_room(bytes)?;
        self.settings.allowance.take(&self.owner, bytes).await
    }

    /// What it takes of the host's disk, with its mirror and observations unless those are in a bucket. It blocks.
    pub fn bytes_on_host(&self) -> u64 {
        let mut folders = vec![self.folder.clone()];
        if let Some(storage) = &self.settings.storage.folder {
            folders.push(storage.join(self.mirror_prefix()));
            folders.push(storage.join(self.observations_prefix()));
        }
        folders.iter().map(|folder| size_of(folder)).sum()
    }
}
