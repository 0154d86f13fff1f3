//! One boot of a machine, with its link kept running.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::{Link, LinkError};
use dormouse_vmm::Machine;
use tokio::task::JoinSet;

use crate::{Error, Guest};

/// Dropping it cuts the link and leaves the machine running.
pub struct Vm {
    pub machine: Arc<dyn Machine>,
    pub guest: Guest,
    folder: PathBuf,
    /// Ends only if the guest breaks the protocol.
    pump: JoinSet<LinkError>,
    /// Whatever else lives as long as this boot.
    pub tasks: JoinSet<()>,
}

impl Vm {
    pub fn attend(machine: Box<dyn Machine>, folder: &Path) -> Self {
        let machine = Arc::<dyn Machine>::from(machine);
        let link = Link::host(u64::from_ne_bytes(dormouse_store::random()));
        let mut pump = JoinSet::new();
        pump.spawn(keep_linked(machine.clone(), link.clone()));
        Self { machine, guest: Guest::new(link), folder: folder.to_owned(), pump, tasks: JoinSet::new() }
    }

    /// Returns, with the reason, once this boot is of no more use.
    pub async fn failed(&mut self) -> String {
        tokio::select! {
            biased;
            () = self.machine.ended() => self.explain("its VM ended unexpectedly"),
            Some(Ok(error)) = self.pump.join_next() => error.to_string(),
        }
    }

    /// Runs `work`, unless the machine fails or `patience` runs out first. Time for which it is paused does not count.
    pub async fn within<T>(
        &mut self,
        patience: Duration,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut stalled = self.machine.stalled();
        let out_of_time = async move {
            while tokio::time::timeout(patience, stalled.wait_for(|&stalled| stalled))
                .await
                .is_ok_and(|seen| seen.is_ok())
            {
                let _ = stalled.wait_for(|&stalled| !stalled).await;
            }
            // The watch also ends with the machine, and that is for `failed` to report.
            if stalled.has_changed().is_err() {
                tokio::time::sleep(patience).await;
            }
        };
        tokio::select! {
            done = work(self.guest.clone()) => done,
            reason = self.failed() => Err(Error::Lost(reason)),
            () = out_of_time => Err(Error::Lost(self.explain(&format!("the guest did not answer within {} s", patience.as_secs())))),
        }
    }

    fn explain(&self, what: &str) -> String {
        match dormouse_vmm::last_words(&self.folder) {
            words if words.is_empty() => what.to_owned(),
            words => format!("{what} ({words})"),
        }
    }

    /// `reason` is what everyone who is using the guest is told.
    pub async fn kill(self, reason: &str) {
        self.machine.kill().await;
        self.guest.end(reason);
    }
}

async fn keep_linked(machine: Arc<dyn Machine>, link: Link) -> LinkError {
    loop {
        if let Ok(pipe) = machine.connect().await {
            match link.run(pipe).await {
                LinkError::Cut(_) => {}
                fatal => return fatal,
            }
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
