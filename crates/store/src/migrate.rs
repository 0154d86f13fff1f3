//! Brings a database up to this release's format.
//!
//! A released step is never edited; a change is a further step.

use dormouse_base::now;
use sqlx::SqlitePool;

use crate::{Error, Result};

pub const STEPS: &[&str] = &[
    include_str!("../migrations/0001_first.sql"),
    include_str!("../migrations/0002_snapshots_and_holds.sql"),
    include_str!("../migrations/0003_previews.sql"),
    include_str!("../migrations/0004_app.sql"),
    include_str!("../migrations/0005_repositories.sql"),
    include_str!("../migrations/0006_builds.sql"),
    include_str!("../migrations/0007_memory.sql"),
    include_str!("../migrations/0008_tools.sql"),
    include_str!("../migrations/0009_private.sql"),
    include_str!("../migrations/0010_credentials.sql"),
    include_str!("../migrations/0011_idempotency.sql"),
    include_str!("../migrations/0012_revocations.sql"),
    include_str!("../migrations/0013_branches.sql"),
    include_str!("../migrations/0014_halted.sql"),
    include_str!("../migrations/0015_end_users_names.sql"),
    include_str!("../migrations/0016_paused_schedules.sql"),
    include_str!("../migrations/0017_abandoned_processes.sql"),
];

/// Applies the steps that the database lacks, all in one transaction.
pub async fn run(pool: &SqlitePool, steps: &[&'static str]) -> Result<()> {
    let mut tx = pool.begin().await?;
    let sql = "CREATE TABLE IF NOT EXISTS migrations \
        (version BIGINT PRIMARY KEY, applied_at BIGINT NOT NULL)";
    sqlx::query(sql).execute(&mut *tx).await?;

    let found: i64 = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM migrations")
        .fetch_one(&mut *tx)
        .await?;
    let known = i64::try_from(steps.len()).unwrap_or(i64::MAX);
    if found > known {
        return Err(Error::TooNew { found, known });
    }

    for (version, step) in (1_i64..).zip(steps) {
        if version <= found {
            continue;
        }
        sqlx::raw_sql(*step).execute(&mut *tx).await?;
        sqlx::query("INSERT INTO migrations VALUES ($1, $2)")
            .bind(version)
            .bind(now())
            .execute(&mut *tx)
            .await?;
    }
    tx.commit().await?;

    if found < known {
        tracing::info!(from = found, to = known, "database migrated");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::Store;

    /// A step that fails if it is applied twice.
    const ADD_COLUMN: &str = "ALTER TABLE users ADD COLUMN zone TEXT";

    async fn open_with_further(folder: &Path, further: &[&'static str]) -> Result<Store> {
        Store::open_with(folder, &[STEPS, further].concat()).await
    }

    #[tokio::test]
    async fn a_step_is_applied_once() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let (user, _) = store.add_user("ada").await.unwrap();
        store.close().await;

        for _ in 0..2 {
            let store = open_with_further(folder.path(), &[ADD_COLUMN])
                .await
                .unwrap();
            assert_eq!(store.users().await.unwrap(), std::slice::from_ref(&user));
            store.close().await;
        }
    }

    #[tokio::test]
    async fn a_failed_upgrade_applies_none_of_its_steps() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path()).await.unwrap().close().await;

        let failed = open_with_further(folder.path(), &[ADD_COLUMN, "NOT SQL"]).await;
        assert!(failed.is_err());

        // This would be refused as too new, had the first step been kept.
        Store::open(folder.path()).await.unwrap().close().await;
        open_with_further(folder.path(), &[ADD_COLUMN])
            .await
            .unwrap();
    }

    #[tokio::test]
    async fn a_database_of_a_newer_release_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let newer = open_with_further(folder.path(), &[ADD_COLUMN])
            .await
            .unwrap();
        newer.close().await;

        let opened = Store::open(folder.path()).await;
        assert!(matches!(opened, Err(Error::TooNew { .. })));
    }
}
