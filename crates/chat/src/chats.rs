//! What a client can do to a chat. Each change is stored, and then the chat's runner is told to look.

use std::sync::Arc;

use dormouse_approvals::Approval;
use dormouse_sandbox::{Sandbox, Sandboxes};
use dormouse_store::{ChatRow, Store};
use dormouse_templates::{HarnessSpec, Library};
use serde::{Deserialize, Serialize};

use crate::runner::Runners;
use crate::{AgentSpec, Error, Event, Log, reach};

/// The labels by which a sandbox says whose it is.
pub const CHAT_LABEL: &str = "chat";
pub const AGENT_LABEL: &str = "agent";

pub const MAX_MESSAGE: usize = 256 * 1024;
const MAX_KEY: usize = 255;
const MAX_WAITING: i64 = 1000;

pub type Chat = ChatRow<ChatSpec>;

/// The agent and its harness as they were when the chat's sandbox was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChatSpec {
    pub agent: AgentSpec,
    pub harness: Option<HarnessSpec>,
}

pub struct Chats {
    pub(crate) store: Store,
    pub(crate) log: Arc<Log>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) library: Arc<Library>,
    pub(crate) runners: Runners,
}

impl Chats {
    /// Goes on with the turns that an earlier server left under way or waiting.
    pub async fn open(
        store: Store,
        log: Arc<Log>,
        sandboxes: Arc<Sandboxes>,
        library: Arc<Library>,
    ) -> Result<Arc<Self>, Error> {
        let chats = Arc::new(Self { store, log, sandboxes, library, runners: Runners::default() });
        for id in chats.store.chats_with_work().await? {
            chats.poke(&id);
        }
        Ok(chats)
    }

    /// The chat's sandbox stays cold until the first message.
    pub async fn create(&self, owner: &str, agent: &str) -> Result<Chat, Error> {
        let agent = self.agent(owner, agent).await?;
        let now = dormouse_store::now();
        let mut chat = Chat {
            id: dormouse_store::new_id('c'),
            owner: owner.to_owned(),
            agent: agent.name,
            sandbox: String::new(),
            spec: ChatSpec { agent: agent.spec, harness: None },
            last_seq: 0,
            created_at: now,
            updated_at: now,
        };
        let sandbox = self.provision(&mut chat).await?;
        if let Err(error) = self.store.add_chat(&chat).await {
            let _ = sandbox.delete().await; // The first error is the one to report.
            return Err(error.into());
        }
        Ok(chat)
    }

    /// Makes a sandbox for the chat, with today's template and harness. Storing the chat is left to the caller.
    pub(crate) async fn provision(&self, chat: &mut Chat) -> Result<Arc<Sandbox>, Error> {
        chat.spec.harness = self.harness_of(&chat.spec.agent).await?;
        let mut spec = self.sandbox_for(&chat.spec.agent, chat.spec.harness.as_ref()).await?;
        spec.labels = [(CHAT_LABEL.into(), chat.id.clone()), (AGENT_LABEL.into(), chat.agent.clone())].into();
        let sandbox = self.sandboxes.create(&chat.owner, None, spec).await?;
        chat.sandbox.clone_from(&sandbox.id);
        Ok(sandbox)
    }

    /// Another user's is not found.
    pub async fn get(&self, owner: &str, id: &str) -> Result<Chat, Error> {
        self.store.chat(id).await?.filter(|chat| chat.owner == owner).ok_or_else(|| Error::NoChat(id.to_owned()))
    }

    /// The one with the latest message first.
    pub async fn list(&self, owner: &str) -> Result<Vec<Chat>, Error> {
        Ok(self.store.chats(owner).await?)
    }

    /// How many messages have a turn under way or to come, and what is waiting for an answer.
    pub async fn pending(&self, chat: &Chat) -> Result<(usize, Vec<Approval>), Error> {
        let mut open = dormouse_approvals::open(&self.store, &chat.id).await?;
        open.extend(dormouse_approvals::open(&self.store, &reach::subject(&chat.id)).await?);
        Ok((self.store.waiting_messages(&chat.id).await?.len(), open))
    }

    /// Its sandbox goes with it.
    pub async fn delete(self: &Arc<Self>, chat: &Chat) -> Result<(), Error> {
        self.runners.without(&chat.id, self.erase(chat)).await.inspect_err(|_| self.poke(&chat.id))
    }

    async fn erase(&self, chat: &Chat) -> Result<(), Error> {
        // The sandbox goes first, since that makes room on a full disk.
        for sandbox in self.sandboxes.list(&chat.owner) {
            if sandbox.spec.labels.get(CHAT_LABEL) == Some(&chat.id) {
                sandbox.delete().await?;
            }
        }
        self.store.remove_chat(&chat.id).await?;
        self.log.deleted(&chat.id);
        Ok(())
    }

    /// Stores a message and queues its turn. Returns its number, which for a `key` seen before is the earlier one's.
    pub async fn send(self: &Arc<Self>, chat: &Chat, text: String, key: Option<&str>) -> Result<i64, Error> {
        if text.trim().is_empty() || text.len() > MAX_MESSAGE {
            return Err(Error::Invalid(format!(
                "a message must have some text, and at most {} KiB",
                MAX_MESSAGE / 1024
            )));
        }
        if key.is_some_and(|key| key.is_empty() || key.len() > MAX_KEY) {
            return Err(Error::Invalid(format!("an idempotency key is from 1 to {MAX_KEY} bytes")));
        }
        let mut tx = self.store.begin().await?;
        if let Some(key) = key
            && let Some(seq) = tx.message_with_key(&chat.id, key).await?
        {
            return Ok(seq);
        }
        if tx.count_waiting_messages(&chat.id).await? >= MAX_WAITING {
            return Err(Error::QueueFull(MAX_WAITING));
        }
        let seq = tx.append_event(&chat.id, &Event::UserMessage { text }).await?;
        tx.queue_message(&chat.id, seq, key).await?;
        tx.commit().await?;
        self.log.grew(&chat.id);
        self.poke(&chat.id);
        Ok(seq)
    }

    /// Stops the current turn, and returns its number. Messages behind it still get theirs.
    pub async fn cancel(self: &Arc<Self>, chat: &Chat) -> Result<Option<i64>, Error> {
        let turn = self.store.cancel_message(&chat.id).await?;
        self.poke(&chat.id);
        Ok(turn)
    }

    pub async fn answer(self: &Arc<Self>, chat: &Chat, approval: &str, option: &str) -> Result<(), Error> {
        if let Some(asked) = dormouse_approvals::find(&self.store, &reach::subject(&chat.id), approval).await? {
            return self.answer_reach(chat, asked, option).await.map(|()| self.log.grew(&chat.id));
        }
        let mut tx = self.store.begin().await?;
        let outcome = dormouse_approvals::answer(&self.store, &mut tx, &chat.id, approval, option).await?;
        tx.append_event(&chat.id, &Event::ApprovalResolved { approval: approval.to_owned(), outcome }).await?;
        tx.commit().await?;
        self.log.grew(&chat.id);
        self.poke(&chat.id);
        Ok(())
    }
}
