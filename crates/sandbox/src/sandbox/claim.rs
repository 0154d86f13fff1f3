//! A backup's claim on a sandbox's disk, which works as a copy-on-write of the whole disk.
//!
//! While a claim exists, the sandbox's task copies the disk before it lets the disk change. If the
//! backup gets there first, it reads links to the disk and nothing is copied.

use std::sync::Arc;

use super::{Destination, Sandbox};
use crate::error::Error;
use crate::plan::Request;
use crate::scratch::ScratchFolder;

/// Where a sandbox's task puts the copy that it makes before its disk changes.
pub type CopySlot = tokio::sync::Mutex<Option<Result<ScratchFolder, Error>>>;

/// A backup's right to a sandbox's disk as it was when the claim was made. Dropping the claim
/// gives that right up.
pub struct BackupClaim {
    sandbox: Arc<Sandbox>,
    slot: Arc<CopySlot>,
}

impl BackupClaim {
    pub(crate) fn new(sandbox: Arc<Sandbox>) -> Self {
        let slot = Arc::default();
        *sandbox.backup_claim.lock() = Arc::downgrade(&slot);
        Self { sandbox, slot }
    }

    /// Returns a folder with the sandbox's disks. For a sandbox with no machine these are links,
    /// which take no room, so call [`BackupClaim::replacement`] once they have been read.
    pub async fn open(&self) -> Result<ScratchFolder, Error> {
        if let Some(copy) = self.replacement().await? {
            return Ok(copy);
        }

        let sandbox = &self.sandbox;
        let links = sandbox.shared.scratch.folder()?;
        let destination = Destination::disks_only(&links);
        let linked = sandbox.request_into(Request::Lend, Some(destination)).await;
        if linked.is_err() && sandbox.is_being_deleted() {
            // This returns once the delete has left the disk in the slot.
            let _ = sandbox.request(Request::Delete).await;
        }

        if let Some(copy) = self.replacement().await? {
            return Ok(copy);
        }
        linked?;
        Ok(links)
    }

    /// Takes the copy that the sandbox has made, if it has made one. The links from
    /// [`BackupClaim::open`] may then have changed while they were read.
    pub async fn replacement(&self) -> Result<Option<ScratchFolder>, Error> {
        self.slot.lock().await.take().transpose()
    }
}

impl Sandbox {
    /// Takes the slot that a backup is waiting on, if there is one. The caller must fill it.
    pub(crate) fn take_backup_claim(&self) -> Option<Arc<CopySlot>> {
        let claim = std::mem::take(&mut *self.backup_claim.lock());
        claim.upgrade()
    }

    /// Has the task make the copy that a backup is owed, if any. Call it before the guest sees its
    /// memory, which may have changed since the backup's instant.
    pub(super) async fn honour_backup_claim(&self) {
        let is_claimed = self.backup_claim.lock().strong_count() > 0;
        if is_claimed {
            // If the copy fails, it is the backup that reports that.
            let _ = self.request(Request::Use).await;
        }
    }
}
