//! Keeps the work in a clone that cannot be saved, and tells its owner.
//!
//! If the guest answers, the new files are copied to the host. If it does not, the sandbox's disk
//! outlives it as a snapshot, which the crate's `unsaved` module boots later in order to try again.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use dormouse_base::SandboxId;
use dormouse_link::message::{FailureKind, Transfer};
use dormouse_memory::{Memory, Unsaved};
use dormouse_sandbox::{Download, Error as SandboxError, Lease};
use futures_util::stream;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::AgentMemory;
use super::clones::{self, SyncReason};
use super::error::MemorySyncError;
use crate::error::Result;

const CLONE_PATH: &str = "/memory";
const COPY_TIMEOUT: Duration = Duration::from_secs(600);

impl AgentMemory {
    /// Saves the clone, or else keeps its new files in the name of the sandbox `origin`.
    ///
    /// Returns what the owner has been told, if any files were kept.
    pub(crate) async fn save_or_keep_as(
        &self,
        lease: &Lease,
        origin: &SandboxId,
    ) -> Result<Option<String>, MemorySyncError> {
        match self.save_everything(lease).await {
            Ok(()) => Ok(None),
            Err(reason) => self.keep(lease, origin, &reason).await,
        }
    }

    /// Leaves nothing in the clone that the host does not have.
    ///
    /// If the clone cannot be saved, its new files are kept and it is made anew.
    pub(crate) async fn hand_over(&self, lease: &Lease) -> Result<(), MemorySyncError> {
        let Err(reason) = self.save_everything(lease).await else {
            return Ok(());
        };
        clones::mark_time(lease).await?;
        self.keep(lease, &lease.sandbox.id, &reason).await?;
        clones::empty(lease).await?;
        // If this fails, the next wake or turn tries again and reports why.
        let _ = self.sync(lease, SyncReason::Arriving).await;
        Ok(())
    }

    /// Saves the clone, and fails if it still has work that the memory has not taken.
    async fn save_everything(&self, lease: &Lease) -> Result<(), MemorySyncError> {
        let is_all_saved = self.save_before_stopping(lease).await?;
        if !is_all_saved {
            return Err(MemorySyncError::WorkSetAside);
        }
        Ok(())
    }

    /// Copies the clone's new files to the host. Returns what the owner is told, if there are any.
    async fn keep(
        &self,
        lease: &Lease,
        origin: &SandboxId,
        reason: &MemorySyncError,
    ) -> Result<Option<String>, MemorySyncError> {
        let Some(memory) = self.memory_of(lease) else {
            return Ok(None);
        };
        let reason = reason.to_string();
        let copying = copy_out(lease, &memory, origin, &reason);
        let Ok(copied) = tokio::time::timeout(COPY_TIMEOUT, copying).await else {
            let seconds = COPY_TIMEOUT.as_secs();
            return Err(MemorySyncError::CopyOutTimeout { seconds });
        };
        let Some(unsaved) = copied.map_err(|error| MemorySyncError::CopyOut(error.chain()))? else {
            return Ok(None);
        };

        tracing::info!(sandbox = %origin, memory = %memory.id, "unsaved memory kept on the host");
        let notice = unsaved.notice();
        self.queue_notice(&memory.owner, notice.clone());
        Ok(Some(notice))
    }
}

/// Copies the clone out through the guest's init, which needs no program of the template's.
async fn copy_out(
    lease: &Lease,
    memory: &Memory,
    origin: &SandboxId,
    reason: &str,
) -> Result<Option<Unsaved>> {
    if is_clone_missing(lease).await {
        return Ok(None);
    }
    let transfer = Transfer {
        path: CLONE_PATH.as_bytes().to_vec().into(),
        user: "root".into(),
        archive: true,
        ..Transfer::default()
    };
    let download = lease.guest.download(transfer).await?;
    let chunks = Box::pin(stream::try_unfold(download, next_chunk));
    let archive = SyncIoBridge::new(StreamReader::new(chunks));
    Ok(memory.keep_unsaved(origin, reason, archive).await?)
}

async fn is_clone_missing(lease: &Lease) -> bool {
    match lease.guest.list("root", CLONE_PATH.into(), 1).await {
        Err(SandboxError::Guest(failure)) => failure.kind == FailureKind::NotFound,
        // Any other error will show when the clone is copied.
        _ => false,
    }
}

async fn next_chunk(mut download: Download) -> io::Result<Option<(Bytes, Download)>> {
    let chunk = download.next().await.map_err(io::Error::other)?;
    Ok(chunk.map(|chunk| (Bytes::from(chunk), download)))
}
