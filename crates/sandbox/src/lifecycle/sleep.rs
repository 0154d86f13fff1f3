//! The steps that end a sandbox's machine and keep its disk: sleeping, and going cold.

use std::time::Duration;

use dormouse_link::message::Selector;
use dormouse_vmm::AfterSave;
use tokio::time::Instant;

use super::resources::discard_unpublished_ram;
use super::{Task, is_command};
use crate::error::{Error, host_io};
use crate::fault;
use crate::guest::{Guest, KILL_GRACE, SIGKILL, SIGTERM};
use crate::layout::{self, UNPUBLISHED_RAM};
use crate::metrics::{Operation, ProblemKind};
use crate::status::{Phase, State, Status};

/// The reason that the users of the guest are given.
const PUT_TO_SLEEP: &str = "it was put to sleep";
const OVER_QUOTA: &str = "your disk quota is used up, so the sandbox sleeps without its RAM: \
    its files are whole, and its processes have ended";
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Task {
    /// Saves RAM and ends the machine. With `cut_short`, commands are ended first.
    ///
    /// If this fails the sandbox goes on running, unless its machine is what failed. During a
    /// shutdown it goes cold instead, since the disk must be flushed whatever becomes of RAM.
    pub(super) async fn sleep(&mut self, cut_short: bool) -> Result<(), Error> {
        match self.try_sleep(cut_short).await {
            Err(error) if self.is_shutting_down => {
                tracing::warn!(%error, "sandbox goes cold, since its RAM cannot be saved");
                self.halt().await;
                Ok(())
            }
            result => result,
        }
    }

    async fn try_sleep(&mut self, cut_short: bool) -> Result<(), Error> {
        let started = Instant::now();
        let sandbox = self.sandbox.clone();
        let vm = &self.running()?.vm;
        if !vm.machine.can_save() {
            self.halt().await;
            return Ok(());
        }
        let guest = vm.guest.clone();
        let image_size = vm.machine.save_size();

        let is_over_quota =
            !sandbox.spec.spare && sandbox.shared.disk_room(&sandbox.owner).await? == Some(0);
        if is_over_quota {
            sandbox.notify(OVER_QUOTA.into()).await;
            self.halt().await;
            return Ok(());
        }

        // From here on, a caller that needs the guest waits for a wake.
        sandbox.status.send_modify(|status| status.guest = None);
        if let Err(error) = self.save_ram(&guest, image_size, cut_short).await {
            self.undo_sleep(guest, &error).await?;
            return Err(Error::StaysAwake(Box::new(error)));
        }

        guest.mark_suspended(PUT_TO_SLEEP);
        let running = self.take_machine();
        if let Some(running) = &running {
            running.vm.machine.kill().await;
        }
        fault::crash_point("sleep.killed");
        self.hold_saved_ram();
        self.publish(Status::new(State::Asleep)).await;
        guest.disconnect(PUT_TO_SLEEP);

        let elapsed = started.elapsed();
        sandbox.shared.metrics.record(Operation::Sleep, elapsed);
        tracing::debug!(?elapsed, "sandbox is asleep");
        Ok(())
    }

    /// Freezes the guest, and makes an image of its RAM durable. The machine is left paused.
    async fn save_ram(
        &mut self,
        guest: &Guest,
        image_size: u64,
        cut_short: bool,
    ) -> Result<(), Error> {
        let folder = self.sandbox.folder.clone();
        let _room = self.sandbox.shared.capacity.reserve_disk(image_size)?;
        if cut_short {
            guest.mark_stopping(PUT_TO_SLEEP);
            self.with_guest(end_commands).await?;
        }
        self.freeze().await?;
        self.trim_frozen().await;
        fault::step("sleep.frozen")?;

        let unpublished = folder.join(UNPUBLISHED_RAM);
        let vm = &mut self.running()?.vm;
        let unsealed = vm.save(&unpublished, AfterSave::Stops).await?;
        fault::step("sleep.saved")?;

        host_io(move || {
            unsealed.seal()?;
            layout::publish_ram(&folder)
        })
        .await?;
        fault::step("sleep.published")
    }

    /// Lets the guest run again after a save that has failed with `cause`.
    async fn undo_sleep(&mut self, guest: Guest, cause: &Error) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        sandbox.shared.metrics.count(ProblemKind::SleepFailed);
        guest.mark_running();

        // The guest must not run beside a published image.
        let retired = if layout::has_ram(&sandbox.folder) {
            self.retire_ram().await
        } else {
            Ok(())
        };
        layout::discard_unpublished_ram(&sandbox.folder);
        if let Err(error) = retired {
            return Err(self.fail_with(error).await);
        }

        self.thaw_after_error(cause).await?;
        sandbox
            .status
            .send_modify(|status| status.guest = Some(guest));
        Ok(())
    }

    /// Ends the workload, flushes the disk and ends the machine, which leaves the sandbox cold.
    pub(super) async fn halt(&mut self) {
        let Ok(running) = self.running() else {
            return;
        };
        running.vm.guest.mark_stopping(PUT_TO_SLEEP);
        self.phase
            .record(&self.sandbox, Phase::Stopping, None)
            .await;
        fault::crash_point("halt.stored");

        if let Err(error) = self.with_guest(async |guest| guest.halt().await).await {
            let reason = format!("it could not flush its disk before sleeping: {error}");
            self.fail(&reason).await;
            return;
        }
        self.trim_frozen().await;
        if let Some(running) = self.take_machine() {
            running.vm.kill(PUT_TO_SLEEP).await;
        }
        self.publish(Status::new(State::Cold)).await;
    }

    /// Deletes the saved RAM. The disk was flushed and frozen when that was saved, so it is whole.
    pub(super) async fn drop_ram(&mut self) -> Result<(), Error> {
        self.phase
            .record(&self.sandbox, Phase::In(State::Cold), None)
            .await;
        self.retire_ram().await?;
        discard_unpublished_ram(&self.sandbox).await;
        self.sandbox.announce(Status::new(State::Cold)).await;
        Ok(())
    }
}

/// Ends the guest's commands: first with SIGTERM, and after a grace with SIGKILL.
async fn end_commands(guest: Guest) -> Result<(), Error> {
    for signal in [SIGTERM, SIGKILL] {
        let deadline = Instant::now() + KILL_GRACE;
        for process in guest.processes().await? {
            if is_command(&process) {
                // The process may just have ended.
                let _ = guest.signal(Selector::Id(process.id), signal).await;
            }
        }
        while guest.processes().await?.iter().any(is_command) && Instant::now() < deadline {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
    }
    Ok(())
}
