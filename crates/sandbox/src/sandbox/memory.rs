//! When a sandbox's clone of its memory is brought up to date and saved. How that is done is the [`MemorySync`]'s business.
//!
//! Invariant: a sandbox's disk is removed only once its memory is settled, which means that the work in its clone is
//! on the host, or that the owner has given it up. Otherwise the disk outlives the sandbox as a snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;

use dormouse_base::{MemoryId, SnapshotId, UserId};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::layout::{self, DISK};
use crate::{Error, Guest, Lease, Sandbox, Snapshot, SnapshotSpec, Spec, blocking};

/// In a sandbox's folder while all that it has written to its memory is known to be on the host.
const SAVED: &str = "memory-saved";
/// Marks the snapshot of a deleted sandbox's disk that is kept for the unsaved memory on it.
pub const KEPT_DISK_LABEL: &str = "unsaved-memory";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryGrant {
    pub id: MemoryId,
    /// Whether it is given credentials for the memory's mirror and observations.
    pub credentials: bool,
}

/// It is asked only about sandboxes that have a memory. A failure is a text for their owner.
#[async_trait]
pub trait MemorySync: Send + Sync {
    /// After a boot or a wake, before anyone else is let in. With `is_saved`, the clone has nothing new.
    async fn arrive(&self, lease: &Lease, is_saved: bool) -> Result<(), String>;

    /// Before the sandbox stops running. Returns false if the clone has further work that a save does not take.
    async fn save(&self, lease: &Lease) -> Result<bool, String>;

    /// Before the sandbox ends. What cannot be saved is kept on the host, and the text that says so is returned.
    async fn save_or_keep(&self, lease: &Lease) -> Result<Option<String>, String>;

    /// A sandbox's disk has been kept, since its memory could be neither saved nor copied out.
    fn disk_is_kept(&self, owner: &UserId, notice: String);
}

impl Sandbox {
    /// Returns whether it was saved. Call it before the guest runs, and before its folder is synced.
    pub(crate) fn mark_unsaved(&self) -> bool {
        self.spec.memory.is_some() && std::fs::remove_file(self.folder.join(SAVED)).is_ok()
    }

    /// Returns what went wrong, which its owner has been told of. The sandbox works without its memory.
    pub(crate) async fn recall(self: &Arc<Self>, guest: Guest, was_saved: bool) -> Option<String> {
        self.spec.memory.as_ref()?;
        let lease = Lease::new(self.clone(), guest);
        let why = tokio::select! {
            arrived = self.shared.memory_sync.arrive(&lease, was_saved) => arrived.err()?,
            () = self.deleted() => return None,
        };
        let text = format!("/memory is not up to date: {why}");
        self.notify(text.clone()).await;
        Some(text)
    }

    /// For before it stops running, or with `is_ending` before it is destroyed. Returns whether all is on the host.
    pub(crate) async fn save_memory(self: &Arc<Self>, is_ending: bool) -> bool {
        let Some(lease) = self
            .hold()
            .filter(|_| self.spec.memory.is_some() && !self.status().stalled)
        else {
            return false;
        };
        if is_ending {
            return self.settle_memory(&lease).await;
        }
        let saved = tokio::select! {
            saved = self.shared.memory_sync.save(&lease) => saved,
            () = self.deleted() => return false,
        };
        if let Err(why) = &saved {
            self.notify(format!(
                "what is new in /memory is not saved, and stays in the sandbox: {why}"
            ))
            .await;
        }
        saved == Ok(true)
    }

    pub(crate) fn mark_saved(&self) {
        let _ = std::fs::write(self.folder.join(SAVED), ""); // Else it is saved once more.
    }

    /// Whether it has a memory, and has run for its owner.
    pub fn has_clone(&self) -> bool {
        let is_spare = self.spec.spare || self.is_untouched_spare();
        self.spec.memory.is_some() && self.folder.join(DISK).exists() && !is_spare
    }

    /// Whether its clone may have something that the host has not. That is always so while it runs.
    pub fn may_have_unsaved_memory(&self) -> bool {
        self.has_clone() && !self.folder.join(SAVED).exists()
    }

    /// Lets its disk be removed, whatever is in its clone.
    pub(crate) fn mark_memory_settled(&self) {
        self.is_memory_settled.store(true, Ordering::SeqCst);
    }

    /// Returns whether its work is now on the host.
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
            Err(reason) => {
                tracing::warn!(sandbox = %self.id, %reason, "/memory can be neither saved nor copied out");
                false
            }
        }
    }

    /// Wakes it if it must. If it cannot run, its memory stays unsettled, and so its disk is kept.
    pub(crate) async fn save_before_deleting(&self) {
        if !self.may_have_unsaved_memory() || *self.doomed.borrow() {
            return;
        }
        match self.wake().await {
            Ok(lease) => {
                self.settle_memory(&lease).await;
            }
            Err(error) => {
                tracing::warn!(sandbox = %self.id, %error, "cannot wake in order to save /memory")
            }
        }
    }

    /// For a sandbox that is being destroyed, once its machine has ended. It may be repeated after a crash.
    pub(crate) async fn release_disk(&self) -> Result<(), Error> {
        if self.spec.memory.is_none() {
            return Ok(());
        }
        if self.may_have_unsaved_memory() && !self.is_memory_settled.load(Ordering::SeqCst) {
            self.keep_disk().await?;
        }
        // The disk goes before the rest, so that a folder which a crash leaves half removed has nothing to keep.
        let disk = self.folder.join(DISK);
        blocking(move || layout::unless_missing(fs::remove_file(disk))).await
    }

    /// Makes the disk a snapshot. It is linked and not copied, so this needs no room and meets no quota.
    async fn keep_disk(&self) -> Result<(), Error> {
        // The id comes from the sandbox's, so that a second try makes no second snapshot.
        let id = SnapshotId::from(self.id.replacen('s', "n", 1));
        let folder = self.shared.settings.folder_of_snapshot(&id);
        if folder.exists() {
            return Ok(());
        }
        let labels = [(KEPT_DISK_LABEL.to_owned(), String::new())].into();
        let spec = Spec {
            labels,
            throwaway: false,
            ..self.spec.clone()
        };
        let snapshot = Snapshot {
            id,
            owner: self.owner.clone(),
            name: None,
            spec: SnapshotSpec {
                sandbox: self.id.to_string(),
                spec: spec.clone(),
                ram: false,
                seed: None,
            },
            created_at: dormouse_base::now(),
        };
        match self.shared.store.add_snapshot(&snapshot).await {
            Ok(()) | Err(dormouse_store::Error::Taken) => {}
            Err(error) => return Err(error.into()),
        }

        let staging = self.shared.scratch.folder()?;
        let from = self.folder.clone();
        let to = staging.to_path_buf();
        blocking(move || {
            layout::share_disks(&spec, &from, &to)?;
            fs::hard_link(from.join(DISK), to.join(DISK))?;
            if layout::is_native(&from) {
                layout::mark_native(&to)?;
            }
            layout::make_durable(&to)?;
            fs::rename(&to, &folder)?;
            layout::sync(folder.parent().unwrap_or(&folder))
        })
        .await?;

        let notice = format!(
            "/memory of sandbox {} could not be saved, so its disk is kept as unsaved work {} until it can be read",
            self.id, snapshot.id
        );
        self.shared
            .memory_sync
            .disk_is_kept(&self.owner, notice.clone());
        self.notify(notice).await;
        Ok(())
    }
}
