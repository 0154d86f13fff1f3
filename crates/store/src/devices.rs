//! Paired devices. Like a key, a device's cookie is stored only as its hash.

use dormouse_base::{CredentialId, DeviceId, UserId, now, random};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::users::hash;
use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct Device {
    pub id: DeviceId,
    pub owner: UserId,
    pub name: String,
    /// The id of the key or device that made this device's pairing code.
    pub issuer: CredentialId,
    /// The device's push subscription, as JSON.
    pub push: Option<String>,
    pub created_at: i64,
    pub seen_at: i64,
}

fn from_row(row: &SqliteRow) -> Result<Device> {
    Ok(Device {
        id: row.try_get("id")?,
        owner: row.try_get("owner")?,
        name: row.try_get("name")?,
        issuer: row.try_get("issuer")?,
        push: row.try_get("push")?,
        created_at: row.try_get("created_at")?,
        seen_at: row.try_get("seen_at")?,
    })
}

impl Store {
    /// Pairs a device. Returns it with its cookie's value, or `None` if the issuer is revoked.
    pub async fn add_device(
        &self,
        owner: &UserId,
        issuer: &CredentialId,
        name: &str,
    ) -> Result<Option<(Device, String)>> {
        let sql = "INSERT INTO devices (id, owner, hash, name, created_at, seen_at, issuer)
            SELECT $1, $2, $3, $4, $5, $5, $6
            WHERE EXISTS (SELECT 1 FROM keys WHERE id = $6)
            OR EXISTS (SELECT 1 FROM devices WHERE id = $6)
            RETURNING *";
        let cookie = hex::encode(random::<32>());

        let mut tx = self.begin().await?;
        let row = sqlx::query(sql)
            .bind(DeviceId::generate())
            .bind(owner)
            .bind(hash(&cookie))
            .bind(name)
            .bind(now())
            .bind(issuer)
            .fetch_optional(&mut *tx.inner)
            .await?;
        let device = row.as_ref().map(from_row).transpose()?;
        tx.commit().await?;
        Ok(device.map(|device| (device, cookie)))
    }

    pub async fn device_with_cookie(&self, cookie: &str) -> Result<Option<Device>> {
        let row = sqlx::query("SELECT * FROM devices WHERE hash = $1")
            .bind(hash(cookie))
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Returns the owner's devices, oldest first.
    pub async fn devices(&self, owner: &UserId) -> Result<Vec<Device>> {
        let sql = "SELECT * FROM devices WHERE owner = $1 ORDER BY created_at";
        let rows = sqlx::query(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    pub async fn mark_device_seen(&self, id: &DeviceId) -> Result<()> {
        sqlx::query("UPDATE devices SET seen_at = $2 WHERE id = $1")
            .bind(id)
            .bind(now())
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Sets or clears a device's push subscription. A browser that pairs again keeps its
    /// subscription, which then belongs to the new device alone.
    pub async fn set_device_push(&self, id: &DeviceId, push: Option<&str>) -> Result<()> {
        let sql = "UPDATE devices SET push = CASE WHEN id = $1 THEN $2 END
            WHERE id = $1 OR push = $2";
        sqlx::query(sql)
            .bind(id)
            .bind(push)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Deletes a device with all that it obtained. Returns whether the owner had it.
    pub async fn remove_device(&self, owner: &UserId, id: &DeviceId) -> Result<bool> {
        let mut tx = self.begin().await?;
        let deleted = sqlx::query("DELETE FROM devices WHERE owner = $1 AND id = $2")
            .bind(owner)
            .bind(id)
            .execute(&mut *tx.inner)
            .await?;

        let existed = deleted.rows_affected() > 0;
        if existed {
            tx.remove_revoked().await?;
            tx.remove_vault_links(owner).await?;
        }
        tx.commit().await?;
        Ok(existed)
    }
}
