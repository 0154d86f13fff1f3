//! Ends processes in a sandbox that cannot run now, as when the host's disk is full.
//!
//! Such a process's id is stored, and it is killed as soon as the sandbox runs, under this server
//! or a later one.

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::Selector;
use tokio::time::sleep;

use super::{Lease, Sandbox};
use crate::error::Error;
use crate::guest::{Guest, KILL_GRACE, SIGKILL, SIGTERM};

const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Sandbox {
    /// Whether the sandbox is paused, or cannot wake, for want of room on the host's disk.
    pub fn waits_for_disk(&self) -> bool {
        let status = self.status();
        status.stalled || (status.guest.is_none() && self.shared.capacity.is_disk_full())
    }

    /// Marks the process with this id to be killed when the sandbox next runs. This does not wake
    /// the sandbox.
    pub async fn abandon(&self, process: &str) -> Result<(), Error> {
        let store = &self.shared.store;
        store
            .add_abandoned_process(&self.owner, &self.id, process)
            .await?;
        self.remember_abandoned(process.to_owned());
        Ok(())
    }

    /// Adds a process that is already stored as abandoned.
    pub(crate) fn remember_abandoned(&self, process: String) {
        self.abandoned.send_modify(|all| all.push(process));
    }

    pub(super) fn has_abandoned_processes(&self) -> bool {
        !self.abandoned.borrow().is_empty()
    }

    /// Takes a lease as [`Sandbox::wake`] does, and waits until every abandoned process has ended.
    pub async fn wake_for_new_work(&self) -> Result<Lease, Error> {
        let mut abandoned = self.abandoned.subscribe();
        let mut status = self.status.subscribe();
        loop {
            let lease = self.wake().await?;
            tokio::select! {
                biased;
                _ = abandoned.wait_for(Vec::is_empty) => return Ok(lease),
                _ = status.wait_for(|status| status.guest.is_none()) => {}
            }
        }
    }

    /// Ends processes as they are abandoned. This is a task of the machine, and never returns.
    pub(crate) async fn keep_ending_abandoned(self: Arc<Self>, guest: Guest) -> String {
        self.guest_available().await;
        let mut abandoned = self.abandoned.subscribe();
        loop {
            let processes = abandoned.borrow_and_update().clone();
            if processes.is_empty() {
                // This cannot fail, since the sandbox holds the sender.
                let _ = abandoned.changed().await;
            } else if let Err(error) = self.end_abandoned(&guest, &processes).await {
                tracing::warn!(%error, "abandoned processes cannot be ended yet");
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn end_abandoned(&self, guest: &Guest, processes: &[String]) -> Result<(), Error> {
        signal_all(guest, processes, SIGTERM).await?;
        self.unstalled().await;
        // SIGKILL follows even if SIGTERM found nothing: the request that starts the process may
        // have been queued too.
        sleep(KILL_GRACE).await;
        signal_all(guest, processes, SIGKILL).await?;

        let store = &self.shared.store;
        for process in processes {
            // If the row stays, a later server only signals a process that is gone.
            if let Err(error) = store.remove_abandoned_process(&self.id, process).await {
                tracing::warn!(%error, "an ended process stays stored as abandoned");
            }
        }
        self.abandoned
            .send_modify(|all| all.retain(|process| !processes.contains(process)));
        Ok(())
    }
}

/// Sends `signal` to those of `processes` that have not ended.
async fn signal_all(guest: &Guest, processes: &[String], signal: i32) -> Result<(), Error> {
    for process in processes {
        match guest.signal(Selector::Id(process.clone()), signal).await {
            Ok(()) | Err(Error::Guest(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
