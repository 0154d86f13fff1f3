//! Keeps the work in a clone that cannot be saved, and tells its owner.
//!
//! If the guest answers, the new files are copied to the host. If it does not, the sandbox's disk outlives it as a
//! snapshot, which is booted later for the same purpose and then deleted.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use dormouse_link::message::{FailureKind, Transfer};
use dormouse_memory::{Memory, Unsaved};
use dormouse_sandbox::{Download, Lease};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{AgentMemory, clones};

use crate::error::Result;

const CLONE: &str = "/memory";
const COPY_PATIENCE: Duration = Duration::from_secs(600);
const ON_OTHER_BRANCHES: &str = "it was on another branch or in a stash";

async fn next_chunk(mut download: Download) -> io::Result<Option<(Bytes, Download)>> {
    let chunk = download.next().await.map_err(io::Error::other)?;
    Ok(chunk.map(|chunk| (Bytes::from(chunk), download)))
}

/// Copies the clone out through the guest's init, so it needs no git and no other program of the template's.
async fn copy_out(
    lease: &Lease,
    memory: &Memory,
    origin: &str,
    reason: &str,
) -> Result<Option<Unsaved>> {
    match lease.guest.list("root", CLONE.into(), 1).await {
        Err(dormouse_sandbox::Error::Guest(failure)) if failure.kind == FailureKind::NotFound => {
            return Ok(None);
        }
        _ => {} // Any other trouble shows in the copy.
    }
    let transfer = Transfer {
        path: CLONE.as_bytes().to_vec().into(),
        user: "root".into(),
        archive: true,
        ..Transfer::default()
    };
    let chunks = Box::pin(futures_util::stream::try_unfold(
        lease.guest.download(transfer).await?,
        next_chunk,
    ));
    let archive = SyncIoBridge::new(StreamReader::new(chunks));
    Ok(memory.keep_unsaved(origin, reason, archive).await?)
}

impl AgentMemory {
    /// Saves the clone. Returns why it has work that the memory has not taken, if it has.
    async fn save_all(&self, lease: &Lease) -> Option<String> {
        match self.save_before_stopping(lease).await {
            Ok(true) => None,
            Ok(false) => Some(ON_OTHER_BRANCHES.into()),
            Err(why) => Some(why),
        }
    }

    /// Keeps the clone's new files in the name of the sandbox `origin`. Returns what the owner is told, if it had any.
    async fn keep(
        &self,
        lease: &Lease,
        origin: &str,
        reason: &str,
    ) -> Result<Option<String>, String> {
        let Some(memory) = self.memory_of(lease) else {
            return Ok(None);
        };
        let Ok(copied) =
            tokio::time::timeout(COPY_PATIENCE, copy_out(lease, &memory, origin, reason)).await
        else {
            return Err(format!(
                "copying it out took over {} s",
                COPY_PATIENCE.as_secs()
            ));
        };
        let Some(work) = copied.map_err(|error| error.chain())? else {
            return Ok(None);
        };
        self.queue_notice(&memory.owner.as_str().into(), work.notice());
        Ok(Some(work.notice()))
    }

    pub(crate) async fn save_or_keep_as(
        &self,
        lease: &Lease,
        origin: &str,
    ) -> Result<Option<String>, String> {
        match self.save_all(lease).await {
            Some(reason) => self.keep(lease, origin, &reason).await,
            None => Ok(None),
        }
    }

    /// Leaves nothing in the clone that the host has not. One that cannot be saved is kept, and then made anew.
    pub(crate) async fn hand_over(&self, lease: &Lease) -> Result<(), String> {
        let Some(reason) = self.save_all(lease).await else {
            return Ok(());
        };
        clones::mark_time(lease).await?;
        self.keep(lease, &lease.sandbox.id, &reason).await?;
        clones::empty(lease).await?;
        let _ = self.sync(lease, clones::ARRIVING).await; // The next wake or turn tries again, and says why it failed.
        Ok(())
    }
}
