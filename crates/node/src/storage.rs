//! Counts all that the server stores for a user against their disk quota and the host's reserve.

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use dormouse_base::{UserId, error_chain};
use dormouse_memory::{Allowance, Error as MemoryError, Reservation};
use dormouse_sandbox::{Error as SandboxError, Meter, StoredUsage};

use crate::{Node, Result};

/// Tells the sandboxes' ledger what a user stores outside their sandboxes, and reserves room in
/// that ledger for writes to their memories.
///
/// Sandboxes and memories need the meter before the node exists. Until it is attached to the node,
/// it measures nothing and allows everything.
#[derive(Default)]
pub struct StorageMeter {
    node: OnceLock<Weak<Node>>,
}

impl StorageMeter {
    pub fn attach(&self, node: &Arc<Node>) {
        self.node.get_or_init(|| Arc::downgrade(node));
    }

    fn node(&self) -> Option<Arc<Node>> {
        self.node.get()?.upgrade()
    }
}

#[async_trait]
impl Meter for StorageMeter {
    async fn measure(&self, owner: &UserId) -> Result<StoredUsage, SandboxError> {
        let Some(node) = self.node() else {
            return Ok(StoredUsage::default());
        };
        let stored = measure(&node, owner).await;
        stored.map_err(|error| SandboxError::Host(error_chain(&error)))
    }
}

#[async_trait]
impl Allowance for StorageMeter {
    async fn reserve(&self, owner: &UserId, bytes: u64) -> Result<Reservation, MemoryError> {
        let Some(node) = self.node() else {
            return Ok(Box::new(()));
        };
        match node.sandboxes.reserve_storage(owner, bytes).await {
            Ok(room) => Ok(Box::new(room)),
            Err(SandboxError::Quota(reason)) => Err(MemoryError::OverQuota(reason)),
            Err(error @ SandboxError::DiskFull) => Err(MemoryError::DiskFull(error.to_string())),
            Err(error) => Err(anyhow::Error::from(error).into()),
        }
    }
}

async fn measure(node: &Node, owner: &UserId) -> Result<StoredUsage> {
    let template_sizes = node.library.disks_of(owner).await?;
    let templates: u64 = template_sizes.values().sum();

    // The memories are measured on another thread while the rest is.
    let mut memories = node.memories.all();
    memories.retain(|memory| memory.owner == *owner);
    let measuring_memories = tokio::task::spawn_blocking(move || {
        let sizes = memories.iter().map(|memory| memory.bytes_on_host());
        sizes.sum::<u64>()
    });

    let rows = node.store.bytes_of(owner).await?;
    let chats = node.store.chat_ids(owner).await?;
    let chat_files = node.agent.files.space_used(&chats).await?;
    let skills = node.library.bytes_of_skills(owner).await?;
    let memories = measuring_memories.await.unwrap_or_default();

    Ok(StoredUsage {
        bytes: rows + chat_files + skills + templates + memories,
        templates: template_sizes.into_keys().collect(),
    })
}
