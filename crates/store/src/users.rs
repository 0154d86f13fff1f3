//! Users and their keys. Only a key's hash is stored; keys are random, so a fast hash is enough.

use aws_lc_rs::digest::{SHA256, digest};
use dormouse_base::{CredentialId, UserId, now, random};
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
    /// The user's own limits as JSON, or `None` for the server's defaults.
    pub quota: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Operator,
    Ordinary,
}

fn from_row(row: &SqliteRow) -> Result<User> {
    Ok(User {
        id: row.try_get("id")?,
        name: row.try_get("name")?,
        operator: row.try_get("operator")?,
        created_at: row.try_get("created_at")?,
        quota: row.try_get("quota")?,
    })
}

/// The form in which a key or a cookie is stored.
pub(crate) fn hash(key: &str) -> String {
    hex::encode(digest(&SHA256, key.as_bytes()))
}

/// A name for a key that is safe to show. It is the start of the key's hash.
pub fn key_id(key: &str) -> CredentialId {
    CredentialId::from(format!("k{}", &hash(key)[..20]))
}

impl Store {
    /// Adds a user. Returns them with their key, which cannot be shown again.
    pub async fn add_user(&self, name: &str) -> Result<(User, String)> {
        let mut tx = self.begin().await?;
        let user = tx.insert_user(name, Role::Ordinary).await?;
        let key = tx.replace_key(&user.id).await?;
        tx.commit().await?;
        Ok((user, key))
    }

    /// Returns the operator, who is created at the first call.
    pub async fn operator(&self) -> Result<User> {
        let users = self.users().await?;
        if let Some(operator) = users.into_iter().find(|user| user.operator) {
            return Ok(operator);
        }

        let mut tx = self.begin().await?;
        let operator = tx.insert_user(OPERATOR, Role::Operator).await?;
        tx.commit().await?;
        Ok(operator)
    }

    /// Gives the user a new key and revokes the old one, with all that it obtained.
    pub async fn replace_key(&self, user: &UserId) -> Result<String> {
        let mut tx = self.begin().await?;
        let key = tx.replace_key(user).await?;
        tx.commit().await?;
        Ok(key)
    }

    pub async fn set_quota(&self, user: &UserId, quota: &str) -> Result<()> {
        sqlx::query("UPDATE users SET quota = $2 WHERE id = $1")
            .bind(user)
            .bind(quota)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns every user, oldest first.
    pub async fn users(&self) -> Result<Vec<User>> {
        let rows = sqlx::query("SELECT * FROM users ORDER BY created_at")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Returns a user who must exist.
    pub async fn user(&self, id: &UserId) -> Result<User> {
        let row = sqlx::query("SELECT * FROM users WHERE id = $1")
            .bind(id)
            .fetch_one(&self.readers)
            .await?;
        from_row(&row)
    }

    pub async fn user_with_key(&self, key: &str) -> Result<Option<User>> {
        let sql = "SELECT users.* FROM keys JOIN users ON users.id = keys.owner WHERE hash = $1";
        let row = sqlx::query(sql)
            .bind(hash(key))
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }
}

impl Transaction {
    async fn insert_user(&mut self, name: &str, role: Role) -> Result<User> {
        let sql = "INSERT INTO users (id, name, operator, created_at) VALUES ($1, $2, $3, $4)
            RETURNING *";
        let row = sqlx::query(sql)
            .bind(UserId::generate())
            .bind(name)
            .bind(role == Role::Operator)
            .bind(now())
            .fetch_one(&mut *self.inner)
            .await?;
        from_row(&row)
    }

    async fn replace_key(&mut self, user: &UserId) -> Result<String> {
        // Some E2B SDKs refuse keys of any other shape.
        let key = format!("e2b_{}", hex::encode(random::<20>()));
        sqlx::query("DELETE FROM keys WHERE owner = $1")
            .bind(user)
            .execute(&mut *self.inner)
            .await?;
        sqlx::query("INSERT INTO keys VALUES ($1, $2, $3, $4)")
            .bind(hash(&key))
            .bind(user)
            .bind(now())
            .bind(key_id(&key))
            .execute(&mut *self.inner)
            .await?;

        self.remove_revoked().await?;
        self.remove_vault_links(user).await?;
        Ok(key)
    }
}
