//! Triggers, which send a chat messages without a person: schedules, webhooks and the watches on
//! pull requests. Each kind has a spec of its own. A trigger is deleted with its chat.

use dormouse_base::{ChatId, CredentialId, TriggerId, UserId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

/// The kind of trigger that is paused when its issuer is revoked. A stored format.
pub const SCHEDULE: &str = "schedule";

/// The spec of one kind of trigger.
pub trait TriggerSpec: Serialize + DeserializeOwned {
    /// The name of this kind in the database. A stored format.
    const KIND: &str;
}

#[derive(Debug, Clone)]
pub struct Trigger<T> {
    pub id: TriggerId,
    pub owner: UserId,
    pub chat: ChatId,
    pub spec: T,
    /// When the trigger next needs attention, if it ever does.
    pub due_at: Option<i64>,
    /// Whether the trigger waits to be resumed, because its issuer has been revoked. It keeps
    /// `due_at` meanwhile.
    pub paused: bool,
    pub created_at: i64,
}

fn from_row<T: TriggerSpec>(row: &SqliteRow) -> Result<Trigger<T>> {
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
    /// Finds a trigger of this kind, whoever owns it.
    pub async fn trigger<T: TriggerSpec>(&self, id: &TriggerId) -> Result<Option<Trigger<T>>> {
        let row = sqlx::query("SELECT * FROM triggers WHERE id = $1 AND kind = $2")
            .bind(id)
            .bind(T::KIND)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Returns the owner's triggers of this kind, oldest first.
    pub async fn triggers<T: TriggerSpec>(&self, owner: &UserId) -> Result<Vec<Trigger<T>>> {
        let sql = "SELECT * FROM triggers WHERE owner = $1 AND kind = $2 ORDER BY created_at, id";
        let rows = sqlx::query(sql)
            .bind(owner)
            .bind(T::KIND)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Returns the id and the spec of each of the owner's chats that has a trigger of this kind.
    pub async fn chats_with_triggers<S: DeserializeOwned>(
        &self,
        owner: &UserId,
        kind: &str,
    ) -> Result<Vec<(ChatId, S)>> {
        let sql = "SELECT id, spec FROM chats
            WHERE id IN (SELECT chat FROM triggers WHERE owner = $1 AND kind = $2)";
        let rows = sqlx::query(sql)
            .bind(owner)
            .bind(kind)
            .fetch_all(&self.readers)
            .await?;

        let mut chats = Vec::new();
        for row in rows {
            chats.push((row.try_get("id")?, json(&row, "spec")?));
        }
        Ok(chats)
    }

    /// Returns every user's triggers that are due by `time` and not paused, the earliest first.
    pub async fn triggers_due<T: TriggerSpec>(&self, time: i64) -> Result<Vec<Trigger<T>>> {
        let sql = "SELECT * FROM triggers
            WHERE kind = $1 AND due_at <= $2 AND paused = 0
            ORDER BY due_at";
        let rows = sqlx::query(sql)
            .bind(T::KIND)
            .bind(time)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Returns the id and the chat of every paused schedule whose chat has not yet been told.
    pub async fn unannounced_pauses(&self) -> Result<Vec<(TriggerId, ChatId)>> {
        let pauses = sqlx::query_as("SELECT id, chat FROM triggers WHERE notice_due = 1")
            .fetch_all(&self.readers)
            .await?;
        Ok(pauses)
    }

    /// Resumes a paused schedule, with `issuer` as its new issuer. Any other is left as it is.
    pub async fn resume_schedule(
        &self,
        owner: &UserId,
        id: &TriggerId,
        issuer: &CredentialId,
    ) -> Result<()> {
        let sql = "UPDATE triggers SET issuer = $3, visitor = NULL, paused = 0, notice_due = 0
            WHERE id = $1 AND owner = $2 AND paused = 1";
        let mut tx = self.begin().await?;
        sqlx::query(sql)
            .bind(id)
            .bind(owner)
            .bind(issuer)
            .execute(&mut *tx.inner)
            .await?;
        // The issuer may have been revoked while its request was under way.
        tx.pause_revoked_schedules().await?;
        tx.commit().await
    }

    /// Deletes a trigger of this kind. Returns whether the owner had it.
    pub async fn remove_trigger<T: TriggerSpec>(
        &self,
        owner: &UserId,
        id: &TriggerId,
    ) -> Result<bool> {
        let result = sqlx::query("DELETE FROM triggers WHERE id = $1 AND owner = $2 AND kind = $3")
            .bind(id)
            .bind(owner)
            .bind(T::KIND)
            .execute(&self.writer)
            .await?;
        Ok(result.rows_affected() > 0)
    }
}

impl Transaction {
    /// Adds a trigger. A schedule whose issuer has been revoked starts paused.
    pub async fn add_trigger<T: TriggerSpec>(&mut self, row: &Trigger<T>) -> Result<()> {
        let sql = "INSERT INTO triggers (id, owner, chat, kind, spec, due_at, created_at)
            VALUES ($1, $2, $3, $4, $5, $6, $7)";
        sqlx::query(sql)
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.chat)
            .bind(T::KIND)
            .bind(to_json(&row.spec)?)
            .bind(row.due_at)
            .bind(row.created_at)
            .execute(&mut *self.inner)
            .await?;

        if T::KIND == SCHEDULE {
            self.assign_issuer(&row.id).await?;
            self.pause_revoked_schedules().await?;
        }
        Ok(())
    }

    /// Makes the chat's last sender the issuer of a schedule, or else the owner's key.
    async fn assign_issuer(&mut self, schedule: &TriggerId) -> Result<()> {
        let sql = "UPDATE triggers SET issuer = COALESCE(
                (SELECT sender FROM chat_senders WHERE chat_senders.chat = triggers.chat),
                (SELECT MIN(keys.id) FROM keys WHERE keys.owner = triggers.owner)
            ) WHERE id = $1";
        sqlx::query(sql)
            .bind(schedule)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Makes a schedule depend on a second credential, besides its issuer.
    pub async fn set_schedule_visitor(
        &mut self,
        id: &TriggerId,
        visitor: &CredentialId,
    ) -> Result<()> {
        sqlx::query("UPDATE triggers SET visitor = $3 WHERE id = $1 AND kind = $2")
            .bind(id)
            .bind(SCHEDULE)
            .bind(visitor)
            .execute(&mut *self.inner)
            .await?;
        self.pause_revoked_schedules().await
    }

    /// Records that a paused schedule's chat is being told. Returns whether that was still due.
    pub async fn mark_pause_announced(&mut self, id: &TriggerId) -> Result<bool> {
        let sql = "UPDATE triggers SET notice_due = 0 WHERE id = $1 AND notice_due = 1";
        let result = sqlx::query(sql).bind(id).execute(&mut *self.inner).await?;
        Ok(result.rows_affected() > 0)
    }

    /// Stores a trigger's spec and its due time, unless the trigger has been removed.
    pub async fn update_trigger<T: TriggerSpec>(&mut self, row: &Trigger<T>) -> Result<()> {
        sqlx::query("UPDATE triggers SET spec = $2, due_at = $3 WHERE id = $1")
            .bind(&row.id)
            .bind(to_json(&row.spec)?)
            .bind(row.due_at)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
