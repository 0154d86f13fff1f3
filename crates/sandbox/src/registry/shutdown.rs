//! Stops all sandboxes when the server stops, and reports those that did not stop cleanly.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, future, stream};
use tokio::time::timeout;

use super::Sandboxes;
use crate::error::Error;
use crate::plan::Request;
use crate::sandbox::Sandbox;
use crate::status::State;

/// How many idle sandboxes save their RAM at once.
const MAX_CONCURRENT_SLEEPS: usize = 16;
/// How long a shutdown waits for a sandbox that is paused for want of disk. A stall outlasts its
/// cause by up to 1.25 s.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const LEFT_STALLED: &str = "is left running, with nothing lost: the host's disk is full or down \
    to its reserve, so it cannot write out its files; free some space, then run `dormouse up` and \
    `dormouse down`";

impl Sandboxes {
    /// Puts every sandbox to sleep. One that cannot flush for want of disk is left for the next
    /// server to adopt. Returns a line for the operator about each that has not stopped cleanly.
    pub async fn shut_down(&self) -> Vec<String> {
        let shared = &self.shared;
        shared.begin_shutdown();
        let (busy, idle): (Vec<_>, Vec<_>) = shared
            .all_sandboxes()
            .into_iter()
            .partition(|sandbox| sandbox.is_leased());

        // The busy ones need no limit, since they spend most of their time waiting for their work.
        let stop_busy = future::join_all(busy.into_iter().map(stop));
        let stop_idle = stream::iter(idle)
            .map(stop)
            .buffer_unordered(MAX_CONCURRENT_SLEEPS)
            .collect::<Vec<_>>();
        let (busy_problems, idle_problems, (), ()) = tokio::join!(
            stop_busy,
            stop_idle,
            shared.shapes.pool.drain(None),
            shared.shapes.wait_until_made(),
        );

        self.flush_audit().await;
        busy_problems
            .into_iter()
            .chain(idle_problems)
            .flatten()
            .collect()
    }

    /// Writes out the audit logs. That is all that a server must do before it leaves its machines
    /// running for the next one.
    pub async fn flush_audit(&self) {
        for sandbox in self.shared.all_sandboxes() {
            sandbox.audit.flush().await;
        }
    }
}

/// Stops a sandbox. If that does not go cleanly, returns a line with the cause and the next step.
async fn stop(sandbox: Arc<Sandbox>) -> Option<String> {
    let was_awake = sandbox.state() == State::Awake;
    let stopped = sleep_or_delete(&sandbox).await;

    let status = sandbox.status();
    let is_left_running = status.vmm_pid.is_some();
    let problem = match stopped {
        Err(Error::Stalled) if is_left_running => LEFT_STALLED.to_owned(),
        Err(error) if is_left_running => {
            format!("is left running: {error}; to try again, run `dormouse up` and `dormouse down`")
        }
        _ if was_awake && status.state == State::Failed => format!(
            "has stopped, but keeps only the files that it had synced: {}; \
             it boots at its next use",
            status.failure.unwrap_or_default()
        ),
        _ => return None,
    };

    tracing::warn!(sandbox = %sandbox.id, %problem, "sandbox did not stop cleanly");
    Some(match &sandbox.name {
        Some(name) => format!("sandbox `{name}` ({}) {problem}", sandbox.id),
        None => format!("sandbox {} {problem}", sandbox.id),
    })
}

async fn sleep_or_delete(sandbox: &Sandbox) -> Result<(), Error> {
    let mut stopped = sandbox.request(Request::Shutdown).await;
    let is_stalled = matches!(stopped, Err(Error::Stalled));
    if is_stalled && timeout(STALL_TIMEOUT, sandbox.unstalled()).await.is_ok() {
        stopped = sandbox.request(Request::Shutdown).await;
    }
    let Err(error) = stopped else {
        return Ok(());
    };

    // A disk that is about to be deleted needs no flush, and so no room.
    let is_disposable = sandbox.spec.throwaway && !sandbox.may_have_unsaved_memory();
    if is_disposable || sandbox.is_being_deleted() {
        return sandbox.delete().await;
    }
    Err(error)
}
