//! Sealed records of the requests that came with an idempotency key. Each user and each end user has keys of their own.

use dormouse_base::now;
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result, Store, Whose, to_json};

const KEPT_MS: i64 = 24 * 3_600_000;
/// For each user and each end user. Past this many, the oldest records are removed early.
const MAX_RECORDS: i64 = 10_000;

fn end_user_column(whose: &Whose) -> &str {
    whose.end_user.as_deref().unwrap_or_default()
}

impl Store {
    fn idempotency_id(&self, whose: &Whose, key: &str) -> String {
        self.token(&format!(
            "idempotency {}\0{}\0{key}",
            whose.owner,
            end_user_column(whose)
        ))
    }

    /// The record that was last saved under `key`, unless it has expired.
    pub async fn idempotency_record<T: DeserializeOwned>(
        &self,
        whose: &Whose,
        key: &str,
    ) -> Result<Option<T>> {
        let id = self.idempotency_id(whose, key);
        let query = sqlx::query_scalar(
            "SELECT sealed FROM idempotency_records WHERE id = $1 AND created_at >= $2",
        );
        let sealed: Option<Vec<u8>> = query
            .bind(&id)
            .bind(now() - KEPT_MS)
            .fetch_optional(&self.readers)
            .await?;
        let Some(sealed) = sealed else {
            return Ok(None);
        };
        self.open_idempotency_record(whose, &id, &sealed).map(Some)
    }

    fn open_idempotency_record<T: DeserializeOwned>(
        &self,
        whose: &Whose,
        id: &str,
        sealed: &[u8],
    ) -> Result<T> {
        let json = self.sealer.unseal(&whose.owner, id, sealed)?;
        // The parser's own error could quote a secret.
        serde_json::from_str(json.expose_secret()).map_err(|_| Error::Unseal(id.to_owned()))
    }

    /// All that are still stored, expired or not, each with its id.
    pub async fn idempotency_records(&self, whose: &Whose) -> Result<Vec<(String, Value)>> {
        let query = sqlx::query_as(
            "SELECT id, sealed FROM idempotency_records WHERE owner = $1 AND end_user = $2",
        );
        let rows: Vec<(String, Vec<u8>)> = query
            .bind(&whose.owner)
            .bind(end_user_column(whose))
            .fetch_all(&self.readers)
            .await?;
        let mut records = Vec::new();
        for (id, sealed) in rows {
            let record: Value = self.open_idempotency_record(whose, &id, &sealed)?;
            records.push((id, record));
        }
        Ok(records)
    }

    /// Rewrites the record with this id, and leaves its expiry as it is.
    pub async fn replace_idempotency_record(
        &self,
        whose: &Whose,
        id: &str,
        record: &Value,
    ) -> Result<()> {
        let sealed = self
            .sealer
            .seal(&whose.owner, id, &SecretString::from(to_json(record)?));
        let query = sqlx::query("UPDATE idempotency_records SET sealed = $2 WHERE id = $1");
        query.bind(id).bind(sealed).execute(&self.writer).await?;
        Ok(())
    }

    /// Replaces any record that is under `key`.
    pub async fn save_idempotency_record(
        &self,
        whose: &Whose,
        key: &str,
        record: &impl Serialize,
    ) -> Result<()> {
        let id = self.idempotency_id(whose, key);
        let sealed = self
            .sealer
            .seal(&whose.owner, &id, &SecretString::from(to_json(record)?));
        let mut tx = self.begin().await?;
        sqlx::query(
            "INSERT INTO idempotency_records VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (id) DO UPDATE SET sealed = $4, created_at = $5",
        )
        .bind(&id)
        .bind(&whose.owner)
        .bind(end_user_column(whose))
        .bind(sealed)
        .bind(now())
        .execute(&mut *tx.0)
        .await?;
        sqlx::query(
            "DELETE FROM idempotency_records WHERE owner = $1 AND end_user = $2 AND created_at < (
                 SELECT created_at FROM idempotency_records WHERE owner = $1 AND end_user = $2
                 ORDER BY created_at DESC LIMIT 1 OFFSET $3
             )",
        )
        .bind(&whose.owner)
        .bind(end_user_column(whose))
        .bind(MAX_RECORDS - 1)
        .execute(&mut *tx.0)
        .await?;
        tx.commit().await
    }

    pub async fn remove_idempotency_record(&self, whose: &Whose, key: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM idempotency_records WHERE id = $1");
        query
            .bind(self.idempotency_id(whose, key))
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn erase_idempotency_records(&self, whose: &Whose) -> Result<()> {
        let query =
            sqlx::query("DELETE FROM idempotency_records WHERE owner = $1 AND end_user = $2");
        query
            .bind(&whose.owner)
            .bind(end_user_column(whose))
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn remove_expired_idempotency_records(&self) -> Result<()> {
        let query = sqlx::query("DELETE FROM idempotency_records WHERE created_at < $1");
        query.bind(now() - KEPT_MS).execute(&self.writer).await?;
        Ok(())
    }
}
