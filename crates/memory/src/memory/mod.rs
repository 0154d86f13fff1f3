//! One memory: its state and its locks. Each file in this folder adds one group of operations.
//!
//! Locks are taken in this order: `init_lock`, `storage_lock`, `derive_lock`, the repository's
//! writer, and `record_lock` last.

mod briefing;
mod browse;
mod check;
mod credentials;
mod forget;
mod history;
mod import;
mod index;
mod intent;
mod journal;
mod lifecycle;
mod mirror;
mod observations;
mod search;
mod sync;
mod timeline;
mod transfer;
mod unsaved;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use dormouse_base::{EndUserId, MemoryId, UserId};
use dormouse_store::{Store, Table};
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex as AsyncMutex, Semaphore};

pub use self::browse::{Entry, Page};
pub use self::check::{Problem, ProblemKind, Report};
pub use self::history::{AuthorKind, Commit, FileChange, LogFilter};
pub use self::import::Imported;
pub use self::index::INDEX_PREFIX;
pub use self::intent::Forget;
pub use self::journal::TurnRecord;
pub use self::observations::OUTPUT_OMITTED;
pub use self::search::Hit;
pub use self::sync::Status;
pub use self::transfer::Service;
use crate::error::{Error, Result};
use crate::repository::{Repository, folder_size};
use crate::settings::{Reservation, Settings};
use crate::storage::Storage;
use crate::sts::Credentials;
use crate::text;

const REPOSITORY_FOLDER: &str = "repository.git";
const MAX_FETCHES: usize = 4;
const MAX_SPOOLS: usize = 8;

pub struct Memory {
    pub id: MemoryId,
    /// The id of the user whom the memory belongs to.
    pub owner: UserId,
    /// The end user whom the memory is about, unless it is about its owner.
    pub end_user: Option<EndUserId>,
    pub(crate) folder: PathBuf,
    pub(crate) repository: Repository,
    settings: Arc<Settings>,
    store: Store,

    /// Held while the repository gets its first commits.
    init_lock: AsyncMutex<()>,
    /// Held by whatever changes the storage.
    pub(crate) storage_lock: Arc<AsyncMutex<StorageState>>,
    /// Held by whatever reads notes in order to write others.
    derive_lock: AsyncMutex<()>,
    /// Held while the timeline is compacted.
    compaction_lock: AsyncMutex<()>,
    /// The commit that the index is known to be at. Its lock is held while the index changes.
    indexed_head: AsyncMutex<String>,
    /// Held while the record changes, so that no update is lost.
    record_lock: AsyncMutex<()>,

    /// Limits the git processes that serve fetches.
    fetch_slots: Semaphore,
    /// Limits the fetches and pushes whose bodies wait on the disk.
    spool_slots: Arc<Semaphore>,

    record: Mutex<Record>,
    runtime: Mutex<RuntimeState>,
}

#[derive(Default)]
pub(crate) struct StorageState {
    /// Whether the memory has been erased, after which nothing of it may be stored again.
    pub is_erased: bool,
}

/// A memory's row in the database. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    end_user: Option<EndUserId>,
    /// The IANA name of the memory's own time zone.
    zone: Option<String>,
    /// The commit whose bundle is the mirror's only one, and the time at which it became so. The
    /// commit is empty while the mirror is being replaced.
    mirrored: Option<(String, i64)>,
    /// The commits whose bundles this server may have put in the mirror, and so may remove.
    sent: Vec<String>,
}

impl Record {
    pub fn new(end_user: Option<EndUserId>) -> Self {
        Self {
            end_user,
            ..Self::default()
        }
    }
}

/// What is known of a memory only until the server stops.
#[derive(Default)]
struct RuntimeState {
    /// When the memory is next mirrored, if the mirror is behind.
    mirror_due: Option<Instant>,
    /// When the wait for the next compaction began.
    last_compaction: Option<Instant>,
    /// The last error of each job that has not succeeded since.
    failures: HashMap<Job, String>,
    credentials: Option<Credentials>,
    /// The secrets of the last few credentials, newest first.
    issued_secrets: Vec<String>,
}

/// Work whose failure is shown in the memory's status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Job {
    Mirror,
    Repository,
    Journal,
    Compaction,
    Credentials,
}

impl Job {
    /// What the status says before the job's error.
    fn heading(self) -> &'static str {
        match self {
            Self::Mirror => "the mirror is behind",
            Self::Repository => "the repository",
            Self::Journal => "the timeline is behind",
            Self::Compaction => "the timeline is not being coarsened",
            Self::Credentials => "credentials",
        }
    }
}

/// Where a memory's mirror is in the storage.
pub(crate) fn mirror_prefix(id: &MemoryId) -> String {
    format!("memory/{id}")
}

impl Memory {
    pub(crate) fn new(
        id: &MemoryId,
        owner: &UserId,
        record: Record,
        settings: Arc<Settings>,
        store: Store,
    ) -> Self {
        let folder = settings.folder.join(id);
        let repository = Repository::open(folder.join(REPOSITORY_FOLDER), settings.max_size);
        Self {
            id: id.clone(),
            owner: owner.clone(),
            end_user: record.end_user.clone(),
            folder,
            repository,
            settings,
            store,
            init_lock: AsyncMutex::default(),
            storage_lock: Arc::default(),
            derive_lock: AsyncMutex::default(),
            compaction_lock: AsyncMutex::default(),
            indexed_head: AsyncMutex::default(),
            record_lock: AsyncMutex::default(),
            fetch_slots: Semaphore::new(MAX_FETCHES),
            spool_slots: Arc::new(Semaphore::new(MAX_SPOOLS)),
            record: Mutex::new(record),
            runtime: Mutex::default(),
        }
    }

    /// The commit that `main` points at. It is empty until there is a commit.
    pub fn head(&self) -> String {
        self.repository.head()
    }

    pub(crate) fn has_commits(&self) -> bool {
        !self.head().is_empty()
    }

    fn storage(&self) -> &Storage {
        &self.settings.storage
    }

    fn mirror_prefix(&self) -> String {
        mirror_prefix(&self.id)
    }

    fn observations_prefix(&self) -> String {
        format!("observations/{}", self.id)
    }

    /// The file that holds a request to forget until all of it has been carried out.
    fn intent_file(&self) -> PathBuf {
        self.folder.join("forgetting.json")
    }

    fn is_forgetting(&self) -> bool {
        self.intent_file().exists()
    }

    fn record(&self) -> Record {
        self.record.lock().clone()
    }

    /// Changes the record. Nothing sees the change until it is durable.
    async fn update_record(&self, update: impl FnOnce(&mut Record)) -> Result<()> {
        let _updating = self.record_lock.lock().await;
        let mut record = self.record();
        update(&mut record);

        let mut tx = self.store.begin().await?;
        tx.update(Table::Memories, &self.owner, &self.id, &record)
            .await?;
        tx.commit().await?;
        *self.record.lock() = record;
        Ok(())
    }

    /// The time zone of the memory's timeline: its own if it has one, and else the server's.
    pub fn zone(&self) -> TimeZone {
        if let Some(name) = self.record().zone
            && let Ok(zone) = TimeZone::get(&name)
        {
            return zone;
        }
        self.settings.zone.clone()
    }

    pub async fn set_zone(&self, name: &str) -> Result<()> {
        let Ok(zone) = TimeZone::get(name.trim()) else {
            return Err(Error::Invalid(format!(
                "`{}` is no time zone; write it as Europe/Paris",
                text::printable(name)
            )));
        };
        let name = zone.iana_name().map(str::to_owned);
        self.update_record(|record| record.zone = name).await
    }

    /// Sets space aside for a change, if the memory's own limit and its owner's quota allow it.
    async fn reserve(&self, bytes: u64) -> Result<Reservation> {
        self.repository.check_size_limit(bytes)?;
        self.settings.allowance.reserve(&self.owner, bytes).await
    }

    /// What the memory takes of the host's disk, with its mirror and observations unless those are
    /// in a bucket. It blocks.
    pub fn bytes_on_host(&self) -> u64 {
        let mut bytes = folder_size(&self.folder);
        if let Some(storage) = &self.storage().folder {
            bytes += folder_size(&storage.join(self.mirror_prefix()));
            bytes += folder_size(&storage.join(self.observations_prefix()));
        }
        bytes
    }

    /// A line for each job that failed the last time that it ran.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (job, error) in &self.runtime.lock().failures {
            problems.push(format!("{}: {error}", job.heading()));
        }
        problems.sort();
        problems
    }

    /// Passes a job's result on. A failure is logged, and is shown in the status until the same job
    /// succeeds.
    fn track<T>(&self, job: Job, result: Result<T>) -> Result<T> {
        let mut runtime = self.runtime.lock();
        let earlier_failure = match &result {
            Ok(_) => runtime.failures.remove(&job),
            Err(error) => runtime.failures.insert(job, error.to_string()),
        };
        drop(runtime);

        let memory = &self.id;
        let user = &self.owner;
        match (&result, earlier_failure) {
            (Ok(_), None) => {}
            (Ok(_), Some(_)) => tracing::info!(%memory, %user, ?job, "memory job works again"),
            (Err(error), None) => tracing::warn!(%memory, %user, ?job, %error, "memory job failed"),
            (Err(error), Some(_)) => {
                tracing::debug!(%memory, %user, ?job, %error, "memory job failed again");
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use async_trait::async_trait;
    use sqlx::sqlite::SqliteConnectOptions;
    use sqlx::{Connection, SqliteConnection};

    use super::*;
    use crate::settings::Allowance;

    struct Unlimited;

    #[async_trait]
    impl Allowance for Unlimited {
        async fn reserve(&self, _owner: &UserId, _bytes: u64) -> Result<Reservation> {
            Ok(Box::new(()))
        }
    }

    /// A memory that has a row in the database, and no repository.
    async fn stored_memory(home: &Path) -> Memory {
        let store = Store::open(home).await.unwrap();
        let owner = store.operator().await.unwrap().id;
        let id = MemoryId::from("memory");
        let record = Record::default();
        store
            .insert(Table::Memories, &owner, &id, &record)
            .await
            .unwrap();

        let settings = Settings {
            folder: home.join("memory"),
            storage: Storage::in_folder(home.join("storage")).unwrap(),
            max_size: 1 << 20,
            mirror_after: Duration::ZERO,
            zone: TimeZone::UTC,
            summariser: None,
            allowance: Arc::new(Unlimited),
        };
        Memory::new(&id, &owner, record, Arc::new(settings), store)
    }

    /// Has each update of a memory break a constraint that is checked only at the commit.
    async fn make_commits_fail(home: &Path) {
        let options = SqliteConnectOptions::new().filename(home.join(dormouse_store::DATABASE));
        let mut database = SqliteConnection::connect_with(&options).await.unwrap();
        let trap = "CREATE TABLE trap (
                        owner TEXT REFERENCES users (id) DEFERRABLE INITIALLY DEFERRED
                    );
                    CREATE TRIGGER spring AFTER UPDATE ON memories
                    BEGIN INSERT INTO trap VALUES ('nobody'); END";
        sqlx::raw_sql(trap).execute(&mut database).await.unwrap();
    }

    #[tokio::test]
    async fn a_failed_commit_leaves_the_record_as_it_was() {
        let home = tempfile::tempdir().unwrap();
        let memory = stored_memory(home.path()).await;
        let send = |record: &mut Record| record.sent.push("commit".to_owned());
        memory.update_record(send).await.unwrap();
        make_commits_fail(home.path()).await;

        let updated = memory.update_record(|record| record.sent.clear()).await;

        assert!(updated.is_err());
        assert_eq!(memory.record().sent, ["commit"]);
    }
}
