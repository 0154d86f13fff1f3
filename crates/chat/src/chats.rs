//! Finds chats, and changes their titles and read marks.

use dormouse_base::text::one_line;
use dormouse_base::{ChatId, SandboxId, UserId, clip};
use dormouse_store::Store;

use crate::error::Error;
use crate::log::Log;
use crate::records::{Chat, root_of};

/// The name by which a task agent addresses the agent that started it.
pub const PARENT: &str = "parent";

const MAX_TITLE: usize = 200;

#[derive(Clone)]
pub struct Chats {
    store: Store,
    log: Log,
}

impl Chats {
    pub(crate) fn new(store: Store, log: Log) -> Self {
        Self { store, log }
    }

    /// Finds one of the owner's chats. Another user's chat is not found.
    pub async fn get(&self, owner: &UserId, id: &ChatId) -> Result<Chat, Error> {
        let chat = self.by_id(id).await?;
        if chat.owner != *owner {
            return Err(Error::NoChat(id.clone()));
        }
        Ok(chat)
    }

    /// Finds any user's chat.
    pub async fn by_id(&self, id: &ChatId) -> Result<Chat, Error> {
        self.find(id)
            .await?
            .ok_or_else(|| Error::NoChat(id.clone()))
    }

    /// Finds any user's chat, which may have been deleted.
    pub async fn find(&self, id: &ChatId) -> Result<Option<Chat>, Error> {
        Ok(self.store.chat(id).await?)
    }

    /// The owner's chats, the most recently active first.
    pub async fn list(&self, owner: &UserId) -> Result<Vec<Chat>, Error> {
        Ok(self.store.chats(owner).await?)
    }

    /// The chat that was created with this `request_id`, if there is one.
    pub async fn created_by(
        &self,
        owner: &UserId,
        request_id: &str,
    ) -> Result<Option<Chat>, Error> {
        let mut chats = self.list(owner).await?.into_iter();
        Ok(chats.find(|chat| chat.spec.request_id.as_deref() == Some(request_id)))
    }

    /// The chats that share a sandbox: first those with a turn to run, and then the most recent.
    pub async fn in_sandbox(&self, sandbox: &SandboxId) -> Result<Vec<Chat>, Error> {
        let mut chats = Vec::new();
        for id in self.store.chats_of_sandbox(sandbox).await? {
            chats.extend(self.find(&id).await?);
        }
        Ok(chats)
    }

    /// The main agent's chat and all its task agents' chats, level by level and oldest first.
    pub async fn tree(&self, chat: &Chat) -> Result<Vec<Chat>, Error> {
        let mut tree = self.list(&chat.owner).await?;
        tree.retain(|other| root_of(other) == root_of(chat));
        tree.sort_by_key(|other| {
            let depth = other.spec.task.as_ref().map(|task| task.depth);
            (depth, other.created_at)
        });
        Ok(tree)
    }

    /// The task agents below `chat`. Each comes before the one that started it.
    pub async fn descendants(&self, chat: &Chat) -> Result<Vec<Chat>, Error> {
        let mut descendants: Vec<Chat> = Vec::new();
        for other in self.tree(chat).await? {
            let Some(parent) = other.spec.parent() else {
                continue;
            };
            if *parent == chat.id || descendants.iter().any(|known| known.id == *parent) {
                descendants.push(other);
            }
        }
        descendants.reverse();
        Ok(descendants)
    }

    /// Finds another agent in the same tree by its name, or by [`PARENT`].
    pub async fn relative(&self, chat: &Chat, name: &str) -> Result<Chat, Error> {
        for other in self.tree(chat).await? {
            let is_meant = if name == PARENT {
                chat.spec.parent() == Some(&other.id)
            } else {
                other.spec.name() == name
            };
            if is_meant && other.id != chat.id {
                return Ok(other);
            }
        }
        Err(Error::Missing(format!(
            "there is no other agent named `{}`; `tools agent_message list` lists them",
            clip(name, 80)
        )))
    }

    pub async fn rename(&self, chat: &Chat, title: &str) -> Result<(), Error> {
        if title.trim().is_empty() || title.len() > MAX_TITLE {
            return Err(Error::Invalid(format!(
                "a title must have some text, and at most {MAX_TITLE} bytes"
            )));
        }
        let title = one_line(title, MAX_TITLE);
        self.store.set_chat_title(&chat.id, &title).await?;
        self.log.mark_changed(&chat.id);
        Ok(())
    }

    /// Records that the owner has seen the events up to `seq`.
    pub async fn mark_read(&self, chat: &Chat, seq: i64) -> Result<(), Error> {
        self.store.mark_chat_read(&chat.id, seq).await?;
        self.log.mark_changed(&chat.id);
        Ok(())
    }
}
