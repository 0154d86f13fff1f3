//! The steps of a node's life after it has been opened: announcing itself, running its background
//! jobs, and shutting down. The server calls them in between its own steps.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use dormouse_agent::repository::watch_pulls;
use dormouse_agent::triggers::run_schedules;
use dormouse_api::home::Address;
use tokio::task::JoinSet;

use crate::{Node, ballast, caches, cleanup, unsaved};

/// How long a shutdown waits for memories to be mirrored. The next start mirrors the rest.
const MIRROR_TIMEOUT: Duration = Duration::from_secs(20);

impl Node {
    /// Starts making the spare sandboxes that agents keep ready. Guests must be served by then.
    pub fn renew_spares(&self) {
        dormouse_agent::spares::renew(&self.agent, None);
    }

    /// Writes the file by which clients on this host find the server.
    pub async fn publish_address(&self) -> anyhow::Result<()> {
        let address = serde_json::to_vec(&Address {
            url: self.url.clone(),
            pid: std::process::id(),
        })?;
        let path = self.home.address_file();
        let write = || std::future::ready(dormouse_base::write_private(&path, &address));
        let written = self.ballast.with_room(write).await;
        written.context("cannot save the server's address")
    }

    /// Starts the periodic jobs. They end when the returned set is dropped.
    pub fn spawn_background_jobs(self: &Arc<Self>) -> JoinSet<()> {
        let mut jobs = JoinSet::new();
        jobs.spawn(run_schedules(self.agent.clone()));
        jobs.spawn(watch_pulls(self.agent.clone(), self.forge_poll_interval));
        jobs.spawn(self.memories.clone().run_maintenance());
        jobs.spawn(self.agent.memory.clone().catch_up());
        jobs.spawn(unsaved::report_and_recover(self.clone()));
        jobs.spawn(ballast::keep_full(self.clone()));
        jobs.spawn(cleanup::keep_clean(self.clone()));
        jobs.spawn(caches::keep_within_quotas(self.clone()));
        jobs
    }

    /// The first half of a shutdown: puts every sandbox to sleep, and lets turns and mirrors end.
    pub async fn stop_work(&self) {
        self.ballast.provide_for_shutdown();
        self.browsers.shut_down().await;

        tracing::info!("putting every sandbox to sleep");
        let report = self.sandboxes.shut_down().await;
        self.shutdown_report.send_replace(Some(report));
        dormouse_agent::runner::shut_down(&self.agent).await;

        let mirrored = tokio::time::timeout(MIRROR_TIMEOUT, self.memories.flush()).await;
        if mirrored.is_err() {
            tracing::warn!("some memories are left for the next start to mirror");
        }
    }

    /// The second half of a shutdown, once no more requests are answered: closes the database and
    /// withdraws the server's address.
    pub async fn close(&self) -> std::io::Result<()> {
        self.store.close().await;
        fs_err::remove_file(self.home.address_file())
    }
}
