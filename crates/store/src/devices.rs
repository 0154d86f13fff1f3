//! Paired devices. Like a key, a device's cookie is stored only as its hash.

use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::users::hash;
use crate::{Result, Store, new_id, now, random};

#[derive(Debug, Clone)]
pub struct Device {
    pub id: String,
    pub owner: String,
    pub name: String,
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
        push: row.try_get("push")?,
        created_at: row.try_get("created_at")?,
        seen_at: row.try_get("seen_at")?,
    })
}

impl Store {
    /// Returns the device and its cookie's value.
    pub async fn add_device(&self, owner: &str, name: &str) -> Result<(Device, String)> {
        let (cookie, mut tx) = (hex::encode(random::<32>()), self.begin().await?);
        let query = sqlx::query("INSERT INTO devices VALUES ($1, $2, $3, $4, NULL, $5, $5) RETURNING *");
        let query = query.bind(new_id('d')).bind(owner).bind(hash(&cookie)).bind(name).bind(now());
        let device = read(&query.fetch_one(&mut *tx.0).await?)?;
        tx.commit().await.map(|()| (device, cookie))
    }

    pub async fn device_with_cookie(&self, cookie: &str) -> Result<Option<Device>> {
        let query = sqlx::query("SELECT * FROM devices WHERE hash = $1").bind(hash(cookie));
        query.fetch_optional(&self.readers).await?.as_ref().map(read).transpose()
    }

    /// Oldest first.
    pub async fn devices(&self, owner: &str) -> Result<Vec<Device>> {
        let query = sqlx::query("SELECT * FROM devices WHERE owner = $1 ORDER BY created_at");
        query.bind(owner).fetch_all(&self.readers).await?.iter().map(read).collect()
    }

    pub async fn mark_device_seen(&self, id: &str) -> Result<()> {
        sqlx::query("UPDATE devices SET seen_at = $2 WHERE id = $1").bind(id).bind(now()).execute(&self.writer).await?;
        Ok(())
    }

    /// A browser that pairs again keeps its subscription, which then belongs to the new device alone.
    pub async fn set_device_push(&self, id: &str, push: Option<&str>) -> Result<()> {
        let sql = "UPDATE devices SET push = CASE WHEN id = $1 THEN $2 END WHERE id = $1 OR push = $2";
        sqlx::query(sql).bind(id).bind(push).execute(&self.writer).await?;
        Ok(())
    }

    /// Whether the owner had it.
    pub async fn remove_device(&self, owner: &str, id: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM devices WHERE owner = $1 AND id = $2").bind(owner).bind(id);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }
}
