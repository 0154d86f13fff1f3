//! The messages that the agent loop on the host has exchanged with its model.

use dormouse_base::ChatId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Result, Store, Transaction, json, to_json};

impl Store {
    /// Returns a chat's steps, oldest first.
    pub async fn steps<T: DeserializeOwned>(&self, chat: &ChatId) -> Result<Vec<T>> {
        let rows = sqlx::query("SELECT body FROM steps WHERE chat = $1 ORDER BY seq")
            .bind(chat)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(|row| json(row, "body")).collect()
    }
}

impl Transaction {
    pub async fn add_step(&mut self, chat: &ChatId, body: &impl Serialize) -> Result<()> {
        let body = to_json(body)?;
        self.count_added(&body);

        let sql = "INSERT INTO steps
            SELECT id, (SELECT COALESCE(MAX(seq), 0) + 1 FROM steps WHERE chat = $1), owner, $2
            FROM chats WHERE id = $1";
        sqlx::query(sql)
            .bind(chat)
            .bind(body)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    pub async fn clear_steps(&mut self, chat: &ChatId) -> Result<()> {
        sqlx::query("DELETE FROM steps WHERE chat = $1")
            .bind(chat)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
