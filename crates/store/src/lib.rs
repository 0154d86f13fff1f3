//! All durable records: SQL, migrations, users and sealing.
//!
//! Every statement but those of a memory's index is in this crate, in SQL that PostgreSQL also
//! reads. Every row has an owner, and times are in Unix milliseconds. What a row's `spec` means is
//! the business of the crate that stores it; this one knows nothing of VMs.
//!
//! Most modules add the methods for one kind of record to [`Store`] and [`Transaction`].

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
mod redaction;
mod sandboxes;
mod sealed_records;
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

use crate::sealing::Sealer;

pub use approvals::ApprovalRow;
pub use branches::BranchRow;
pub use calls::{CallFilter, CallRow};
pub use chats::{ChatRow, EventRow, MessageRow};
pub use credentials::{CredentialRow, VAULT_LINK};
pub use devices::Device;
pub use holds::HoldRow;
pub use named::{NamedRecord, Table};
pub use previews::{PreviewLinkRow, PreviewRow};
pub use redaction::SpecTable;
pub use sandboxes::SandboxRow;
pub use sealed_records::{Change, Principal};
pub use secrets::SecretRow;
pub use snapshots::SnapshotRow;
pub use stops::TurnStop;
pub use triggers::{SCHEDULE, Trigger, TriggerSpec};
pub use users::{User, key_id};

/// The name of the database's file.
pub const DATABASE: &str = "dormouse.db";
/// The name of the file that holds the key from which sealing keys and tokens are derived.
pub const MASTER_KEY: &str = "master.key";

const MAX_READERS: u32 = 4;
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

const SQLITE_FULL: &str = "13";
/// SQLite's code for a write-ahead log whose index cannot grow.
const SQLITE_IOERR_SHMSIZE: &str = "4874";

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
        "the database has format {found}, and this release reads up to {known}; \
         run a newer dormouse"
    )]
    TooNew { found: i64, known: i64 },
    #[error(
        "{0} is missing or damaged, and no secret can be opened without it; \
         restore it from a backup"
    )]
    MasterKey(PathBuf),
    #[error("`{0}` cannot be unsealed: it is damaged, or master.key is not the one that sealed it")]
    Unseal(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(failure) = error.as_database_error() else {
            return Self::Sql(error);
        };
        if failure.is_unique_violation() {
            return Self::Taken;
        }
        let is_full = matches!(
            failure.code().as_deref(),
            Some(SQLITE_FULL | SQLITE_IOERR_SHMSIZE)
        );
        if is_full {
            return Self::DiskFull;
        }
        Self::Sql(error)
    }
}

/// The database and the master key. Clones share their connections.
#[derive(Clone)]
pub struct Store {
    /// One connection, so that writers queue here rather than poll SQLite's lock.
    writer: SqlitePool,
    readers: SqlitePool,
    sealer: Arc<Sealer>,
}

/// Changes that are stored together or not at all.
///
/// Other writers wait while a transaction is open, so keep it short.
pub struct Transaction {
    inner: sqlx::Transaction<'static, Sqlite>,
    bytes_added: u64,
}

impl Transaction {
    /// The size of the events and steps that this transaction has added.
    pub fn bytes_added(&self) -> u64 {
        self.bytes_added
    }

    fn count_added(&mut self, body: &str) {
        self.bytes_added += body.len() as u64;
    }

    /// Stores the changes. They are durable once this returns.
    pub async fn commit(self) -> Result<()> {
        Ok(self.inner.commit().await?)
    }
}

impl Store {
    /// Opens the database and the master key in `folder`, making or migrating them as needed.
    pub async fn open(folder: &Path) -> Result<Self> {
        Self::open_with(folder, migrate::STEPS).await
    }

    async fn open_with(folder: &Path, steps: &[&'static str]) -> Result<Self> {
        let database = folder.join(DATABASE);
        let key_file = folder.join(MASTER_KEY);
        // For an existing database, a new key would hide that its secrets are lost.
        let sealer = if database.exists() {
            Sealer::open(&key_file)?
        } else {
            Sealer::open_or_create(&key_file)?
        };

        let options = SqliteConnectOptions::new()
            .filename(database)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("temp_store", "memory")
            .pragma("secure_delete", "on")
            .busy_timeout(BUSY_TIMEOUT);
        let writer = pool_options(1).connect_with(options.clone()).await?;
        migrate::run(&writer, steps).await?;
        // Readers connect last: one that had seen the old columns would misread a `SELECT *`.
        let readers = pool_options(MAX_READERS).connect_with(options).await?;

        Ok(Self {
            writer,
            readers,
            sealer: Arc::new(sealer),
        })
    }

    /// Starts a transaction, once no other is open.
    pub async fn begin(&self) -> Result<Transaction> {
        Ok(Transaction {
            inner: self.writer.begin().await?,
            bytes_added: 0,
        })
    }

    /// Starts to copy the database into `folder` as it is at one instant, and holds up no writer.
    ///
    /// That instant has passed when this returns. The returned future ends when the copy is whole.
    pub async fn begin_copy(&self, folder: &Path) -> impl Future<Output = Result<()>> + use<> {
        let path = folder.join(DATABASE);
        let query = sqlx::query("VACUUM INTO CAST($1 AS TEXT)")
            .bind(path.clone().into_os_string().into_encoded_bytes());
        let readers = self.readers.clone();
        let copying = tokio::spawn(async move { query.execute(&readers).await });

        // SQLite writes the first page only after it has taken its snapshot.
        while !copying.is_finished() && !has_content(&path) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }

        async {
            copying.await.map_err(std::io::Error::from)??;
            Ok(())
        }
    }

    /// Empties the write-ahead log, where rows that have been deleted linger.
    pub async fn flush(&self) -> Result<()> {
        sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)")
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Folds the write-ahead log into the database, so that the one file is whole.
    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// A token for `subject` that is the same at every start, and that nobody without the master
    /// key can work out.
    pub fn token(&self, subject: &str) -> String {
        self.sealer.token(subject)
    }

    /// Whether `token` is the token for `subject`. The comparison takes constant time.
    pub fn is_token(&self, subject: &str, token: &[u8]) -> bool {
        let expected = self.token(subject);
        aws_lc_rs::constant_time::verify_slices_are_equal(expected.as_bytes(), token).is_ok()
    }
}

/// Options for a pool that keeps its connections open for good.
fn pool_options(max_connections: u32) -> SqlitePoolOptions {
    SqlitePoolOptions::new()
        .max_connections(max_connections)
        .test_before_acquire(false)
        .idle_timeout(None)
        .max_lifetime(None)
}

fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

fn to_json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

/// Parses a column that holds JSON.
fn json<T: DeserializeOwned>(row: &SqliteRow, column: &str) -> Result<T> {
    Ok(serde_json::from_str(row.try_get(column)?)?)
}
