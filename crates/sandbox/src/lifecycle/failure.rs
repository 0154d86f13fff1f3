//! Moves a sandbox to [`State::Failed`] when its machine ends or its guest is lost.

use super::{Resources, Task};
use crate::error::Error;
use crate::metrics::ProblemKind;
use crate::status::{State, Status};

impl Task {
    /// Runs `work` that needs the guest, and that would otherwise go on waiting long after the
    /// machine has ended.
    pub(super) async fn unless_machine_fails<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let Resources::Machine(running) = &mut self.resources else {
            return Ok(work.await);
        };
        let reason = tokio::select! {
            biased;
            output = work => return Ok(output),
            reason = running.vm.failed() => reason,
        };
        self.fail(&reason).await;
        Err(Error::Lost(format!("the sandbox stopped: {reason}")))
    }

    /// Fails the sandbox because of `error`, and returns the error that the caller should get.
    pub(super) async fn fail_with(&mut self, error: Error) -> Error {
        self.fail(&error.to_string()).await;
        if self.sandbox.is_being_deleted() {
            return self.sandbox.not_found();
        }
        error
    }

    /// Ends the machine, if there is one, and moves to [`State::Failed`].
    pub(super) async fn fail(&mut self, reason: &str) {
        let running = self.take_machine();
        if let Some(running) = &running {
            running.vm.machine.kill().await;
        }
        if !self.sandbox.is_being_deleted() {
            tracing::warn!(%reason, "sandbox failed");
            self.sandbox.shared.metrics.count(ProblemKind::Failed);
            let mut status = Status::new(State::Failed);
            status.failure = Some(reason.to_owned());
            self.publish(status).await;
        }
        // A caller that finds the guest lost may look at the status next, so that changes first.
        if let Some(running) = &running {
            running.vm.guest.disconnect(reason);
        }
    }
}
