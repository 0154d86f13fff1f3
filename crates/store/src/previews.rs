//! Previews that have a port of their own, which must be the same after a restart. They go with their sandbox.

use crate::{Result, Store};

#[derive(Debug, Clone)]
pub struct PreviewRow {
    pub sandbox: String,
    /// In the sandbox.
    pub port: u16,
    /// On the host.
    pub listen: u16,
}

impl Store {
    pub async fn set_preview(&self, owner: &str, preview: &PreviewRow) -> Result<()> {
        let sql = "INSERT INTO previews VALUES ($1, $2, $3, $4) ON CONFLICT (sandbox, port) DO UPDATE SET listen = $4";
        let query = sqlx::query(sql).bind(&preview.sandbox).bind(preview.port).bind(owner).bind(preview.listen);
        query.execute(&self.writer).await?;
        Ok(())
    }

    /// Every user's, for a server that is starting.
    pub async fn all_previews(&self) -> Result<Vec<PreviewRow>> {
        let rows = sqlx::query_as("SELECT sandbox, port, listen FROM previews").fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(sandbox, port, listen)| PreviewRow { sandbox, port, listen }).collect())
    }

    /// Whether it was there.
    pub async fn remove_preview(&self, sandbox: &str, port: u16) -> Result<bool> {
        let query = sqlx::query("DELETE FROM previews WHERE sandbox = $1 AND port = $2").bind(sandbox).bind(port);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }
}
