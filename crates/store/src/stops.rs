//! How stopping a chat reaches the messages of its task agents.

use dormouse_base::ChatId;

use crate::{Result, Store};

/// How a chat's current turn, or else its latest one, was stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TurnStop {
    No,
    /// The owner stopped this chat.
    Directly,
    /// The owner stopped a chat above this one.
    FromAbove,
}

impl Store {
    /// Returns how the chat's current turn, or else its latest one, was stopped.
    pub async fn stopped(&self, chat: &ChatId) -> Result<TurnStop> {
        let sql = "SELECT cancelled, halted FROM messages WHERE chat = $1 AND seq = COALESCE(
            (SELECT MIN(seq) FROM messages WHERE chat = $1 AND done = 0),
            (SELECT MAX(seq) FROM messages WHERE chat = $1))";
        let row: Option<(bool, bool)> = sqlx::query_as(sql)
            .bind(chat)
            .fetch_optional(&self.readers)
            .await?;
        let Some((cancelled, halted)) = row else {
            return Ok(TurnStop::No);
        };

        if halted {
            Ok(TurnStop::FromAbove)
        } else if cancelled {
            Ok(TurnStop::Directly)
        } else {
            Ok(TurnStop::No)
        }
    }

    /// Cancels all waiting messages of a task agent, and marks the agent as stopped from above
    /// until its next message. Returns whether any message was waiting.
    pub async fn halt_messages(&self, chat: &ChatId) -> Result<bool> {
        let mut tx = self.begin().await?;
        let cancel_waiting =
            "UPDATE messages SET cancelled = 1, halted = 1 WHERE chat = $1 AND done = 0";
        let cancelled = sqlx::query(cancel_waiting)
            .bind(chat)
            .execute(&mut *tx.inner)
            .await?;

        let halt_latest = "UPDATE messages SET halted = 1
            WHERE chat = $1 AND seq = (SELECT MAX(seq) FROM messages WHERE chat = $1)";
        sqlx::query(halt_latest)
            .bind(chat)
            .execute(&mut *tx.inner)
            .await?;
        tx.commit().await?;
        Ok(cancelled.rows_affected() > 0)
    }

    /// Cancels one message, unless its turn has ended.
    pub async fn cancel_waiting_message(&self, chat: &ChatId, seq: i64) -> Result<()> {
        let sql = "UPDATE messages SET cancelled = 1 WHERE chat = $1 AND seq = $2 AND done = 0";
        sqlx::query(sql)
            .bind(chat)
            .bind(seq)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
