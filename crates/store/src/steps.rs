//! What the loop on the host has said to its model, and been told.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Result, Store, Transaction, json, to_json};

impl Store {
    /// Oldest first.
    pub async fn steps<T: DeserializeOwned>(&self, chat: &str) -> Result<Vec<T>> {
        let query = sqlx::query("SELECT body FROM steps WHERE chat = $1 ORDER BY seq");
        query
            .bind(chat)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(|row| json(row, "body"))
            .collect()
    }
}

impl Transaction {
    pub async fn add_step(&mut self, chat: &str, body: &impl Serialize) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO steps SELECT id, (SELECT COALESCE(MAX(seq), 0) + 1 FROM steps WHERE chat = $1), owner, $2
             FROM chats WHERE id = $1",
        );
        let body = to_json(body)?;
        self.count_added(&body);
        query.bind(chat).bind(body).execute(&mut *self.0).await?;
        Ok(())
    }

    pub async fn clear_steps(&mut self, chat: &str) -> Result<()> {
        sqlx::query("DELETE FROM steps WHERE chat = $1")
            .bind(chat)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }
}
