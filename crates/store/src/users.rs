//! Users and their keys. Only a key's hash is stored; keys are random, so a fast hash is enough.

use aws_lc_rs::digest::{SHA256, digest};
use dormouse_base::{UserId, new_id, now, random};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction};

const OPERATOR: &str = "operator";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub id: UserId,
    pub name: String,
    /// Whether this is the one user who may manage the host.
    pub operator: bool,
    pub created_at: i64,
    /// Their own limits, as JSON.
    pub quota: Option<String>,
}

fn read(row: &SqliteRow) -> Result<User> {
    Ok(User {
        id: row.try_get("id")?,
        name: row.try_get("name")?,
        operator: row.try_get("operator")?,
        created_at: row.try_get("created_at")?,
        quota: row.try_get("quota")?,
    })
}

pub(crate) fn hash(key: &str) -> String {
    hex::encode(digest(&SHA256, key.as_bytes()))
}

/// A name for a key that is safe to show. It is the start of the key's hash.
pub fn key_id(key: &str) -> String {
    format!("k{}", &hash(key)[..20])
}

impl Store {
    /// Returns the user and their key, which cannot be shown again.
    pub async fn add_user(&self, name: &str) -> Result<(User, String)> {
        let mut tx = self.begin().await?;
        let user = tx.insert_user(name, false).await?;
        let key = tx.replace_key(&user.id).await?;
        tx.commit().await?;
        Ok((user, key))
    }

    /// The operator, who is made at the first call.
    pub async fn operator(&self) -> Result<User> {
        if let Some(operator) = self.users().await?.into_iter().find(|user| user.operator) {
            return Ok(operator);
        }
        let mut tx = self.begin().await?;
        let operator = tx.insert_user(OPERATOR, true).await?;
        tx.commit().await.map(|()| operator)
    }

    /// Gives the user a new key and revokes the old one, with all that it obtained.
    pub async fn replace_key(&self, user: &str) -> Result<String> {
        let mut tx = self.begin().await?;
        let key = tx.replace_key(user).await?;
        tx.commit().await.map(|()| key)
    }

    pub async fn set_quota(&self, user: &str, quota: &str) -> Result<()> {
        sqlx::query("UPDATE users SET quota = $2 WHERE id = $1")
            .bind(user)
            .bind(quota)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn users(&self) -> Result<Vec<User>> {
        sqlx::query("SELECT * FROM users ORDER BY created_at")
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn user(&self, id: &str) -> Result<User> {
        read(
            &sqlx::query("SELECT * FROM users WHERE id = $1")
                .bind(id)
                .fetch_one(&self.readers)
                .await?,
        )
    }

    pub async fn user_with_key(&self, key: &str) -> Result<Option<User>> {
        let query = sqlx::query(
            "SELECT users.* FROM keys JOIN users ON users.id = keys.owner WHERE hash = $1",
        );
        query
            .bind(hash(key))
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }
}

impl Transaction {
    async fn insert_user(&mut self, name: &str, operator: bool) -> Result<User> {
        let query = sqlx::query(
            "INSERT INTO users (id, name, operator, created_at) VALUES ($1, $2, $3, $4) RETURNING *",
        );
        read(
            &query
                .bind(new_id('u'))
                .bind(name)
                .bind(operator)
                .bind(now())
                .fetch_one(&mut *self.0)
                .await?,
        )
    }

    async fn replace_key(&mut self, user: &str) -> Result<String> {
        // Some E2B SDKs refuse keys of any other shape.
        let key = format!("e2b_{}", hex::encode(random::<20>()));
        sqlx::query("DELETE FROM keys WHERE owner = $1")
            .bind(user)
            .execute(&mut *self.0)
            .await?;
        let insert = sqlx::query("INSERT INTO keys VALUES ($1, $2, $3, $4)");
        insert
            .bind(hash(&key))
            .bind(user)
            .bind(now())
            .bind(key_id(&key))
            .execute(&mut *self.0)
            .await?;
        self.remove_revoked().await?;
        self.remove_vault_links(user).await?;
        Ok(key)
    }
}
