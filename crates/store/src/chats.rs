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
    pub last_seq: i64,
    pub title: Option<String>,
    /// What was last said or asked, as JSON.
    pub latest: Option<String>,
    /// The numbers of the last event that was news, the last that has been read, and the last that devices were told of.
    pub news_seq: i64,
    pub read_seq: i64,
    pub told_seq: i64,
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

fn read_chat<T: DeserializeOwned>(row: &SqliteRow) -> Result<ChatRow<T>> {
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
        news_seq: row.try_get("news_seq")?,
        read_seq: row.try_get("read_seq")?,
        told_seq: row.try_get("told_seq")?,
        created_at: row.try_get("created_at")?,
        updated_at: row.try_get("updated_at")?,
    })
}

impl Store {
    pub async fn set_chat_sandbox(
        &self,
        id: &str,
        sandbox: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET sandbox = $2, spec = $3 WHERE id = $1");
        query
            .bind(id)
            .bind(sandbox)
            .bind(to_json(spec)?)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn chat<T: DeserializeOwned>(&self, id: &str) -> Result<Option<ChatRow<T>>> {
        let query = sqlx::query("SELECT * FROM chats WHERE id = $1");
        query
            .bind(id)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read_chat)
            .transpose()
    }

    /// The one that was last active first.
    pub async fn chats<T: DeserializeOwned>(&self, owner: &str) -> Result<Vec<ChatRow<T>>> {
        let query = sqlx::query("SELECT * FROM chats WHERE owner = $1 ORDER BY updated_at DESC");
        query
            .bind(owner)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read_chat)
            .collect()
    }

    /// The ids of the chats that share a sandbox: first those with a turn to run, and then the latest.
    pub async fn chats_of_sandbox(&self, sandbox: &str) -> Result<Vec<ChatId>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM chats WHERE sandbox = $1
             ORDER BY EXISTS (SELECT 1 FROM messages WHERE chat = chats.id AND done = 0) DESC, updated_at DESC",
        );
        Ok(query.bind(sandbox).fetch_all(&self.readers).await?)
    }

    /// The ids of the sandboxes that have a chat, whoever's they are.
    pub async fn sandboxes_with_chats(&self) -> Result<Vec<SandboxId>> {
        Ok(sqlx::query_scalar("SELECT DISTINCT sandbox FROM chats")
            .fetch_all(&self.readers)
            .await?)
    }

    /// Those of them in which a chat has a turn to run.
    pub async fn sandboxes_with_work(&self) -> Result<Vec<SandboxId>> {
        let query = sqlx::query_scalar(
            "SELECT sandbox FROM chats WHERE id IN (SELECT chat FROM messages WHERE done = 0)",
        );
        Ok(query.fetch_all(&self.readers).await?)
    }

    /// The ids of every user's chats that have a turn to run.
    pub async fn chats_with_work(&self) -> Result<Vec<ChatId>> {
        Ok(
            sqlx::query_scalar("SELECT DISTINCT chat FROM messages WHERE done = 0")
                .fetch_all(&self.readers)
                .await?,
        )
    }

    pub async fn remove_chat(&self, id: &str) -> Result<()> {
        match self.remove_chat_at_once(id).await {
            Err(Error::DiskFull) => {
                self.remove_log_in_pieces(id).await?;
                self.remove_chat_at_once(id).await
            }
            removed => removed,
        }
    }

    /// Deleted rows are overwritten, so the write-ahead log needs as much room as they took. In pieces, each one
    /// reuses the room of the one before.
    async fn remove_log_in_pieces(&self, chat: &str) -> Result<()> {
        const PIECES: [&str; 2] = [
            "DELETE FROM events WHERE chat = $1 AND seq > (SELECT MAX(seq) FROM events WHERE chat = $1) - 4",
            "DELETE FROM steps WHERE chat = $1 AND seq = (SELECT MAX(seq) FROM steps WHERE chat = $1)",
        ];
        for piece in PIECES {
            loop {
                sqlx::query("PRAGMA wal_checkpoint(RESTART)")
                    .execute(&self.writer)
                    .await?;
                if sqlx::query(piece)
                    .bind(chat)
                    .execute(&self.writer)
                    .await?
                    .rows_affected()
                    == 0
                {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn remove_chat_at_once(&self, id: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let approvals =
            sqlx::query("DELETE FROM approvals WHERE subject = $1 OR subject LIKE $1 || '/%'");
        approvals.bind(id).execute(&mut *tx.0).await?;
        sqlx::query("DELETE FROM chats WHERE id = $1")
            .bind(id)
            .execute(&mut *tx.0)
            .await?;
        tx.commit().await
    }

    pub async fn cursor<T: DeserializeOwned>(&self, chat: &str) -> Result<T> {
        json(
            &sqlx::query("SELECT cursor FROM chats WHERE id = $1")
                .bind(chat)
                .fetch_one(&self.readers)
                .await?,
            "cursor",
        )
    }

    pub async fn events<T: DeserializeOwned>(
        &self,
        chat: &str,
        after: i64,
        limit: u32,
    ) -> Result<Vec<EventRow<T>>> {
        let query = sqlx::query(
            "SELECT seq, time, body FROM events WHERE chat = $1 AND seq > $2 ORDER BY seq LIMIT $3",
        );
        let rows = query
            .bind(chat)
            .bind(after)
            .bind(limit)
            .fetch_all(&self.readers)
            .await?;
        let read = |row: &SqliteRow| {
            Ok(EventRow {
                seq: row.try_get(0)?,
                time: row.try_get(1)?,
                body: json(row, "body")?,
            })
        };
        rows.iter().map(read).collect()
    }

    /// Oldest first.
    pub async fn waiting_messages(&self, chat: &str) -> Result<Vec<MessageRow>> {
        let query = sqlx::query_as(
            "SELECT seq, cancelled FROM messages WHERE chat = $1 AND done = 0 ORDER BY seq",
        );
        let rows = query.bind(chat).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(seq, cancelled)| MessageRow { seq, cancelled })
            .collect())
    }

    /// Marks the oldest waiting message as cancelled. Returns its number, if there is one.
    pub async fn cancel_message(&self, chat: &str) -> Result<Option<i64>> {
        let mut tx = self.begin().await?;
        let query = sqlx::query_scalar(
            "UPDATE messages SET cancelled = 1
             WHERE chat = $1 AND seq = (SELECT MIN(seq) FROM messages WHERE chat = $1 AND done = 0) RETURNING seq",
        );
        let seq = query.bind(chat).fetch_optional(&mut *tx.0).await?;
        tx.commit().await.map(|()| seq)
    }
}

impl Transaction {
    pub async fn add_chat(&mut self, row: &ChatRow<impl Serialize>) -> Result<()> {
        sqlx::query(
            "INSERT INTO chats (id, owner, agent, sandbox, spec, cursor, last_seq, created_at, updated_at)
             VALUES ($1, $2, $3, $4, $5, '{}', 0, $6, $6)",
        )
        .bind(&row.id)
        .bind(&row.owner)
        .bind(&row.agent)
        .bind(row.sandbox.as_deref().unwrap_or_default())
        .bind(to_json(&row.spec)?)
        .bind(row.created_at)
        .execute(&mut *self.0)
        .await?;
        Ok(())
    }

    pub async fn set_chat_spec(&mut self, id: &str, spec: &impl Serialize) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET spec = $2 WHERE id = $1")
            .bind(id)
            .bind(to_json(spec)?);
        query.execute(&mut *self.0).await?;
        Ok(())
    }

    /// Returns the event's number: one more than the last, so that there are no gaps.
    pub async fn append_event(&mut self, chat: &str, body: &impl Serialize) -> Result<i64> {
        let next = sqlx::query_as(
            "UPDATE chats SET last_seq = last_seq + 1 WHERE id = $1 RETURNING last_seq, owner",
        );
        let (seq, owner): (i64, String) = next.bind(chat).fetch_one(&mut *self.0).await?;
        let insert = sqlx::query("INSERT INTO events VALUES ($1, $2, $3, $4, $5)");
        let body = to_json(body)?;
        self.count_added(&body);
        insert
            .bind(chat)
            .bind(seq)
            .bind(owner)
            .bind(now())
            .bind(body)
            .execute(&mut *self.0)
            .await?;
        Ok(seq)
    }

    pub async fn set_cursor(&mut self, chat: &str, cursor: &impl Serialize) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET cursor = $2 WHERE id = $1");
        query
            .bind(chat)
            .bind(to_json(cursor)?)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    pub async fn message_with_key(&mut self, chat: &str, key: &str) -> Result<Option<i64>> {
        let query =
            sqlx::query_scalar("SELECT seq FROM messages WHERE chat = $1 AND idempotency_key = $2");
        Ok(query
            .bind(chat)
            .bind(key)
            .fetch_optional(&mut *self.0)
            .await?)
    }

    pub async fn count_waiting_messages(&mut self, chat: &str) -> Result<i64> {
        let query =
            sqlx::query_scalar("SELECT COUNT(*) FROM messages WHERE chat = $1 AND done = 0");
        Ok(query.bind(chat).fetch_one(&mut *self.0).await?)
    }

    /// Queues the event numbered `seq` for a turn.
    pub async fn queue_message(&mut self, chat: &str, seq: i64, key: Option<&str>) -> Result<()> {
        sqlx::query("INSERT INTO messages (chat, seq, owner, idempotency_key) SELECT id, $2, owner, $3 FROM chats WHERE id = $1")
            .bind(chat)
            .bind(seq)
            .bind(key)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    pub async fn finish_message(&mut self, chat: &str, seq: i64) -> Result<()> {
        let query = sqlx::query("UPDATE messages SET done = 1 WHERE chat = $1 AND seq = $2");
        query.bind(chat).bind(seq).execute(&mut *self.0).await?;
        Ok(())
    }
}
