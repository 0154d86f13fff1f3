//! Follows one user's list of chats: first the whole list, and then the chats that change.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{ChatId, UserId};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::time::Instant;

use crate::chats::{self, Summary};
use crate::{Node, Result};

/// How long changes are collected into one update. A streaming answer changes its chat many times
/// a second.
const BATCH_WINDOW: Duration = Duration::from_millis(150);

/// What has happened to a user's chats since the feed's last update.
#[derive(Default)]
pub struct Update {
    /// Whether `chats` is the whole list, and so replaces all that came before.
    pub is_whole_list: bool,
    pub chats: Vec<Summary>,
    pub deleted: Vec<ChatId>,
}

pub struct ChatFeed {
    node: Arc<Node>,
    owner: UserId,
    /// The ids of the chats that change, for all users.
    changes: Receiver<ChatId>,
    has_started: bool,
    /// The chats that the feed has reported. A deleted chat has no owner any more, so only this
    /// tells whether it was the user's.
    reported: HashSet<ChatId>,
}

impl ChatFeed {
    pub fn new(node: Arc<Node>, owner: UserId) -> Self {
        Self {
            changes: node.agent.log.subscribe_to_changes(),
            node,
            owner,
            has_started: false,
            reported: HashSet::new(),
        }
    }

    /// Waits for the next update. The update is empty if nothing changes within `timeout`.
    pub async fn next_update(&mut self, timeout: Duration) -> Result<Update> {
        if !self.has_started {
            self.has_started = true;
            return self.whole_list().await;
        }

        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            let Some(ids) = self.changed_ids(deadline).await else {
                tracing::debug!(user = %self.owner, "chat feed missed changes, and starts again");
                return self.whole_list().await;
            };
            let update = self.update_for(ids).await?;
            if !update.chats.is_empty() || !update.deleted.is_empty() {
                return Ok(update);
            }
        }
        Ok(Update::default())
    }

    /// Waits for a batch of changed chats, of any user. Returns `None` if some were missed.
    async fn changed_ids(&mut self, deadline: Instant) -> Option<HashSet<ChatId>> {
        let first = match tokio::time::timeout_at(deadline, self.changes.recv()).await {
            Ok(Ok(id)) => id,
            Ok(Err(RecvError::Lagged(_) | RecvError::Closed)) => return None,
            Err(_elapsed) => return Some(HashSet::new()),
        };
        tokio::time::sleep(BATCH_WINDOW).await;

        let mut ids = HashSet::from([first]);
        loop {
            match self.changes.try_recv() {
                Ok(id) => {
                    ids.insert(id);
                }
                Err(TryRecvError::Empty) => return Some(ids),
                Err(TryRecvError::Lagged(_) | TryRecvError::Closed) => return None,
            }
        }
    }

    async fn whole_list(&mut self) -> Result<Update> {
        let chats = chats::list(&self.node, &self.owner, None, None).await?;
        for summary in &chats {
            self.reported.insert(summary.chat.id.clone());
        }
        Ok(Update {
            is_whole_list: true,
            chats,
            deleted: Vec::new(),
        })
    }

    /// Reports on those of `ids` that are, or were, the user's chats.
    async fn update_for(&mut self, ids: HashSet<ChatId>) -> Result<Update> {
        let mut update = Update::default();
        for id in ids {
            let found = self.node.agent.chats.get(&self.owner, &id).await;
            if let Err(dormouse_chat::Error::NoChat(_)) = found {
                if self.reported.remove(&id) {
                    update.deleted.push(id);
                }
                continue;
            }

            let chat = found?;
            self.reported.insert(id);
            update.chats.push(chats::summarize(&self.node, chat).await?);
        }
        Ok(update)
    }
}
