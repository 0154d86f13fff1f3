//! Keeps a sandbox's idle timer, and finds out whether the sandbox has a reason to stay awake.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Running, Task, is_command};
use crate::guest::Guest;
use crate::plan::Request;
use crate::sandbox::Sandbox;

/// How long a sleep or a shutdown waits for work in progress.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A guest that takes longer than this to list its processes counts as busy.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a command whose client has gone keeps its sandbox awake.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(3600);
/// When RAM is short, a guest is spared if it has worked within this time, and has gone on working
/// for this long after its last use.
const EVICTION_WINDOW: Duration = Duration::from_secs(10);

/// The reasons that a sandbox has to stay awake.
#[derive(Debug, Clone, Copy, Default)]
pub struct Workload {
    /// Whether it has work in progress.
    pub is_busy: bool,
    /// Whether it has a hold, or a deadline that has not come.
    pub is_held: bool,
}

impl Task {
    pub(super) fn idle_time(&self) -> Duration {
        match self.sandbox.spec.idle_ms {
            Some(millis) => Duration::from_millis(millis),
            None => self.sandbox.shared.settings.idle,
        }
    }

    /// Records a use of the sandbox, from which its idle time counts.
    pub(super) fn restart_idle_timer(&mut self) {
        self.sandbox.mark_used();
        let next_idle_check = Instant::now() + self.idle_time();
        let is_in_use = self.sandbox.is_leased();
        if let Ok(running) = self.running() {
            running.next_idle_check = next_idle_check;
            running.had_command = false;
            running.activity.restart(is_in_use);
        }
    }

    /// Looks at the workload as far as `request` needs, and waits for it as far as that allows.
    pub(super) async fn assess_workload(&mut self, request: Request) -> Workload {
        let idle_time = self.idle_time();
        let sandbox = self.sandbox.clone();
        let Ok(running) = self.running() else {
            return Workload::default();
        };
        let is_busy = match request {
            Request::Idle | Request::MakeRoom => {
                return running.check_idle(&sandbox, request, idle_time).await;
            }
            Request::Sleep { force: true, .. } => {
                running.is_busy_after(&sandbox, Duration::ZERO).await
            }
            Request::Sleep { force: false, .. } | Request::Shutdown => {
                running.is_busy_after(&sandbox, DRAIN_TIMEOUT).await
            }
            _ => false,
        };
        Workload {
            is_busy,
            is_held: false,
        }
    }
}

impl Running {
    /// Looks for leases, commands, holds and background work, and schedules the next check.
    ///
    /// The guest is asked for its commands, since one may outlive its client or its server.
    async fn check_idle(
        &mut self,
        sandbox: &Sandbox,
        request: Request,
        idle_time: Duration,
    ) -> Workload {
        let listed = if sandbox.is_stalled() {
            None
        } else {
            timeout(LIST_TIMEOUT, self.vm.guest.processes()).await.ok()
        };
        let Some(listed) = listed else {
            self.next_idle_check = Instant::now() + idle_time;
            return Workload {
                is_busy: true,
                is_held: false,
            };
        };
        let processes = listed.unwrap_or_default();
        let has_command =
            processes.iter().any(is_command) && sandbox.last_used().elapsed() < ORPHAN_TIMEOUT;

        let held_for = sandbox.prune_holds(&processes).await;
        let until_next_check = held_for.unwrap_or(idle_time).min(idle_time);
        self.next_idle_check = Instant::now() + until_next_check;

        let awaits_client = self.had_command && request == Request::Idle;
        self.had_command = has_command;

        let is_in_use = has_command || awaits_client || sandbox.is_leased();
        let is_held = held_for.is_some() || sandbox.is_before_deadline();
        let is_busy =
            is_in_use || (!is_held && self.has_background_work(sandbox, request, idle_time).await);
        Workload { is_busy, is_held }
    }

    /// Whether the guest is computing or transferring by itself, and may go on with that.
    async fn has_background_work(
        &mut self,
        sandbox: &Sandbox,
        request: Request,
        idle_time: Duration,
    ) -> bool {
        let Some(last_work) = self.activity.last_work() else {
            return false;
        };
        let is_working = if request == Request::MakeRoom {
            last_work.elapsed() < EVICTION_WINDOW
                && last_work > sandbox.last_used() + EVICTION_WINDOW
        } else {
            last_work.elapsed() < idle_time
        };
        if !is_working {
            return false;
        }

        let limit = sandbox.shared.settings.background;
        let deadline = sandbox.last_used() + limit;
        if Instant::now() >= deadline {
            let limit = humantime::format_duration(limit);
            let notice = format!(
                "the sandbox is put to sleep with work running, since nobody has used it for \
                 {limit}; `dormouse hold` keeps one awake for longer"
            );
            sandbox.notify(notice).await;
            return false;
        }
        self.next_idle_check = deadline.min(last_work + idle_time);
        true
    }

    /// Whether there is still work in progress after waiting up to `wait` for it to end.
    async fn is_busy_after(&mut self, sandbox: &Sandbox, wait: Duration) -> bool {
        let drained = drain(sandbox, &self.vm.guest, wait);
        // The outer timeout is for a guest that does not answer.
        tokio::select! {
            result = timeout(wait.max(DRAIN_TIMEOUT), drained) => !matches!(result, Ok(true)),
            () = self.vm.machine.ended() => false,
            () = sandbox.deleted() => false,
        }
    }
}

/// Waits up to `wait` until there is no lease and no command. Returns whether that happened.
async fn drain(sandbox: &Sandbox, guest: &Guest, wait: Duration) -> bool {
    let deadline = Instant::now() + wait;
    let mut leases = sandbox.leases.subscribe();
    let is_leased = timeout(wait, leases.wait_for(|&count| count == 0))
        .await
        .is_err();
    if is_leased {
        return false;
    }
    loop {
        let processes = guest.processes().await.unwrap_or_default();
        if !processes.iter().any(is_command) {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
        sleep(DRAIN_POLL_INTERVAL).await;
    }
}
