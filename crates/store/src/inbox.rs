//! What a list of chats shows of each: its title, what was said last, and whether that is unread.

use dormouse_base::{ChatId, now};
use serde::Serialize;

use crate::{Result, Store, Transaction, to_json};

impl Store {
    pub async fn set_chat_title(&self, id: &ChatId, title: &str) -> Result<()> {
        sqlx::query("UPDATE chats SET title = $2 WHERE id = $1")
            .bind(id)
            .bind(title)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Marks a chat as read up to event `seq`. The mark never moves back or past the newest event.
    pub async fn mark_chat_read(&self, id: &ChatId, seq: i64) -> Result<()> {
        let sql = "UPDATE chats SET read_seq = CASE WHEN $2 < last_seq THEN $2 ELSE last_seq END
            WHERE id = $1 AND read_seq < $2";
        sqlx::query(sql)
            .bind(id)
            .bind(seq)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Records that the owner's devices have been notified of the chat's events up to `seq`.
    pub async fn mark_chat_notified(&self, id: &ChatId, seq: i64) -> Result<()> {
        sqlx::query("UPDATE chats SET told_seq = $2 WHERE id = $1 AND told_seq < $2")
            .bind(id)
            .bind(seq)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns every user's chats with a notifiable event that has been neither read nor pushed.
    pub async fn chats_with_notifications_due(&self) -> Result<Vec<ChatId>> {
        let sql = "SELECT id FROM chats WHERE news_seq > read_seq AND news_seq > told_seq";
        let chats = sqlx::query_scalar(sql).fetch_all(&self.readers).await?;
        Ok(chats)
    }
}

impl Transaction {
    /// Stores what was said in the chat's newest event.
    ///
    /// If that needs no notification, the owner has just acted in the chat, so the chat is marked
    /// as read.
    pub async fn set_chat_latest(
        &mut self,
        id: &ChatId,
        latest: &impl Serialize,
        needs_notification: bool,
    ) -> Result<()> {
        let sql = if needs_notification {
            "UPDATE chats SET latest = $2, updated_at = $3, news_seq = last_seq WHERE id = $1"
        } else {
            "UPDATE chats SET latest = $2, updated_at = $3, read_seq = last_seq WHERE id = $1"
        };
        sqlx::query(sql)
            .bind(id)
            .bind(to_json(latest)?)
            .bind(now())
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Stores what was said last, without marking the chat as read or making a notification due.
    pub async fn set_chat_latest_quietly(
        &mut self,
        id: &ChatId,
        latest: &impl Serialize,
    ) -> Result<()> {
        sqlx::query("UPDATE chats SET latest = $2, updated_at = $3 WHERE id = $1")
            .bind(id)
            .bind(to_json(latest)?)
            .bind(now())
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    pub async fn title_chat_if_untitled(&mut self, id: &ChatId, title: &str) -> Result<()> {
        sqlx::query("UPDATE chats SET title = $2 WHERE id = $1 AND title IS NULL")
            .bind(id)
            .bind(title)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
