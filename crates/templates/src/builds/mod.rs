//! Users' builds: their records, their logs, and the moment at which a name moves.
//!
//! Invariant: a name moves only in the transaction that records its build as ready.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dormouse_api::home::Home;
use dormouse_api::template::{LogEntry, Reason, Recipe, Status};
use dormouse_base::now;
use dormouse_gateway::Gateway;
use dormouse_oci::{Blobs, Lent, Limits};
use dormouse_sandbox::{Sandboxes, Sizes, Spec};
use dormouse_store::{Named, Table};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::build::{self, Log, Work};
use crate::library::names::{row_name, split_tag, uuid};
use crate::{Error, Library, TemplateSpec};

/// For each user. Others wait their turn.
const AT_ONCE: usize = 2;
const MAX_UNDER_WAY: usize = 32;
/// The records that are kept of each user's builds.
const MAX_RECORDS: usize = 200;
/// A client removes its link once its build has started, unless it is killed first.
const LINK_LIFE: Duration = Duration::from_secs(24 * 3600);

/// By its id.
pub type Build = Named<Record>;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub template: String,
    pub tags: Vec<String>,
    pub sizes: Sizes,
    pub status: Status,
    pub reason: Option<Reason>,
    pub updated_at: i64,
}

pub struct Builds {
    pub(crate) library: Arc<Library>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) gateway: Arc<Gateway>,
    home: Home,
    limits: Limits,
    /// By user.
    queues: Mutex<HashMap<String, Queue>>,
    finishing: tokio::sync::Mutex<()>,
}

struct Queue {
    turns: Arc<Semaphore>,
    /// By id.
    under_way: HashMap<String, UnderWay>,
}

#[derive(Clone)]
pub(crate) struct UnderWay {
    template: String,
    /// The keys of the uploads that its recipe names, which stay in the cache until it ends.
    uploads: Arc<[String]>,
    pub log: Arc<Log>,
    pub stop: CancellationToken,
    ended: CancellationToken,
}

impl Builds {
    pub fn new(
        library: Arc<Library>,
        sandboxes: Arc<Sandboxes>,
        gateway: Arc<Gateway>,
        home: Home,
        limits: Limits,
    ) -> Self {
        Self {
            library,
            sandboxes,
            gateway,
            home,
            limits,
            queues: Mutex::default(),
            finishing: tokio::sync::Mutex::default(),
        }
    }

    fn queues(&self) -> MutexGuard<'_, HashMap<String, Queue>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn under_way(&self, owner: &str) -> HashMap<String, UnderWay> {
        self.queues()
            .get(owner)
            .map(|queue| queue.under_way.clone())
            .unwrap_or_default()
    }

    /// It has two folders for each user: one of layers, and one of uploads.
    fn layers(&self) -> PathBuf {
        self.home.cache.join("layers")
    }

    fn limits_of(&self, owner: &str) -> Limits {
        let quota = self
            .sandboxes
            .quota_of(owner)
            .disk_mib
            .map_or(u64::MAX, |mib| mib.saturating_mul(1 << 20));
        Limits {
            size: self.limits.size.min(quota),
            ..self.limits
        }
    }

    pub(crate) fn blobs(&self, owner: &str) -> Blobs {
        Blobs::new(self.layers().join(owner), self.limits_of(owner))
    }

    /// Uploads are kept apart from layers, so that a layer never takes the room of an upload that a build still needs.
    pub(crate) fn uploads(&self, owner: &str) -> Blobs {
        Blobs::new(
            self.layers().join(format!("{owner}.uploads")),
            self.limits_of(owner),
        )
    }

    /// Removes the owner's uploads that do not fit in `room` bytes, and returns the room that is left. Those that
    /// a build under way needs are kept. It blocks.
    pub fn trim_uploads(&self, owner: &str, room: u64) -> u64 {
        self.uploads(owner).trim(room, &self.needed_uploads(owner))
    }

    /// The keys of the uploads that the owner's builds under way name.
    fn needed_uploads(&self, owner: &str) -> HashSet<String> {
        self.under_way(owner)
            .values()
            .flat_map(|build| build.uploads.to_vec())
            .collect()
    }

    /// Removes the owner's cached layers that do not fit in `room` bytes. It blocks.
    pub fn trim_layers(&self, owner: &str, room: u64) {
        self.blobs(owner).trim(room, &HashSet::new());
    }

    /// Removes the cached layers and uploads that nobody has used in this long, and returns how many. It blocks.
    pub fn sweep(&self, unused_for: Duration) -> usize {
        let made_by = now() / 1000 - unused_for.min(LINK_LIFE).as_secs() as i64;
        let is_left = |link: &PathBuf| link.metadata().is_ok_and(|about| about.ctime() <= made_by);
        let links = self
            .home
            .lent_files()
            .filter(is_left)
            .filter(|link| std::fs::remove_file(link).is_ok());
        links.count() + Blobs::sweep(&self.layers(), unused_for)
    }

    /// The file that a client on this machine has linked in place of an upload.
    pub(crate) fn lent(&self, owner: &str, hash: &str) -> Option<Lent> {
        Lent::open(&self.home.lent_file(hash)?, &self.limits_of(owner))
    }

    /// It blocks.
    pub fn has_upload(&self, owner: &str, hash: &str) -> bool {
        self.lent(owner, hash).is_some()
            || self.uploads(owner).get(&build::upload_key(hash)).is_some()
    }

    /// `room` is what is left of the owner's quota, if they have one. It blocks.
    pub fn keep_upload(
        &self,
        owner: &str,
        hash: &str,
        tar: impl Read,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let room = room.unwrap_or(u64::MAX);
        let mut uploads = self.uploads(owner);
        let spare_room = room.saturating_sub(uploads.room_of(&self.needed_uploads(owner)));
        uploads.limits.size = uploads.limits.size.min(spare_room);
        let kept = uploads.put(Some(&build::upload_key(hash)), tar);
        self.trim_uploads(owner, room);
        kept.map(drop)
            .map_err(|error| Error::Invalid(format!("cannot take the upload: {error:#}")))
    }

    /// Oldest first.
    pub async fn list(&self, owner: &str) -> Result<Vec<Build>, Error> {
        // One that ends meanwhile is in the first, and one that starts is in the second.
        let before = self.under_way(owner);
        let (mut all, after) = (
            self.library
                .store
                .list::<Record>(Table::Builds, owner)
                .await?,
            self.under_way(owner),
        );
        let is_lost = |build: &&mut Build| {
            !before.contains_key(&build.name) && !after.contains_key(&build.name)
        };
        for build in all
            .iter_mut()
            .filter(|build| build.spec.status == Status::Building)
            .filter(is_lost)
        {
            let message =
                "the server stopped during the build; build again, and the steps that were done are not run again"
                    .into();
            (build.spec.status, build.spec.reason) = (
                Status::Error,
                Some(Reason {
                    message,
                    step: String::new(),
                }),
            );
        }
        all.sort_by_key(|build| build.created_at);
        Ok(all)
    }

    pub async fn get(&self, owner: &str, id: &str) -> Result<Build, Error> {
        let found = self
            .list(owner)
            .await?
            .into_iter()
            .find(|build| build.name == id);
        found.ok_or_else(|| Error::Missing("there is no such build".into()))
    }

    /// Ask for it after the build's status, so that a build which has ended has all of it.
    pub async fn log(
        &self,
        owner: &str,
        id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<LogEntry>, Error> {
        if let Some(build) = self.under_way(owner).get(id) {
            return Ok(build.log.page(offset, limit));
        }
        let stored = self
            .library
            .store
            .get::<Vec<LogEntry>>(Table::BuildLogs, owner, id)
            .await?;
        Ok(stored
            .into_iter()
            .flat_map(|log| log.spec)
            .skip(offset)
            .take(limit)
            .collect())
    }

    /// Records a build that waits for its files and its recipe.
    pub async fn request(
        &self,
        owner: &str,
        given: &str,
        mut tags: Vec<String>,
        sizes: Sizes,
    ) -> Result<Build, Error> {
        let (name, tag) = split_tag(given);
        if given.contains(':') || tags.is_empty() {
            tags.retain(|other| other != tag);
            tags.insert(0, tag.into());
        }
        self.library.check_new(owner, name, &tags).await?;
        Spec::new("", "", "", &sizes, false).check()?;
        if self.sandboxes.find_snapshot(owner, name).await?.is_some() {
            return Err(Error::Conflict(format!(
                "`{name}` is the name of a snapshot"
            )));
        }
        let (all, busy) = (self.list(owner).await?, self.under_way(owner));
        for old in all
            .iter()
            .rev()
            .skip(MAX_RECORDS - 1)
            .filter(|old| !busy.contains_key(&old.name))
        {
            self.forget(owner, &old.name).await?;
        }
        let id = uuid(u128::from_ne_bytes(dormouse_base::random()));
        let record = Record {
            template: name.into(),
            tags,
            sizes,
            status: Status::Waiting,
            reason: None,
            updated_at: now(),
        };
        self.library
            .store
            .put(Table::Builds, owner, &id, &record, false)
            .await?;
        Ok(Build {
            name: id,
            created_at: record.updated_at,
            spec: record,
        })
    }

    async fn forget(&self, owner: &str, id: &str) -> Result<(), Error> {
        self.library
            .store
            .remove(Table::BuildLogs, owner, id)
            .await?;
        Ok(self
            .library
            .store
            .remove(Table::Builds, owner, id)
            .await
            .map(drop)?)
    }

    /// Returns at once. The build runs to its end whatever the caller does.
    pub async fn start(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        recipe: Recipe,
    ) -> Result<(), Error> {
        let mut record = self.get(owner, id).await?.spec;
        let [stop, ended] = [(); 2].map(|()| CancellationToken::new());
        let uploads = build::uploads_of(&recipe)
            .map(|hash| build::upload_key(hash))
            .collect();
        let build = UnderWay {
            template: record.template.clone(),
            uploads,
            log: Arc::default(),
            stop,
            ended,
        };
        build::check(&recipe).map_err(|error| Error::Invalid(format!("{error:#}")))?;
        for alias in recipe.dormouse.iter().flat_map(|ours| &ours.aliases) {
            self.library.check_alias(owner, alias).await?;
        }
        let turns = {
            let mut queues = self.queues();
            let queue = queues.entry(owner.into()).or_insert_with(|| Queue {
                turns: Semaphore::new(AT_ONCE).into(),
                under_way: HashMap::new(),
            });
            if record.status != Status::Waiting || queue.under_way.contains_key(id) {
                return Err(Error::Conflict(
                    "this build has been started already".into(),
                ));
            }
            if queue.under_way.len() == MAX_UNDER_WAY {
                return Err(dormouse_sandbox::Error::Quota(format!(
                    "a user may have {MAX_UNDER_WAY} builds under way"
                ))
                .into());
            }
            queue.under_way.insert(id.into(), build.clone());
            queue.turns.clone()
        };
        record.status = Status::Building;
        let stored = self.save(owner, id, &record, None).await;
        // Before this returns, since it opens what the client has lent.
        let work = Work::new(self.clone(), owner, id, &record, &recipe, build.clone());
        let (builds, owner, id, may_run) = (
            self.clone(),
            owner.to_owned(),
            id.to_owned(),
            stored.is_ok(),
        );
        tokio::spawn(async move {
            let _ended = build.ended.clone().drop_guard();
            if may_run {
                // One that is cancelled while it waits runs at once, to its first step.
                let _turn = build.stop.run_until_cancelled(turns.acquire()).await;
                builds.run(&owner, &id, record, recipe, build, work).await;
            }
            builds
                .queues()
                .get_mut(&owner)
                .map(|queue| queue.under_way.remove(&id));
        });
        stored
    }

    /// Stops the template's builds that are under way, or just one, and returns once they have ended.
    pub async fn cancel(
        &self,
        owner: &str,
        template: &str,
        only: Option<&str>,
    ) -> Result<(), Error> {
        let mut builds = self.under_way(owner);
        builds.retain(|id, build| {
            build.template == split_tag(template).0 && only.is_none_or(|only| only == id)
        });
        builds.values().for_each(|build| build.stop.cancel());
        for build in builds.values() {
            build.ended.cancelled().await;
        }
        (!builds.is_empty())
            .then_some(())
            .ok_or_else(|| Error::Missing(format!("`{template}` is not being built")))
    }

    async fn run(
        &self,
        owner: &str,
        id: &str,
        mut record: Record,
        recipe: Recipe,
        build: UnderWay,
        work: Work,
    ) {
        let aliases = recipe
            .dormouse
            .as_ref()
            .map(|ours| ours.aliases.clone())
            .unwrap_or_default();
        let (keeps_disks, log, stop) = (self.library.building.read().await, build.log, build.stop);
        let deadline = tokio::spawn(async move {
            tokio::time::sleep(build::LONGEST).await;
            stop.cancel();
        });
        let made = tokio::task::spawn_blocking(move || work.make(&recipe)).await;
        deadline.abort();
        let made = made.unwrap_or_else(|panic| {
            Err(Reason {
                message: panic.to_string(),
                step: String::new(),
            })
        });
        record.status = if made.is_ok() {
            Status::Ready
        } else {
            Status::Error
        };
        record.reason = made.as_ref().err().cloned();
        let spec = made.ok().map(|spec| TemplateSpec {
            build: Some(id.into()),
            ..spec
        });
        let finish = async {
            let _alone = self.finishing.lock().await;
            // Whoever has corrected a slow build and started another wants the second, whichever ends last.
            for later in self
                .list(owner)
                .await?
                .into_iter()
                .skip_while(|build| build.name != id)
                .map(|build| build.spec)
            {
                if later.status == Status::Ready && later.template == record.template {
                    for tag in record.tags.extract_if(.., |tag| later.tags.contains(tag)) {
                        log.warn(format!(
                            "`{}` stays with a build that was asked for later",
                            row_name(&later.template, &tag)
                        ));
                    }
                }
            }
            self.library
                .store
                .put(Table::BuildLogs, owner, id, &log.page(0, usize::MAX), true)
                .await?;
            self.save(
                owner,
                id,
                &record,
                spec.as_ref().map(|spec| (spec, &aliases[..])),
            )
            .await
        };
        if let Err(error) = finish.await {
            tracing::warn!(
                "cannot record the end of a build of `{}`: {error}",
                record.template
            );
        }
        drop(keeps_disks);
        let _ = self.library.sweep().await; // The hourly one tries again.
        self.sandboxes.sweep().await;
    }

    async fn save(
        &self,
        owner: &str,
        id: &str,
        record: &Record,
        made: Option<(&TemplateSpec, &[String])>,
    ) -> Result<(), Error> {
        let mut tx = self.library.store.begin().await?;
        tx.update(
            Table::Builds,
            owner,
            id,
            &Record {
                updated_at: now(),
                ..record.clone()
            },
        )
        .await?;
        if let Some((spec, aliases)) = made {
            for tag in &record.tags {
                tx.put(
                    Table::Templates,
                    owner,
                    &row_name(&record.template, tag),
                    spec,
                    true,
                )
                .await?;
            }
            for alias in aliases.iter().filter(|alias| **alias != record.template) {
                tx.put(Table::Aliases, owner, alias, &record.template, true)
                    .await?;
            }
        }
        Ok(tx.commit().await?)
    }

    /// Removes an alias, one version, or a template with all that is recorded of it. Its sandboxes are not affected.
    pub async fn remove(&self, owner: &str, given: &str) -> Result<(), Error> {
        let (name, tag) = split_tag(given);
        if given.contains(':') {
            return self.library.untag(owner, name, &[tag.into()]).await;
        }
        if self
            .library
            .store
            .remove(Table::Aliases, owner, name)
            .await?
        {
            return Ok(());
        }
        let builds: Vec<_> = self
            .list(owner)
            .await?
            .into_iter()
            .filter(|build| build.spec.template == name)
            .collect();
        if builds
            .iter()
            .any(|build| build.spec.status == Status::Building)
        {
            return Err(Error::Conflict(format!(
                "`{name}` is being built; wait, or run `dormouse template cancel {name}`"
            )));
        }
        for build in &builds {
            self.forget(owner, &build.name).await?;
        }
        match self.library.remove_versions(owner, name, None).await {
            Err(Error::NoTemplate(_)) if !builds.is_empty() => Ok(()),
            removed => removed,
        }
    }
}
