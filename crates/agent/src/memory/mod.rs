//! Ties memories to sandboxes, chats and a model, none of which knows of the others.

mod clones;
mod forgetting;
mod guests;
mod journal;
mod records;
mod unsaved;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use dormouse_chat::{Chat, Recall};
use dormouse_gateway::{Gateway, Io};
use dormouse_memory::{Memories, Memory, Summariser, Whose};
use dormouse_model::Model;
use dormouse_sandbox::{Keeper, Lease, MemoryGrant, SecretSpec, Spec};
use dormouse_store::{Store, Table};
use jiff::tz::TimeZone;
use secrecy::ExposeSecret;
use tokio::sync::Notify;

pub use self::forgetting::{forget, preview};
pub use self::unsaved::{kept_disks, recover_disk, tend_unsaved, unsaved_notice};
use crate::config;
use crate::error::{Error, Result};
use crate::turns::Turns;

pub struct Clerk {
    memories: Arc<Memories>,
    store: Store,
    /// By sandbox: the commit that its clone has, or why it has not.
    clones: Mutex<HashMap<String, Result<clones::Synced, String>>>,
    /// By the id of a sandbox, a chat, a memory or a kept disk.
    turns: Turns,
    /// Notices of unsaved work that owners' devices are yet to get, each with the owner's id.
    untold: Mutex<Vec<(String, String)>>,
    has_untold: Notify,
}

impl Clerk {
    pub fn new(memories: Arc<Memories>, store: Store) -> Self {
        Self {
            memories,
            store,
            clones: Mutex::default(),
            turns: Turns::default(),
            untold: Mutex::default(),
            has_untold: Notify::new(),
        }
    }

    fn memory_of(&self, lease: &Lease) -> Option<Arc<Memory>> {
        self.memories.by_id(&lease.sandbox.spec.memory.as_ref()?.id)
    }

    fn memory_of_chat(&self, chat: &Chat) -> Option<Arc<Memory>> {
        self.memories.by_id(chat.spec.memory.as_ref()?)
    }

    /// Gives a new sandbox the memory of its owner, or of its end user.
    pub async fn attach(&self, owner: &str, credentials: bool, spec: &mut Spec) -> Result<()> {
        let whose = Whose {
            owner: owner.into(),
            owner_name: self.store.user(owner).await?.name,
            end_user: spec.end_user().map(Into::into),
        };
        if spec.memory.as_ref().is_some_and(|had| had.id != whose.id()) {
            return Err(Error::invalid("that snapshot holds someone else's memory"));
        }
        let memory = self.memories.get(&whose).await?;
        if credentials {
            memory.credentials().await?;
            spec.env
                .extend(guests::variables(&memory, self.memories.storage()));
        }
        spec.memory = Some(MemoryGrant {
            id: memory.id.clone(),
            credentials,
        });
        Ok(())
    }
}

#[async_trait]
impl Keeper for Clerk {
    async fn arrive(&self, lease: &Lease, is_saved: bool) -> Result<(), String> {
        self.memory_of(lease)
            .iter()
            .for_each(|memory| memory.drop_credentials());
        if is_saved {
            self.catch_up_with(lease).await
        } else {
            self.sync(lease, clones::ARRIVING).await
        }
    }

    async fn save(&self, lease: &Lease) -> Result<bool, String> {
        self.save_before_stopping(lease).await
    }

    async fn save_or_keep(&self, lease: &Lease) -> Result<Option<String>, String> {
        self.save_or_keep_as(lease, &lease.sandbox.id).await
    }

    fn disk_is_kept(&self, owner: &str, notice: String) {
        self.tell(owner, notice);
    }

    fn has_service(&self, grant: &MemoryGrant, host: &str) -> bool {
        host == guests::MEMORY || (host == guests::STORAGE && grant.credentials)
    }

    async fn serve(&self, grant: &MemoryGrant, host: &str, guest: Box<dyn Io>) {
        match self.memories.by_id(&grant.id) {
            Some(memory) if host == guests::MEMORY => {
                guests::serve(memory, grant.credentials, guest).await
            }
            Some(_) => drop(guests::carry_to_storage(self.memories.storage(), guest).await),
            None => {}
        }
    }
}

#[async_trait]
impl Recall for Clerk {
    async fn grant(&self, owner: &str, credentials: bool, spec: &mut Spec) -> Result<(), String> {
        self.attach(owner, credentials, spec)
            .await
            .map_err(|error| error.message)
    }

    async fn refresh(&self, lease: &Lease) -> Result<(), String> {
        self.catch_up_with(lease).await
    }

    fn zone(&self, chat: &Chat) -> TimeZone {
        self.memory_of_chat(chat)
            .map_or_else(TimeZone::system, |memory| memory.zone())
    }

    async fn keep_summary(&self, chat: &Chat, summary: &str) -> Result<String, String> {
        let memory = self
            .memory_of_chat(chat)
            .ok_or("its memory has been erased")?;
        self.write_summary(chat, &memory, summary)
            .await
            .map_err(|error| error.message)
    }

    async fn briefing(&self, chat: &Chat, message: &str, is_start: bool) -> String {
        let Some(memory) = self.memory_of_chat(chat) else {
            return String::new();
        };
        let mut told = match is_start {
            true => memory.briefing(message).await.unwrap_or_else(|error| {
                format!("Your memory is in /memory, and cannot be searched: {error}\n\n")
            }),
            false => String::new(),
        };
        let mut conflicts: BTreeSet<_> = memory.conflicts().await.into_iter().flatten().collect();
        conflicts.extend(
            self.state_of(&chat.sandbox)
                .into_iter()
                .flatten()
                .flat_map(|synced| synced.conflicts),
        );
        if !conflicts.is_empty() {
            told += &format!(
                "Two changes have met at these paths in /memory, and both are kept; settle each and commit it: {conflicts:?}\n\n"
            );
        }
        if let Some(Err(why)) = self.state_of(&chat.sandbox) {
            told +=
                &format!("Your changes to /memory cannot be saved until you mend this: {why}\n\n");
        }
        told
    }

    async fn save(&self, lease: &Lease) -> Result<(), String> {
        self.sync(lease, clones::AFTER_A_TURN).await
    }

    async fn record(&self, chat: &Chat) {
        if let Some(memory) = self.memory_of_chat(chat)
            && let Err(error) = self.write_up(chat, &memory).await
        {
            tracing::warn!(
                "chat {} is not all in its memory yet: {}",
                chat.id,
                error.message
            );
        }
    }

    async fn close(&self, chat: &Chat) {
        if chat.spec.memory.is_some() {
            let _ = self
                .store
                .remove(Table::Journals, &chat.owner, &chat.id)
                .await; // It is only a number.
        }
    }
}

pub struct Summaries {
    model: Model,
    secret: Option<String>,
    gateway: Arc<Gateway>,
    store: Store,
}

impl Summaries {
    pub fn by(
        model: Model,
        config: &config::Memory,
        gateway: &Arc<Gateway>,
        store: &Store,
    ) -> Arc<dyn Summariser> {
        Arc::new(Self {
            model,
            secret: config.model_secret.clone(),
            gateway: gateway.clone(),
            store: store.clone(),
        })
    }

    async fn key(&self, name: &str) -> Result<secrecy::SecretString> {
        let secrets = self
            .store
            .secrets::<SecretSpec>(&self.store.operator().await?.id)
            .await?;
        let missing = || {
            Error::invalid(format!(
                "the operator has no secret `{name}`, which memory.model_secret names"
            ))
        };
        Ok(self.store.unseal(
            secrets
                .iter()
                .find(|secret| secret.name == name)
                .ok_or_else(missing)?,
        )?)
    }
}

#[async_trait]
impl Summariser for Summaries {
    fn name(&self) -> &str {
        &self.model.name
    }

    async fn summarise(&self, instructions: &str, text: &str) -> Result<String, String> {
        let key = match &self.secret {
            Some(name) => Some(self.key(name).await.map_err(|error| error.message)?),
            None => None,
        };
        self.model
            .complete(
                &*self.gateway,
                key.as_ref().map(ExposeSecret::expose_secret),
                instructions,
                text,
            )
            .await
    }
}
