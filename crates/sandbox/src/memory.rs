//! When a sandbox's clone of its memory is brought up to date and saved. How that is done is the [`Keeper`]'s business.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use dormouse_gateway::Io;
use serde::{Deserialize, Serialize};

use crate::layout::DISK;
use crate::{Error, Guest, Lease, Sandbox};

/// In a sandbox's folder while all that it has written to its memory is known to be on the host.
const SAVED: &str = "memory-saved";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryGrant {
    pub id: String,
    /// Whether it is given credentials for the memory's mirror and observations.
    pub credentials: bool,
}

/// It is asked only about sandboxes that have a memory. A failure is a text for their owner.
#[async_trait]
pub trait Keeper: Send + Sync {
    /// After a boot or a wake, before anyone else is let in. With `is_saved`, the clone has nothing new.
    async fn arrive(&self, lease: &Lease, is_saved: bool) -> Result<(), String>;

    async fn save(&self, lease: &Lease) -> Result<(), String>;

    fn has_service(&self, grant: &MemoryGrant, host: &str) -> bool;

    async fn serve(&self, grant: &MemoryGrant, host: &str, guest: Box<dyn Io>);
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
            arrived = self.shared.keeper.arrive(&lease, was_saved) => arrived.err()?,
            () = self.deleted() => return None,
        };
        let text = format!("/memory is not up to date: {why}");
        self.notify(text.clone()).await;
        Some(text)
    }

    /// For before it stops running. Returns whether all is saved; if not, the work stays on its disk.
    pub(crate) async fn save_memory(self: &Arc<Self>) -> bool {
        let Some(lease) = self.hold().filter(|_| self.spec.memory.is_some() && !self.status().stalled) else {
            return false;
        };
        let saved = tokio::select! {
            saved = self.shared.keeper.save(&lease) => saved,
            () = self.deleted() => return false,
        };
        if let Err(why) = &saved {
            self.notify(format!("what is new in /memory is not saved, and stays in the sandbox: {why}")).await;
        }
        saved.is_ok()
    }

    pub(crate) fn mark_saved(&self) {
        let _ = std::fs::write(self.folder.join(SAVED), ""); // Else it is saved once more.
    }

    /// Wakes it if it must. The first failure is an error, so that no work is lost unasked.
    pub(crate) async fn save_before_deleting(&self) -> Result<(), Error> {
        let has_run = self.folder.join(DISK).exists() && !self.is_untouched_spare();
        let has_work = self.spec.memory.is_some() && has_run && !self.folder.join(SAVED).exists();
        if !has_work || *self.doomed.borrow() {
            return Ok(());
        }
        let save = async { self.shared.keeper.save(&self.wake().await.map_err(|error| error.to_string())?).await };
        match save.await {
            Err(why) if !self.is_warned.swap(true, Ordering::SeqCst) => Err(Error::Conflict(format!(
                "what is new in its /memory cannot be saved, so it is not deleted; delete it again to lose that: {why}"
            ))),
            _ => Ok(()),
        }
    }
}
