//! Processes that are to be ended when their sandbox next runs. They are deleted with the sandbox.

use dormouse_base::{SandboxId, UserId};

use crate::{Result, Store};

impl Store {
    /// Records that a process is to be ended. `process` is the guest's id for it.
    pub async fn add_abandoned_process(
        &self,
        owner: &UserId,
        sandbox: &SandboxId,
        process: &str,
    ) -> Result<()> {
        let sql = "INSERT INTO abandoned_processes VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        sqlx::query(sql)
            .bind(sandbox)
            .bind(owner)
            .bind(process)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Returns the sandbox and the id of every user's abandoned processes.
    pub async fn all_abandoned_processes(&self) -> Result<Vec<(SandboxId, String)>> {
        let processes = sqlx::query_as("SELECT sandbox, process FROM abandoned_processes")
            .fetch_all(&self.readers)
            .await?;
        Ok(processes)
    }

    pub async fn remove_abandoned_process(&self, sandbox: &SandboxId, process: &str) -> Result<()> {
        let sql = "DELETE FROM abandoned_processes WHERE sandbox = $1 AND process = $2";
        sqlx::query(sql)
            .bind(sandbox)
            .bind(process)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
