//! Fixes the disks of many sandboxes as of one instant, for a backup, without copying them all at once.
//!
//! 1. The gate closes. No sandbox's task begins another step, so no turn starts.
//! 2. Each sandbox that has a chat or a memory reports that it is still. One that is at work freezes first.
//! 3. The backup takes its snapshot of the database and of the memories.
//! 4. It claims the disks of those sandboxes, and the gate opens.
//!
//! A frozen sandbox then copies its disk and goes on. Any other does so only if it is used before the backup has read
//! its disk. So a disk never shows a turn, or a change of its memory, that the backup's records lack.

use dormouse_base::SandboxId;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, PoisonError, Weak};

use crate::plan::Request;
use crate::registry::Shared;
use crate::sandbox::Destination;
use crate::{Error, Sandbox, Sandboxes, ScratchFolder};

#[derive(Clone, Default)]
pub(crate) enum Gate {
    #[default]
    Open,
    Closed,
    /// Has the sandboxes that must be still, each with whether one of its chats has a turn under way.
    Holding(Arc<HashMap<SandboxId, bool>>),
}

/// Where a sandbox's task puts the copy that it makes before its disk changes.
pub(crate) type Slot = tokio::sync::Mutex<Option<Result<ScratchFolder, Error>>>;

/// A backup's right to a sandbox's disk as it was when this was made. Dropping it gives that up.
pub struct Claim {
    sandbox: Arc<Sandbox>,
    slot: Arc<Slot>,
}

impl Claim {
    pub(crate) fn new(sandbox: Arc<Sandbox>) -> Self {
        let slot = Arc::default();
        *sandbox.claim.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&slot);
        Self { sandbox, slot }
    }

    /// A folder with the sandbox's disks. For one at rest these are links, which take no room, so ask
    /// [`Claim::replacement`] once they have been read.
    pub async fn open(&self) -> Result<ScratchFolder, Error> {
        if let Some(copy) = self.replacement().await? {
            return Ok(copy);
        }
        let links = self.sandbox.shared.scratch.folder()?;
        let destination = Destination {
            folder: links.to_path_buf(),
            ram: false,
        };
        let lent = self
            .sandbox
            .ask_with(Request::Lend, Some(destination))
            .await;
        if lent.is_err() && *self.sandbox.doomed.borrow() {
            // This returns once the delete has left its disk to us.
            let _ = self.sandbox.ask(Request::Delete).await;
        }
        match self.replacement().await? {
            Some(copy) => Ok(copy),
            None => lent.map(|_| links),
        }
    }

    /// The copy that the sandbox has made since, if it has. Its links may then have changed while they were read.
    pub async fn replacement(&self) -> Result<Option<ScratchFolder>, Error> {
        self.slot.lock().await.take().transpose()
    }
}

impl Sandbox {
    pub(crate) fn take_claim(&self) -> Option<Arc<Slot>> {
        std::mem::take(&mut *self.claim.lock().unwrap_or_else(PoisonError::into_inner)).upgrade()
    }

    /// Call it before the guest sees its memory, which may have changed since a backup's instant.
    pub(crate) async fn settle_claim(&self) {
        let is_claimed =
            Weak::strong_count(&self.claim.lock().unwrap_or_else(PoisonError::into_inner)) > 0;
        if is_claimed {
            let _ = self.ask(Request::Use).await; // A failure is the backup's.
        }
    }
}

/// While it exists, the gate is closed.
pub struct Standstill(Arc<Shared>);

impl Drop for Standstill {
    fn drop(&mut self) {
        self.0.gate.send_replace(Gate::Open);
    }
}

impl Shared {
    /// The sandboxes whose disks must agree with other records.
    async fn tied_sandboxes(&self) -> Result<Vec<Arc<Sandbox>>, Error> {
        let with_chats: HashSet<_> = self
            .store
            .sandboxes_with_chats()
            .await?
            .into_iter()
            .collect();
        let mut tied = self.everyone();
        tied.retain(|sandbox| sandbox.spec.memory.is_some() || with_chats.contains(&sandbox.id));
        tied.retain(|sandbox| !sandbox.spec.throwaway && !sandbox.spec.spare);
        Ok(tied)
    }
}

impl Sandboxes {
    /// Waits for the steps that are under way in the sandboxes that a backup must stop, and holds nobody up.
    pub async fn wait_for_steps(&self) -> Result<(), Error> {
        let tied = self.shared.tied_sandboxes().await?;
        futures_util::future::join_all(tied.iter().map(|sandbox| sandbox.ask(Request::Wait))).await;
        Ok(())
    }

    /// Returns once no turn can make progress in any sandbox. That may take as long as a boot, and everyone waits
    /// meanwhile, so give it a time limit. For one caller at a time.
    pub async fn stand_still(&self) -> Result<Standstill, Error> {
        let shared = &self.shared;
        shared.gate.send_replace(Gate::Closed);
        let standstill = Standstill(shared.clone());

        let tied = shared.tied_sandboxes().await?;
        let working: HashSet<_> = shared
            .store
            .sandboxes_with_work()
            .await?
            .into_iter()
            .collect();
        let wanted = tied
            .iter()
            .map(|sandbox| (sandbox.id.clone(), working.contains(&sandbox.id)))
            .collect();
        shared.gate.send_replace(Gate::Holding(Arc::new(wanted)));
        for sandbox in tied {
            let mut stillness = sandbox.stillness.subscribe();
            tokio::select! {
                biased;
                () = sandbox.deleted() => {}
                () = sandbox.stalled() => return Err(Error::Stalled),
                Ok(told) = stillness.wait_for(Option::is_some) => told.clone().unwrap_or(Ok(()))?,
            }
        }
        Ok(standstill)
    }
}

impl Standstill {
    /// Call it after the snapshot of the database. Returns the claims by the sandboxes' ids, and lets everyone go on.
    pub async fn claim_disks(self) -> Result<HashMap<SandboxId, Claim>, Error> {
        // One that has got its first chat since the gate closed has begun no turn, since that takes a step.
        let tied = self.0.tied_sandboxes().await?;
        Ok(tied
            .into_iter()
            .map(|sandbox| (sandbox.id.clone(), Claim::new(sandbox)))
            .collect())
    }
}
