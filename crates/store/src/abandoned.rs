//! Processes that are to be ended when their sandbox next runs. They go with their sandbox.

use crate::{Result, Store};

impl Store {
    pub async fn add_abandoned_process(
        &self,
        owner: &str,
        sandbox: &str,
        process: &str,
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO abandoned_processes VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        );
        query
            .bind(sandbox)
            .bind(owner)
            .bind(process)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Every user's, each as its sandbox and its id, for a server that is starting.
    pub async fn all_abandoned_processes(&self) -> Result<Vec<(String, String)>> {
        let query = sqlx::query_as("SELECT sandbox, process FROM abandoned_processes");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn remove_abandoned_process(&self, sandbox: &str, process: &str) -> Result<()> {
        let query =
            sqlx::query("DELETE FROM abandoned_processes WHERE sandbox = $1 AND process = $2");
        query
            .bind(sandbox)
            .bind(process)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
