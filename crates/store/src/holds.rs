//! Holds, which keep a sandbox awake until they expire. They go with their sandbox.

use crate::{Result, Store};
use dormouse_base::SandboxId;

#[derive(Debug, Clone)]
pub struct HoldRow {
    pub id: String,
    pub sandbox: SandboxId,
    /// The guest's id of the command that it ends with.
    pub process: Option<String>,
    pub expires_at: i64,
}

impl Store {
    pub async fn add_hold(&self, owner: &str, hold: &HoldRow) -> Result<()> {
        let query = sqlx::query("INSERT INTO holds VALUES ($1, $2, $3, $4, $5)")
            .bind(&hold.id)
            .bind(owner);
        query
            .bind(&hold.sandbox)
            .bind(&hold.process)
            .bind(hold.expires_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Every user's, for a server that is starting.
    pub async fn all_holds(&self) -> Result<Vec<HoldRow>> {
        let rows = sqlx::query_as("SELECT id, sandbox, process, expires_at FROM holds")
            .fetch_all(&self.readers)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(id, sandbox, process, expires_at)| HoldRow {
                id,
                sandbox,
                process,
                expires_at,
            })
            .collect())
    }

    pub async fn remove_hold(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM holds WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
