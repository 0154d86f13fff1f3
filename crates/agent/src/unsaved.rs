//! Recovers unsaved memory from the disks of deleted sandboxes.
//!
//! If a sandbox's clone could be neither saved nor copied out, its disk is kept as a snapshot. That
//! snapshot is booted later in order to try again, and is then deleted.

use std::sync::Arc;

use dormouse_base::{MemoryId, SandboxId};
use dormouse_memory::Memory;
use dormouse_sandbox::{KEPT_DISK_LABEL, Policy, Sandbox, Snapshot, Spec};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::memory::{MemorySyncError, has_memory};

/// The snapshots that hold unsaved work for this memory.
pub async fn kept_disks(context: &Context, memory: &Memory) -> Result<Vec<Snapshot>> {
    let mut snapshots = context.sandboxes.snapshots(&memory.owner).await?;
    snapshots.retain(|snapshot| {
        let spec = &snapshot.spec.spec;
        spec.labels.contains_key(KEPT_DISK_LABEL) && has_memory(spec, memory)
    });
    Ok(snapshots)
}

/// Boots a kept disk with no network and no secrets, saves or keeps its work, and deletes it.
pub async fn recover_disk(context: &Context, disk: &Snapshot) -> Result<()> {
    let sandboxes = &context.sandboxes;
    let _lock = context.memory.lock(&disk.id).await;
    // Another task may have recovered the disk while this one waited for the lock.
    let current = sandboxes.find_snapshot(&disk.owner, &disk.id).await?;
    if current.is_none() {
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
    let sandbox = sandboxes.create_from(disk, None, spec).await?;
    let rescued = rescue_work(context, &sandbox, &disk.spec.sandbox).await;
    sandbox.discard().await?;
    if let Err(reason) = rescued {
        return Err(Error::Conflict(format!(
            "the disk cannot be read: {reason}"
        )));
    }

    sandboxes.delete_snapshot(disk).await?;
    tracing::info!(snapshot = %disk.id, "kept disk recovered");
    Ok(())
}

/// Boots `sandbox`, and saves or keeps its clone in the name of the deleted sandbox `origin`.
async fn rescue_work(
    context: &Context,
    sandbox: &Arc<Sandbox>,
    origin: &SandboxId,
) -> Result<(), MemorySyncError> {
    let lease = sandbox.wake().await?;
    context.memory.save_or_keep_as(&lease, origin).await?;
    Ok(())
}

/// Tries to recover each of a memory's kept disks. One that cannot be recovered stays as it is.
pub(crate) async fn recover_disks_of(context: &Context, memory: &Memory) -> Result<()> {
    for disk in kept_disks(context, memory).await? {
        if let Err(error) = recover_disk(context, &disk).await {
            let error = error.chain();
            tracing::warn!(snapshot = %disk.id, error, "unsaved memory stays on a kept disk");
        }
    }
    Ok(())
}

/// Tries to recover every kept disk.
pub async fn recover_all(context: &Context) {
    for memory in context.memory.memories.all() {
        if let Err(error) = recover_disks_of(context, &memory).await {
            tracing::warn!(memory = %memory.id, error = error.chain(), "cannot list kept disks");
        }
    }
}

/// Whether a sandbox that has been deleted has left unsaved work in this memory.
pub async fn is_left_by(context: &Context, sandbox: &SandboxId, memory: &MemoryId) -> bool {
    let Some(memory) = context.memory.memories.by_id(memory) else {
        return false;
    };
    let disks = kept_disks(context, &memory).await.unwrap_or_default();
    let copies = memory.unsaved().unwrap_or_default();
    let has_disk = disks.iter().any(|disk| disk.spec.sandbox == *sandbox);
    let has_copy = copies.iter().any(|work| work.sandbox == *sandbox);
    has_disk || has_copy
}
