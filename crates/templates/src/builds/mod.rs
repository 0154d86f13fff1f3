//! Users' builds: their records, their logs, and the moment at which a name moves.
//!
//! ```text
//! request ──▶ waiting ──start──▶ building ──▶ ready
//!                                    └──────▶ error    it failed, was cancelled, or was cut short
//! ```
//!
//! Invariant: a name moves only in the transaction that records its build as ready.

mod cache;
mod queue;
mod task;

use std::sync::Arc;

use dormouse_api::home::Home;
use dormouse_api::template::{LogEntry, Reason, Recipe, Status};
use dormouse_base::{BuildId, UserId, now, random};
use dormouse_gateway::Gateway;
use dormouse_oci::Limits;
use dormouse_sandbox::{Sandboxes, Sizes, Spec};
use dormouse_store::{NamedRecord, Store, Table};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::Instrument;

use self::queue::{ActiveBuild, Queues};
use self::task::BuildTask;
use crate::Error;
use crate::build::{self, BuildJob, Environment, Order};
use crate::library::Library;
use crate::version::{format_uuid, split_tag};

/// How many records of each user's builds are kept.
const MAX_RECORDS: usize = 200;
const SERVER_STOPPED: &str = "the server stopped during the build; build again, and the steps that \
    were done are not run again";

/// A build's record, whose `name` is the build's id.
pub type Build = NamedRecord<BuildRecord>;

/// What is stored of a build. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    /// The name of the template that is built.
    pub template: String,
    /// The tags that lead to the build once it is ready.
    pub tags: Vec<String>,
    pub sizes: Sizes,
    pub status: Status,
    /// Why the build has failed.
    pub reason: Option<Reason>,
    pub updated_at: i64,
}

pub struct Builds {
    environment: Arc<Environment>,
    queues: Queues,
    /// Held while a build's end is recorded, so that two builds do not move a name at once.
    finish_lock: Mutex<()>,
}

impl Builds {
    pub fn new(
        library: Arc<Library>,
        sandboxes: Arc<Sandboxes>,
        gateway: Arc<Gateway>,
        home: Home,
        limits: Limits,
    ) -> Self {
        let environment = Environment {
            library,
            sandboxes,
            gateway,
            home,
            limits,
        };
        Self {
            environment: Arc::new(environment),
            queues: Queues::default(),
            finish_lock: Mutex::default(),
        }
    }

    fn library(&self) -> &Library {
        &self.environment.library
    }

    fn store(&self) -> &Store {
        &self.library().store
    }

    /// Lists a user's builds, oldest first.
    pub async fn list(&self, owner: &UserId) -> Result<Vec<Build>, Error> {
        // A build that ends during the query is in the first set. One that starts is in the second.
        let active_before = self.queues.active(owner);
        let mut builds = self
            .store()
            .list::<BuildRecord>(Table::Builds, owner)
            .await?;
        let active_after = self.queues.active(owner);

        for build in &mut builds {
            let id = build.name.as_str();
            let is_active = active_before.contains_key(id) || active_after.contains_key(id);
            if build.spec.status == Status::Building && !is_active {
                build.spec.fail(Reason {
                    message: SERVER_STOPPED.into(),
                    step: String::new(),
                });
            }
        }
        builds.sort_by_key(|build| build.created_at);
        Ok(builds)
    }

    pub async fn get(&self, owner: &UserId, id: &BuildId) -> Result<Build, Error> {
        let builds = self.list(owner).await?;
        let build = builds.into_iter().find(|build| build.name == *id);
        build.ok_or_else(|| Error::Missing("there is no such build".into()))
    }

    /// Returns a page of a build's log.
    ///
    /// Read the build's status first, so that the log of a build which has ended is complete.
    pub async fn log(
        &self,
        owner: &UserId,
        id: &BuildId,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<LogEntry>, Error> {
        if let Some(build) = self.queues.active(owner).get(id) {
            return Ok(build.log.page(offset, limit));
        }
        let stored = self
            .store()
            .get::<Vec<LogEntry>>(Table::BuildLogs, owner, id)
            .await?;
        let entries = stored.map(|row| row.spec).unwrap_or_default();
        Ok(entries.into_iter().skip(offset).take(limit).collect())
    }

    /// Records a build of `NAME` or `NAME:TAG`, which then waits for its files and its recipe.
    pub async fn request(
        &self,
        owner: &UserId,
        given: &str,
        mut tags: Vec<String>,
        sizes: Sizes,
    ) -> Result<Build, Error> {
        let (name, tag) = split_tag(given);
        if given.contains(':') || tags.is_empty() {
            tags.retain(|other| other != tag);
            tags.insert(0, tag.into());
        }
        self.library().check_new_name(owner, name, &tags).await?;
        check_sizes(&sizes)?;
        let snapshot = self
            .environment
            .sandboxes
            .find_snapshot(owner, name)
            .await?;
        if snapshot.is_some() {
            return Err(Error::Conflict(format!(
                "`{name}` is the name of a snapshot"
            )));
        }

        self.make_room_for_record(owner).await?;
        let id = format_uuid(u128::from_ne_bytes(random()));
        let record = BuildRecord {
            template: name.into(),
            tags,
            sizes,
            status: Status::Waiting,
            reason: None,
            updated_at: now(),
        };
        self.store()
            .insert(Table::Builds, owner, &id, &record)
            .await?;
        Ok(Build {
            name: id,
            created_at: record.updated_at,
            spec: record,
        })
    }

    /// Deletes a user's oldest records, except those of builds that are under way.
    async fn make_room_for_record(&self, owner: &UserId) -> Result<(), Error> {
        let builds = self.list(owner).await?;
        let active = self.queues.active(owner);
        let surplus = builds.len().saturating_sub(MAX_RECORDS - 1);
        for build in &builds[..surplus] {
            if !active.contains_key(build.name.as_str()) {
                self.delete_record(owner, build).await?;
            }
        }
        Ok(())
    }

    async fn delete_record(&self, owner: &UserId, build: &Build) -> Result<(), Error> {
        let id = &build.name;
        self.store().remove(Table::BuildLogs, owner, id).await?;
        self.store().remove(Table::Builds, owner, id).await?;
        Ok(())
    }

    /// Starts a build that was requested, and returns at once.
    ///
    /// The build runs to its end whatever the caller does.
    pub async fn start(
        self: &Arc<Self>,
        owner: &UserId,
        id: &BuildId,
        recipe: Recipe,
    ) -> Result<(), Error> {
        let mut record = self.get(owner, id).await?.spec;
        self.check_recipe(owner, &recipe).await?;
        if record.status != Status::Waiting {
            return Err(queue::already_started());
        }
        let active = ActiveBuild::new(&record.template, &recipe);
        let slots = self.queues.add(owner, id, active.clone())?;

        record.status = Status::Building;
        if let Err(error) = self.save_record(owner, id, &record).await {
            self.queues.remove(owner, id);
            active.ended.cancel();
            return Err(error);
        }

        let order = Order {
            id,
            owner,
            template: &record.template,
            sizes: &record.sizes,
            log: active.log.clone(),
            stop: active.stop.clone(),
        };
        // This opens the files that the client has lent, so it must happen before returning.
        let work = BuildJob::new(self.environment.clone(), order, &recipe);

        // The build outlives the request that starts it, so its span has no parent.
        let span = tracing::info_span!(parent: None, "build", build = id.as_str(), user = %owner);
        let task = BuildTask {
            builds: self.clone(),
            owner: owner.clone(),
            id: id.clone(),
            record,
            active,
        };
        tokio::spawn(task.run(work, recipe, slots).instrument(span));
        Ok(())
    }

    async fn check_recipe(&self, owner: &UserId, recipe: &Recipe) -> Result<(), Error> {
        build::check(recipe).map_err(|error| Error::Invalid(format!("{error:#}")))?;
        for alias in build::aliases_of(recipe) {
            self.library().check_alias(owner, alias).await?;
        }
        Ok(())
    }

    async fn save_record(
        &self,
        owner: &UserId,
        id: &BuildId,
        record: &BuildRecord,
    ) -> Result<(), Error> {
        let mut transaction = self.store().begin().await?;
        transaction
            .update(Table::Builds, owner, id, &record.touched())
            .await?;
        transaction.commit().await?;
        Ok(())
    }

    /// Stops a template's builds that are under way, or only the one with the id `only`, and
    /// returns once they have ended.
    pub async fn cancel(
        &self,
        owner: &UserId,
        template: &str,
        only: Option<&BuildId>,
    ) -> Result<(), Error> {
        let (name, _) = split_tag(template);
        let mut builds = self.queues.active(owner);
        builds.retain(|id, build| build.template == name && only.is_none_or(|only| only == id));
        if builds.is_empty() {
            return Err(Error::Missing(format!("`{template}` is not being built")));
        }

        for (id, build) in &builds {
            tracing::info!(build = %id, user = %owner, "build cancelled");
            build.stop.cancel();
        }
        for build in builds.values() {
            build.ended.cancelled().await;
        }
        Ok(())
    }

    /// Removes an alias, one version, or a template with all its builds' records.
    ///
    /// The template's sandboxes are not affected.
    pub async fn remove(&self, owner: &UserId, given: &str) -> Result<(), Error> {
        let (name, tag) = split_tag(given);
        if given.contains(':') {
            return self.library().untag(owner, name, &[tag.into()]).await;
        }
        let was_alias = self.store().remove(Table::Aliases, owner, name).await?;
        if was_alias {
            return Ok(());
        }

        let mut builds = self.list(owner).await?;
        builds.retain(|build| build.spec.template == name);
        if builds
            .iter()
            .any(|build| build.spec.status == Status::Building)
        {
            return Err(Error::Conflict(format!(
                "`{name}` is being built; wait, or run `dormouse template cancel {name}`"
            )));
        }
        for build in &builds {
            self.delete_record(owner, build).await?;
        }
        match self.library().remove_template(owner, name).await {
            // A template whose builds have all failed has records, but no version.
            Err(Error::NoTemplate(_)) if !builds.is_empty() => Ok(()),
            result => result,
        }
    }
}

impl BuildRecord {
    fn fail(&mut self, reason: Reason) {
        self.status = Status::Error;
        self.reason = Some(reason);
    }

    /// A copy of the record that was updated just now.
    fn touched(&self) -> Self {
        Self {
            updated_at: now(),
            ..self.clone()
        }
    }
}

/// Refuses sizes that no sandbox could have.
fn check_sizes(sizes: &Sizes) -> Result<(), Error> {
    Spec::new("", "", "", sizes, false).check()?;
    Ok(())
}
