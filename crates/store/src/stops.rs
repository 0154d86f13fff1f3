//! How stopping a chat reaches the messages of its task agents.

use crate::{Result, Store};

/// How a chat's current turn, or else its latest one, was stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stopped {
    No,
    /// The owner stopped this chat.
    Directly,
    /// The owner stopped a chat above this one.
    FromAbove,
}

impl Store {
    pub async fn stopped(&self, chat: &str) -> Result<Stopped> {
        let query = sqlx::query_as(
            "SELECT cancelled, halted FROM messages WHERE chat = $1 AND seq = COALESCE(
                 (SELECT MIN(seq) FROM messages WHERE chat = $1 AND done = 0),
                 (SELECT MAX(seq) FROM messages WHERE chat = $1))",
        );
        let marks: Option<(bool, bool)> = query.bind(chat).fetch_optional(&self.readers).await?;
        Ok(match marks {
            Some((_, true)) => Stopped::FromAbove,
            Some((true, false)) => Stopped::Directly,
            Some((false, false)) | None => Stopped::No,
        })
    }

    /// Cancels all waiting messages of a task agent, and marks it as stopped from above until its next message.
    /// Returns whether any was waiting.
    pub async fn halt_messages(&self, chat: &str) -> Result<bool> {
        let mut tx = self.begin().await?;
        let waiting = sqlx::query(
            "UPDATE messages SET cancelled = 1, halted = 1 WHERE chat = $1 AND done = 0",
        );
        let cancelled = waiting
            .bind(chat)
            .execute(&mut *tx.0)
            .await?
            .rows_affected();
        let latest = sqlx::query(
            "UPDATE messages SET halted = 1 WHERE chat = $1 AND seq = (SELECT MAX(seq) FROM messages WHERE chat = $1)",
        );
        latest.bind(chat).execute(&mut *tx.0).await?;
        tx.commit().await?;
        Ok(cancelled > 0)
    }

    /// Cancels one message, unless its turn has ended.
    pub async fn cancel_waiting_message(&self, chat: &str, seq: i64) -> Result<()> {
        let query = sqlx::query(
            "UPDATE messages SET cancelled = 1 WHERE chat = $1 AND seq = $2 AND done = 0",
        );
        query.bind(chat).bind(seq).execute(&self.writer).await?;
        Ok(())
    }
}
