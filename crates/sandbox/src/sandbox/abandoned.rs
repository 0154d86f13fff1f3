//! Ending a process in a sandbox that cannot run now, as on a full disk. Its id is stored, and it is killed as soon as
//! the sandbox runs, under this server or a later one.

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::Selector;
use tokio::time::sleep;

use crate::{Error, Guest, KILL_GRACE, Lease, SIGKILL, SIGTERM, Sandbox};

const RETRY: Duration = Duration::from_secs(1);

impl Sandbox {
    /// Whether it is paused, or cannot wake, for want of room on the host's disk.
    pub fn waits_for_disk(&self) -> bool {
        let status = self.status();
        status.stalled || (status.guest.is_none() && self.shared.capacity.is_full())
    }

    /// Marks the process with this id to be killed when the sandbox next runs. This does not wake the sandbox.
    pub async fn abandon(&self, process: &str) -> Result<(), Error> {
        self.shared
            .store
            .add_abandoned_process(&self.owner, &self.id, process)
            .await?;
        self.abandoned
            .send_modify(|all| all.push(process.to_owned()));
        Ok(())
    }

    /// As [`Sandbox::wake`], but it also waits until every abandoned process has been ended.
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
}

/// Runs for as long as the machine does.
pub(crate) async fn keep_ending(sandbox: Arc<Sandbox>, guest: Guest) -> String {
    let _ = sandbox
        .status
        .subscribe()
        .wait_for(|status| status.guest.is_some())
        .await;
    let mut abandoned = sandbox.abandoned.subscribe();
    loop {
        let processes = abandoned.borrow_and_update().clone();
        if processes.is_empty() {
            let _ = abandoned.changed().await; // The sandbox holds the sender.
        } else if end(&sandbox, &guest, &processes).await.is_err() {
            sleep(RETRY).await;
        }
    }
}

async fn end(sandbox: &Sandbox, guest: &Guest, processes: &[String]) -> Result<(), Error> {
    signal(guest, processes, SIGTERM).await?;
    sandbox.unstalled().await;
    // SIGKILL follows even if SIGTERM found nothing: the request that starts the process may have been queued too.
    sleep(KILL_GRACE).await;
    signal(guest, processes, SIGKILL).await?;
    for process in processes {
        // If this fails, a later server only signals a process that is gone.
        let _ = sandbox
            .shared
            .store
            .remove_abandoned_process(&sandbox.id, process)
            .await;
    }
    sandbox
        .abandoned
        .send_modify(|all| all.retain(|process| !processes.contains(process)));
    Ok(())
}

/// Passes over those that have ended.
async fn signal(guest: &Guest, processes: &[String], signal: i32) -> Result<(), Error> {
    for process in processes {
        match guest.signal(Selector::Id(process.clone()), signal).await {
            Ok(()) | Err(Error::Guest(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
