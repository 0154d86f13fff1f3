//! The one task that changes a sandbox. It stores what it is about to do, does it, and says what it has done.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dormouse_link::message::{Identity, Mode};
use dormouse_vmm::{Drive, Machine};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::plan::{Request, Situation, Step, plan};
use crate::registry::{DELETING, STOPPING, disk_files};
use crate::sandbox::Ask;
use crate::vm::Vm;
use crate::{Error, Guest, Sandbox, State, Status, egress};

/// How long a sleep or a shutdown waits for work in progress.
const DRAIN: Duration = Duration::from_secs(10);
/// How long a guest may take to flush its disk.
const HALT_PATIENCE: Duration = Duration::from_secs(120);
const LIST_PATIENCE: Duration = Duration::from_secs(30);
/// How long a command whose client has gone keeps its sandbox awake.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct Owner {
    sandbox: Arc<Sandbox>,
    running: Option<Running>,
    /// Requests that were already waiting when a boot failed get the same answer, not a try each.
    failed_boot: Option<(Instant, Error)>,
    shutting_down: bool,
}

struct Running {
    vm: Vm,
    last_used: Instant,
    next_check: Instant,
    /// A command was running at the last check. Its client gets a whole idle time to come back for its end.
    was_busy: bool,
}

enum Event {
    Asked(Ask),
    Used,
    Idle,
    Failed(String),
}

impl Owner {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        Self { sandbox, running: None, failed_boot: None, shutting_down: false }
    }

    /// `adopted` is a machine from an earlier server, and `unfinished` what that server was doing when it ended.
    pub async fn run(
        mut self,
        mut asks: mpsc::Receiver<Ask>,
        adopted: Option<Box<dyn Machine>>,
        unfinished: Option<Request>,
    ) {
        match (adopted, unfinished) {
            (Some(machine), Some(Request::Delete)) => machine.kill().await,
            (Some(machine), Some(_)) => self.finish_halt(Vm::attend(machine, &self.sandbox.folder)).await,
            (Some(machine), None) => drop(self.bring_up(machine, None).await),
            (None, _) => {}
        }
        let mut alive = unfinished != Some(Request::Delete) || self.destroy().await.is_err();
        let mut leases = self.sandbox.leases.subscribe();
        while alive {
            let unleased = *leases.borrow() == 0;
            let event = match &mut self.running {
                None => asks.recv().await.map(Event::Asked),
                Some(running) => tokio::select! {
                    biased;
                    reason = running.vm.failed() => Some(Event::Failed(reason)),
                    _ = leases.changed() => Some(Event::Used),
                    ask = asks.recv() => ask.map(Event::Asked),
                    () = sleep_until(running.next_check), if unleased => Some(Event::Idle),
                },
            };
            match event {
                None => return,
                Some(Event::Failed(reason)) => self.fail(&reason).await,
                Some(Event::Used) => self.touch(),
                Some(Event::Idle) => alive = !matches!(self.handle(Request::Idle).await, Ok(Step::Destroy)),
                Some(Event::Asked(Ask { request, sent, reply })) => {
                    let done = match &self.failed_boot {
                        Some((when, error)) if request == Request::Use && sent < *when => Err(error.clone()),
                        _ => self.handle(request).await,
                    };
                    alive = !matches!(done, Ok(Step::Destroy));
                    // The step stands even if the asker has gone.
                    let _ = reply.send(done.map(|_| (request == Request::Use).then(|| self.sandbox.hold()).flatten()));
                }
            }
        }
    }

    async fn handle(&mut self, request: Request) -> Result<Step, Error> {
        self.shutting_down |= request == Request::Shutdown;
        let mut doomed = self.sandbox.doomed.subscribe();
        if request != Request::Delete && *doomed.borrow() {
            return Err(self.sandbox.gone());
        }
        let busy = match request {
            Request::Idle => self.busy_after_idling().await,
            Request::Sleep { force: false } | Request::Shutdown => tokio::select! {
                drained = timeout(DRAIN, self.drain()) => drained.is_err(),
                _ = doomed.changed() => false,
            },
            _ => false,
        };
        let (running, throwaway) = (self.running.is_some(), self.sandbox.spec.throwaway);
        let step = plan(Situation { running, busy, throwaway, shutting_down: self.shutting_down }, request);
        match step {
            Step::Nothing => {}
            Step::Boot => {
                self.boot().await.inspect_err(|error| self.failed_boot = Some((Instant::now(), error.clone())))?
            }
            Step::Halt => self.halt().await,
            Step::Destroy => self.destroy().await?,
            Step::RefuseBusy => return Err(Error::Busy),
            Step::RefuseShuttingDown => return Err(Error::ShuttingDown),
        }
        Ok(step)
    }

    fn idle_time(&self) -> Duration {
        self.sandbox.spec.idle_ms.map_or(self.sandbox.shared.settings.idle, Duration::from_millis)
    }

    fn touch(&mut self) {
        let idle = self.idle_time();
        if let Some(running) = &mut self.running {
            (running.last_used, running.next_check, running.was_busy) = (Instant::now(), Instant::now() + idle, false);
        }
    }

    /// No lease is out, but a command may be running whose client has gone, or whose server had.
    async fn busy_after_idling(&mut self) -> bool {
        let idle = self.idle_time();
        let Some(running) = &mut self.running else { return false };
        let commanded = timeout(LIST_PATIENCE, has_command(&running.vm.guest)).await.unwrap_or(true);
        let busy = self.sandbox.status.borrow().stalled || (commanded && running.last_used.elapsed() < ABANDONED_AFTER);
        running.next_check = Instant::now() + idle;
        std::mem::replace(&mut running.was_busy, busy) || busy
    }

    /// Returns once there is no work in progress.
    async fn drain(&mut self) {
        let Some(running) = &self.running else { return };
        let drained = async {
            let _ = self.sandbox.leases.subscribe().wait_for(|&count| count == 0).await;
            while has_command(&running.vm.guest).await {
                sleep(Duration::from_millis(200)).await;
            }
        };
        tokio::select! {
            () = drained => {}
            () = running.vm.machine.ended() => {}
        }
    }

    async fn boot(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        self.publish(Status::new(State::Starting)).await;
        let Sandbox { spec, folder, shared, .. } = &*self.sandbox;
        let drives = disk_files(spec).enumerate().map(|(index, file)| Drive { file, writable: index == 0 }).collect();
        let start = async {
            let machine = shared.platform.machine(folder, spec.cpus, spec.ram_mib, drives).await?;
            shared.platform.driver().start(&machine).await.map_err(Error::host)
        };
        match start.await {
            Ok(machine) => self.bring_up(machine, Some(started)).await,
            Err(error) => {
                self.fail(&error.to_string()).await;
                Err(error)
            }
        }
    }

    /// Every request here may be repeated, so it serves for an adopted machine however far that had got.
    async fn bring_up(&mut self, machine: Box<dyn Machine>, started: Option<Instant>) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        let mut vm = Vm::attend(machine, &sandbox.folder);
        let pid = vm.machine.pid();
        sandbox.status.send_modify(|status| status.vmm_pid = Some(pid));
        vm.tasks.spawn(egress::serve(sandbox.clone(), vm.guest.link.clone()));
        vm.tasks.spawn(report_stalls(sandbox.clone(), vm.machine.clone()));

        let greet = async |guest: Guest| {
            guest.ping().await?;
            guest.mount(sandbox.spec.extra_disks.iter().map(|disk| disk.mount.clone()).collect()).await?;
            guest.configure(identity(&sandbox)).await
        };
        let mut doomed = sandbox.doomed.subscribe();
        let greeted = tokio::select! {
            greeted = vm.within(sandbox.shared.settings.boot_timeout, greet) => greeted,
            _ = doomed.wait_for(|&doomed| doomed) => Err(sandbox.gone()),
        };
        vm.watch_over(sandbox.shared.settings.boot_timeout);
        let (guest, now) = (Some(vm.guest.clone()), Instant::now());
        self.running = Some(Running { vm, last_used: now, next_check: now + self.idle_time(), was_busy: false });
        if let Err(error) = greeted {
            self.fail(&error.to_string()).await;
            return Err(Error::Boot(error.to_string()));
        }
        let boot_ms = started.and_then(|started| started.elapsed().as_millis().try_into().ok());
        let stalled = sandbox.status.borrow().stalled;
        self.publish(Status { vmm_pid: Some(pid), boot_ms, guest, stalled, ..Status::new(State::Awake) }).await;
        Ok(())
    }

    async fn halt(&mut self) {
        let Some(running) = self.running.take() else { return };
        self.record(STOPPING, None).await;
        self.finish_halt(running.vm).await;
    }

    async fn finish_halt(&mut self, mut vm: Vm) {
        const REASON: &str = "it was put to sleep";
        vm.guest.begin_to_stop(REASON);
        let mut doomed = self.sandbox.doomed.subscribe();
        let flushed = tokio::select! {
            flushed = vm.within(HALT_PATIENCE, async |guest| guest.halt().await) => flushed,
            _ = doomed.wait_for(|&doomed| doomed) => Ok(()),
        };
        vm.kill(REASON).await;
        match flushed {
            Ok(()) => self.publish(Status::new(State::Cold)).await,
            Err(error) => self.fail(&format!("it could not flush its disk before sleeping: {error}")).await,
        }
    }

    async fn fail(&mut self, reason: &str) {
        tracing::warn!("sandbox {} failed: {reason}", self.sandbox.id);
        let running = self.running.take();
        // Whoever is told that the guest is lost may look at the status next, so that changes first.
        if let Some(running) = &running {
            running.vm.machine.kill().await;
        }
        self.publish(Status { failure: Some(reason.to_owned()), ..Status::new(State::Failed) }).await;
        running.iter().for_each(|running| running.vm.guest.end(reason));
    }

    async fn destroy(&mut self) -> Result<(), Error> {
        // With the host's disk full this cannot be stored, and deleting is then the way out, so it goes ahead.
        self.record(DELETING, None).await;
        if let Some(running) = self.running.take() {
            running.vm.kill("it was deleted").await;
        }
        self.sandbox.status.send_replace(Status::new(State::Cold));
        let folder = self.sandbox.folder.clone();
        match tokio::task::spawn_blocking(|| fs_err::remove_dir_all(folder)).await.map_err(Error::host)? {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(Error::host(error)),
            _ => self.sandbox.shared.store.remove_sandbox(&self.sandbox.id).await?,
        }
        self.sandbox.shared.forget(&self.sandbox.id);
        Ok(())
    }

    async fn publish(&self, status: Status) {
        self.record(status.state.name(), status.failure.as_deref()).await;
        // An adopted sandbox was awake all along.
        if status.state != self.sandbox.status().state {
            self.sandbox.shared.observer.changed(&self.sandbox.spec, &status).await;
        }
        self.sandbox.status.send_replace(status);
    }

    /// A phase that cannot be stored is no reason to stop: the next start looks at what is really running.
    async fn record(&self, phase: &str, failure: Option<&str>) {
        if let Err(error) = self.sandbox.shared.store.set_sandbox_phase(&self.sandbox.id, phase, failure).await {
            tracing::warn!("cannot store that sandbox {} is {phase}: {error}", self.sandbox.id);
        }
    }
}

async fn has_command(guest: &Guest) -> bool {
    guest.processes().await.is_ok_and(|all| all.iter().any(|process| process.running && process.mode == Mode::Attached))
}

fn identity(sandbox: &Sandbox) -> Identity {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Identity {
        unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
        entropy: dormouse_store::random(),
        hostname: sandbox.name.as_ref().unwrap_or(&sandbox.id).replace(['_', '.'], "-"),
        ca_pem: sandbox.shared.gateway.ca_pem().to_owned(),
    }
}

async fn report_stalls(sandbox: Arc<Sandbox>, machine: Arc<dyn Machine>) {
    let mut watch = machine.stalled();
    watch.mark_changed();
    while watch.changed().await.is_ok() {
        let stalled = *watch.borrow_and_update();
        if sandbox.status.send_if_modified(|status| std::mem::replace(&mut status.stalled, stalled) != stalled)
            && stalled
        {
            tracing::warn!("sandbox {}: {}", sandbox.id, Error::Stalled);
            sandbox.shared.observer.notice(&sandbox.spec, Error::Stalled.to_string()).await;
        }
    }
}
