//! Named snapshots of sandboxes.

use dormouse_base::{EndUserId, SnapshotId, UserId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, json, to_json};

#[derive(Debug, Clone)]
pub struct SnapshotRow<T> {
    pub id: SnapshotId,
    pub owner: UserId,
    pub name: Option<String>,
    pub spec: T,
    pub created_at: i64,
}

fn from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<SnapshotRow<T>> {
    Ok(SnapshotRow {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        name: row.try_get("name")?,
        spec: json(row, "spec")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Store {
    pub async fn add_snapshot(&self, row: &SnapshotRow<impl Serialize>) -> Result<()> {
        sqlx::query("INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5)")
            .bind(&row.id)
            .bind(&row.owner)
            .bind(&row.name)
            .bind(to_json(&row.spec)?)
            .bind(row.created_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns one user's snapshots, or every user's, oldest first.
    pub async fn snapshots<T: DeserializeOwned>(
        &self,
        owner: Option<&UserId>,
    ) -> Result<Vec<SnapshotRow<T>>> {
        let sql = "SELECT * FROM snapshots
            WHERE owner = COALESCE($1, owner)
            ORDER BY created_at, id";
        let rows = sqlx::query(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Finds a snapshot. An id finds any of the owner's snapshots. A name finds the end user's, or
    /// else the owner's own.
    pub async fn snapshot<T: DeserializeOwned>(
        &self,
        owner: &UserId,
        end_user: Option<&EndUserId>,
        id_or_name: &str,
    ) -> Result<Option<SnapshotRow<T>>> {
        let sql = "SELECT * FROM snapshots
            WHERE owner = $1 AND (id = $2 OR (name = $2 AND end_user IN ($3, '')))
            ORDER BY end_user DESC";
        let row = sqlx::query(sql)
            .bind(owner)
            .bind(id_or_name)
            .bind(end_user.map_or("", EndUserId::as_str))
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Gives a name to snapshot `id`. Returns the snapshot of the same end user that had the name.
    pub async fn move_snapshot_name(
        &self,
        owner: &UserId,
        name: &str,
        id: &SnapshotId,
    ) -> Result<Option<SnapshotId>> {
        let mut tx = self.begin().await?;
        let sql = "UPDATE snapshots SET name = NULL
            WHERE owner = $1 AND name = $2
            AND end_user = (SELECT end_user FROM snapshots WHERE id = $3)
            RETURNING id";
        let previous = sqlx::query_scalar(sql)
            .bind(owner)
            .bind(name)
            .bind(id)
            .fetch_optional(&mut *tx.inner)
            .await?;

        sqlx::query("UPDATE snapshots SET name = $1 WHERE id = $2")
            .bind(name)
            .bind(id)
            .execute(&mut *tx.inner)
            .await?;
        tx.commit().await?;
        Ok(previous)
    }

    pub async fn remove_snapshot(&self, id: &SnapshotId) -> Result<()> {
        sqlx::query("DELETE FROM snapshots WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test]
    async fn moving_a_name_takes_it_from_no_other_end_user() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let owner = store.operator().await.unwrap().id;
        for (id, end_user) in [
            ("own", None),
            ("adas", Some("ada")),
            ("bos", Some("bo")),
            ("newer", Some("ada")),
        ] {
            let spec = json!({"spec": {"metadata": {"dormouse.user": end_user}}});
            let row = SnapshotRow {
                id: id.into(),
                owner: owner.clone(),
                name: None,
                spec,
                created_at: 1,
            };
            store.add_snapshot(&row).await.unwrap();
            let replaced = store
                .move_snapshot_name(&owner, "warm", &row.id)
                .await
                .unwrap();
            let expected = if id == "newer" { Some("adas") } else { None };
            assert_eq!(replaced.as_deref(), expected);
        }

        for (end_user, id) in [
            (None, "own"),
            (Some("ada"), "newer"),
            (Some("bo"), "bos"),
            (Some("cy"), "own"),
        ] {
            let end_user = end_user.map(EndUserId::from);
            let found = store
                .snapshot::<Value>(&owner, end_user.as_ref(), "warm")
                .await
                .unwrap();
            assert_eq!(found.unwrap().id, id);
        }
    }
}
