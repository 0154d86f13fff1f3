//! Calls of tools, and when the permissions for them were revoked.

use dormouse_base::{CallId, EndUserId, UserId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

#[derive(Debug, Clone)]
pub struct CallRow<T> {
    pub id: CallId,
    pub owner: UserId,
    pub end_user: Option<EndUserId>,
    /// Empty for a key or a device.
    pub sandbox: String,
    pub status: String,
    pub spec: T,
    pub created_at: i64,
    pub ended_at: Option<i64>,
    /// Whether it has ended, and its caller has heard how.
    pub is_settled: bool,
}

/// What is `None` does not matter.
#[derive(Debug, Clone, Copy, Default)]
pub struct CallFilter<'a> {
    pub end_user: Option<&'a str>,
    pub sandbox: Option<&'a str>,
    pub before: Option<i64>,
}

fn read<T: DeserializeOwned>(row: &SqliteRow) -> Result<CallRow<T>> {
    Ok(CallRow {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        end_user: row.try_get("end_user")?,
        sandbox: row.try_get("sandbox")?,
        status: row.try_get("status")?,
        spec: json(row, "spec")?,
        created_at: row.try_get("created_at")?,
        ended_at: row.try_get("ended_at")?,
        is_settled: row.try_get("settled")?,
    })
}

impl Store {
    /// An id that is in use is [`crate::Error::Taken`].
    pub async fn add_call(&self, row: &CallRow<impl Serialize>) -> Result<()> {
        let query = sqlx::query("INSERT INTO calls VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)");
        let query = query
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.end_user)
            .bind(&row.sandbox)
            .bind(&row.status);
        query
            .bind(to_json(&row.spec)?)
            .bind(row.created_at)
            .bind(row.ended_at)
            .bind(row.is_settled)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Whether it was there.
    pub async fn update_call(&self, row: &CallRow<impl Serialize>) -> Result<bool> {
        let query = sqlx::query(
            "UPDATE calls SET status = $2, spec = $3, ended_at = $4, settled = $5 WHERE id = $1",
        );
        let query = query
            .bind(&row.id)
            .bind(&row.status)
            .bind(to_json(&row.spec)?)
            .bind(row.ended_at);
        Ok(query
            .bind(row.is_settled)
            .execute(&self.writer)
            .await?
            .rows_affected()
            > 0)
    }

    pub async fn call<T: DeserializeOwned>(&self, id: &str) -> Result<Option<CallRow<T>>> {
        let query = sqlx::query("SELECT * FROM calls WHERE id = $1");
        query
            .bind(id)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Newest first.
    pub async fn calls<T: DeserializeOwned>(
        &self,
        owner: &str,
        filter: CallFilter<'_>,
        limit: u32,
    ) -> Result<Vec<CallRow<T>>> {
        let query = sqlx::query(
            "SELECT * FROM calls WHERE owner = $1 AND ($2 IS NULL OR end_user = $2) AND ($3 IS NULL OR sandbox = $3)
             AND created_at < $4 ORDER BY created_at DESC LIMIT $5",
        );
        let query = query
            .bind(owner)
            .bind(filter.end_user)
            .bind(filter.sandbox)
            .bind(filter.before.unwrap_or(i64::MAX));
        query
            .bind(limit)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// Every user's that are not settled.
    pub async fn open_calls<T: DeserializeOwned>(&self) -> Result<Vec<CallRow<T>>> {
        let query = sqlx::query("SELECT * FROM calls WHERE settled = 0");
        query
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn remove_calls_before(&self, time: i64) -> Result<()> {
        sqlx::query("DELETE FROM calls WHERE ended_at < $1")
            .bind(time)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn remove_calls_of(&self, owner: &str, end_user: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM calls WHERE owner = $1 AND end_user = $2");
        query
            .bind(owner)
            .bind(end_user)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// The namespaces of tools whose permissions have been revoked at or after `time`.
    pub async fn revoked_since(&self, owner: &str, time: i64) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT namespace FROM revocations WHERE owner = $1 AND revoked_at >= $2",
        );
        Ok(query
            .bind(owner)
            .bind(time)
            .fetch_all(&self.readers)
            .await?)
    }
}

impl Transaction {
    pub async fn record_revocation(&mut self, owner: &str, namespace: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO revocations VALUES ($1, $2, $3) ON CONFLICT (owner, namespace) DO UPDATE SET revoked_at = $3",
        );
        query
            .bind(owner)
            .bind(namespace)
            .bind(now())
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Table;
    use crate::migrate::STEPS;

    #[tokio::test]
    async fn an_upgrade_ends_only_the_permissions_whose_connection_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let step = STEPS
            .iter()
            .position(|step| step.contains("CREATE TABLE revocations"))
            .unwrap();
        let old = Store::open_with(folder.path(), &STEPS[..step])
            .await
            .unwrap();
        let owner = old.operator().await.unwrap().id;
        let kept = json!({"main:crm.send": "allow", "task:vault.delete": "allow", "main:gone.pay": "deny"});
        let mut rules = kept.clone();
        rules["main:gone.send"] = "allow".into();
        old.insert(Table::Agents, &owner, "clerk", &json!({"tools": rules}))
            .await
            .unwrap();
        old.insert(Table::Connections, &owner, "crm", &json!({"id": "n1"}))
            .await
            .unwrap();
        let asking = CallRow {
            id: "h1".into(),
            owner: owner.clone(),
            end_user: None,
            sandbox: String::new(),
            status: "asking".into(),
            spec: json!({"path": "crm.send"}),
            created_at: 1,
            ended_at: None,
            is_settled: false,
        };
        old.add_call(&asking).await.unwrap();
        old.close().await;

        let store = Store::open(folder.path()).await.unwrap();
        let agent = store
            .get::<Value>(Table::Agents, &owner, "clerk")
            .await
            .unwrap()
            .unwrap();
        assert_eq!(agent.spec, json!({"tools": kept}));
        assert_eq!(
            store.call::<Value>("h1").await.unwrap().unwrap().spec["connection"],
            "n1/0"
        );
    }
}
