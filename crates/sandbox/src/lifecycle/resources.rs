//! Takes up and gives up what a sandbox has besides its disk: a machine, or saved RAM.

use std::time::Duration;

use tokio::time::Instant;

use super::{Resources, Running, Task, monitors};
use crate::capacity::Reservation;
use crate::error::{Error, host_io};
use crate::layout::{self, RAM};
use crate::sandbox::Sandbox;
use crate::vm::Vm;

impl Task {
    pub(super) fn has_machine(&self) -> bool {
        matches!(self.resources, Resources::Machine(_))
    }

    pub(super) fn has_saved_ram(&self) -> bool {
        matches!(self.resources, Resources::SavedRam { .. })
    }

    pub(super) fn running(&mut self) -> Result<&mut Running, Error> {
        match &mut self.resources {
            Resources::Machine(running) => Ok(running),
            _ => Err(Error::Lost("the sandbox is not running".into())),
        }
    }

    /// Makes `vm` the sandbox's machine, and starts the tasks that watch it.
    pub(super) fn hold_machine(&mut self, mut vm: Vm, ram: Reservation) {
        let pid = vm.machine.pid();
        self.sandbox
            .status
            .send_modify(|status| status.vmm_pid = Some(pid));
        let activity = monitors::start(&self.sandbox, &mut vm);
        self.resources = Resources::Machine(Box::new(Running {
            vm,
            ram,
            next_idle_check: Instant::now(),
            had_command: false,
            activity,
            waste_after_trim: 0,
        }));
    }

    pub(super) fn take_machine(&mut self) -> Option<Box<Running>> {
        match std::mem::replace(&mut self.resources, Resources::Nothing) {
            Resources::Machine(running) => Some(running),
            other => {
                self.resources = other;
                None
            }
        }
    }

    /// Records that the folder has saved RAM. Its expiry counts from when the image was made,
    /// which may have been under an earlier server.
    pub(super) fn hold_saved_ram(&mut self) {
        let age = match layout::modified_at(&self.sandbox.folder.join(RAM)) {
            Some(saved_at) => saved_at.elapsed().unwrap_or_default(),
            None => Duration::ZERO,
        };
        let kept_for = if self.sandbox.spec.throwaway {
            self.idle_time()
        } else {
            self.sandbox.shared.settings.cold_after
        };
        self.resources = Resources::SavedRam {
            expires_at: Instant::now() + kept_for.saturating_sub(age),
        };
    }

    /// Gives up the saved RAM, durably. Nothing may write to the disk before this has returned.
    pub(super) async fn retire_ram(&mut self) -> Result<(), Error> {
        let folder = self.sandbox.folder.clone();
        layout::retire_ram(&folder).map_err(Error::host)?;
        if self.has_saved_ram() {
            self.resources = Resources::Nothing;
        }
        if self.phase.is_provisional() {
            return Ok(());
        }
        host_io(move || layout::sync(&folder)).await
    }
}

/// Removes a half-written or retired RAM image, off the async threads.
pub(super) async fn discard_unpublished_ram(sandbox: &Sandbox) {
    let folder = sandbox.folder.clone();
    let _ = tokio::task::spawn_blocking(move || layout::discard_unpublished_ram(&folder)).await;
}
