//! The one task that changes a sandbox. It decides by [`plan`], does what was decided, and says what it has done.

mod backup;
pub mod phase;
mod rest;
mod rise;
mod trim;

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::{Mode, Process};
use dormouse_vmm::Machine;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::phase::Phase;
use crate::activity::Activity;
use crate::capacity::Place;
use crate::instant::Gate;
use crate::plan::{Ram, Request, Situation, Step, plan};
use crate::sandbox::{Answer, Ask, Destination};
use crate::vm::Vm;
use crate::{Error, Sandbox, State, Status, blocking, fault, layout};

/// How long a sleep or a shutdown waits for work in progress.
const DRAIN: Duration = Duration::from_secs(10);
const LIST_PATIENCE: Duration = Duration::from_secs(30);
/// How long a command whose client has gone keeps its sandbox awake.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// When RAM is short, a guest is spared if it has worked this lately, and for this long since its last use.
const AT_WORK: Duration = Duration::from_secs(10);

pub struct Owner {
    sandbox: Arc<Sandbox>,
    asks: mpsc::Receiver<Ask>,
    gate: watch::Receiver<Gate>,
    phase: Phase,
    held: Held,
    /// Requests that were already waiting when a boot failed get the same answer, not a try each.
    failed_boot: Option<(Instant, Error)>,
    shutting_down: bool,
    gone: bool,
}

/// What it has besides its disk.
enum Held {
    Machine(Box<Running>),
    SavedRam { until: Instant },
    Nothing,
}

struct Running {
    vm: Vm,
    _place: Place,
    next_check: Instant,
    /// A command was running at the last check. Its client gets a whole idle time to come back for its end.
    was_busy: bool,
    activity: Arc<Activity>,
    /// What the disk still took beyond its files after the last trim.
    lasting_waste: u64,
}

enum Event {
    Asked(Ask),
    Used,
    Due(Request),
    Failed(String),
    /// A backup has closed or opened its gate.
    Gate,
}

impl Owner {
    pub fn new(sandbox: Arc<Sandbox>, asks: mpsc::Receiver<Ask>, phase: String) -> Self {
        let saved =
            sandbox.status().state == State::Asleep || sandbox.folder.join(layout::RAM).exists();
        let (phase, held) = (Phase(phase), Held::Nothing);
        let mut gate = sandbox.shared.gate.subscribe();
        gate.mark_changed();
        let mut owner = Self {
            sandbox,
            asks,
            gate,
            phase,
            held,
            failed_boot: None,
            shutting_down: false,
            gone: false,
        };
        if saved {
            owner.keep_ram();
        }
        owner
    }

    /// Goes on from where an earlier server ended, with the machine that it left, if any.
    pub async fn take_over(mut self, machine: Option<Machine>) {
        if let Some(machine) = machine {
            let place = self
                .sandbox
                .shared
                .capacity
                .force_place(self.sandbox.spec.ram_mib);
            self.keep_machine(Vm::attend(machine), place);
        }
        match (self.phase.0.as_str(), &self.held) {
            (phase::CREATING | phase::DELETING, _) => drop(Box::pin(self.destroy()).await),
            (phase::STOPPING, Held::Machine(running)) => {
                // It may have been paused for want of disk. If it has failed, the halt says so.
                let _ = running.vm.machine.resume().await;
                Box::pin(self.halt()).await;
            }
            (_, Held::Machine(_)) => Box::pin(self.adopt()).await,
            _ => {}
        }
        self.run().await;
    }

    pub async fn run(mut self) {
        let mut leases = self.sandbox.leases.subscribe();
        while !self.gone {
            let unleased = *leases.borrow() == 0;
            let event = match &mut self.held {
                Held::Nothing => tokio::select! {
                    ask = self.asks.recv() => ask.map(Event::Asked),
                    _ = self.gate.changed() => Some(Event::Gate),
                },
                Held::SavedRam { until } => tokio::select! {
                    ask = self.asks.recv() => ask.map(Event::Asked),
                    _ = self.gate.changed() => Some(Event::Gate),
                    () = sleep_until(*until) => Some(Event::Due(Request::Expire)),
                },
                Held::Machine(running) => tokio::select! {
                    biased;
                    reason = running.vm.failed() => Some(Event::Failed(reason)),
                    _ = self.gate.changed() => Some(Event::Gate),
                    _ = leases.changed() => Some(Event::Used),
                    ask = self.asks.recv() => ask.map(Event::Asked),
                    () = sleep_until(running.next_check), if unleased => Some(Event::Due(Request::Idle)),
                },
            };
            let Some(event) = event else { return };
            // Boxed, so that a sleeping sandbox does not keep room for all that it might do.
            Box::pin(self.react(event)).await;
        }
    }

    async fn react(&mut self, event: Event) {
        if !matches!(event, Event::Failed(_)) {
            self.wait_at_gate().await;
        }
        match event {
            Event::Gate => {}
            Event::Failed(reason) => self.fail(&reason).await,
            Event::Used => self.touch(),
            Event::Due(request) => match self.handle(request, None).await {
                Ok(_) | Err(Error::Busy) => {}
                Err(error) => {
                    tracing::warn!("sandbox {}: {error}", self.sandbox.id);
                    let again = Instant::now() + self.idle_time();
                    match &mut self.held {
                        Held::Machine(running) => running.next_check = again,
                        Held::SavedRam { until } => *until = again,
                        Held::Nothing => {}
                    }
                }
            },
            Event::Asked(Ask {
                request,
                destination,
                sent,
                reply,
            }) => {
                let done = match &self.failed_boot {
                    Some((when, error)) if request == Request::Use && sent < *when => {
                        Err(error.clone())
                    }
                    _ => self.handle(request, destination).await,
                };
                let lease = || {
                    (request == Request::Use)
                        .then(|| self.sandbox.hold())
                        .flatten()
                };
                // The step stands even if the asker has gone.
                let _ = reply.send(done.map(|answer| Answer {
                    lease: lease(),
                    ..answer
                }));
            }
        }
    }

    async fn handle(
        &mut self,
        request: Request,
        destination: Option<Destination>,
    ) -> Result<Answer, Error> {
        self.shutting_down |= request == Request::Shutdown;
        let mut doomed = self.sandbox.doomed.subscribe();
        if request != Request::Delete && *doomed.borrow() {
            return Err(self.sandbox.gone());
        }
        self.keep_disk_for_backup(request).await;
        let (busy, held) = match request {
            Request::Idle | Request::MakeRoom => self.reasons_to_stay(request).await,
            Request::Sleep { force, .. } => (
                self.busy_after(if force { Duration::ZERO } else { DRAIN })
                    .await,
                false,
            ),
            Request::Shutdown => (self.busy_after(DRAIN).await, false),
            _ => (false, false),
        };
        if request != Request::Delete && *doomed.borrow_and_update() {
            return Err(self.sandbox.gone());
        }
        // One that has never run has no disk to copy.
        if request == Request::Copy && self.phase.is_provisional() && !self.shutting_down {
            self.wake().await?;
        }
        let ram = match self.held {
            Held::Machine(_) => Ram::Running,
            Held::SavedRam { .. } => Ram::Saved,
            Held::Nothing => Ram::None,
        };
        let (throwaway, shutting_down) = (self.sandbox.spec.throwaway, self.shutting_down);
        let mut answer = Answer::default();
        let step = plan(
            Situation {
                ram,
                busy,
                held,
                throwaway,
                shutting_down,
            },
            request,
        );
        let is_leaving = matches!(step, Step::Save { .. } | Step::Halt | Step::Destroy)
            && request != Request::Delete;
        let sandbox = self.sandbox.clone();
        let is_saved = match is_leaving {
            true => {
                self.unless_lost(sandbox.save_memory(step == Step::Destroy))
                    .await
            }
            false => Ok(false),
        };
        // A throwaway goes whatever has become of its machine.
        let is_saved = if step == Step::Destroy {
            is_saved.unwrap_or(false)
        } else {
            is_saved?
        };
        match (step, destination) {
            (Step::Wake, _) => {
                let woken = self.wake().await;
                answer.notice = woken.inspect_err(|error| {
                    self.failed_boot = Some((Instant::now(), error.clone()))
                })?;
            }
            (Step::Save { cut_short }, _) => match self.save(cut_short).await {
                // The disk must be flushed whatever becomes of RAM.
                Err(error) if shutting_down => {
                    tracing::warn!("sandbox {} goes cold: {error}", self.sandbox.id);
                    self.halt().await;
                }
                saved => saved?,
            },
            (Step::Halt, _) => self.halt().await,
            (Step::DropRam, _) => self.drop_ram().await?,
            (Step::CopyRunning, Some(destination)) => {
                answer.paused = self.copy_running(destination).await?
            }
            (Step::CopyFiles, Some(destination)) => self.copy_files(destination).await?,
            (Step::LinkFiles, Some(destination)) => self.link_files(destination).await?,
            (Step::Trim, _) => self.trim().await?,
            (Step::Destroy, _) => self.destroy().await?,
            (Step::RefuseBusy, _) => return Err(Error::Busy),
            (Step::RefuseShuttingDown, _) => return Err(Error::ShuttingDown),
            (Step::Nothing | Step::CopyRunning | Step::CopyFiles | Step::LinkFiles, _) => {}
        }
        if is_saved && !self.gone {
            self.sandbox.mark_saved();
        }
        if matches!(request, Request::Sleep { .. }) {
            self.sandbox.drop_holds(|_| true).await;
        }
        Ok(answer)
    }

    fn idle_time(&self) -> Duration {
        self.sandbox
            .spec
            .idle_ms
            .map_or(self.sandbox.shared.settings.idle, Duration::from_millis)
    }

    fn running(&mut self) -> Result<&mut Running, Error> {
        match &mut self.held {
            Held::Machine(running) => Ok(running),
            _ => Err(Error::Lost("the sandbox is not running".into())),
        }
    }

    /// Runs `work` that needs the guest, and that would otherwise wait for long after the machine has ended.
    async fn unless_lost<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Error> {
        let Held::Machine(running) = &mut self.held else {
            return Ok(work.await);
        };
        let reason = tokio::select! {
            biased;
            done = work => return Ok(done),
            reason = running.vm.failed() => reason,
        };
        self.fail(&reason).await;
        Err(Error::Lost(format!("the sandbox stopped: {reason}")))
    }

    fn take_machine(&mut self) -> Option<Box<Running>> {
        match std::mem::replace(&mut self.held, Held::Nothing) {
            Held::Machine(running) => Some(running),
            other => {
                self.held = other;
                None
            }
        }
    }

    /// Counts from when the image was made, which may have been under an earlier server.
    fn keep_ram(&mut self) {
        let made = std::fs::metadata(self.sandbox.folder.join(layout::RAM))
            .and_then(|about| about.modified());
        let age = made
            .ok()
            .and_then(|made| made.elapsed().ok())
            .unwrap_or_default();
        let kept = if self.sandbox.spec.throwaway {
            self.idle_time()
        } else {
            self.sandbox.shared.settings.cold_after
        };
        self.held = Held::SavedRam {
            until: Instant::now() + kept.saturating_sub(age),
        };
    }

    fn touch(&mut self) {
        self.sandbox.mark_used();
        let next_check = Instant::now() + self.idle_time();
        let is_in_use = *self.sandbox.leases.borrow() > 0;
        if let Ok(running) = self.running() {
            (running.next_check, running.was_busy) = (next_check, false);
            running.activity.restart(is_in_use);
        }
    }

    /// Whether it has work, and whether it has a hold. A command may be running whose client has gone, or whose
    /// server had.
    async fn reasons_to_stay(&mut self, request: Request) -> (bool, bool) {
        let (sandbox, idle) = (self.sandbox.clone(), self.idle_time());
        let Ok(running) = self.running() else {
            return (false, false);
        };
        let listed = match sandbox.status().stalled {
            true => None,
            false => timeout(LIST_PATIENCE, running.vm.guest.processes())
                .await
                .ok(),
        };
        running.next_check = Instant::now() + idle;
        let Some(processes) = listed.map(Result::unwrap_or_default) else {
            return (true, false);
        };
        let commanded =
            processes.iter().any(is_command) && sandbox.last_used().elapsed() < ABANDONED_AFTER;
        let held_for = sandbox.prune_holds(&processes).await;
        running.next_check = Instant::now() + held_for.map_or(idle, |left| left.min(idle));
        let lately =
            std::mem::replace(&mut running.was_busy, commanded) && request == Request::Idle;
        let is_in_use = commanded || lately || *sandbox.leases.borrow() > 0;
        let is_held = held_for.is_some() || sandbox.is_timed();
        let is_busy = is_in_use || (!is_held && self.has_background_work(request).await);
        (is_busy, is_held)
    }

    /// Whether the guest is computing or transferring by itself, and may go on with that.
    async fn has_background_work(&mut self, request: Request) -> bool {
        let sandbox = self.sandbox.clone();
        let idle = self.idle_time();
        let Ok(running) = self.running() else {
            return false;
        };
        let Some(last_work) = running.activity.last_work() else {
            return false;
        };
        let is_at_work = match request {
            Request::MakeRoom => {
                last_work.elapsed() < AT_WORK && last_work > sandbox.last_used() + AT_WORK
            }
            _ => last_work.elapsed() < idle,
        };
        if !is_at_work {
            return false;
        }
        let limit = sandbox.shared.settings.background;
        let deadline = sandbox.last_used() + limit;
        if Instant::now() >= deadline {
            let limit = humantime::format_duration(limit);
            let notice = format!(
                "the sandbox is put to sleep with work running, since nobody has used it for {limit}; \
                 `dormouse hold` keeps one awake for longer"
            );
            sandbox.notify(notice).await;
            return false;
        }
        running.next_check = deadline.min(last_work + idle);
        true
    }

    /// Whether there is still work in progress after waiting up to `patience` for it.
    async fn busy_after(&mut self, patience: Duration) -> bool {
        let sandbox = self.sandbox.clone();
        let Ok(Running { vm, .. }) = self.running() else {
            return false;
        };
        let (deadline, mut leases) = (Instant::now() + patience, sandbox.leases.subscribe());
        let still_busy = async {
            if timeout(patience, leases.wait_for(|&count| count == 0))
                .await
                .is_err()
            {
                return true;
            }
            while vm
                .guest
                .processes()
                .await
                .is_ok_and(|all| all.iter().any(is_command))
            {
                if Instant::now() >= deadline {
                    return true;
                }
                sleep(Duration::from_millis(200)).await;
            }
            false
        };
        tokio::select! {
            busy = timeout(patience.max(DRAIN), still_busy) => busy.unwrap_or(true),
            () = vm.machine.ended() => false,
            () = sandbox.deleted() => false,
        }
    }

    async fn fail(&mut self, reason: &str) {
        let running = self.take_machine();
        // Whoever is told that the guest is lost may look at the status next, so that changes first.
        if let Some(running) = &running {
            running.vm.machine.kill().await;
        }
        if !*self.sandbox.doomed.borrow() {
            tracing::warn!("sandbox {} failed: {reason}", self.sandbox.id);
            self.sandbox.shared.metrics.trouble("failed");
            self.publish(Status {
                failure: Some(reason.to_owned()),
                ..Status::new(State::Failed)
            })
            .await;
        }
        running
            .iter()
            .for_each(|running| running.vm.guest.end(reason));
    }

    async fn destroy(&mut self) -> Result<(), Error> {
        if self.phase.is_provisional() {
            self.sandbox.mark_memory_settled(); // Nobody has been let in yet.
        }
        // With the host's disk full this cannot be stored, and deleting is then the way out, so it goes ahead.
        self.phase
            .record(&self.sandbox, phase::DELETING, None)
            .await;
        self.sandbox.doomed.send_replace(true);
        fault::step("delete.stored")?;
        if let Some(running) = self.take_machine() {
            running.vm.kill("it was deleted").await;
        }
        self.held = Held::Nothing;
        self.sandbox.status.send_replace(Status::new(State::Cold));
        self.leave_disk_to_backup().await;
        fault::step("delete.killed")?;
        self.sandbox.release_disk().await?;
        let folder = self.sandbox.folder.clone();
        let remove = move || layout::unless_missing(fs_err::remove_dir_all(&folder));
        // The quota's watch may have written a note into the folder just as it was being emptied.
        blocking(move || remove().or_else(|_| remove())).await?;
        self.sandbox.audit.remove().await.map_err(Error::host)?;
        fault::step("delete.removed")?;
        self.sandbox
            .shared
            .store
            .remove_sandbox(&self.sandbox.id)
            .await?;
        self.sandbox.shared.forget(&self.sandbox.id);
        self.gone = true;
        Ok(())
    }

    async fn publish(&mut self, status: Status) {
        self.phase
            .record(
                &self.sandbox,
                status.state.name(),
                status.failure.as_deref(),
            )
            .await;
        self.sandbox.announce(status).await;
    }
}

/// Whether someone is, or was, waiting for it.
fn is_command(process: &Process) -> bool {
    process.running && process.mode == Mode::Attached
}
