//! Chats, their numbered events, and their queues of messages.

use dormouse_base::{ChatId, SandboxId, UserId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Error, Result, Store, Transaction, json, to_json};

#[derive(Debug, Clone)]
pub struct ChatRow<T> {
    pub id: ChatId,
    pub owner: UserId,
    pub agent: String,
    /// A repository chat has no sandbox until its first message.
    pub sandbox: Option<SandboxId>,
    pub spec: T,
    /// The number of the chat's newest event.
    pub last_seq: i64,
    pub title: Option<String>,
    /// What was last said or asked, as JSON.
    pub latest: Option<String>,
    /// The number of the last event that called for a notification. Its column is `news_seq`.
    pub notifiable_seq: i64,
    /// The number of the last event that the owner has read.
    pub read_seq: i64,
    /// The number of the last event that the owner's devices were notified of. Its column is
    /// `told_seq`.
    pub notified_seq: i64,
    pub created_at: i64,
    pub updated_at: i64,
}

#[derive(Debug, Clone)]
pub struct EventRow<T> {
    pub seq: i64,
    pub time: i64,
    pub body: T,
}

/// A message whose turn has not ended.
#[derive(Debug, Clone, Copy)]
pub struct MessageRow {
    pub seq: i64,
    pub cancelled: bool,
}

fn chat_from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<ChatRow<T>> {
    // The column is empty, rather than null, for a chat without a sandbox.
    let sandbox: SandboxId = row.try_get("sandbox")?;
    let sandbox = if sandbox.is_empty() {
        None
    } else {
        Some(sandbox)
    };
    Ok(ChatRow {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        agent: row.try_get("agent")?,
        sandbox,
        spec: json(row, "spec")?,
        last_seq: row.try_get("last_seq")?,
        title: row.try_get("title")?,
        latest: row.try_get("latest")?,
        notifiable_seq: row.try_get("news_seq")?,
        read_seq: row.try_get("read_seq")?,
        notified_seq: row.try_get("told_seq")?,
        created_at: row.try_get("created_at")?,
        updated_at: row.try_get("updated_at")?,
    })
}

fn event_from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<EventRow<T>> {
    Ok(EventRow {
        seq: row.try_get("seq")?,
        time: row.try_get("time")?,
        body: json(row, "body")?,
    })
}

impl Store {
    /// Gives a chat its sandbox, and replaces its spec.
    pub async fn set_chat_sandbox(
        &self,
        id: &ChatId,
        sandbox: &SandboxId,
        spec: &impl Serialize,
    ) -> Result<()> {
        sqlx::query("UPDATE chats SET sandbox = $2, spec = $3 WHERE id = $1")
            .bind(id)
            .bind(sandbox)
            .bind(to_json(spec)?)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Finds a chat, whoever owns it.
    pub async fn chat<T: DeserializeOwned>(&self, id: &ChatId) -> Result<Option<ChatRow<T>>> {
        let row = sqlx::query("SELECT * FROM chats WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(chat_from_row).transpose()
    }

    /// Returns the owner's chats, the most recently active first.
    pub async fn chats<T: DeserializeOwned>(&self, owner: &UserId) -> Result<Vec<ChatRow<T>>> {
        let sql = "SELECT * FROM chats WHERE owner = $1 ORDER BY updated_at DESC";
        let rows = sqlx::query(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(chat_from_row).collect()
    }

    /// Returns the chats that share a sandbox: first those with a turn to run, and then the most
    /// recently active.
    pub async fn chats_of_sandbox(&self, sandbox: &SandboxId) -> Result<Vec<ChatId>> {
        let sql = "SELECT id FROM chats
            WHERE sandbox = $1
            ORDER BY EXISTS (SELECT 1 FROM messages WHERE chat = chats.id AND done = 0) DESC,
                updated_at DESC";
        let chats = sqlx::query_scalar(sql)
            .bind(sandbox)
            .fetch_all(&self.readers)
            .await?;
        Ok(chats)
    }

    /// Returns every user's sandboxes that have a chat.
    pub async fn sandboxes_with_chats(&self) -> Result<Vec<SandboxId>> {
        let sandboxes = sqlx::query_scalar("SELECT DISTINCT sandbox FROM chats")
            .fetch_all(&self.readers)
            .await?;
        Ok(sandboxes)
    }

    /// Returns every user's sandboxes in which a chat has a turn to run.
    pub async fn sandboxes_with_work(&self) -> Result<Vec<SandboxId>> {
        let sql = "SELECT sandbox FROM chats
            WHERE id IN (SELECT chat FROM messages WHERE done = 0)";
        let sandboxes = sqlx::query_scalar(sql).fetch_all(&self.readers).await?;
        Ok(sandboxes)
    }

    /// Returns every user's chats that have a turn to run.
    pub async fn chats_with_work(&self) -> Result<Vec<ChatId>> {
        let chats = sqlx::query_scalar("SELECT DISTINCT chat FROM messages WHERE done = 0")
            .fetch_all(&self.readers)
            .await?;
        Ok(chats)
    }

    /// Deletes a chat with all of its rows, even on a nearly full disk.
    pub async fn remove_chat(&self, id: &ChatId) -> Result<()> {
        match self.remove_chat_at_once(id).await {
            Err(Error::DiskFull) => {
                self.remove_log_in_pieces(id).await?;
                self.remove_chat_at_once(id).await
            }
            removed => removed,
        }
    }

    /// Deletes a chat's events and steps a few at a time.
    ///
    /// Deleted rows are overwritten, so the write-ahead log needs as much room as they took. Each
    /// piece reuses the room of the one before.
    async fn remove_log_in_pieces(&self, chat: &ChatId) -> Result<()> {
        let delete_last_events = "DELETE FROM events
            WHERE chat = $1 AND seq > (SELECT MAX(seq) FROM events WHERE chat = $1) - 4";
        let delete_last_step = "DELETE FROM steps
            WHERE chat = $1 AND seq = (SELECT MAX(seq) FROM steps WHERE chat = $1)";

        for sql in [delete_last_events, delete_last_step] {
            loop {
                sqlx::query("PRAGMA wal_checkpoint(RESTART)")
                    .execute(&self.writer)
                    .await?;
                let deleted = sqlx::query(sql).bind(chat).execute(&self.writer).await?;
                if deleted.rows_affected() == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn remove_chat_at_once(&self, id: &ChatId) -> Result<()> {
        let mut tx = self.begin().await?;
        sqlx::query("DELETE FROM approvals WHERE subject = $1 OR subject LIKE $1 || '/%'")
            .bind(id)
            .execute(&mut *tx.inner)
            .await?;
        sqlx::query("DELETE FROM chats WHERE id = $1")
            .bind(id)
            .execute(&mut *tx.inner)
            .await?;
        tx.commit().await
    }

    /// Returns how far the output of the chat's harness has been turned into events.
    pub async fn cursor<T: DeserializeOwned>(&self, chat: &ChatId) -> Result<T> {
        let row = sqlx::query("SELECT cursor FROM chats WHERE id = $1")
            .bind(chat)
            .fetch_one(&self.readers)
            .await?;
        json(&row, "cursor")
    }

    /// Returns up to `limit` events whose numbers are above `after`, oldest first.
    pub async fn events<T: DeserializeOwned>(
        &self,
        chat: &ChatId,
        after: i64,
        limit: u32,
    ) -> Result<Vec<EventRow<T>>> {
        let sql = "SELECT seq, time, body FROM events
            WHERE chat = $1 AND seq > $2
            ORDER BY seq LIMIT $3";
        let rows = sqlx::query(sql)
            .bind(chat)
            .bind(after)
            .bind(limit)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(event_from_row).collect()
    }

    /// Returns the messages whose turns have not ended, oldest first.
    pub async fn waiting_messages(&self, chat: &ChatId) -> Result<Vec<MessageRow>> {
        let sql = "SELECT seq, cancelled FROM messages WHERE chat = $1 AND done = 0 ORDER BY seq";
        let rows: Vec<(i64, bool)> = sqlx::query_as(sql)
            .bind(chat)
            .fetch_all(&self.readers)
            .await?;
        let messages = rows
            .into_iter()
            .map(|(seq, cancelled)| MessageRow { seq, cancelled });
        Ok(messages.collect())
    }

    /// Marks the oldest waiting message as cancelled. Returns its number, if there is one.
    pub async fn cancel_message(&self, chat: &ChatId) -> Result<Option<i64>> {
        let sql = "UPDATE messages SET cancelled = 1
            WHERE chat = $1 AND seq = (SELECT MIN(seq) FROM messages WHERE chat = $1 AND done = 0)
            RETURNING seq";
        let mut tx = self.begin().await?;
        let seq = sqlx::query_scalar(sql)
            .bind(chat)
            .fetch_optional(&mut *tx.inner)
            .await?;
        tx.commit().await?;
        Ok(seq)
    }
}

impl Transaction {
    /// Adds a chat that has no events. The row's title, event numbers and the like are ignored.
    pub async fn add_chat(&mut self, row: &ChatRow<impl Serialize>) -> Result<()> {
        let sql = "INSERT INTO chats
            (id, owner, agent, sandbox, spec, cursor, last_seq, created_at, updated_at)
            VALUES ($1, $2, $3, $4, $5, '{}', 0, $6, $6)";
        sqlx::query(sql)
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.agent)
            .bind(row.sandbox.as_deref().unwrap_or_default())
            .bind(to_json(&row.spec)?)
            .bind(row.created_at)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    pub async fn set_chat_spec(&mut self, id: &ChatId, spec: &impl Serialize) -> Result<()> {
        sqlx::query("UPDATE chats SET spec = $2 WHERE id = $1")
            .bind(id)
            .bind(to_json(spec)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Adds an event and returns its number, which is one more than the last, so there are no gaps.
    pub async fn append_event(&mut self, chat: &ChatId, body: &impl Serialize) -> Result<i64> {
        let sql = "UPDATE chats SET last_seq = last_seq + 1 WHERE id = $1
            RETURNING last_seq, owner";
        let (seq, owner): (i64, UserId) = sqlx::query_as(sql)
            .bind(chat)
            .fetch_one(&mut *self.inner)
            .await?;

        let body = to_json(body)?;
        self.count_added(&body);
        sqlx::query("INSERT INTO events VALUES ($1, $2, $3, $4, $5)")
            .bind(chat)
            .bind(seq)
            .bind(owner)
            .bind(now())
            .bind(body)
            .execute(&mut *self.inner)
            .await?;
        Ok(seq)
    }

    pub async fn set_cursor(&mut self, chat: &ChatId, cursor: &impl Serialize) -> Result<()> {
        sqlx::query("UPDATE chats SET cursor = $2 WHERE id = $1")
            .bind(chat)
            .bind(to_json(cursor)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Returns the number of the message that was sent with this idempotency key.
    pub async fn message_with_key(&mut self, chat: &ChatId, key: &str) -> Result<Option<i64>> {
        let sql = "SELECT seq FROM messages WHERE chat = $1 AND idempotency_key = $2";
        let seq = sqlx::query_scalar(sql)
            .bind(chat)
            .bind(key)
            .fetch_optional(&mut *self.inner)
            .await?;
        Ok(seq)
    }

    pub async fn count_waiting_messages(&mut self, chat: &ChatId) -> Result<i64> {
        let sql = "SELECT COUNT(*) FROM messages WHERE chat = $1 AND done = 0";
        let count = sqlx::query_scalar(sql)
            .bind(chat)
            .fetch_one(&mut *self.inner)
            .await?;
        Ok(count)
    }

    /// Queues the event numbered `seq` for a turn. `key` is the message's idempotency key.
    pub async fn queue_message(
        &mut self,
        chat: &ChatId,
        seq: i64,
        key: Option<&str>,
    ) -> Result<()> {
        let sql = "INSERT INTO messages (chat, seq, owner, idempotency_key)
            SELECT id, $2, owner, $3 FROM chats
            WHERE id = $1";
        sqlx::query(sql)
            .bind(chat)
            .bind(seq)
            .bind(key)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Records that a message's turn has ended.
    pub async fn finish_message(&mut self, chat: &ChatId, seq: i64) -> Result<()> {
        sqlx::query("UPDATE messages SET done = 1 WHERE chat = $1 AND seq = $2")
            .bind(chat)
            .bind(seq)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
