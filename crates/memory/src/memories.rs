//! Every memory of a server, and the upkeep that each needs.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dormouse_store::{Store, Table};
use fs_err as fs;
use futures_util::StreamExt;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::repository::{Repository, lay_out};
use crate::{
    Allowance, Author, CONVENTIONS, Credentials, Error, Result, Storage, Summariser, Unsaved,
    blocking, text,
};

const REPOSITORY: &str = "repository.git";
const LOOK_EVERY: Duration = Duration::from_secs(1);
const COMPACT_EVERY: Duration = Duration::from_secs(3600);
const FIRST_LOOK: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 4;
/// About what an empty repository takes.
const NEW_MEMORY_BYTES: u64 = 64 << 10;

pub struct Settings {
    pub folder: PathBuf,
    pub storage: Storage,
    /// Of each repository, in bytes.
    pub max_size: u64,
    /// How long changes gather before they are mirrored.
    pub mirror_after: Duration,
    pub zone: TimeZone,
    pub summariser: Option<Arc<dyn Summariser>>,
    pub allowance: Arc<dyn Allowance>,
}

/// A user's own memory, or that of one of their end users.
#[derive(Debug, Clone)]
pub struct Whose {
    pub owner: String,
    pub owner_name: String,
    pub end_user: Option<String>,
}

impl Whose {
    /// It comes of the names, so that an empty home finds the mirror again. Its length is fixed, since git-remote-s3
    /// lists a prefix with no slash at its end.
    pub fn id(&self) -> String {
        blake3::hash(
            serde_json::json!([self.owner_name, self.end_user])
                .to_string()
                .as_bytes(),
        )
        .to_hex()[..32]
            .into()
    }
}

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    end_user: Option<String>,
    zone: Option<String>,
    /// The commit that is the mirror's only one, and since when.
    pub mirrored: Option<(String, i64)>,
    /// Those that this server may have put there, and so may remove.
    pub sent: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Upkeep {
    /// When it is next mirrored, if it is behind.
    due: Option<Instant>,
    compacted: Option<Instant>,
    /// By what has them.
    problems: HashMap<&'static str, String>,
    pub credentials: Option<Credentials>,
    pub issued: Vec<String>,
}

pub struct Memory {
    pub id: String,
    pub owner: String,
    pub end_user: Option<String>,
    pub(crate) folder: PathBuf,
    pub(crate) repository: Repository,
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
    /// The commit that the index is known to be at.
    pub(crate) indexed: tokio::sync::Mutex<String>,
    /// Held by whatever changes the storage. True once the memory has been erased.
    pub(crate) storing: Arc<tokio::sync::Mutex<bool>>,
    /// Held by whatever reads notes in order to write others. Locks are taken in this order, and the writer last.
    pub(crate) deriving: tokio::sync::Mutex<()>,
    /// So many fetches run at once, and so many fetches and pushes may wait on the disk.
    pub(crate) transfers: Semaphore,
    pub(crate) spools: Arc<Semaphore>,
    pub(crate) compacting: tokio::sync::Mutex<()>,
    beginning: tokio::sync::Mutex<()>,
    record: Mutex<Record>,
    upkeep: Mutex<Upkeep>,
}

pub struct Status {
    pub head: String,
    pub bytes: u64,
    pub max_bytes: u64,
    pub zone: String,
    pub mirror: String,
    pub observations: String,
    pub is_behind: bool,
    pub mirrored_at: Option<i64>,
    pub problems: Vec<String>,
}

pub struct Memories {
    store: Store,
    settings: Arc<Settings>,
    all: Mutex<HashMap<String, Arc<Memory>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Memory {
    pub fn head(&self) -> String {
        self.repository.head()
    }

    pub(crate) fn record(&self) -> Record {
        lock(&self.record).clone()
    }

    pub(crate) fn upkeep(&self) -> MutexGuard<'_, Upkeep> {
        lock(&self.upkeep)
    }

    pub(crate) async fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        // Transactions take turns, so no change is lost.
        let (mut tx, mut record) = (self.store.begin().await?, self.record());
        change(&mut record);
        tx.update(Table::Memories, &self.owner, &self.id, &record)
            .await?;
        *lock(&self.record) = record;
        Ok(tx.commit().await?)
    }

    pub fn zone(&self) -> TimeZone {
        self.record()
            .zone
            .and_then(|name| TimeZone::get(&name).ok())
            .unwrap_or_else(|| self.settings.zone.clone())
    }

    pub async fn set_zone(&self, name: &str) -> Result<()> {
        let unknown = |_| {
            Error::Invalid(format!(
                "`{}` is no time zone; write it as Europe/Paris",
                text::shown(name)
            ))
        };
        let zone = TimeZone::get(name.trim()).map_err(unknown)?;
        self.change_record(|record| record.zone = zone.iana_name().map(Into::into))
            .await
    }

    fn is_behind(&self) -> bool {
        self.record()
            .mirrored
            .is_none_or(|(commit, _)| commit != self.head())
            || self.has_unsent()
            || self.is_forgetting()
    }

    pub fn problems(&self) -> Vec<String> {
        let mut all: Vec<_> = self
            .upkeep()
            .problems
            .iter()
            .map(|(part, why)| format!("{part}: {why}"))
            .collect();
        all.sort();
        all
    }

    pub fn status(&self) -> Status {
        let storage = &self.settings.storage;
        let mut problems = self.problems();
        match self.unsaved() {
            Ok(unsaved) => problems.extend(unsaved.iter().map(Unsaved::notice)),
            Err(error) => problems.push(format!("the unsaved work cannot be listed: {error}")),
        }
        Status {
            head: self.head(),
            bytes: self.repository.size(),
            max_bytes: self.repository.max_size,
            zone: self.zone().iana_name().unwrap_or("UTC").into(),
            mirror: storage.url(&self.mirror_prefix()),
            observations: storage.url(&self.observations_prefix()),
            is_behind: self.is_behind(),
            mirrored_at: self.record().mirrored.map(|(_, time)| time),
            problems,
        }
    }

    /// Shows a failure in the status until the same part succeeds.
    pub(crate) fn note<T>(&self, part: &'static str, done: Result<T>) -> Result<T> {
        match &done {
            Ok(_) => drop(self.upkeep().problems.remove(part)),
            Err(error)
                if self
                    .upkeep()
                    .problems
                    .insert(part, error.to_string())
                    .is_none() =>
            {
                tracing::warn!("memory {}: {part}: {error}", self.id)
            }
            Err(_) => {}
        }
        done
    }

    /// Brings the storage up to date now: observations, what is to be forgotten, and the mirror.
    pub async fn flush(&self) -> Result<()> {
        let erased = self.storing.lock().await;
        let flushed = async {
            if !*erased {
                let forgotten = self.forget_here().await?;
                self.send_observations().await?;
                self.mirror().await?;
                self.forget_there(forgotten).await?;
            }
            Ok(())
        };
        let flushed = self.note("the mirror is behind", flushed.await);
        self.upkeep().due = None;
        flushed
    }

    /// Each upload is the whole history, so a large one waits longer.
    fn is_due(&self) -> bool {
        let wait = || {
            Instant::now()
                + self
                    .settings
                    .mirror_after
                    .max(Duration::from_secs(self.repository.size() >> 20))
        };
        let due = self
            .is_behind()
            .then(|| self.upkeep().due)
            .map(|due| due.unwrap_or_else(wait));
        self.upkeep().due = due;
        due.is_some_and(|due| due <= Instant::now())
    }

    fn is_old(&self) -> bool {
        let compacted = &mut self.upkeep().compacted;
        compacted.get_or_insert_with(Instant::now);
        compacted
            .take_if(|time| time.elapsed() > COMPACT_EVERY)
            .is_some()
    }

    /// One that has no commit yet takes its mirror's, if it has a mirror.
    async fn begin(&self, label: &str) -> Result<()> {
        let (_beginning, erased) = (self.beginning.lock().await, self.storing.lock().await);
        if *erased {
            return Err(Error::Conflict(
                "the memory has just been erased; try again".into(),
            ));
        }
        if !self.head().is_empty() {
            return Ok(());
        }
        let (repository, path) = (&self.repository, self.repository.path.clone());
        blocking(move || Ok(lay_out(&path)?)).await?;
        self.change_record(|record| (record.mirrored, record.sent) = (None, Vec::new()))
            .await?;
        let first = repository
            .commit(
                &[],
                Author::Server,
                &format!("Start as {}", dormouse_base::new_id('h')),
                repository.changes()?,
            )
            .await?;
        repository.writer().await.set_head(&first).await?;
        // If that fails, the two are merged at the first upload.
        let _ = tokio::time::timeout(FIRST_LOOK, self.take_mirror(true)).await;
        if self.head() == first {
            let mut changes = repository.changes()?;
            changes.write(
                "README.md",
                format!("# Memory\n\nThis is what agents know of `{label}`.\n\n{CONVENTIONS}"),
            )?;
            repository
                .change(&first, Author::Server, "Describe the layout", changes)
                .await?;
        }
        Ok(())
    }
}

impl Memories {
    pub async fn open(store: Store, settings: Settings) -> Result<Self> {
        let memories = Self {
            store,
            settings: settings.into(),
            all: Mutex::default(),
        };
        for user in memories.store.users().await? {
            for row in memories
                .store
                .list::<Record>(Table::Memories, &user.id)
                .await?
            {
                let memory = memories.add(&row.name, &user.id, row.spec);
                // What a crash has left half done.
                for entry in std::fs::read_dir(&memory.repository.path)
                    .into_iter()
                    .flatten()
                    .flatten()
                {
                    let _ = entry
                        .file_name()
                        .as_encoded_bytes()
                        .starts_with(b"incoming-")
                        .then(|| fs::remove_dir_all(entry.path()));
                }
                memory.upkeep().compacted =
                    Instant::now().checked_sub(COMPACT_EVERY - Duration::from_secs(60));
            }
        }
        Ok(memories)
    }

    fn add(&self, id: &str, owner: &str, record: Record) -> Arc<Memory> {
        let folder = self.settings.folder.join(id);
        let make = || Memory {
            id: id.into(),
            owner: owner.into(),
            end_user: record.end_user.clone(),
            repository: Repository::open(folder.join(REPOSITORY), self.settings.max_size),
            folder,
            settings: self.settings.clone(),
            store: self.store.clone(),
            indexed: Default::default(),
            storing: Default::default(),
            deriving: Default::default(),
            transfers: Semaphore::new(AT_ONCE),
            spools: Semaphore::new(2 * AT_ONCE).into(),
            compacting: Default::default(),
            beginning: Default::default(),
            record: Mutex::new(record),
            upkeep: Mutex::default(),
        };
        lock(&self.all)
            .entry(id.into())
            .or_insert_with(|| make().into())
            .clone()
    }

    pub fn storage(&self) -> &Storage {
        &self.settings.storage
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<Memory>> {
        lock(&self.all)
            .get(id)
            .filter(|memory| !memory.head().is_empty())
            .cloned()
    }

    pub fn all(&self) -> Vec<Arc<Memory>> {
        lock(&self.all).values().cloned().collect()
    }

    /// It is made at its first use.
    pub async fn get(&self, whose: &Whose) -> Result<Arc<Memory>> {
        let (id, record) = (
            whose.id(),
            Record {
                end_user: whose.end_user.clone(),
                ..Record::default()
            },
        );
        if let Some(memory) = self.by_id(&id) {
            drop(memory.beginning.lock().await);
            return Ok(memory);
        }
        let _room = self
            .settings
            .allowance
            .take(&whose.owner, NEW_MEMORY_BYTES)
            .await?;
        match self
            .store
            .insert(Table::Memories, &whose.owner, &id, &record)
            .await
        {
            Ok(()) | Err(dormouse_store::Error::Taken) => {}
            Err(error) => return Err(error.into()),
        }
        let memory = self.add(&id, &whose.owner, record);
        memory
            .begin(whose.end_user.as_ref().unwrap_or(&whose.owner_name))
            .await?;
        Ok(memory)
    }

    /// `None` if there is none, here or in the storage.
    pub async fn find(&self, whose: &Whose) -> Result<Option<Arc<Memory>>> {
        let is_unknown = self.by_id(&whose.id()).is_none()
            && self
                .settings
                .storage
                .list(&format!("memory/{}", whose.id()))
                .await?
                .is_empty();
        if is_unknown {
            Ok(None)
        } else {
            self.get(whose).await.map(Some)
        }
    }

    /// Removes it here and from the storage. If that fails it can be tried again.
    pub async fn erase(&self, whose: &Whose) -> Result<()> {
        let memory = self.add(
            &whose.id(),
            &whose.owner,
            Record {
                end_user: whose.end_user.clone(),
                ..Record::default()
            },
        );
        let (mut erased, _deriving) = (memory.storing.lock().await, memory.deriving.lock().await);
        memory
            .change_record(|record| record.mirrored = None)
            .await?;
        for prefix in [memory.mirror_prefix(), memory.observations_prefix()] {
            self.settings.storage.remove_all(&prefix).await?;
        }
        let (_writer, folder) = (memory.repository.writer().await, memory.folder.clone());
        // With its head gone, whatever a crash leaves is no memory.
        blocking(move || {
            let _ = fs::remove_file(folder.join(REPOSITORY).join(crate::repository::MAIN));
            Ok(folder
                .exists()
                .then(|| fs::remove_dir_all(&folder))
                .transpose()?)
        })
        .await?;
        self.store
            .remove(Table::Memories, &memory.owner, &memory.id)
            .await?;
        (*erased, _) = (true, lock(&self.all).remove(&memory.id));
        Ok(())
    }

    /// For a shutdown. What fails is in the log, and is done after the next start.
    pub async fn flush(&self) {
        let behind = self
            .all()
            .into_iter()
            .filter(|memory| !memory.head().is_empty() && memory.is_behind());
        futures_util::stream::iter(behind)
            .for_each_concurrent(AT_ONCE, |memory| async move { drop(memory.flush().await) })
            .await;
    }

    /// Runs for as long as the server does. Each failure is in the status, and is tried again.
    pub async fn keep_up(self: Arc<Self>) {
        let (mut mirroring, mut compacting) = (Chores::default(), Chores::default());
        loop {
            tokio::time::sleep(LOOK_EVERY.max(self.settings.mirror_after / 6)).await;
            for memory in self
                .all()
                .into_iter()
                .filter(|memory| !memory.head().is_empty())
            {
                compacting.start(&memory, Memory::is_old, |memory| async move {
                    drop(memory.compact().await)
                });
                mirroring.start(&memory, Memory::is_due, |memory| async move {
                    let _ = memory.note(
                        "the repository",
                        memory
                            .repository
                            .tidy()
                            .await
                            .and(memory.current_index().await.map(drop)),
                    );
                    let _ = memory.flush().await;
                });
            }
        }
    }
}

/// One kind of upkeep. A memory that is slow at it holds up no other kind, and takes one of a few places.
struct Chores {
    places: Arc<Semaphore>,
    running: HashMap<String, AbortOnDropHandle<()>>,
}

impl Default for Chores {
    fn default() -> Self {
        Self {
            places: Semaphore::new(AT_ONCE).into(),
            running: HashMap::new(),
        }
    }
}

impl Chores {
    fn start<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        memory: &Arc<Memory>,
        is_wanted: fn(&Memory) -> bool,
        work: fn(Arc<Memory>) -> F,
    ) {
        if self
            .running
            .get(&memory.id)
            .is_none_or(AbortOnDropHandle::is_finished)
            && is_wanted(memory)
        {
            let (places, work) = (self.places.clone(), work(memory.clone()));
            let task = tokio::spawn(async move {
                let _place = places.acquire().await;
                work.await
            });
            self.running
                .insert(memory.id.clone(), AbortOnDropHandle::new(task));
        }
    }
}
