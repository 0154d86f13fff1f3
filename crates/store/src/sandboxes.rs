//! Sandboxes: what each one is, and the last phase that its task stored.

use dormouse_base::{SandboxId, UserId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

#[derive(Debug, Clone)]
pub struct SandboxRow<T> {
    pub id: SandboxId,
    pub owner: UserId,
    pub name: Option<String>,
    pub spec: T,
    pub phase: String,
    pub failure: Option<String>,
    pub created_at: i64,
}

fn from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<SandboxRow<T>> {
    Ok(SandboxRow {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        name: row.try_get("name")?,
        spec: json(row, "spec")?,
        phase: row.try_get("phase")?,
        failure: row.try_get("failure")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Store {
    pub async fn add_sandbox(&self, row: &SandboxRow<impl Serialize>) -> Result<()> {
        sqlx::query("INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.name)
            .bind(to_json(&row.spec)?)
            .bind(&row.phase)
            .bind(&row.failure)
            .bind(row.created_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns every user's sandboxes, for a server that is starting.
    pub async fn all_sandboxes<T: DeserializeOwned>(&self) -> Result<Vec<SandboxRow<T>>> {
        let rows = sqlx::query("SELECT * FROM sandboxes")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    pub async fn set_sandbox_phase(
        &self,
        id: &SandboxId,
        phase: &str,
        failure: Option<&str>,
    ) -> Result<()> {
        sqlx::query("UPDATE sandboxes SET phase = $2, failure = $3 WHERE id = $1")
            .bind(id)
            .bind(phase)
            .bind(failure)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        sqlx::query("DELETE FROM sandboxes WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}

impl Transaction {
    pub async fn set_sandbox_spec(&mut self, id: &SandboxId, spec: &impl Serialize) -> Result<()> {
        sqlx::query("UPDATE sandboxes SET spec = $2 WHERE id = $1")
            .bind(id)
            .bind(to_json(spec)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::Store;
    use crate::migrate::STEPS;

    #[tokio::test]
    async fn giving_end_users_names_of_their_own_keeps_every_row() {
        let folder = tempfile::tempdir().unwrap();
        let old = Store::open_with(folder.path(), &STEPS[..14]).await.unwrap();
        let rows = "INSERT INTO users (id, name, operator, created_at) VALUES ('u1', 'ada', 0, 1);
            INSERT INTO sandboxes VALUES ('s1', 'u1', 'box', '{}', 'cold', NULL, 1);
            INSERT INTO snapshots VALUES ('n1', 'u1', 'warm', '{}', 1);
            INSERT INTO holds VALUES ('h1', 'u1', 's1', NULL, 1);
            INSERT INTO previews VALUES ('s1', 80, 'u1', 8080);
            INSERT INTO preview_links VALUES ('l1', 'u1', 'k1', 's1', 80, 1, 2)";
        sqlx::raw_sql(rows).execute(&old.writer).await.unwrap();
        old.close().await;

        let store = Store::open(folder.path()).await.unwrap();
        let combinations =
            "SELECT COUNT(*) FROM sandboxes, snapshots, holds, previews, preview_links";
        let count: i64 = sqlx::query_scalar(combinations)
            .fetch_one(&store.readers)
            .await
            .unwrap();
        assert_eq!(count, 1);
    }
}
