//! What sends a chat messages without a person. Each kind has a spec of its own, and goes with its chat.

use dormouse_base::{ChatId, TriggerId, UserId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

/// The kind of trigger that is paused when its issuer is revoked. A stored format.
pub const SCHEDULE: &str = "schedule";

pub trait TriggerSpec: Serialize + DeserializeOwned {
    /// A stored format.
    const KIND: &str;
}

#[derive(Debug, Clone)]
pub struct Trigger<T> {
    pub id: TriggerId,
    pub owner: UserId,
    pub chat: ChatId,
    pub spec: T,
    /// When it next needs attention, if it ever does.
    pub due_at: Option<i64>,
    /// Whether it waits to be resumed, because its issuer has been revoked. It keeps `due_at` meanwhile.
    pub paused: bool,
    pub created_at: i64,
}

fn read<T: TriggerSpec>(row: &SqliteRow) -> Result<Trigger<T>> {
    Ok(Trigger {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        chat: row.try_get("chat")?,
        spec: json(row, "spec")?,
        due_at: row.try_get("due_at")?,
        paused: row.try_get("paused")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Store {
    /// Whoever's it is.
    pub async fn trigger<T: TriggerSpec>(&self, id: &str) -> Result<Option<Trigger<T>>> {
        let query = sqlx::query("SELECT * FROM triggers WHERE id = $1 AND kind = $2")
            .bind(id)
            .bind(T::KIND);
        query
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Oldest first.
    pub async fn triggers<T: TriggerSpec>(&self, owner: &str) -> Result<Vec<Trigger<T>>> {
        let query = sqlx::query(
            "SELECT * FROM triggers WHERE owner = $1 AND kind = $2 ORDER BY created_at, id",
        );
        query
            .bind(owner)
            .bind(T::KIND)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// The id and the spec of each of the owner's chats that has a trigger of this kind.
    pub async fn chats_with_triggers<S: DeserializeOwned>(
        &self,
        owner: &str,
        kind: &str,
    ) -> Result<Vec<(ChatId, S)>> {
        let query = sqlx::query(
            "SELECT id, spec FROM chats WHERE id IN (SELECT chat FROM triggers WHERE owner = $1 AND kind = $2)",
        );
        let mut chats = Vec::new();
        for row in query
            .bind(owner)
            .bind(kind)
            .fetch_all(&self.readers)
            .await?
        {
            chats.push((row.try_get("id")?, json(&row, "spec")?));
        }
        Ok(chats)
    }

    /// Every user's that are due by `time` and not paused, the earliest first.
    pub async fn triggers_due<T: TriggerSpec>(&self, time: i64) -> Result<Vec<Trigger<T>>> {
        let query = sqlx::query(
            "SELECT * FROM triggers WHERE kind = $1 AND due_at <= $2 AND paused = 0 ORDER BY due_at",
        );
        query
            .bind(T::KIND)
            .bind(time)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// Returns the id and the chat of every paused schedule whose chat has not yet been told.
    pub async fn unannounced_pauses(&self) -> Result<Vec<(TriggerId, ChatId)>> {
        let query = sqlx::query_as("SELECT id, chat FROM triggers WHERE notice_due = 1");
        Ok(query.fetch_all(&self.readers).await?)
    }

    /// Lets a paused schedule go on, now as `issuer`'s. It leaves one that is not paused as it is.
    pub async fn resume_schedule(&self, owner: &str, id: &str, issuer: &str) -> Result<()> {
        let sql = "UPDATE triggers SET issuer = $3, visitor = NULL, paused = 0, notice_due = 0
            WHERE id = $1 AND owner = $2 AND paused = 1";
        let mut tx = self.begin().await?;
        sqlx::query(sql)
            .bind(id)
            .bind(owner)
            .bind(issuer)
            .execute(&mut *tx.0)
            .await?;
        // The issuer may have been revoked while its request was under way.
        tx.pause_revoked_schedules().await?;
        tx.commit().await
    }

    /// Whether it was there.
    pub async fn remove_trigger<T: TriggerSpec>(&self, owner: &str, id: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM triggers WHERE id = $1 AND owner = $2 AND kind = $3");
        Ok(query
            .bind(id)
            .bind(owner)
            .bind(T::KIND)
            .execute(&self.writer)
            .await?
            .rows_affected()
            > 0)
    }
}

impl Transaction {
    /// A schedule's issuer is its chat's last sender, or else the owner's key. If that is revoked, it starts paused.
    pub async fn add_trigger<T: TriggerSpec>(&mut self, row: &Trigger<T>) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO triggers (id, owner, chat, kind, spec, due_at, created_at) VALUES ($1, $2, $3, $4, $5, $6, $7)",
        );
        let query = query
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.chat)
            .bind(T::KIND)
            .bind(to_json(&row.spec)?);
        query
            .bind(row.due_at)
            .bind(row.created_at)
            .execute(&mut *self.0)
            .await?;
        if T::KIND == SCHEDULE {
            let sql = "UPDATE triggers SET issuer = COALESCE(
                (SELECT sender FROM chat_senders WHERE chat_senders.chat = triggers.chat),
                (SELECT MIN(keys.id) FROM keys WHERE keys.owner = triggers.owner)
            ) WHERE id = $1";
            sqlx::query(sql).bind(&row.id).execute(&mut *self.0).await?;
            self.pause_revoked_schedules().await?;
        }
        Ok(())
    }

    /// Makes a schedule depend on a second credential, besides its issuer.
    pub async fn set_schedule_visitor(&mut self, id: &str, visitor: &str) -> Result<()> {
        let query = sqlx::query("UPDATE triggers SET visitor = $3 WHERE id = $1 AND kind = $2");
        query
            .bind(id)
            .bind(SCHEDULE)
            .bind(visitor)
            .execute(&mut *self.0)
            .await?;
        self.pause_revoked_schedules().await
    }

    /// Records that a paused schedule's chat is being told. Returns whether that was still due.
    pub async fn mark_pause_announced(&mut self, id: &str) -> Result<bool> {
        let query =
            sqlx::query("UPDATE triggers SET notice_due = 0 WHERE id = $1 AND notice_due = 1")
                .bind(id);
        Ok(query.execute(&mut *self.0).await?.rows_affected() > 0)
    }

    /// Stores its spec and its time, unless it has been removed.
    pub async fn update_trigger<T: TriggerSpec>(&mut self, row: &Trigger<T>) -> Result<()> {
        let query = sqlx::query("UPDATE triggers SET spec = $2, due_at = $3 WHERE id = $1");
        query
            .bind(&row.id)
            .bind(to_json(&row.spec)?)
            .bind(row.due_at)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }
}
