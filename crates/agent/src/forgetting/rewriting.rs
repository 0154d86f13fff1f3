//! Lets what is stored of a chat be rewritten, in order to forget something, without a turn writing the old text back.

use std::sync::Arc;

use crate::turn::Cursor;
use crate::{Chat, Chats, Error, Event};

impl Chats {
    /// Runs `rewrite` while the chat's runner is stopped. A turn that was under way then goes on from what is stored,
    /// as after a restart, and the harness starts a new session from the rewritten log at the next message.
    pub async fn rewrite<T>(
        self: &Arc<Self>,
        chat: &Chat,
        rewrite: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let _alone = self
            .branching
            .of(crate::tasks::root_of(chat).into())
            .lock_owned()
            .await;
        let rewritten = self
            .runners
            .without(&chat.id, self.rewrite_stopped(&chat.id, rewrite))
            .await;
        self.log.grew(&chat.id);
        self.poke(&chat.id);
        rewritten
    }

    /// Has the harness start a new session at the next message, for a chat whose own log stays as it is.
    pub async fn retire_session(self: &Arc<Self>, chat: &Chat) -> Result<(), Error> {
        let _alone = self
            .branching
            .of(crate::tasks::root_of(chat).into())
            .lock_owned()
            .await;
        let marked = self
            .runners
            .without(&chat.id, self.mark_session_stale(&chat.id))
            .await;
        self.poke(&chat.id);
        marked
    }

    /// The chat's runner must be stopped.
    async fn mark_session_stale(&self, chat: &str) -> Result<(), Error> {
        if self.store.chat::<serde_json::Value>(chat).await?.is_none() {
            return Err(Error::NoChat(chat.to_owned()));
        }
        let mut cursor: Cursor = self.store.cursor(chat).await?;
        cursor.is_session_stale = true;
        // Between turns the outbox may still have the last prompt, for a process that will now be replaced.
        if !cursor.delivered
            && let Some(process) = &mut cursor.process
        {
            process.outbox.clear();
        }
        let mut tx = self.store.begin().await?;
        tx.set_cursor(chat, &cursor).await?;
        Ok(tx.commit().await?)
    }

    async fn rewrite_stopped<T>(
        &self,
        chat: &str,
        rewrite: impl Future<Output = T>,
    ) -> Result<T, Error> {
        // This comes first, since after a crash a second try may find nothing left to rewrite.
        self.mark_session_stale(chat).await?;
        let rewritten = rewrite.await;

        let mut tx = self.store.begin().await?;
        tx.append_event(chat, &Event::Forgotten).await?;
        tx.commit().await?;
        Ok(rewritten)
    }
}
