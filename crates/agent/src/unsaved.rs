//! Recovers unsaved memory from the disks of deleted sandboxes.
//!
//! If a sandbox's clone could be neither saved nor copied out, its disk is kept as a snapshot. That
//! snapshot is booted later in order to try again, and is then deleted.

use dormouse_base::{MemoryId, SandboxId};
use dormouse_memory::Memory;
use dormouse_sandbox::{KEPT_DISK_LABEL, Policy, Snapshot, Spec};

use crate::context::Context;
use crate::error::{Error, Result};

/// The snapshots that hold unsaved work for this memory.
pub async fn kept_disks(context: &Context, memory: &Memory) -> Result<Vec<Snapshot>> {
    let mut snapshots = context.sandboxes.snapshots(&memory.owner).await?;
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
pub async fn recover_disk(context: &Context, disk: &Snapshot) -> Result<()> {
    let _alone = context.memory.lock(&disk.id).await;
    if context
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
    let sandbox = context.sandboxes.create_from(disk, None, spec).await?;
    let saved = match sandbox.wake().await {
        Ok(lease) => {
            context
                .memory
                .save_or_keep_as(&lease, &disk.spec.sandbox)
                .await
        }
        Err(error) => Err(error.to_string()),
    };
    sandbox.discard().await?;
    saved.map_err(|why| Error::Conflict(format!("the disk cannot be read: {why}")))?;
    Ok(context.sandboxes.delete_snapshot(disk).await?)
}

/// A disk that cannot be recovered now stays as it is.
pub(crate) async fn recover_disks_of(context: &Context, memory: &Memory) -> Result<()> {
    for disk in kept_disks(context, memory).await? {
        if let Err(error) = recover_disk(context, &disk).await {
            tracing::warn!(snapshot = %disk.id, reason = error.chain(), "unsaved memory stays on a kept disk");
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
    disks.iter().any(|disk| disk.spec.sandbox == *sandbox)
        || copies.iter().any(|work| work.sandbox == *sandbox)
}
