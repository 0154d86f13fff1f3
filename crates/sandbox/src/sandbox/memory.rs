//! Decides when a sandbox's clone of its memory is brought up to date and saved. How that is done
//! is the business of the [`MemorySync`](super::MemorySync).
//!
//! Invariant: a sandbox's disk is removed only once its memory is *settled*, which means that the
//! work in its clone is on the host, or that the owner has given that work up. Otherwise the disk
//! outlives the sandbox as a snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use dormouse_base::SnapshotId;
use fs_err as fs;

use super::{Lease, Sandbox};
use crate::error::{Error, host_io};
use crate::guest::Guest;
use crate::layout::{self, DISK};
use crate::spec::{Snapshot, SnapshotSpec, Spec};

/// A file that is in a sandbox's folder while all that the sandbox has written to its memory is
/// known to be on the host.
const SAVED_MARK: &str = "memory-saved";
/// The label of a snapshot that keeps a deleted sandbox's disk for the unsaved memory on it.
pub const KEPT_DISK_LABEL: &str = "unsaved-memory";

impl Sandbox {
    /// Whether the sandbox has a memory, and has run for its owner.
    pub fn has_clone(&self) -> bool {
        let is_spare = self.spec.spare || self.is_untouched_spare();
        self.spec.memory.is_some() && layout::has_disk(&self.folder) && !is_spare
    }

    /// Whether the clone may have work that the host lacks. That is always so while it runs.
    pub fn may_have_unsaved_memory(&self) -> bool {
        self.has_clone() && !self.folder.join(SAVED_MARK).exists()
    }

    /// Returns whether the memory was marked as saved. Call this before the guest runs, and before
    /// the sandbox's folder is synced.
    pub(crate) fn mark_memory_unsaved(&self) -> bool {
        self.spec.memory.is_some() && std::fs::remove_file(self.folder.join(SAVED_MARK)).is_ok()
    }

    pub(crate) fn mark_memory_saved(&self) {
        if let Err(error) = std::fs::write(self.folder.join(SAVED_MARK), "") {
            tracing::warn!(%error, "/memory cannot be marked as saved, and will be saved again");
        }
    }

    /// Lets the sandbox's disk be removed, whatever is in its clone.
    pub(crate) fn mark_memory_settled(&self) {
        self.is_memory_settled.store(true, Ordering::SeqCst);
    }

    /// Brings the clone up to date after a wake. The sandbox works without that, so a failure is
    /// only a notice, which is sent to the owner and returned.
    pub(crate) async fn update_memory(
        self: &Arc<Self>,
        guest: Guest,
        was_saved: bool,
    ) -> Option<String> {
        self.spec.memory.as_ref()?;
        let lease = Lease::new(self.clone(), guest);
        let updated = tokio::select! {
            updated = self.shared.memory_sync.arrive(&lease, was_saved) => updated,
            () = self.deleted() => return None,
        };
        let error = updated.err()?;
        let notice = format!("/memory is not up to date: {error}");
        self.notify(notice.clone()).await;
        Some(notice)
    }

    /// A lease for syncing, if the sandbox has a memory and its guest can run now.
    fn lease_for_memory(self: &Arc<Self>) -> Option<Lease> {
        let lease = self.hold()?;
        if self.spec.memory.is_none() || self.is_stalled() {
            return None;
        }
        Some(lease)
    }

    /// Saves the clone before the sandbox stops running. Returns whether all of its work is now on
    /// the host.
    pub(crate) async fn save_memory(self: &Arc<Self>) -> bool {
        let Some(lease) = self.lease_for_memory() else {
            return false;
        };
        let saved = tokio::select! {
            saved = self.shared.memory_sync.save(&lease) => saved,
            () = self.deleted() => return false,
        };
        match saved {
            Ok(is_complete) => is_complete,
            Err(error) => {
                let notice = format!(
                    "what is new in /memory is not saved, and stays in the sandbox: {error}"
                );
                self.notify(notice).await;
                false
            }
        }
    }

    /// Settles the memory of a throwaway that is about to be destroyed. Returns whether it could.
    pub(crate) async fn settle_memory_if_awake(self: &Arc<Self>) -> bool {
        match self.lease_for_memory() {
            Some(lease) => self.settle_memory(&lease).await,
            None => false,
        }
    }

    /// Wakes the sandbox if its memory needs that. If it cannot run, its memory stays unsettled,
    /// and so its disk is kept.
    pub(super) async fn settle_memory_before_delete(&self) {
        if !self.may_have_unsaved_memory() || self.is_being_deleted() {
            return;
        }
        match self.wake().await {
            Ok(lease) => {
                self.settle_memory(&lease).await;
            }
            Err(error) => {
                tracing::warn!(sandbox = %self.id, %error, "cannot wake in order to save /memory");
            }
        }
    }

    /// Returns whether the clone's work is now on the host.
    async fn settle_memory(&self, lease: &Lease) -> bool {
        let settled = tokio::select! {
            settled = self.shared.memory_sync.save_or_keep(lease) => settled,
            () = self.deleted() => return false,
            () = self.stalled() => return false,
        };
        match settled {
            Ok(notice) => {
                self.mark_memory_settled();
                if let Some(notice) = notice {
                    self.notify(notice).await;
                }
                true
            }
            Err(error) => {
                tracing::warn!(
                    sandbox = %self.id,
                    %error,
                    "/memory can be neither saved nor copied out"
                );
                false
            }
        }
    }

    /// Removes the disk of a sandbox with a memory, or keeps it if the memory is not settled. Call
    /// this during a delete, once the machine has ended. It may be repeated after a crash.
    pub(crate) async fn release_disk(&self) -> Result<(), Error> {
        if self.spec.memory.is_none() {
            return Ok(());
        }
        if self.may_have_unsaved_memory() && !self.is_memory_settled.load(Ordering::SeqCst) {
            self.keep_disk_as_snapshot().await?;
        }
        // The disk goes before the other files, so that a folder which a crash leaves half
        // removed has nothing to keep.
        let disk = self.folder.join(DISK);
        host_io(move || layout::ignore_missing(fs::remove_file(disk))).await
    }

    /// The disk is linked and not copied, so this needs no room and meets no quota.
    async fn keep_disk_as_snapshot(&self) -> Result<(), Error> {
        let snapshot = self.kept_disk_record();
        let folder = self.shared.settings.snapshot_folder(&snapshot.id);
        if folder.exists() {
            return Ok(());
        }
        match self.shared.store.add_snapshot(&snapshot).await {
            Ok(()) | Err(dormouse_store::Error::Taken) => {}
            Err(error) => return Err(error.into()),
        }

        let staging = self.shared.scratch.folder()?;
        let spec = snapshot.spec.spec;
        let from = self.folder.clone();
        let to = staging.to_path_buf();
        host_io(move || {
            layout::link_all_disks(&spec, &from, &to)?;
            layout::make_durable(&to)?;
            layout::rename_durably(&to, &folder)
        })
        .await?;

        let notice = format!(
            "/memory of sandbox {} could not be saved, \
             so its disk is kept as unsaved work {} until it can be read",
            self.id, snapshot.id
        );
        self.shared
            .memory_sync
            .disk_is_kept(&self.owner, notice.clone());
        self.notify(notice).await;
        Ok(())
    }

    fn kept_disk_record(&self) -> Snapshot {
        let spec = Spec {
            labels: [(KEPT_DISK_LABEL.to_owned(), String::new())].into(),
            throwaway: false,
            ..self.spec.clone()
        };
        Snapshot {
            // The id comes from the sandbox's, so that a second try makes no second snapshot.
            id: SnapshotId::from(self.id.replacen('s', "n", 1)),
            owner: self.owner.clone(),
            name: None,
            spec: SnapshotSpec {
                sandbox: self.id.clone(),
                spec,
                ram: false,
                seed: None,
            },
            created_at: dormouse_base::now(),
        }
    }
}
