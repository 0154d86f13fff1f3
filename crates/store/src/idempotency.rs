//! Sealed records of the requests that came with an idempotency key. Each user and each end user
//! has keys of their own.

use dormouse_base::now;
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Principal, Result, Store, to_json};

const RETENTION_MS: i64 = 24 * 3_600_000;
/// The most records that a user or an end user may have. Past that, the oldest are removed early.
const MAX_RECORDS: i64 = 10_000;

impl Store {
    /// The id of the record for `key`. It is a keyed hash, so that the key itself is not stored.
    fn idempotency_id(&self, principal: &Principal, key: &str) -> String {
        let owner = &principal.owner;
        let end_user = principal.end_user_column();
        self.token(&format!("idempotency {owner}\0{end_user}\0{key}"))
    }

    /// Returns the record that was last saved under `key`, unless it has expired.
    pub async fn idempotency_record<T: DeserializeOwned>(
        &self,
        principal: &Principal,
        key: &str,
    ) -> Result<Option<T>> {
        let id = self.idempotency_id(principal, key);
        let sql = "SELECT sealed FROM idempotency_records WHERE id = $1 AND created_at >= $2";
        let sealed: Option<Vec<u8>> = sqlx::query_scalar(sql)
            .bind(&id)
            .bind(now() - RETENTION_MS)
            .fetch_optional(&self.readers)
            .await?;
        let Some(sealed) = sealed else {
            return Ok(None);
        };
        self.open_idempotency_record(principal, &id, &sealed)
            .map(Some)
    }

    fn open_idempotency_record<T: DeserializeOwned>(
        &self,
        principal: &Principal,
        id: &str,
        sealed: &[u8],
    ) -> Result<T> {
        let json = self.sealer.unseal(&principal.owner, id, sealed)?;
        // The parser's own error could quote a secret.
        serde_json::from_str(json.expose_secret()).map_err(|_| Error::Unseal(id.to_owned()))
    }

    /// Returns the id and the content of each record that is still stored, expired or not.
    pub async fn idempotency_records(&self, principal: &Principal) -> Result<Vec<(String, Value)>> {
        let sql = "SELECT id, sealed FROM idempotency_records WHERE owner = $1 AND end_user = $2";
        let rows: Vec<(String, Vec<u8>)> = sqlx::query_as(sql)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .fetch_all(&self.readers)
            .await?;

        let mut records = Vec::new();
        for (id, sealed) in rows {
            let record: Value = self.open_idempotency_record(principal, &id, &sealed)?;
            records.push((id, record));
        }
        Ok(records)
    }

    /// Rewrites the record with this id, and leaves its expiry as it is.
    pub async fn replace_idempotency_record(
        &self,
        principal: &Principal,
        id: &str,
        record: &Value,
    ) -> Result<()> {
        let json = SecretString::from(to_json(record)?);
        let sealed = self.sealer.seal(&principal.owner, id, &json);
        sqlx::query("UPDATE idempotency_records SET sealed = $2 WHERE id = $1")
            .bind(id)
            .bind(sealed)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Saves a record in place of any that is under `key`.
    pub async fn save_idempotency_record(
        &self,
        principal: &Principal,
        key: &str,
        record: &impl Serialize,
    ) -> Result<()> {
        let id = self.idempotency_id(principal, key);
        let json = SecretString::from(to_json(record)?);
        let sealed = self.sealer.seal(&principal.owner, &id, &json);

        let mut tx = self.begin().await?;
        let upsert = "INSERT INTO idempotency_records VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (id) DO UPDATE SET sealed = $4, created_at = $5";
        sqlx::query(upsert)
            .bind(&id)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .bind(sealed)
            .bind(now())
            .execute(&mut *tx.inner)
            .await?;

        let delete_oldest = "DELETE FROM idempotency_records
            WHERE owner = $1 AND end_user = $2 AND created_at < (
                SELECT created_at FROM idempotency_records WHERE owner = $1 AND end_user = $2
                ORDER BY created_at DESC LIMIT 1 OFFSET $3
            )";
        sqlx::query(delete_oldest)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .bind(MAX_RECORDS - 1)
            .execute(&mut *tx.inner)
            .await?;
        tx.commit().await
    }

    pub async fn remove_idempotency_record(&self, principal: &Principal, key: &str) -> Result<()> {
        sqlx::query("DELETE FROM idempotency_records WHERE id = $1")
            .bind(self.idempotency_id(principal, key))
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Deletes all the records of one user or end user.
    pub async fn erase_idempotency_records(&self, principal: &Principal) -> Result<()> {
        let sql = "DELETE FROM idempotency_records WHERE owner = $1 AND end_user = $2";
        sqlx::query(sql)
            .bind(&principal.owner)
            .bind(principal.end_user_column())
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn remove_expired_idempotency_records(&self) -> Result<()> {
        sqlx::query("DELETE FROM idempotency_records WHERE created_at < $1")
            .bind(now() - RETENTION_MS)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
