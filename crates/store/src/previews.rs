//! Links to previews, and the host's ports that previews keep through a restart. Both are deleted
//! with their sandbox.

use dormouse_base::{CredentialId, PreviewLinkId, SandboxId, UserId, now};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct PreviewRow {
    pub sandbox: SandboxId,
    /// The port in the sandbox.
    pub port: u16,
    /// The port on the host.
    pub listen: u16,
}

/// A link to a preview. Its token is derived from its id and the master key, and is not stored.
#[derive(Debug, Clone)]
pub struct PreviewLinkRow {
    pub id: PreviewLinkId,
    /// The id of the key or device that asked for the link.
    pub issuer: CredentialId,
    pub sandbox: SandboxId,
    pub port: u16,
    pub created_at: i64,
    pub expires_at: i64,
}

fn preview_from_row(row: &SqliteRow) -> Result<PreviewRow> {
    Ok(PreviewRow {
        sandbox: row.try_get("sandbox")?,
        port: row.try_get("port")?,
        listen: row.try_get("listen")?,
    })
}

fn link_from_row(row: &SqliteRow) -> Result<PreviewLinkRow> {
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
    /// Adds a link, and deletes the sandbox's expired links so that they do not pile up.
    pub async fn add_preview_link(&self, owner: &UserId, link: &PreviewLinkRow) -> Result<()> {
        let mut tx = self.begin().await?;
        sqlx::query("DELETE FROM preview_links WHERE sandbox = $1 AND expires_at <= $2")
            .bind(&link.sandbox)
            .bind(now())
            .execute(&mut *tx.inner)
            .await?;
        sqlx::query("INSERT INTO preview_links VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(&link.id)
            .bind(owner)
            .bind(&link.issuer)
            .bind(&link.sandbox)
            .bind(link.port)
            .bind(link.created_at)
            .bind(link.expires_at)
            .execute(&mut *tx.inner)
            .await?;
        tx.commit().await
    }

    /// Returns every user's links that have not expired, for a server that is starting.
    pub async fn all_preview_links(&self) -> Result<Vec<PreviewLinkRow>> {
        let rows = sqlx::query("SELECT * FROM preview_links WHERE expires_at > $1")
            .bind(now())
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(link_from_row).collect()
    }

    pub async fn remove_preview_links(&self, ids: &[PreviewLinkId]) -> Result<()> {
        let mut tx = self.begin().await?;
        for id in ids {
            sqlx::query("DELETE FROM preview_links WHERE id = $1")
                .bind(id)
                .execute(&mut *tx.inner)
                .await?;
        }
        tx.commit().await
    }

    /// Records the host's port for a port of a sandbox, in place of any earlier one.
    pub async fn set_preview(&self, owner: &UserId, preview: &PreviewRow) -> Result<()> {
        let sql = "INSERT INTO previews
            VALUES ($1, $2, $3, $4)
            ON CONFLICT (sandbox, port) DO UPDATE SET listen = $4";
        sqlx::query(sql)
            .bind(&preview.sandbox)
            .bind(preview.port)
            .bind(owner)
            .bind(preview.listen)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns every user's previews, for a server that is starting.
    pub async fn all_previews(&self) -> Result<Vec<PreviewRow>> {
        let rows = sqlx::query("SELECT sandbox, port, listen FROM previews")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(preview_from_row).collect()
    }

    /// Deletes a preview. Returns whether it existed.
    pub async fn remove_preview(&self, sandbox: &SandboxId, port: u16) -> Result<bool> {
        let result = sqlx::query("DELETE FROM previews WHERE sandbox = $1 AND port = $2")
            .bind(sandbox)
            .bind(port)
            .execute(&self.writer)
            .await?;
        Ok(result.rows_affected() > 0)
    }
}
