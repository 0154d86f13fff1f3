//! Calls of tools, and when the permissions for them were revoked.

use dormouse_base::{CallId, EndUserId, SandboxId, UserId, now};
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
    /// The sandbox that made the call. The id is empty if a key or a device made it.
    pub sandbox: SandboxId,
    pub status: String,
    pub spec: T,
    pub created_at: i64,
    pub ended_at: Option<i64>,
    /// Whether the call has ended, and its caller has heard how.
    pub is_settled: bool,
}

/// Narrows a list of calls. A field that is `None` matches every call.
#[derive(Debug, Clone, Copy, Default)]
pub struct CallFilter<'a> {
    pub end_user: Option<&'a EndUserId>,
    /// The sandbox that made the calls. An empty id matches the calls of keys and devices.
    pub sandbox: Option<&'a SandboxId>,
    /// A time before which the calls were made.
    pub before: Option<i64>,
}

fn from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<CallRow<T>> {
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
    /// Adds a call. Fails with [`crate::Error::Taken`] if its id is in use.
    pub async fn add_call(&self, row: &CallRow<impl Serialize>) -> Result<()> {
        sqlx::query("INSERT INTO calls VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)")
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.end_user)
            .bind(&row.sandbox)
            .bind(&row.status)
            .bind(to_json(&row.spec)?)
            .bind(row.created_at)
            .bind(row.ended_at)
            .bind(row.is_settled)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Stores a call's progress. Returns whether the call still exists.
    pub async fn update_call(&self, row: &CallRow<impl Serialize>) -> Result<bool> {
        let sql = "UPDATE calls SET status = $2, spec = $3, ended_at = $4, settled = $5
            WHERE id = $1";
        let result = sqlx::query(sql)
            .bind(&row.id)
            .bind(&row.status)
            .bind(to_json(&row.spec)?)
            .bind(row.ended_at)
            .bind(row.is_settled)
            .execute(&self.writer)
            .await?;
        Ok(result.rows_affected() > 0)
    }

    /// Finds a call, whoever owns it.
    pub async fn call<T: DeserializeOwned>(&self, id: &CallId) -> Result<Option<CallRow<T>>> {
        let row = sqlx::query("SELECT * FROM calls WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Returns the owner's calls that match `filter`, newest first.
    pub async fn calls<T: DeserializeOwned>(
        &self,
        owner: &UserId,
        filter: CallFilter<'_>,
        limit: u32,
    ) -> Result<Vec<CallRow<T>>> {
        let sql = "SELECT * FROM calls
            WHERE owner = $1 AND ($2 IS NULL OR end_user = $2)
            AND ($3 IS NULL OR sandbox = $3) AND created_at < $4
            ORDER BY created_at DESC LIMIT $5";
        let rows = sqlx::query(sql)
            .bind(owner)
            .bind(filter.end_user)
            .bind(filter.sandbox)
            .bind(filter.before.unwrap_or(i64::MAX))
            .bind(limit)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Returns every user's calls that are not settled.
    pub async fn open_calls<T: DeserializeOwned>(&self) -> Result<Vec<CallRow<T>>> {
        let rows = sqlx::query("SELECT * FROM calls WHERE settled = 0")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Deletes every user's calls that ended before `time`.
    pub async fn remove_calls_before(&self, time: i64) -> Result<()> {
        sqlx::query("DELETE FROM calls WHERE ended_at < $1")
            .bind(time)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn remove_calls_of(&self, owner: &UserId, end_user: &EndUserId) -> Result<()> {
        sqlx::query("DELETE FROM calls WHERE owner = $1 AND end_user = $2")
            .bind(owner)
            .bind(end_user)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns the namespaces of tools whose permissions were revoked at or after `time`.
    pub async fn revoked_since(&self, owner: &UserId, time: i64) -> Result<Vec<String>> {
        let sql = "SELECT namespace FROM revocations WHERE owner = $1 AND revoked_at >= $2";
        let namespaces = sqlx::query_scalar(sql)
            .bind(owner)
            .bind(time)
            .fetch_all(&self.readers)
            .await?;
        Ok(namespaces)
    }
}

impl Transaction {
    /// Records that the permissions for a namespace of tools end now.
    pub async fn record_revocation(&mut self, owner: &UserId, namespace: &str) -> Result<()> {
        let sql = "INSERT INTO revocations VALUES ($1, $2, $3)
            ON CONFLICT (owner, namespace) DO UPDATE SET revoked_at = $3";
        sqlx::query(sql)
            .bind(owner)
            .bind(namespace)
            .bind(now())
            .execute(&mut *self.inner)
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
        let kept = json!({
            "main:crm.send": "allow",
            "task:vault.delete": "allow",
            "main:gone.pay": "deny",
        });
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
            sandbox: "".into(),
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
        let call = store.call::<Value>(&asking.id).await.unwrap().unwrap();
        assert_eq!(call.spec["connection"], "n1/0");
    }
}
