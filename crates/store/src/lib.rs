//! All durable records: SQL, migrations, users and sealing.
//!
//! Every statement but those of a memory's index is in this crate, in SQL that PostgreSQL also reads. Every row has an owner. What a
//! row's `spec` means is the business of the crate that stores it; this one knows nothing of VMs.

mod abandoned;
mod approvals;
mod branches;
mod calls;
mod chats;
mod credentials;
mod devices;
mod holds;
mod idempotency;
mod inbox;
mod migrate;
mod named;
mod previews;
mod private;
mod redaction;
mod sandboxes;
mod sealing;
mod secrets;
mod snapshots;
pub mod specs;
mod steps;
mod stops;
mod triggers;
mod usage;
mod users;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{Row, Sqlite, SqlitePool};

pub use approvals::ApprovalRow;
pub use branches::BranchRow;
pub use calls::{CallFilter, CallRow};
pub use chats::{ChatRow, EventRow, MessageRow};
pub use credentials::{CredentialRow, VAULT_LINK};
pub use devices::Device;
pub use holds::HoldRow;
pub use named::{Named, Table};
pub use previews::{PreviewLinkRow, PreviewRow};
pub use private::{Change, Whose};
pub use redaction::Specs;
pub use sandboxes::SandboxRow;
pub use secrets::SecretRow;
pub use snapshots::SnapshotRow;
pub use stops::Stopped;
pub use triggers::{SCHEDULE, Trigger, TriggerSpec};
pub use users::{User, key_id};

pub const DATABASE: &str = "dormouse.db";
pub const MASTER_KEY: &str = "master.key";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the host's disk is full, so nothing can be stored; free some space")]
    DiskFull,
    #[error("that name is taken")]
    Taken,
    #[error("the database failed")]
    Sql(#[source] sqlx::Error),
    #[error("a stored record cannot be read")]
    Record(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "the database has format {found}, and this release reads up to {known}; run a newer dormouse"
    )]
    TooNew { found: i64, known: i64 },
    #[error(
        "{0} is missing or damaged, and no secret can be opened without it; restore it from a backup"
    )]
    MasterKey(PathBuf),
    #[error("`{0}` cannot be unsealed: it is damaged, or master.key is not the one that sealed it")]
    Unseal(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(failure) if failure.is_unique_violation() => Self::Taken,
            // SQLITE_FULL, and SQLITE_IOERR_SHMSIZE when the write-ahead log's index cannot grow.
            Some(failure) if matches!(failure.code().as_deref(), Some("13" | "4874")) => {
                Self::DiskFull
            }
            _ => Self::Sql(error),
        }
    }
}

#[derive(Clone)]
pub struct Store {
    /// One connection, so that writers queue here rather than poll SQLite's lock.
    writer: SqlitePool,
    readers: SqlitePool,
    sealer: Arc<sealing::Sealer>,
}

/// Changes that are stored together or not at all. Others wait while one is open, so keep it short.
pub struct Transaction(sqlx::Transaction<'static, Sqlite>, u64);

impl Transaction {
    /// The bytes of the events and steps that it has added.
    pub fn bytes_added(&self) -> u64 {
        self.1
    }

    fn count_added(&mut self, body: &str) {
        self.1 += body.len() as u64;
    }

    /// Durable once it returns.
    pub async fn commit(self) -> Result<()> {
        Ok(self.0.commit().await?)
    }
}

impl Store {
    /// Opens the database and the master key in `folder`, making or migrating them as needed.
    pub async fn open(folder: &Path) -> Result<Self> {
        Self::open_with(folder, migrate::STEPS).await
    }

    async fn open_with(folder: &Path, steps: &[&'static str]) -> Result<Self> {
        let database = folder.join(DATABASE);
        let sealer = sealing::Sealer::open(&folder.join(MASTER_KEY), !database.exists())?;
        let options = SqliteConnectOptions::new()
            .filename(database)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("temp_store", "memory")
            .pragma("secure_delete", "on")
            .busy_timeout(Duration::from_secs(30));
        let pool = |size| {
            SqlitePoolOptions::new()
                .max_connections(size)
                .test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None)
        };
        let writer = pool(1).connect_with(options.clone()).await?;
        // Readers connect afterwards: one that had seen the old columns would misread a `SELECT *`.
        migrate::run(&writer, steps).await?;
        Ok(Self {
            writer,
            readers: pool(4).connect_with(options).await?,
            sealer: Arc::new(sealer),
        })
    }

    pub async fn begin(&self) -> Result<Transaction> {
        Ok(Transaction(self.writer.begin().await?, 0))
    }

    /// Starts to write the database into `folder`, as it is at one instant, and holds up no writer. That instant has
    /// passed when this returns, and the future that it returns ends when the copy is whole.
    pub async fn begin_copy(&self, folder: &Path) -> impl Future<Output = Result<()>> + use<> {
        let path = folder.join(DATABASE);
        let query = sqlx::query("VACUUM INTO CAST($1 AS TEXT)")
            .bind(path.clone().into_os_string().into_encoded_bytes());
        let readers = self.readers.clone();
        let copying = tokio::spawn(async move { query.execute(&readers).await });
        // SQLite writes the first page only after it has taken its snapshot.
        while !copying.is_finished() && !path.metadata().is_ok_and(|copy| copy.len() > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        async {
            copying.await.map_err(std::io::Error::from)??;
            Ok(())
        }
    }

    /// Empties the write-ahead log, where rows that have been deleted linger.
    pub async fn flush(&self) -> Result<()> {
        Ok(sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)")
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    /// Folds the write-ahead log into the database, so that the one file is whole.
    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// A token for `subject` that is the same at every start and that nobody without the master key can work out.
    pub fn token(&self, subject: &str) -> String {
        self.sealer.token(subject)
    }

    /// Compares in constant time.
    pub fn is_token(&self, subject: &str, token: &[u8]) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(self.token(subject).as_bytes(), token)
            .is_ok()
    }
}

fn to_json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

fn json<T: DeserializeOwned>(row: &SqliteRow, column: &str) -> Result<T> {
    Ok(serde_json::from_str(row.try_get(column)?)?)
}
