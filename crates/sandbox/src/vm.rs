//! One running machine, with its link kept up and a watch on its health.
//!
//! A machine has background tasks. Each runs for as long as all is well, and returns only with
//! the reason why the machine must end.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::{Link, LinkError};
use dormouse_vmm::{AfterSave, Machine, Port, Unsealed};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::capacity::DiskWatch;
use crate::disk_usage;
use crate::error::Error;
use crate::guest::Guest;
use crate::layout::DISK;

const PING_INTERVAL: Duration = Duration::from_secs(10);
const RECONNECT_DELAY: Duration = Duration::from_millis(5);
/// How far a disk may grow into the host's reserve: enough to run a command that deletes files.
const DISK_SLACK: u64 = 4 << 20;
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A machine and its guest. Dropping this cuts the link and leaves the machine running.
pub struct Vm {
    pub machine: Arc<Machine>,
    pub guest: Guest,
    /// True while the machine is paused until the host's disk has room.
    pub stalled: watch::Sender<bool>,
    /// The arguments of the watchdogs, which are kept to start those again after a save.
    disk_watch: Option<DiskWatch>,
    ping_timeout: Option<Duration>,
    /// The tasks that keep the link up and watch the guest. None runs while RAM is being saved.
    watchdogs: JoinSet<String>,
    /// The other tasks that live as long as this machine.
    tasks: JoinSet<String>,
}

impl Vm {
    /// Takes charge of a machine, and connects to its guest in the background.
    pub fn new(machine: Machine) -> Self {
        let session = u64::from_ne_bytes(dormouse_base::random());
        let mut vm = Self {
            guest: Guest::new(Link::host(session), machine.can_save()),
            machine: Arc::new(machine),
            stalled: watch::Sender::new(false),
            disk_watch: None,
            ping_timeout: None,
            watchdogs: JoinSet::new(),
            tasks: JoinSet::new(),
        };
        vm.start_link();
        vm
    }

    fn start_link(&mut self) {
        let link = keep_linked(self.machine.clone(), self.guest.link.clone());
        self.watchdogs.spawn(link);
    }

    /// From now on, pauses the machine if its disk grows into the host's reserve. Call it once.
    pub fn watch_disk(&mut self, disk_watch: DiskWatch) {
        self.disk_watch = Some(disk_watch.clone());
        let watchdog = protect_disk_reserve(self.machine.clone(), disk_watch, self.stalled.clone());
        self.watchdogs.spawn(watchdog);
    }

    /// From now on, the machine fails if its guest is silent for `limit`. Call it once.
    ///
    /// No single request then needs a timeout. Init answers a ping without touching a disk,
    /// however busy the workload is.
    pub fn watch_liveness(&mut self, limit: Duration) {
        self.ping_timeout = Some(limit);
        let watchdog = keep_pinging(self.guest.clone(), limit, self.stalled.subscribe());
        self.watchdogs.spawn(watchdog);
    }

    /// Runs `task` for as long as the machine lives. If it returns, the machine has failed for
    /// the reason that it gives.
    pub fn spawn(&mut self, task: impl Future<Output = String> + Send + 'static) {
        self.tasks.spawn(task.in_current_span());
    }

    /// Returns, with the reason, once this machine is of no more use.
    pub async fn failed(&mut self) -> String {
        let reason = tokio::select! {
            biased;
            () = self.machine.ended() => "its VM ended unexpectedly".to_owned(),
            Some(Ok(reason)) = self.watchdogs.join_next() => reason,
            Some(Ok(reason)) = self.tasks.join_next() => reason,
        };
        self.machine.explain(reason)
    }

    /// Runs `work` with the guest, unless the machine fails or `limit` runs out first.
    pub async fn run_with_timeout<T>(
        &mut self,
        limit: Duration,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let timed_out = time_out(limit, self.stalled.subscribe());
        tokio::select! {
            result = work(self.guest.clone()) => result,
            reason = self.failed() => Err(Error::Lost(reason)),
            reason = timed_out => Err(Error::Lost(self.machine.explain(reason))),
        }
    }

    /// Cuts the link and saves RAM. The machine stays paused until [`Vm::resume`], even if this
    /// fails.
    pub async fn save(&mut self, into: &Path, afterwards: AfterSave) -> Result<Unsealed, Error> {
        self.watchdogs.shutdown().await;
        self.stalled.send_replace(false);
        let saved = self.machine.save(into, afterwards).await;
        saved.map_err(Error::host)
    }

    /// Resumes the machine. After a save it resumes the link too, with every stream where it was.
    pub async fn resume(&mut self) -> Result<(), Error> {
        if let Err(error) = self.machine.resume().await {
            return Err(Error::Lost(self.machine.explain(error)));
        }
        if self.watchdogs.is_empty() {
            self.restart_watchdogs();
        }
        Ok(())
    }

    fn restart_watchdogs(&mut self) {
        self.start_link();
        if let Some(disk_watch) = self.disk_watch.take() {
            self.watch_disk(disk_watch);
        }
        if let Some(limit) = self.ping_timeout {
            self.watch_liveness(limit);
        }
    }

    /// Ends the machine. Everyone who is using the guest is told `reason`.
    pub async fn kill(self, reason: &str) {
        self.machine.kill().await;
        self.guest.disconnect(reason);
    }
}

/// Waits for `limit`, starting again after each pause for a full disk, and returns a complaint.
async fn time_out(limit: Duration, mut stalled: watch::Receiver<bool>) -> String {
    loop {
        let has_stalled = timeout(limit, stalled.wait_for(|&stalled| stalled))
            .await
            .is_ok_and(|seen| seen.is_ok());
        if !has_stalled {
            return format!("the guest did not answer within {} s", limit.as_secs());
        }
        let _ = stalled.wait_for(|&stalled| !stalled).await;
    }
}

async fn keep_pinging(guest: Guest, limit: Duration, stalled: watch::Receiver<bool>) -> String {
    loop {
        sleep(PING_INTERVAL).await;
        tokio::select! {
            _ = guest.ping() => {}
            reason = time_out(limit, stalled.clone()) => return reason,
        }
    }
}

/// Connects the link, and connects it again whenever it is cut.
async fn keep_linked(machine: Arc<Machine>, link: Link) -> String {
    let mut is_first_try = true;
    loop {
        if let Ok(pipe) = machine.connect(Port::Link).await {
            match link.run(pipe).await {
                LinkError::Cut(_) => {}
                fatal => return fatal.to_string(),
            }
        }
        // After a snapshot the guest resets its vsock connections, and that often catches the
        // first new one too. So the second try follows at once.
        if !is_first_try {
            sleep(RECONNECT_DELAY).await;
        }
        is_first_try = false;
    }
}

/// Pauses a machine whose disk grows into the host's reserve, so that room is left for everyone
/// else. A writer that outruns this meets a full disk, and stalls by itself.
async fn protect_disk_reserve(
    machine: Arc<Machine>,
    mut disk: DiskWatch,
    stalled: watch::Sender<bool>,
) -> String {
    let mut stalled_by_itself = machine.stalled();
    let mut is_paused = false;
    // While the host's disk is low: the size past which the machine is paused.
    let mut allowed_size: Option<u64> = None;
    loop {
        let is_low = *disk.is_low.borrow_and_update();
        if is_low {
            let size = if disk.has_reflinks {
                machine.written()
            } else {
                disk_size(&machine)
            };
            let allowed = *allowed_size.get_or_insert(size + DISK_SLACK);
            if size > allowed {
                // A container cannot be frozen while a write of its own waits for room, and then
                // need not be.
                let paused = tokio::select! {
                    biased;
                    paused = machine.pause() => paused,
                    Ok(_) = stalled_by_itself.wait_for(|&stalled| stalled) => Ok(()),
                };
                if let Err(error) = paused {
                    return error.to_string();
                }
                is_paused = true;
                allowed_size = Some(size);
            }
        } else {
            allowed_size = None;
            if is_paused && let Err(error) = machine.resume().await {
                return error.to_string();
            }
            is_paused = false;
        }

        let is_stalled = is_paused || *stalled_by_itself.borrow_and_update();
        stalled.send_if_modified(|before| std::mem::replace(before, is_stalled) != is_stalled);

        tokio::select! {
            Ok(()) = disk.is_low.changed() => {}
            Ok(()) = stalled_by_itself.changed() => {}
            () = sleep(DISK_CHECK_INTERVAL), if is_low => {}
            else => std::future::pending().await,
        }
    }
}

/// What the machine's writable disk takes on the host, wherever its folder has been moved.
fn disk_size(machine: &Machine) -> u64 {
    let metadata = machine.file(DISK).and_then(|disk| disk.metadata());
    metadata.map_or(0, |metadata| disk_usage::allocated(&metadata))
}
