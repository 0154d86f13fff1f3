//! Holds, which keep a sandbox awake until they expire. They are deleted with their sandbox.

use dormouse_base::{HoldId, SandboxId, UserId};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct HoldRow {
    pub id: HoldId,
    pub sandbox: SandboxId,
    /// The guest's id of the command with which the hold ends.
    pub process: Option<String>,
    pub expires_at: i64,
}

fn from_row(row: &SqliteRow) -> Result<HoldRow> {
    Ok(HoldRow {
        id: row.try_get("id")?,
        sandbox: row.try_get("sandbox")?,
        process: row.try_get("process")?,
        expires_at: row.try_get("expires_at")?,
    })
}

impl Store {
    pub async fn add_hold(&self, owner: &UserId, hold: &HoldRow) -> Result<()> {
        sqlx::query("INSERT INTO holds VALUES ($1, $2, $3, $4, $5)")
            .bind(&hold.id)
            .bind(owner)
            .bind(&hold.sandbox)
            .bind(&hold.process)
            .bind(hold.expires_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns every user's holds, for a server that is starting.
    pub async fn all_holds(&self) -> Result<Vec<HoldRow>> {
        let rows = sqlx::query("SELECT id, sandbox, process, expires_at FROM holds")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    pub async fn remove_hold(&self, id: &HoldId) -> Result<()> {
        sqlx::query("DELETE FROM holds WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
