//! Links to previews, and the host's ports that previews keep through a restart. Both go with their sandbox.

use dormouse_base::{SandboxId, now};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct PreviewRow {
    pub sandbox: SandboxId,
    /// In the sandbox.
    pub port: u16,
    /// On the host.
    pub listen: u16,
}

/// The link's token is derived from its id and the master key, and is not stored.
#[derive(Debug, Clone)]
pub struct PreviewLinkRow {
    pub id: String,
    /// The id of the key or device that asked for the link.
    pub issuer: String,
    pub sandbox: SandboxId,
    pub port: u16,
    pub created_at: i64,
    pub expires_at: i64,
}

fn read_link(row: &SqliteRow) -> Result<PreviewLinkRow> {
    Ok(PreviewLinkRow {
        id: row.try_get("id")?,
        issuer: row.try_get("issuer")?,
        sandbox: row.try_get("sandbox")?,
        port: row.try_get("port")?,
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
    })
}

impl Store {
    /// Also deletes the sandbox's expired links, so that they do not pile up.
    pub async fn add_preview_link(&self, owner: &str, link: &PreviewLinkRow) -> Result<()> {
        let mut tx = self.begin().await?;
        let prune =
            sqlx::query("DELETE FROM preview_links WHERE sandbox = $1 AND expires_at <= $2");
        prune
            .bind(&link.sandbox)
            .bind(now())
            .execute(&mut *tx.0)
            .await?;
        sqlx::query("INSERT INTO preview_links VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(&link.id)
            .bind(owner)
            .bind(&link.issuer)
            .bind(&link.sandbox)
            .bind(link.port)
            .bind(link.created_at)
            .bind(link.expires_at)
            .execute(&mut *tx.0)
            .await?;
        tx.commit().await
    }

    /// Returns every user's links that have not expired, for a server that is starting.
    pub async fn all_preview_links(&self) -> Result<Vec<PreviewLinkRow>> {
        let query = sqlx::query("SELECT * FROM preview_links WHERE expires_at > $1").bind(now());
        query
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read_link)
            .collect()
    }

    pub async fn remove_preview_links(&self, ids: &[String]) -> Result<()> {
        let mut tx = self.begin().await?;
        for id in ids {
            sqlx::query("DELETE FROM preview_links WHERE id = $1")
                .bind(id)
                .execute(&mut *tx.0)
                .await?;
        }
        tx.commit().await
    }

    pub async fn set_preview(&self, owner: &str, preview: &PreviewRow) -> Result<()> {
        let sql = "INSERT INTO previews VALUES ($1, $2, $3, $4) ON CONFLICT (sandbox, port) DO UPDATE SET listen = $4";
        let query = sqlx::query(sql)
            .bind(&preview.sandbox)
            .bind(preview.port)
            .bind(owner)
            .bind(preview.listen);
        query.execute(&self.writer).await?;
        Ok(())
    }

    /// Every user's, for a server that is starting.
    pub async fn all_previews(&self) -> Result<Vec<PreviewRow>> {
        let rows = sqlx::query_as("SELECT sandbox, port, listen FROM previews")
            .fetch_all(&self.readers)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(sandbox, port, listen)| PreviewRow {
                sandbox,
                port,
                listen,
            })
            .collect())
    }

    /// Whether it was there.
    pub async fn remove_preview(&self, sandbox: &str, port: u16) -> Result<bool> {
        let query = sqlx::query("DELETE FROM previews WHERE sandbox = $1 AND port = $2")
            .bind(sandbox)
            .bind(port);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }
}
