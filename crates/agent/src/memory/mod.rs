//! Connects memories to sandboxes and chats.
//!
//! A sandbox has a git clone of its memory in `/memory`, which `clones` keeps in step. Work that
//! cannot be saved from there is copied out by `rescue`. `journal` writes ended turns into the
//! memory, after `batch` has read them from the chat's log.

mod batch;
mod clones;
mod environment;
mod error;
mod journal;
mod rescue;
mod summaries;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_base::{KeyedGuard, KeyedLock, SandboxId, UserId};
use dormouse_chat::Chat;
use dormouse_memory::{Memories, Memory, MemoryKey};
use dormouse_sandbox::{HookError, Lease, MemoryGrant, MemorySync, Spec};
use dormouse_secrets::Secrets;
use dormouse_store::{Store, Table};
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::clones::ARRIVAL_TIMEOUT;
use self::clones::{CloneState, SyncReason};
pub use self::environment::plain_endpoint;
pub(crate) use self::error::MemorySyncError;
pub use self::summaries::ModelSummariser;
use crate::error::Error;

/// Something that a user's devices are to be told about work that could not be saved.
pub struct Notice {
    pub owner: UserId,
    pub text: String,
}

/// Whether a sandbox or a snapshot with this spec has been given `memory`.
pub(crate) fn has_memory(spec: &Spec, memory: &Memory) -> bool {
    spec.memory
        .as_ref()
        .is_some_and(|grant| grant.id == memory.id)
}

/// The server's memories, with what is known of their clones in sandboxes.
pub struct AgentMemory {
    pub(crate) memories: Arc<Memories>,
    store: Store,
    secrets: Secrets,
    /// For each sandbox: what its clone had at the last sync, or why that failed.
    clones: Mutex<HashMap<SandboxId, Result<CloneState, MemorySyncError>>>,
    locks: KeyedLock,
    notices: Mutex<Vec<Notice>>,
    has_notices: Notify,
}

impl AgentMemory {
    pub fn new(memories: Arc<Memories>, store: Store) -> Self {
        Self {
            memories,
            secrets: Secrets::new(store.clone()),
            store,
            clones: Mutex::default(),
            locks: KeyedLock::default(),
            notices: Mutex::default(),
            has_notices: Notify::new(),
        }
    }

    /// Serializes the work on the sandbox, chat, memory or kept disk with this id.
    pub(crate) async fn lock(&self, id: &str) -> KeyedGuard {
        self.locks.lock(id).await
    }

    fn memory_of(&self, lease: &Lease) -> Option<Arc<Memory>> {
        let grant = lease.sandbox.spec.memory.as_ref()?;
        self.memories.by_id(&grant.id)
    }

    fn memory_of_chat(&self, chat: &Chat) -> Option<Arc<Memory>> {
        self.memories.by_id(chat.spec.memory.as_ref()?)
    }

    /// Gives a new sandbox the memory of its owner, or of its end user if it has one.
    pub async fn attach(
        &self,
        owner: &UserId,
        credentials: bool,
        spec: &mut Spec,
    ) -> Result<(), Error> {
        let key = MemoryKey {
            owner: owner.clone(),
            owner_name: self.store.user(owner).await?.name,
            end_user: spec.end_user(),
        };
        if spec.memory.as_ref().is_some_and(|had| had.id != key.id()) {
            return Err(Error::Invalid(
                "that snapshot holds someone else's memory".into(),
            ));
        }
        let memory = self.memories.get(&key).await?;
        if credentials {
            memory.credentials().await?;
            spec.env
                .extend(environment::variables(&memory, self.memories.storage()));
        }
        let id = memory.id.clone();
        spec.memory = Some(MemoryGrant { id, credentials });
        Ok(())
    }

    /// The time zone of the chat's owner or end user, as their memory has it, or else the host's.
    pub fn zone(&self, chat: &Chat) -> TimeZone {
        match self.memory_of_chat(chat) {
            Some(memory) => memory.zone(),
            None => TimeZone::system(),
        }
    }

    /// The text that goes before a message. It wakes nothing.
    ///
    /// At the start of a session that is the whole briefing, and later only what needs attention.
    pub(crate) async fn briefing(&self, chat: &Chat, message: &str, is_start: bool) -> String {
        let Some(memory) = self.memory_of_chat(chat) else {
            return String::new();
        };
        let mut text = String::new();
        if is_start {
            text = match memory.briefing(message).await {
                Ok(briefing) => briefing,
                Err(error) => {
                    format!("Your memory is in /memory, and cannot be searched: {error}\n\n")
                }
            };
        }

        let last_sync = chat
            .sandbox
            .as_ref()
            .and_then(|sandbox| self.last_sync(sandbox));
        let mut conflicts: BTreeSet<_> = memory.conflicts().await.into_iter().flatten().collect();
        if let Some(Ok(synced)) = &last_sync {
            conflicts.extend(synced.conflicts.iter().cloned());
        }
        if !conflicts.is_empty() {
            text += &format!(
                "Two changes have met at these paths in /memory, and both are kept; \
                 settle each and commit it: {conflicts:?}\n\n"
            );
        }
        if let Some(Err(reason)) = last_sync {
            text += &format!(
                "Your changes to /memory cannot be saved until you mend this: {reason}\n\n"
            );
        }
        text
    }

    /// Writes the chat's ended turns into its memory. What fails is tried again at the next call.
    pub(crate) async fn record(&self, chat: &Chat) {
        if let Some(memory) = self.memory_of_chat(chat)
            && let Err(error) = self.write_journal(chat, &memory).await
        {
            let error = error.chain();
            tracing::warn!(chat = %chat.id, error, "chat is not all in its memory yet");
        }
    }

    /// Saves the summary that a long chat is about to be shortened to, and returns its path.
    pub(crate) async fn keep_summary(&self, chat: &Chat, summary: &str) -> Result<String, Error> {
        let Some(memory) = self.memory_of_chat(chat) else {
            return Err(Error::Missing("its memory has been erased".into()));
        };
        self.write_summary(chat, &memory, summary).await
    }

    /// Drops the record of how far a deleted chat had been written into its memory.
    pub(crate) async fn close(&self, chat: &Chat) {
        if chat.spec.memory.is_some() {
            // The record is only a number, so one that is left does no harm.
            let _ = self
                .store
                .remove(Table::Journals, &chat.owner, &chat.id)
                .await;
        }
    }

    fn queue_notice(&self, owner: &UserId, text: String) {
        let owner = owner.clone();
        self.notices.lock().push(Notice { owner, text });
        self.has_notices.notify_one();
    }

    /// Takes the notices that are due.
    pub fn take_notices(&self) -> Vec<Notice> {
        std::mem::take(&mut self.notices.lock())
    }

    /// Returns once a notice has been queued since the last call.
    pub async fn notice_queued(&self) {
        self.has_notices.notified().await;
    }
}

#[async_trait]
impl MemorySync for AgentMemory {
    async fn arrive(&self, lease: &Lease, is_saved: bool) -> Result<(), HookError> {
        if let Some(memory) = self.memory_of(lease) {
            memory.drop_credentials();
        }
        if is_saved {
            self.refresh(lease).await?;
        } else {
            self.sync(lease, SyncReason::Arriving).await?;
        }
        Ok(())
    }

    async fn save(&self, lease: &Lease) -> Result<bool, HookError> {
        Ok(self.save_before_stopping(lease).await?)
    }

    async fn save_or_keep(&self, lease: &Lease) -> Result<Option<String>, HookError> {
        Ok(self.save_or_keep_as(lease, &lease.sandbox.id).await?)
    }

    fn disk_is_kept(&self, owner: &UserId, notice: String) {
        self.queue_notice(owner, notice);
    }
}
