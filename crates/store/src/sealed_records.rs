//! Sealed records that belong to a user or to one of their end users, each with a kind and a name.

use dormouse_base::{EndUserId, UserId, now};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Error, NamedRecord, Result, Store, to_json};

/// The holder of a record: a user, or one of that user's end users.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Principal {
    pub owner: UserId,
    pub end_user: Option<EndUserId>,
}

impl Principal {
    /// The value of the `end_user` column, which is empty for the user's own records.
    pub(crate) fn end_user_column(&self) -> &str {
        self.end_user.as_deref().unwrap_or_default()
    }

    /// The name under which a record is sealed, which ties it to its row. A stored format.
    fn sealing_name(&self, kind: &str, name: &str) -> String {
        format!("{}\0{kind}\0{name}", self.end_user_column())
    }
}

/// The saving or the removal of one sealed record.
pub struct Change {
    kind: &'static str,
    name: String,
    /// The record's new JSON, or `None` to remove the record.
    value: Option<SecretString>,
}

impl Change {
    pub fn put(kind: &'static str, name: &str, value: &impl Serialize) -> Result<Self> {
        Ok(Self {
            kind,
            name: name.into(),
            value: Some(to_json(value)?.into()),
        })
    }

    pub fn remove(kind: &'static str, name: &str) -> Self {
        Self {
            kind,
            name: name.into(),
            value: None,
        }
    }
}

impl Store {
    fn unseal_record<T: DeserializeOwned>(
        &self,
        principal: &Principal,
        kind: &str,
        row: &SqliteRow,
    ) -> Result<NamedRecord<T>> {
        let name: String = row.try_get("name")?;
        let sealed: &[u8] = row.try_get("sealed")?;

        // The causes are dropped, since the parser's error could quote the value.
        let unreadable = || Error::Unseal(format!("{kind} {name}"));
        let json = self
            .sealer
            .unseal(
                &principal.owner,
                &principal.sealing_name(kind, &name),
                sealed,
            )
            .map_err(|_| unreadable())?;
        let spec = serde_json::from_str(json.expose_secret()).map_err(|_| unreadable())?;

        Ok(NamedRecord {
            name,
            spec,
            created_at: row.try_get("saved_at")?,
        })
    }

    /// Finds a record and unseals it.
    pub async fn sealed_record<T: DeserializeOwned>(
        &self,
        principal: &Principal,
        kind: &str,
        name: &str,
    ) -> Result<Option<T>> {
        let sql = "SELECT * FROM private_records
            WHERE owner = $1 AND end_user = $2 AND kind = $3 AND name = $4";
        let row = sqlx::query(sql)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .bind(kind)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        let Some(row) = row else {
            return Ok(None);
        };
        let record: NamedRecord<T> = self.unseal_record(principal, kind, &row)?;
        Ok(Some(record.spec))
    }

    /// Returns the records of one kind, unsealed and sorted by name.
    pub async fn sealed_records<T: DeserializeOwned>(
        &self,
        principal: &Principal,
        kind: &str,
    ) -> Result<Vec<NamedRecord<T>>> {
        let sql = "SELECT * FROM private_records
            WHERE owner = $1 AND end_user = $2 AND kind = $3
            ORDER BY name";
        let rows = sqlx::query(sql)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .bind(kind)
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|row| self.unseal_record(principal, kind, row))
            .collect()
    }

    /// Finds who holds a record. The names of its kind must be random, so that only one can match.
    pub async fn holder_of_sealed_record(
        &self,
        kind: &str,
        name: &str,
    ) -> Result<Option<Principal>> {
        let sql = "SELECT owner, end_user FROM private_records WHERE kind = $1 AND name = $2";
        let row: Option<(UserId, EndUserId)> = sqlx::query_as(sql)
            .bind(kind)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        let Some((owner, end_user)) = row else {
            return Ok(None);
        };

        let end_user = if end_user.is_empty() {
            None
        } else {
            Some(end_user)
        };
        Ok(Some(Principal { owner, end_user }))
    }

    /// Returns those of the owner's end users who have a sealed record.
    pub async fn end_users_with_sealed_records(&self, owner: &UserId) -> Result<Vec<EndUserId>> {
        let sql = "SELECT DISTINCT end_user FROM private_records
            WHERE owner = $1 AND end_user <> ''";
        let end_users = sqlx::query_scalar(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        Ok(end_users)
    }

    /// Applies all of the changes, or none.
    pub async fn change_sealed_records(
        &self,
        principal: &Principal,
        changes: impl IntoIterator<Item = Change>,
    ) -> Result<()> {
        let upsert = "INSERT INTO private_records VALUES ($1, $2, $3, $4, $5, $6)
            ON CONFLICT (owner, end_user, kind, name) DO UPDATE SET saved_at = $5, sealed = $6";
        let delete = "DELETE FROM private_records
            WHERE owner = $1 AND end_user = $2 AND kind = $3 AND name = $4";

        let mut tx = self.begin().await?;
        for Change { kind, name, value } in changes {
            let sql = if value.is_some() { upsert } else { delete };
            let mut query = sqlx::query(sql)
                .bind(&principal.owner)
                .bind(principal.end_user_column())
                .bind(kind)
                .bind(&name);
            if let Some(value) = value {
                let sealing_name = principal.sealing_name(kind, &name);
                let sealed = self.sealer.seal(&principal.owner, &sealing_name, &value);
                query = query.bind(now()).bind(sealed);
            }
            query.execute(&mut *tx.inner).await?;
        }
        tx.commit().await
    }

    /// Deletes all the sealed records of one user or end user.
    pub async fn erase_sealed_records(&self, principal: &Principal) -> Result<()> {
        sqlx::query("DELETE FROM private_records WHERE owner = $1 AND end_user = $2")
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
