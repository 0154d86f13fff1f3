//! Users' secrets, and the server's own sealed values.

use dormouse_base::{SecretId, UserId, now, random};
use secrecy::SecretString;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, json, to_json};

/// A user's secret. [`Store::unseal`] gives its value.
pub struct SecretRow<T> {
    pub id: SecretId,
    pub owner: UserId,
    pub name: String,
    pub spec: T,
    /// The text that a guest holds in place of the value. It stays the same when the value changes.
    pub placeholder: String,
    pub version: i64,
    pub created_at: i64,
    pub updated_at: i64,
    sealed: Vec<u8>,
}

fn from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<SecretRow<T>> {
    Ok(SecretRow {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        name: row.try_get("name")?,
        spec: json(row, "spec")?,
        placeholder: row.try_get("placeholder")?,
        version: row.try_get("version")?,
        created_at: row.try_get("created_at")?,
        updated_at: row.try_get("updated_at")?,
        sealed: row.try_get("sealed")?,
    })
}

impl Store {
    /// Makes the secret, or gives the one of that name a new value and spec.
    pub async fn set_secret<T: Serialize + DeserializeOwned>(
        &self,
        owner: &UserId,
        name: &str,
        spec: &T,
        value: &SecretString,
    ) -> Result<SecretRow<T>> {
        let sql = "INSERT INTO secrets VALUES ($1, $2, $3, $4, $5, $6, 1, $7, $7)
            ON CONFLICT (owner, name)
            DO UPDATE SET spec = $4, sealed = $6, version = secrets.version + 1, updated_at = $7
            RETURNING *";
        let placeholder = format!("dormouse-placeholder-{}", hex::encode(random::<16>()));

        let mut tx = self.begin().await?;
        let row = sqlx::query(sql)
            .bind(SecretId::generate())
            .bind(owner)
            .bind(name)
            .bind(to_json(spec)?)
            .bind(placeholder)
            .bind(self.sealer.seal(owner, name, value))
            .bind(now())
            .fetch_one(&mut *tx.inner)
            .await?;
        tx.commit().await?;
        from_row(&row)
    }

    /// Returns the owner's secrets, sorted by name.
    pub async fn secrets<T: DeserializeOwned>(&self, owner: &UserId) -> Result<Vec<SecretRow<T>>> {
        let sql = "SELECT * FROM secrets WHERE owner = $1 ORDER BY name";
        let rows = sqlx::query(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    pub fn unseal<T>(&self, secret: &SecretRow<T>) -> Result<SecretString> {
        self.sealer
            .unseal(&secret.owner, &secret.name, &secret.sealed)
    }

    pub async fn remove_secret(&self, id: &SecretId) -> Result<()> {
        sqlx::query("DELETE FROM secrets WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Finds and unseals a value that the server keeps for a user, such as a forge's token.
    pub async fn sealed_value(&self, owner: &UserId, name: &str) -> Result<Option<SecretString>> {
        let sql = "SELECT sealed FROM sealed_values WHERE owner = $1 AND name = $2";
        let sealed: Option<Vec<u8>> = sqlx::query_scalar(sql)
            .bind(owner)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        let Some(sealed) = sealed else {
            return Ok(None);
        };
        self.sealer.unseal(owner, name, &sealed).map(Some)
    }

    /// Unseals all the values that the server keeps for a user.
    pub async fn sealed_values(&self, owner: &UserId) -> Result<Vec<SecretString>> {
        let sql = "SELECT name FROM sealed_values WHERE owner = $1";
        let names: Vec<String> = sqlx::query_scalar(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;

        let mut values = Vec::new();
        for name in names {
            if let Some(value) = self.sealed_value(owner, &name).await? {
                values.push(value);
            }
        }
        Ok(values)
    }

    pub async fn remove_sealed_value(&self, owner: &UserId, name: &str) -> Result<()> {
        sqlx::query("DELETE FROM sealed_values WHERE owner = $1 AND name = $2")
            .bind(owner)
            .bind(name)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn set_sealed_value(
        &self,
        owner: &UserId,
        name: &str,
        value: &SecretString,
    ) -> Result<()> {
        let sql = "INSERT INTO sealed_values
            VALUES ($1, $2, $3)
            ON CONFLICT (owner, name) DO UPDATE SET sealed = $3";
        sqlx::query(sql)
            .bind(owner)
            .bind(name)
            .bind(self.sealer.seal(owner, name, value))
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
