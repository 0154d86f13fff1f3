//! Keeps a service running: starts it again, with exponential back-off, whenever it fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_link::message::{self, Reply, Spawn, Status};

use super::guest::Guest;
use crate::process::Process;

/// The first wait before a service that has failed is started again.
const MIN_DELAY: Duration = Duration::from_millis(250);
/// The wait doubles up to this. A service that has run this long starts over at [`MIN_DELAY`].
const MAX_DELAY: Duration = Duration::from_secs(30);

struct Supervisor {
    guest: Arc<Guest>,
    spawn: Spawn,
    delay: Duration,
    /// How often a restart has been tried. It gives each run an id of its own.
    attempts: u64,
}

/// Starts the service and its supervisor, and describes the service's first process.
pub async fn start(guest: &Arc<Guest>, spawn: Spawn) -> Reply<message::Process> {
    let process = guest.spawn(spawn.clone()).await?;
    let supervisor = Supervisor {
        guest: guest.clone(),
        spawn,
        delay: MIN_DELAY,
        attempts: 0,
    };
    tokio::spawn(supervisor.run(process.clone()));
    Ok(process.describe())
}

impl Supervisor {
    async fn run(mut self, mut process: Arc<Process>) {
        loop {
            let started = Instant::now();
            let mut reboots = self.guest.subscribe_to_reboots();
            let status = process.ended().await;

            // A service that ends well, or is asked to, stays ended until a reboot.
            if matches!(
                status,
                Status::Code(0) | Status::Signal(libc::SIGTERM | libc::SIGINT)
            ) {
                let _ = reboots.changed().await; // The sender lives as long as `self.guest`.
            }
            if started.elapsed() >= MAX_DELAY {
                self.delay = MIN_DELAY;
            }

            let Some(restarted) = self.restart().await else {
                return;
            };
            process = restarted;
        }
    }

    /// Tries until the service has started. `None` if there is no workload any more.
    async fn restart(&mut self) -> Option<Arc<Process>> {
        loop {
            tokio::time::sleep(self.delay).await;
            self.delay = MAX_DELAY.min(self.delay * 2);
            let workload = self.guest.workload().await.ok()?;

            self.attempts += 1;
            let spawn = Spawn {
                id: format!("{}-{}", self.spawn.id, self.attempts),
                ..self.spawn.clone()
            };
            if let Ok(process) = self.guest.processes.spawn(&workload, spawn).await {
                return Some(process);
            }
        }
    }
}
