//! A sandbox's part in a backup: waiting at the gate, and copying its disk before that changes.
//! The registry's `backup` module describes the whole.

use super::Task;
use crate::error::Error;
use crate::layout;
use crate::plan::Request;
use crate::sandbox::{Destination, Gate};
use crate::scratch::ScratchFolder;

/// Whether a guest has been frozen at the gate.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Frozen {
    Yes,
    No,
}

impl Task {
    /// Waits while the gate is closed, with the guest frozen if the backup needs that.
    pub(super) async fn wait_at_gate(&mut self) {
        let mut frozen = Frozen::No;
        loop {
            let gate = self.gate.borrow_and_update().clone();
            match gate {
                Gate::Open => break,
                Gate::Closed => {}
                Gate::Holding(wanted) => {
                    if let Some(&has_turn) = wanted.get(&self.sandbox.id) {
                        frozen = self.report_standstill(has_turn, frozen).await;
                    }
                }
            }
            // This cannot fail, since the sandbox keeps the sender alive.
            let _ = self.gate.changed().await;
        }

        self.sandbox.standstill.send_replace(None);
        if frozen == Frozen::Yes {
            self.copy_for_backup(Frozen::Yes).await;
            // A failure shows in the sandbox's status.
            let _ = self.thaw().await;
        }
    }

    /// Freezes the guest if it is at work, and tells the backup how that went.
    async fn report_standstill(&mut self, has_turn: bool, mut frozen: Frozen) -> Frozen {
        let is_at_work = has_turn || self.sandbox.is_leased();
        let mut report = Ok(());
        if is_at_work && frozen == Frozen::No && self.has_machine() {
            match self.freeze_for_backup().await {
                Ok(()) => frozen = Frozen::Yes,
                Err(error) if self.has_machine() => report = Err(error),
                // A machine that has failed is as still as a frozen one.
                Err(_) => {}
            }
        }
        self.sandbox.standstill.send_replace(Some(report));
        frozen
    }

    /// If this fails the sandbox goes on running, unless its machine is what failed.
    async fn freeze_for_backup(&mut self) -> Result<(), Error> {
        if self.sandbox.is_stalled() {
            return Err(Error::Stalled);
        }
        if let Err(error) = self.freeze_and_hold_disk().await {
            self.thaw_after_error(&error).await?;
            return Err(error);
        }
        Ok(())
    }

    async fn freeze_and_hold_disk(&mut self) -> Result<(), Error> {
        // Most of what is unwritten goes out while the workload still runs.
        self.sync_guest().await?;
        self.freeze().await?;
        let machine = &self.running()?.vm.machine;
        machine.hold_disk().await.map_err(Error::host)
    }

    /// Makes the copy that a backup is owed, if `request` could lead to a change that the backup
    /// must not see.
    pub(super) async fn copy_for_backup_before(&mut self, request: Request) {
        let must_copy = match request {
            Request::Use => true,
            Request::Lend => self.has_machine(),
            // Before the sandbox stops running, its clone takes in what is new in its memory.
            Request::Sleep { .. } | Request::Idle | Request::MakeRoom | Request::Shutdown => {
                self.has_machine() && self.sandbox.spec.memory.is_some()
            }
            Request::Wait | Request::Expire | Request::Copy | Request::Trim | Request::Delete => {
                false
            }
        };
        if must_copy {
            self.copy_for_backup(Frozen::No).await;
        }
    }

    /// Copies the disks if a backup has claimed them. If that fails then the backup does, and the
    /// sandbox goes on.
    async fn copy_for_backup(&mut self, frozen: Frozen) {
        let Some(slot) = self.sandbox.take_backup_claim() else {
            return;
        };
        // The backup's records say that such a sandbox has no disk.
        if self.phase.is_provisional() {
            return;
        }
        let mut slot = slot.lock().await;
        *slot = Some(self.copy_disks_to_scratch(frozen).await);
    }

    async fn copy_disks_to_scratch(&mut self, frozen: Frozen) -> Result<ScratchFolder, Error> {
        let shared = &self.sandbox.shared;
        let _room = shared
            .capacity
            .reserve_disk_for_copy(self.sandbox.disk_used())?;
        let copy = shared.scratch.folder()?;
        let destination = Destination::disks_only(&copy);
        if self.has_machine() && frozen == Frozen::No {
            self.copy_running(destination).await?;
        } else {
            self.copy_files(destination).await?;
        }
        Ok(copy)
    }

    /// Gives a backup that has claimed the disks links to them, which take no room. Call this
    /// during a delete, once the machine has ended.
    pub(super) async fn leave_disk_to_backup(&mut self) {
        let Some(slot) = self.sandbox.take_backup_claim() else {
            return;
        };
        if !layout::has_disk(&self.sandbox.folder) {
            return;
        }
        let mut slot = slot.lock().await;
        *slot = Some(self.link_disks_to_scratch().await);
    }

    async fn link_disks_to_scratch(&mut self) -> Result<ScratchFolder, Error> {
        let links = self.sandbox.shared.scratch.folder()?;
        self.link_files(links.to_path_buf()).await?;
        Ok(links)
    }
}
