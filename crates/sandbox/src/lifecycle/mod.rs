//! The one task that changes a sandbox. It takes a request, decides on a step with [`plan`], does
//! that step, and publishes the new status.
//!
//! ```text
//!                 a cold sleep, or a sleep that cannot keep RAM
//!            ┌──────────────────────────────────────────────────────┐
//!            ▼        use                   the guest answers       │
//! create ─▶ Cold ───────────▶ Starting ────────────────────────▶ Awake ──┐
//!            ▲                 ▲  │  ▲                              │    │
//!            │             use │  │  │ use       the VM ends, or    │    │ idle, sleep,
//! RAM expires│                 │  │  │           stops answering    │    │ eviction or
//! or a cold  │                 │  │  └── Failed ◀───────────────────┘    │ shutdown
//! sleep      │                 │  │        ▲                             │
//!            │                 │  └────────┘ the start fails             │
//!            └───────────── Asleep ◀─────────────────────────────────────┘
//! ```
//!
//! - A delete ends the task from any state. A throwaway is also deleted when it falls idle, when
//!   its RAM expires, and when the server shuts down.
//! - A start restores saved RAM if there is any, and boots otherwise. A sandbox's first start
//!   restores its shape, or takes a pooled machine.
//! - If saved RAM is of no use, the start becomes a boot. If the host is at fault instead, the
//!   sandbox goes back to `Asleep`.
//! - A sleep that fails leaves the sandbox `Awake`. So does a stall, in which the machine is
//!   paused until the host's disk has room.
//!
//! The task stores its intent before it acts, so that the next server can finish or undo a step
//! that a crash has cut short. It knows nothing of who sends the requests.

mod activity;
mod backup;
mod copy;
mod delete;
mod failure;
mod freeze;
mod idle;
mod monitors;
mod phase;
mod resources;
mod sleep;
mod trim;
mod wake;

use std::sync::Arc;

use dormouse_link::message::{Mode, Process};
use dormouse_vmm::Machine;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, Span};

use self::activity::Activity;
use self::idle::Workload;
use self::phase::StoredPhase;
use crate::capacity::Reservation;
use crate::error::Error;
use crate::layout;
use crate::plan::{Ram, Request, Situation, Step, plan};
use crate::sandbox::{Destination, Gate, Message, Reply, Sandbox};
use crate::status::{Phase, State, Status};
use crate::vm::Vm;

pub struct Task {
    sandbox: Arc<Sandbox>,
    inbox: mpsc::Receiver<Message>,
    gate: watch::Receiver<Gate>,
    phase: StoredPhase,
    resources: Resources,
    failed_wake: Option<FailedWake>,
    is_shutting_down: bool,
    is_deleted: bool,
}

/// What a sandbox has besides its disk.
enum Resources {
    Machine(Box<Running>),
    SavedRam { expires_at: Instant },
    Nothing,
}

struct Running {
    vm: Vm,
    ram: Reservation,
    /// When the task next checks whether the sandbox is idle.
    next_idle_check: Instant,
    /// Whether a command was running at the last check. If so, its client gets a whole idle time
    /// to come back for its result.
    had_command: bool,
    activity: Arc<Activity>,
    /// What the disk still took beyond its files after the last trim.
    waste_after_trim: u64,
}

/// The last wake that failed. Requests that were already waiting get its error, not a try each.
struct FailedWake {
    at: Instant,
    error: Error,
}

enum Event {
    Message(Message),
    /// A lease has been taken or dropped.
    LeasesChanged,
    /// One of the task's own timers has run out.
    Timer(Request),
    MachineFailed(String),
    /// A backup has closed or opened its gate.
    GateChanged,
}

/// The span of a sandbox's tasks. It has no parent, since they outlive whatever started them.
pub fn span(sandbox: &Sandbox) -> Span {
    tracing::info_span!(parent: None, "sandbox", sandbox = %sandbox.id)
}

impl Task {
    pub fn new(sandbox: Arc<Sandbox>, inbox: mpsc::Receiver<Message>, phase: Phase) -> Self {
        let has_saved_ram = sandbox.state() == State::Asleep || layout::has_ram(&sandbox.folder);
        let mut gate = sandbox.shared.gate.subscribe();
        // A backup may have closed the gate already.
        gate.mark_changed();

        let mut task = Self {
            sandbox,
            inbox,
            gate,
            phase: StoredPhase::new(phase),
            resources: Resources::Nothing,
            failed_wake: None,
            is_shutting_down: false,
            is_deleted: false,
        };
        if has_saved_ram {
            task.hold_saved_ram();
        }
        task
    }

    /// Starts the task of a new sandbox.
    pub fn spawn(self) {
        let span = span(&self.sandbox);
        tokio::spawn(self.run().instrument(span));
    }

    /// Starts the task of a sandbox that an earlier server left, with its machine if it has one.
    pub fn spawn_recovered(self, machine: Option<Machine>) {
        let span = span(&self.sandbox);
        tokio::spawn(self.take_over(machine).instrument(span));
    }

    /// Finishes the step that an earlier server was in, and then runs as usual.
    async fn take_over(mut self, machine: Option<Machine>) {
        if let Some(machine) = machine {
            let capacity = &self.sandbox.shared.capacity;
            let ram = capacity.force_reserve_ram(self.sandbox.spec.ram_mib);
            self.hold_machine(Vm::new(machine), ram);
        }
        // The steps are boxed for the reason given in `run`.
        match (self.phase.get(), &self.resources) {
            (Phase::Creating | Phase::Deleting, _) => {
                if let Err(error) = Box::pin(self.destroy()).await {
                    tracing::warn!(%error, "sandbox that was left half done cannot be deleted");
                }
            }
            (Phase::Stopping, Resources::Machine(running)) => {
                // The machine may be paused for want of disk. If it has failed, the halt says so.
                let _ = running.vm.machine.resume().await;
                Box::pin(self.halt()).await;
            }
            (_, Resources::Machine(_)) => Box::pin(self.adopt()).await,
            _ => {}
        }
        self.run().await;
    }

    async fn run(mut self) {
        let mut leases = self.sandbox.leases.subscribe();
        while !self.is_deleted {
            let Some(event) = self.next_event(&mut leases).await else {
                return;
            };
            // Boxed, so that a sleeping sandbox does not keep room for all that it might do.
            Box::pin(self.handle_event(event)).await;
        }
    }

    /// Returns `None` if the inbox has closed.
    async fn next_event(&mut self, leases: &mut watch::Receiver<usize>) -> Option<Event> {
        let is_unused = !self.sandbox.is_leased();
        match &mut self.resources {
            Resources::Nothing => tokio::select! {
                message = self.inbox.recv() => message.map(Event::Message),
                _ = self.gate.changed() => Some(Event::GateChanged),
            },
            Resources::SavedRam { expires_at } => tokio::select! {
                message = self.inbox.recv() => message.map(Event::Message),
                _ = self.gate.changed() => Some(Event::GateChanged),
                () = sleep_until(*expires_at) => Some(Event::Timer(Request::Expire)),
            },
            Resources::Machine(running) => tokio::select! {
                biased;
                reason = running.vm.failed() => Some(Event::MachineFailed(reason)),
                _ = self.gate.changed() => Some(Event::GateChanged),
                _ = leases.changed() => Some(Event::LeasesChanged),
                message = self.inbox.recv() => message.map(Event::Message),
                () = sleep_until(running.next_idle_check), if is_unused => {
                    Some(Event::Timer(Request::Idle))
                }
            },
        }
    }

    async fn handle_event(&mut self, event: Event) {
        if !matches!(event, Event::MachineFailed(_)) {
            self.wait_at_gate().await;
        }
        match event {
            Event::Message(message) => self.handle_message(message).await,
            Event::LeasesChanged => self.restart_idle_timer(),
            Event::Timer(request) => self.handle_timer(request).await,
            Event::MachineFailed(reason) => self.fail(&reason).await,
            Event::GateChanged => {}
        }
    }

    async fn handle_message(&mut self, message: Message) {
        let request = message.request;
        let mut result = match &self.failed_wake {
            Some(failed) if request == Request::Use && message.sent_at < failed.at => {
                Err(failed.error.clone())
            }
            _ => self.handle_request(request, message.destination).await,
        };
        if request == Request::Use
            && let Ok(reply) = &mut result
        {
            reply.lease = self.sandbox.hold();
        }
        // The step stands even if the caller has gone.
        let _ = message.reply.send(result);
    }

    async fn handle_timer(&mut self, request: Request) {
        let error = match self.handle_request(request, None).await {
            Ok(_) | Err(Error::Busy) => return,
            Err(error) => error,
        };
        tracing::warn!(?request, %error, "step failed, and is tried again later");
        let retry_at = Instant::now() + self.idle_time();
        match &mut self.resources {
            Resources::Machine(running) => running.next_idle_check = retry_at,
            Resources::SavedRam { expires_at } => *expires_at = retry_at,
            Resources::Nothing => {}
        }
    }

    async fn handle_request(
        &mut self,
        request: Request,
        destination: Option<Destination>,
    ) -> Result<Reply, Error> {
        if request == Request::Shutdown {
            self.is_shutting_down = true;
        }
        self.refuse_if_deleting(request)?;
        self.copy_for_backup_before(request).await;
        let workload = self.assess_workload(request).await;
        // A delete may have begun during the copy or the assessment.
        self.refuse_if_deleting(request)?;

        // A sandbox that has never run has no disk to copy.
        if request == Request::Copy && self.phase.is_provisional() && !self.is_shutting_down {
            self.wake().await?;
        }

        let step = plan(self.situation(workload), request);
        log_decision(request, step);
        let is_memory_saved = self.save_memory_before(step, request).await?;
        let reply = self.perform(step, destination).await?;

        if is_memory_saved && !self.is_deleted {
            self.sandbox.mark_memory_saved();
        }
        if matches!(request, Request::Sleep { .. }) {
            self.sandbox.drop_all_holds().await;
        }
        Ok(reply)
    }

    fn refuse_if_deleting(&self, request: Request) -> Result<(), Error> {
        if request != Request::Delete && self.sandbox.is_being_deleted() {
            return Err(self.sandbox.not_found());
        }
        Ok(())
    }

    fn situation(&self, workload: Workload) -> Situation {
        let ram = match self.resources {
            Resources::Machine(_) => Ram::Running,
            Resources::SavedRam { .. } => Ram::Saved,
            Resources::Nothing => Ram::None,
        };
        Situation {
            ram,
            busy: workload.is_busy,
            held: workload.is_held,
            throwaway: self.sandbox.spec.throwaway,
            shutting_down: self.is_shutting_down,
        }
    }

    /// Saves the sandbox's clone of its memory if `step` ends the machine. Returns whether all of
    /// the clone's work is now on the host.
    async fn save_memory_before(&mut self, step: Step, request: Request) -> Result<bool, Error> {
        let sandbox = self.sandbox.clone();
        match step {
            Step::Save { .. } | Step::Halt => {
                self.unless_machine_fails(sandbox.save_memory()).await
            }
            // The caller of a delete has already seen to the memory.
            Step::Destroy if request != Request::Delete => {
                let settled = self
                    .unless_machine_fails(sandbox.settle_memory_if_awake())
                    .await;
                // A throwaway goes whatever has become of its machine.
                Ok(settled.unwrap_or(false))
            }
            _ => Ok(false),
        }
    }

    async fn perform(
        &mut self,
        step: Step,
        destination: Option<Destination>,
    ) -> Result<Reply, Error> {
        let mut reply = Reply::default();
        match (step, destination) {
            (Step::Wake, _) => reply.notice = self.wake_for_use().await?,
            (Step::Save { cut_short }, _) => self.sleep(cut_short).await?,
            (Step::Halt, _) => self.halt().await,
            (Step::DropRam, _) => self.drop_ram().await?,
            (Step::CopyRunning, Some(to)) => reply.paused = self.copy_running(to).await?,
            (Step::CopyFiles, Some(to)) => self.copy_files(to).await?,
            (Step::LinkFiles, Some(to)) => self.link_files(to.folder).await?,
            (Step::CopyRunning | Step::CopyFiles | Step::LinkFiles, None) => {}
            (Step::Trim, _) => self.trim().await?,
            (Step::Destroy, _) => self.destroy().await?,
            (Step::RefuseBusy, _) => return Err(Error::Busy),
            (Step::RefuseShuttingDown, _) => return Err(Error::ShuttingDown),
            (Step::Nothing, _) => {}
        }
        Ok(reply)
    }

    async fn wake_for_use(&mut self) -> Result<Option<String>, Error> {
        let woken = self.wake().await;
        if let Err(error) = &woken {
            tracing::info!(user = %self.sandbox.owner, %error, "sandbox did not wake");
            self.failed_wake = Some(FailedWake {
                at: Instant::now(),
                error: error.clone(),
            });
        }
        woken
    }

    /// Stores a new status, and then shows it.
    async fn publish(&mut self, status: Status) {
        let phase = Phase::In(status.state);
        let failure = status.failure.as_deref();
        self.phase.record(&self.sandbox, phase, failure).await;
        self.sandbox.announce(status).await;
    }
}

fn log_decision(request: Request, step: Step) {
    match step {
        Step::Nothing => {}
        Step::Save { cut_short } => tracing::info!(?request, cut_short, "sandbox goes to sleep"),
        Step::Halt | Step::DropRam => tracing::info!(?request, "sandbox goes cold"),
        Step::Destroy => tracing::info!(?request, "sandbox is being deleted"),
        _ => tracing::debug!(?request, ?step, "step planned"),
    }
}

/// Whether a process is a running command that a client is, or was, waiting for.
fn is_command(process: &Process) -> bool {
    process.running && process.mode == Mode::Attached
}
