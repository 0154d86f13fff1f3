//! Every memory of a server: opening, finding, creating and erasing them.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_base::{EndUserId, MemoryId, UserId};
use dormouse_store::{Store, Table};
use parking_lot::Mutex;

use crate::error::Result;
use crate::memory::{Memory, Record, mirror_prefix};
use crate::settings::Settings;
use crate::storage::Storage;

/// About what an empty repository takes.
const NEW_MEMORY_BYTES: u64 = 64 << 10;

/// Names a memory: a user's own, or that of one of their end users.
#[derive(Debug, Clone)]
pub struct MemoryKey {
    pub owner: UserId,
    pub owner_name: String,
    pub end_user: Option<EndUserId>,
}

impl MemoryKey {
    /// The memory's id. It is a hash of the names, so that an empty home finds the mirror again.
    /// Its length is fixed, since git-remote-s3 lists a prefix with no slash at its end.
    pub fn id(&self) -> MemoryId {
        let names = serde_json::json!([self.owner_name, self.end_user]).to_string();
        let hash = blake3::hash(names.as_bytes()).to_hex();
        MemoryId::from(&hash[..32])
    }
}

pub struct Memories {
    store: Store,
    pub(crate) settings: Arc<Settings>,
    by_id: Mutex<HashMap<MemoryId, Arc<Memory>>>,
}

impl Memories {
    /// Opens the memories that the database lists.
    pub async fn open(store: Store, settings: Settings) -> Result<Self> {
        let memories = Self {
            store,
            settings: Arc::new(settings),
            by_id: Mutex::default(),
        };
        let store = &memories.store;
        for user in store.users().await? {
            for row in store.list::<Record>(Table::Memories, &user.id).await? {
                let id = MemoryId::from(row.name);
                let memory = memories.get_or_insert(&id, &user.id, row.spec);
                memory.repository.remove_staging_folders();
                memory.compact_soon();
            }
        }
        Ok(memories)
    }

    fn get_or_insert(&self, id: &MemoryId, owner: &UserId, record: Record) -> Arc<Memory> {
        let mut by_id = self.by_id.lock();
        let memory = by_id.entry(id.clone()).or_insert_with(|| {
            let settings = self.settings.clone();
            Arc::new(Memory::new(id, owner, record, settings, self.store.clone()))
        });
        Arc::clone(memory)
    }

    pub fn storage(&self) -> &Storage {
        &self.settings.storage
    }

    /// The memory with this id, once it has its first commit.
    pub fn by_id(&self, id: &MemoryId) -> Option<Arc<Memory>> {
        let memory = self.by_id.lock().get(id).cloned();
        memory.filter(|memory| memory.has_commits())
    }

    /// Every memory, including those that have no commit yet.
    pub fn all(&self) -> Vec<Arc<Memory>> {
        self.by_id.lock().values().cloned().collect()
    }

    /// Returns the memory, and creates it if this is its first use.
    pub async fn get(&self, key: &MemoryKey) -> Result<Arc<Memory>> {
        let id = key.id();
        if let Some(memory) = self.by_id(&id) {
            memory.wait_until_initialised().await;
            return Ok(memory);
        }

        let allowance = &self.settings.allowance;
        let _reservation = allowance.reserve(&key.owner, NEW_MEMORY_BYTES).await?;
        let record = Record::new(key.end_user.clone());
        let inserted = self
            .store
            .insert(Table::Memories, &key.owner, &id, &record)
            .await;
        match inserted {
            Ok(()) | Err(dormouse_store::Error::Taken) => {}
            Err(error) => return Err(error.into()),
        }

        let memory = self.get_or_insert(&id, &key.owner, record);
        let subject = key.end_user.as_deref().unwrap_or(&key.owner_name);
        memory.initialise(subject).await?;
        Ok(memory)
    }

    /// Returns the memory if it exists, on this server or as a mirror in the storage.
    pub async fn find(&self, key: &MemoryKey) -> Result<Option<Arc<Memory>>> {
        let id = key.id();
        if self.by_id(&id).is_none() {
            let mirror = self.storage().list(&mirror_prefix(&id)).await?;
            if mirror.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some(self.get(key).await?))
    }

    /// Removes a memory from this server and from the storage. If that fails it can be tried again.
    pub async fn erase(&self, key: &MemoryKey) -> Result<()> {
        let id = key.id();
        let memory = self.get_or_insert(&id, &key.owner, Record::new(key.end_user.clone()));
        // The memory leaves the map before its lock is released, so a retry gets a new one.
        let _storage = memory.erase().await?;
        self.by_id.lock().remove(&id);
        Ok(())
    }
}
