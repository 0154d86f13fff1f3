//! Paired devices. Like a key, a device's cookie is stored only as its hash.

use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::users::hash;
use dormouse_base::{DeviceId, UserId, new_id, now, random};

use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct Device {
    pub id: DeviceId,
    pub owner: UserId,
    pub name: String,
    /// The id of the key or device that made this device's pairing code.
    pub issuer: String,
    /// Its push subscription, as JSON.
    pub push: Option<String>,
    pub created_at: i64,
    pub seen_at: i64,
}

fn read(row: &SqliteRow) -> Result<Device> {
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
    /// Returns the device and its cookie's value, or `None` if the issuer has been revoked.
    pub async fn add_device(
        &self,
        owner: &str,
        issuer: &str,
        name: &str,
    ) -> Result<Option<(Device, String)>> {
        let sql = "INSERT INTO devices (id, owner, hash, name, created_at, seen_at, issuer)
            SELECT $1, $2, $3, $4, $5, $5, $6
            WHERE EXISTS (SELECT 1 FROM keys WHERE id = $6) OR EXISTS (SELECT 1 FROM devices WHERE id = $6)
            RETURNING *";
        let cookie = hex::encode(random::<32>());
        let query = sqlx::query(sql)
            .bind(new_id('d'))
            .bind(owner)
            .bind(hash(&cookie))
            .bind(name);
        let mut tx = self.begin().await?;
        let row = query
            .bind(now())
            .bind(issuer)
            .fetch_optional(&mut *tx.0)
            .await?;
        let device = row.as_ref().map(read).transpose()?;
        tx.commit().await?;
        Ok(device.map(|device| (device, cookie)))
    }

    pub async fn device_with_cookie(&self, cookie: &str) -> Result<Option<Device>> {
        let query = sqlx::query("SELECT * FROM devices WHERE hash = $1").bind(hash(cookie));
        query
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Oldest first.
    pub async fn devices(&self, owner: &str) -> Result<Vec<Device>> {
        let query = sqlx::query("SELECT * FROM devices WHERE owner = $1 ORDER BY created_at");
        query
            .bind(owner)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn mark_device_seen(&self, id: &str) -> Result<()> {
        sqlx::query("UPDATE devices SET seen_at = $2 WHERE id = $1")
            .bind(id)
            .bind(now())
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// A browser that pairs again keeps its subscription, which then belongs to the new device alone.
    pub async fn set_device_push(&self, id: &str, push: Option<&str>) -> Result<()> {
        let sql =
            "UPDATE devices SET push = CASE WHEN id = $1 THEN $2 END WHERE id = $1 OR push = $2";
        sqlx::query(sql)
            .bind(id)
            .bind(push)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Deletes a device with all that it obtained. Returns whether the owner had it.
    pub async fn remove_device(&self, owner: &str, id: &str) -> Result<bool> {
        let mut tx = self.begin().await?;
        let query = sqlx::query("DELETE FROM devices WHERE owner = $1 AND id = $2")
            .bind(owner)
            .bind(id);
        let existed = query.execute(&mut *tx.0).await?.rows_affected() > 0;
        if existed {
            tx.remove_revoked().await?;
            tx.remove_vault_links(owner).await?;
        }
        tx.commit().await?;
        Ok(existed)
    }
}
