//! Brings a database up to this release's format. A released step is never edited; a change is a further step.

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

pub async fn run(pool: &SqlitePool, steps: &[&'static str]) -> Result<()> {
    let mut tx = pool.begin().await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY, applied_at BIGINT NOT NULL)")
        .execute(&mut *tx)
        .await?;
    let found: i64 = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM migrations")
        .fetch_one(&mut *tx)
        .await?;
    let known = i64::try_from(steps.len()).unwrap_or(i64::MAX);
    if found > known {
        return Err(Error::TooNew { found, known });
    }
    for (version, step) in (1..).zip(steps).filter(|&(version, _)| version > found) {
        sqlx::raw_sql(*step).execute(&mut *tx).await?;
        sqlx::query("INSERT INTO migrations VALUES ($1, $2)")
            .bind(version)
            .bind(now())
            .execute(&mut *tx)
            .await?;
    }
    Ok(tx.commit().await?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Store;

    #[tokio::test]
    async fn steps_apply_once_whole_or_not_at_all_and_never_backwards() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let (user, _) = store.add_user("ada").await.unwrap();
        let grow = "ALTER TABLE users ADD COLUMN zone TEXT";

        store.close().await;
        assert!(
            Store::open_with(folder.path(), &[STEPS, &[grow, "NOT SQL"]].concat())
                .await
                .is_err()
        );
        for _ in 0..2 {
            let store = Store::open_with(folder.path(), &[STEPS, &[grow]].concat())
                .await
                .unwrap();
            assert_eq!(store.users().await.unwrap(), std::slice::from_ref(&user));
            store.close().await;
        }
        assert!(matches!(
            Store::open(folder.path()).await,
            Err(Error::TooNew { .. })
        ));
    }
}
