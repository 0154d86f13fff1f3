//! One boot of a machine, with its link kept running.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::{Link, LinkError};
use dormouse_vmm::Machine;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Error, Guest};

const PING_EVERY: Duration = Duration::from_secs(10);

/// Dropping it cuts the link and leaves the machine running.
pub struct Vm {
    pub machine: Arc<dyn Machine>,
    pub guest: Guest,
    folder: PathBuf,
    /// Each ends only to say what is wrong with the guest.
    guards: JoinSet<String>,
    /// Whatever else lives as long as this boot.
    pub tasks: JoinSet<()>,
}

impl Vm {
    pub fn attend(machine: Box<dyn Machine>, folder: &Path) -> Self {
        let machine = Arc::<dyn Machine>::from(machine);
        let link = Link::host(u64::from_ne_bytes(dormouse_store::random()));
        let mut guards = JoinSet::new();
        guards.spawn(keep_linked(machine.clone(), link.clone()));
        Self { machine, guest: Guest::new(link), folder: folder.to_owned(), guards, tasks: JoinSet::new() }
    }

    /// From now on the guest has failed if it is silent for `patience`. No single request then needs a time limit.
    /// Init answers a ping without touching a disk, however busy the workload is.
    pub fn watch_over(&mut self, patience: Duration) {
        let (guest, stalled) = (self.guest.clone(), self.machine.stalled());
        self.guards.spawn(async move {
            loop {
                sleep(PING_EVERY).await;
                tokio::select! {
                    _ = guest.ping() => {}
                    silence = run_out(patience, stalled.clone()) => return silence,
                }
            }
        });
    }

    /// Returns, with the reason, once this boot is of no more use.
    pub async fn failed(&mut self) -> String {
        let what = tokio::select! {
            biased;
            () = self.machine.ended() => "its VM ended unexpectedly".to_owned(),
            Some(Ok(what)) = self.guards.join_next() => what,
        };
        self.explain(what)
    }

    /// Runs `work`, unless the machine fails or `patience` runs out first.
    pub async fn within<T>(
        &mut self,
        patience: Duration,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let out_of_time = run_out(patience, self.machine.stalled());
        tokio::select! {
            done = work(self.guest.clone()) => done,
            reason = self.failed() => Err(Error::Lost(reason)),
            silence = out_of_time => Err(Error::Lost(self.explain(silence))),
        }
    }

    fn explain(&self, what: String) -> String {
        match dormouse_vmm::last_words(&self.folder) {
            words if words.is_empty() => what,
            words => format!("{what} ({words})"),
        }
    }

    /// `reason` is what everyone who is using the guest is told.
    pub async fn kill(self, reason: &str) {
        self.machine.kill().await;
        self.guest.end(reason);
    }
}

/// Waits out `patience`, starting again after each pause for a full disk. Returns the complaint.
async fn run_out(patience: Duration, mut stalled: watch::Receiver<bool>) -> String {
    loop {
        match timeout(patience, stalled.wait_for(|&stalled| stalled)).await.map(|seen| seen.is_ok()) {
            Ok(true) => drop(stalled.wait_for(|&stalled| !stalled).await),
            // The watch has ended with the machine, which is for `failed` to report.
            Ok(false) => break sleep(patience).await,
            Err(_) => break,
        }
    }
    format!("the guest did not answer within {} s", patience.as_secs())
}

async fn keep_linked(machine: Arc<dyn Machine>, link: Link) -> String {
    loop {
        if let Ok(pipe) = machine.connect().await {
            match link.run(pipe).await {
                LinkError::Cut(_) => {}
                fatal => return fatal.to_string(),
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}
