//! One running machine, with its link kept up and a watch on its health.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::{Link, LinkError};
use dormouse_vmm::{Afterwards, Machine, Port, Unsealed};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::capacity::DiskWatch;
use crate::layout::{self, DISK};
use crate::{Error, Guest};

const PING_EVERY: Duration = Duration::from_secs(10);
const RECONNECT_AFTER: Duration = Duration::from_millis(5);
/// How far a disk may grow into the host's reserve: enough to run a command that deletes something.
const DISK_SLACK: u64 = 4 << 20;
const MEASURE_DISK_EVERY: Duration = Duration::from_millis(50);

/// Dropping it cuts the link and leaves the machine running.
pub struct Vm {
    pub machine: Arc<Machine>,
    pub guest: Guest,
    /// Paused until the host's disk has room.
    pub stalled: watch::Sender<bool>,
    watch: Watch,
    /// Each ends only to say what is wrong with the guest. None runs while its RAM is being saved.
    guards: JoinSet<String>,
    /// Whatever else lives as long as this machine. One that ends says why the machine must.
    pub tasks: JoinSet<String>,
}

#[derive(Clone, Default)]
pub struct Watch {
    /// The guest has failed if it is silent for this long. No single request then needs a time limit. Init answers
    /// a ping without touching a disk, however busy the workload is.
    pub patience: Option<Duration>,
    pub disk: Option<DiskWatch>,
}

impl Vm {
    pub fn attend(machine: Machine) -> Self {
        let guest = Guest::new(
            Link::host(u64::from_ne_bytes(dormouse_base::random())),
            machine.can_save(),
        );
        let (stalled, guards, tasks) = (watch::Sender::new(false), JoinSet::new(), JoinSet::new());
        let mut vm = Self {
            machine: Arc::new(machine),
            guest,
            stalled,
            watch: Watch::default(),
            guards,
            tasks,
        };
        vm.guards
            .spawn(keep_linked(vm.machine.clone(), vm.guest.link.clone()));
        vm
    }

    /// Each part may be set once.
    pub fn watch_over(&mut self, watch: Watch) {
        if let Some(disk) = watch.disk {
            self.guards.spawn(keep_reserve(
                self.machine.clone(),
                disk.clone(),
                self.stalled.clone(),
            ));
            self.watch.disk = Some(disk);
        }
        if let Some(patience) = watch.patience {
            self.guards.spawn(keep_pinging(
                self.guest.clone(),
                patience,
                self.stalled.subscribe(),
            ));
            self.watch.patience = Some(patience);
        }
    }

    /// Returns, with the reason, once this machine is of no more use.
    pub async fn failed(&mut self) -> String {
        let what = tokio::select! {
            biased;
            () = self.machine.ended() => "its VM ended unexpectedly".to_owned(),
            Some(Ok(what)) = self.guards.join_next() => what,
            Some(Ok(what)) = self.tasks.join_next() => what,
        };
        self.machine.explain(what)
    }

    /// Runs `work`, unless the machine fails or `patience` runs out first.
    pub async fn within<T>(
        &mut self,
        patience: Duration,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let out_of_time = run_out(patience, self.stalled.subscribe());
        tokio::select! {
            done = work(self.guest.clone()) => done,
            reason = self.failed() => Err(Error::Lost(reason)),
            silence = out_of_time => Err(Error::Lost(self.machine.explain(silence))),
        }
    }

    /// Cuts the link and saves RAM. The machine stays paused until [`Vm::go_on`], even if this fails.
    pub async fn save(&mut self, into: &Path, afterwards: Afterwards) -> Result<Unsealed, Error> {
        self.guards.shutdown().await;
        self.stalled.send_replace(false);
        self.machine
            .save(into, afterwards)
            .await
            .map_err(Error::host)
    }

    /// Resumes the machine, and after a save its link too, with every stream where it was.
    pub async fn go_on(&mut self) -> Result<(), Error> {
        self.machine
            .resume()
            .await
            .map_err(|error| Error::Lost(self.machine.explain(error)))?;
        if self.guards.is_empty() {
            self.guards
                .spawn(keep_linked(self.machine.clone(), self.guest.link.clone()));
            self.watch_over(self.watch.clone());
        }
        Ok(())
    }

    /// `reason` is what everyone who is using the guest is told.
    pub async fn kill(self, reason: &str) {
        self.machine.kill().await;
        self.guest.end(reason);
    }
}

/// Waits out `patience`, starting again after each pause for a full disk. Returns the complaint.
async fn run_out(patience: Duration, mut stalled: watch::Receiver<bool>) -> String {
    while timeout(patience, stalled.wait_for(|&stalled| stalled))
        .await
        .is_ok_and(|seen| seen.is_ok())
    {
        let _ = stalled.wait_for(|&stalled| !stalled).await;
    }
    format!("the guest did not answer within {} s", patience.as_secs())
}

async fn keep_pinging(guest: Guest, patience: Duration, stalled: watch::Receiver<bool>) -> String {
    loop {
        sleep(PING_EVERY).await;
        tokio::select! {
            _ = guest.ping() => {}
            silence = run_out(patience, stalled.clone()) => return silence,
        }
    }
}

async fn keep_linked(machine: Arc<Machine>, link: Link) -> String {
    let mut is_first = true;
    loop {
        if let Ok(pipe) = machine.connect(Port::Link).await {
            match link.run(pipe).await {
                LinkError::Cut(_) => {}
                fatal => return fatal.to_string(),
            }
        }
        // After a snapshot the guest resets its vsock connections, and that often catches the first new one too.
        if !std::mem::take(&mut is_first) {
            sleep(RECONNECT_AFTER).await;
        }
    }
}

/// Pauses a machine whose disk grows into the host's reserve, so that room is left for everyone else. A writer that
/// outruns this meets a full disk, and stalls by itself.
async fn keep_reserve(
    machine: Arc<Machine>,
    disk: DiskWatch,
    stalled: watch::Sender<bool>,
) -> String {
    let DiskWatch { mut low, reflinks } = disk;
    let allocated = || layout::allocated(machine.file(DISK).and_then(|disk| disk.metadata()));
    let (mut by_itself, mut paused, mut allowed) = (machine.stalled(), false, None);
    loop {
        let is_low = *low.borrow_and_update();
        let size = is_low.then(|| {
            if reflinks {
                machine.written()
            } else {
                allocated()
            }
        });
        allowed = size.map(|size| allowed.unwrap_or(size + DISK_SLACK));
        let done = match size > allowed {
            true => {
                // A container cannot be frozen while a write of its own waits for room, and then need not be.
                let pause = tokio::select! {
                    biased;
                    done = machine.pause() => done,
                    Ok(_) = by_itself.wait_for(|&stalled| stalled) => Ok(()),
                };
                paused = true;
                allowed = size;
                pause
            }
            false if paused && !is_low => machine.resume().await.map(|()| paused = false),
            false => Ok(()),
        };
        if let Err(error) = done {
            return error.to_string();
        }
        let now = paused || *by_itself.borrow_and_update();
        stalled.send_if_modified(|before| std::mem::replace(before, now) != now);
        tokio::select! {
            Ok(()) = low.changed() => {}
            Ok(()) = by_itself.changed() => {}
            () = sleep(MEASURE_DISK_EVERY), if is_low => {}
            else => std::future::pending().await,
        }
    }
}
