//! Keeps the work in a clone that cannot be saved, and tells its owner.
//!
//! If the guest answers, the new files are copied to the host. If it does not, the sandbox's disk outlives it as a
//! snapshot, which is booted later for the same purpose and then deleted.

use std::io;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};
use bytes::Bytes;
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_link::message::{FailureKind, Transfer};
use dormouse_memory::{Memory, Unsaved};
use dormouse_sandbox::{Download, KEPT_DISK_LABEL, Lease, Policy, Snapshot, Spec};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Clerk, clones};
use crate::App;
use crate::error::{Error, Result};

const CLONE: &str = "/memory";
const COPY_PATIENCE: Duration = Duration::from_secs(600);
/// How long a disk that could not be booted waits for the next try.
const RETRY: Duration = Duration::from_secs(3600);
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

impl Clerk {
    /// Queues a push to the owner's devices.
    pub(super) fn tell(&self, owner: &str, text: String) {
        self.untold
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((owner.to_owned(), text));
        self.has_untold.notify_one();
    }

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
        let Some(work) = copied.map_err(|error| error.message)? else {
            return Ok(None);
        };
        self.tell(&memory.owner, work.notice());
        Ok(Some(work.notice()))
    }

    pub(super) async fn save_or_keep_as(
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
    pub(super) async fn hand_over(&self, lease: &Lease) -> Result<(), String> {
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

/// The snapshots that hold unsaved work for this memory.
pub async fn kept_disks(app: &App, memory: &Memory) -> Result<Vec<Snapshot>> {
    let mut snapshots = app.sandboxes.snapshots(&memory.owner).await?;
    snapshots.retain(|snapshot| {
        let spec = &snapshot.spec.spec;
        spec.labels.contains_key(KEPT_DISK_LABEL)
            && spec
                .memory
                .as_ref()
                .is_some_and(|grant| grant.id == memory.id)
    });
    Ok(snapshots)
}

/// Boots a kept disk with no network and no secrets, saves or keeps its work, and deletes it.
pub async fn recover_disk(app: &App, disk: &Snapshot) -> Result<()> {
    let _alone = app.clerk.turns.take(disk.id.clone()).await;
    if app
        .sandboxes
        .find_snapshot(&disk.owner, &disk.id)
        .await?
        .is_none()
    {
        return Ok(());
    }
    let spec = Spec {
        throwaway: true,
        public: false,
        policy: Policy::default(),
        secrets: Vec::new(),
        forge: None,
        labels: Default::default(),
        ..disk.spec.spec.clone()
    };
    let sandbox = app.sandboxes.create_from(disk, None, spec).await?;
    let saved = match sandbox.wake().await {
        Ok(lease) => app.clerk.save_or_keep_as(&lease, &disk.spec.sandbox).await,
        Err(error) => Err(error.to_string()),
    };
    sandbox.discard().await?;
    saved.map_err(|why| {
        Error::new(
            axum::http::StatusCode::CONFLICT,
            format!("the disk cannot be read: {why}"),
        )
    })?;
    Ok(app.sandboxes.delete_snapshot(disk).await?)
}

/// A disk that cannot be recovered now stays as it is.
pub(super) async fn recover_disks_of(app: &App, memory: &Memory) -> Result<()> {
    for disk in kept_disks(app, memory).await? {
        if let Err(error) = recover_disk(app, &disk).await {
            tracing::warn!(snapshot = %disk.id, reason = %error.message, "unsaved memory stays on a kept disk");
        }
    }
    Ok(())
}

/// Runs for as long as the server does: tells owners of work that has been kept, and recovers kept disks.
pub async fn tend_unsaved(app: App) {
    loop {
        let untold = std::mem::take(
            &mut *app
                .clerk
                .untold
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        );
        for (owner, text) in untold {
            tokio::spawn(crate::devices::send_notice(app.clone(), owner, text));
        }
        let memories: Vec<Arc<Memory>> = app.memories.all();
        for memory in memories {
            if let Err(error) = recover_disks_of(&app, &memory).await {
                tracing::warn!(memory = %memory.id, reason = %error.message, "cannot list kept disks");
            }
        }
        let _ = tokio::time::timeout(RETRY, app.clerk.has_untold.notified()).await;
    }
}

/// The headers of the answer to a delete. They say so if the sandbox has left unsaved work in the memory with this id.
pub async fn unsaved_notice(app: &App, sandbox: &str, memory: Option<&str>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let Some(memory) = memory.and_then(|id| app.memories.by_id(id)) else {
        return headers;
    };
    let disks = kept_disks(app, &memory).await.unwrap_or_default();
    let has_disk = disks.iter().any(|disk| disk.spec.sandbox == sandbox);
    let has_files = memory
        .unsaved()
        .unwrap_or_default()
        .iter()
        .any(|work| work.sandbox == sandbox);
    if has_disk || has_files {
        let text =
            "work in its /memory could not be saved, and is kept among the memory's unsaved work";
        headers.insert(NOTICE_HEADER, HeaderValue::from_static(text));
    }
    headers
}
