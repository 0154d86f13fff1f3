//! The task of one build: waits for a slot, runs the build on a thread, and records its end.

use std::sync::Arc;

use dormouse_api::template::{Reason, Recipe, Status};
use dormouse_base::{BuildId, UserId};
use dormouse_store::Table;
use tokio::sync::Semaphore;
use tracing::Span;

use super::queue::ActiveBuild;
use super::{BuildRecord, Builds};
use crate::Error;
use crate::build::{self, BuildJob};
use crate::spec::TemplateSpec;
use crate::version::tagged_name;

pub struct BuildTask {
    pub builds: Arc<Builds>,
    pub owner: UserId,
    pub id: BuildId,
    pub record: BuildRecord,
    pub active: ActiveBuild,
}

impl BuildTask {
    pub async fn run(mut self, work: BuildJob, recipe: Recipe, slots: Arc<Semaphore>) {
        let _ended = self.active.ended.clone().drop_guard();
        if slots.available_permits() == 0 {
            tracing::info!("build queued");
        }
        // A build that is cancelled while it waits runs at once, and fails at its first step.
        let slot = self.active.stop.run_until_cancelled(slots.acquire()).await;
        self.build_and_record(work, recipe).await;
        self.sweep().await;

        drop(slot);
        self.builds.queues.remove(&self.owner, &self.id);
    }

    async fn build_and_record(&mut self, work: BuildJob, recipe: Recipe) {
        let aliases = build::aliases_of(&recipe).to_vec();
        let builds = self.builds.clone();
        let _pinned = builds.library().pin_disks().await;

        tracing::info!(template = %self.record.template, "build started");
        let template = match self.run_on_thread(work, recipe).await {
            Ok(mut template) => {
                tracing::info!(bytes = template.bytes, "build done");
                template.build = Some(self.id.clone());
                self.record.status = Status::Ready;
                self.record.reason = None;
                Some(template)
            }
            Err(reason) => {
                // The reason's message quotes the user's commands, and what they have printed.
                tracing::info!(step = %reason.step, "build failed");
                self.record.fail(reason);
                None
            }
        };
        if let Err(error) = self.record_end(template.as_ref(), &aliases).await {
            tracing::warn!(%error, "cannot record the end of a build");
        }
    }

    /// Runs the build on a thread that may block, and stops it if it takes too long.
    async fn run_on_thread(&self, work: BuildJob, recipe: Recipe) -> Result<TemplateSpec, Reason> {
        let stop = self.active.stop.clone();
        let deadline = tokio::spawn(async move {
            tokio::time::sleep(build::TIMEOUT).await;
            stop.cancel();
        });

        let span = Span::current();
        let joined = tokio::task::spawn_blocking(move || span.in_scope(|| work.run(&recipe))).await;
        deadline.abort();
        joined.map_err(|panic| Reason {
            message: panic.to_string(),
            step: String::new(),
        })?
    }

    /// Stores the log and the record, and with a new template also moves its tags and aliases.
    async fn record_end(
        &mut self,
        template: Option<&TemplateSpec>,
        aliases: &[String],
    ) -> Result<(), Error> {
        let builds = self.builds.clone();
        let _finishing = builds.finish_lock.lock().await;
        self.yield_tags_to_later_builds().await?;

        let log = self.active.log.page(0, usize::MAX);
        builds
            .store()
            .upsert(Table::BuildLogs, &self.owner, &self.id, &log)
            .await?;
        match template {
            Some(template) => self.publish(template, aliases).await,
            None => {
                builds
                    .save_record(&self.owner, &self.id, &self.record)
                    .await
            }
        }
    }

    /// Gives up the tags that a build which was requested later has taken already.
    ///
    /// Whoever has corrected a slow build and started another wants the second, whichever of the
    /// two ends last.
    async fn yield_tags_to_later_builds(&mut self) -> Result<(), Error> {
        let builds = self.builds.list(&self.owner).await?;
        let Some(own_position) = builds.iter().position(|build| build.name == self.id) else {
            return Ok(());
        };
        for later in builds[own_position + 1..].iter().map(|build| &build.spec) {
            if later.status != Status::Ready || later.template != self.record.template {
                continue;
            }
            for tag in self
                .record
                .tags
                .extract_if(.., |tag| later.tags.contains(tag))
            {
                let name = tagged_name(&later.template, &tag);
                self.active.log.warn(format!(
                    "`{name}` stays with a build that was asked for later"
                ));
            }
        }
        Ok(())
    }

    /// Stores the record, the tags and the aliases in one transaction.
    async fn publish(&self, template: &TemplateSpec, aliases: &[String]) -> Result<(), Error> {
        let owner = &self.owner;
        let name = &self.record.template;

        let mut transaction = self.builds.store().begin().await?;
        transaction
            .update(Table::Builds, owner, &self.id, &self.record.touched())
            .await?;
        for tag in &self.record.tags {
            let tagged = tagged_name(name, tag);
            transaction
                .upsert(Table::Templates, owner, &tagged, template)
                .await?;
        }
        for alias in aliases {
            if alias != name {
                transaction
                    .upsert(Table::Aliases, owner, alias, name)
                    .await?;
            }
        }
        transaction.commit().await?;
        Ok(())
    }

    /// Removes the disks and the snapshots that this build has left without a name.
    async fn sweep(&self) {
        // The hourly sweep tries again.
        if let Err(error) = self.builds.library().sweep().await {
            tracing::warn!(%error, "cannot remove the disks that have no name");
        }
        self.builds.environment.sandboxes.sweep().await;
    }
}
