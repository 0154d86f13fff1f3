//! A sandbox's part in a backup. [`crate::instant`] describes the whole.

use fs_err as fs;

use super::{Held, Owner};
use crate::instant::Gate;
use crate::layout::{self, DISK};
use crate::plan::Request;
use crate::sandbox::Destination;
use crate::{Error, ScratchFolder, blocking};

impl Owner {
    fn is_running(&self) -> bool {
        matches!(self.held, Held::Machine(_))
    }

    /// Waits while the gate is closed, frozen if the backup needs that.
    pub(super) async fn wait_at_gate(&mut self) {
        let mut is_frozen = false;
        loop {
            let gate = self.gate.borrow_and_update().clone();
            match gate {
                Gate::Open => break,
                Gate::Closed => {}
                Gate::Holding(wanted) => {
                    if let Some(&has_turn) = wanted.get(&self.sandbox.id) {
                        let is_at_work = has_turn || *self.sandbox.leases.borrow() > 0;
                        let mut stillness = Ok(());
                        if is_at_work && !is_frozen && self.is_running() {
                            stillness = self.freeze().await;
                            is_frozen = stillness.is_ok();
                        }
                        // A machine that has failed is as still as a frozen one.
                        let stillness = if self.is_running() { stillness } else { Ok(()) };
                        self.sandbox.stillness.send_replace(Some(stillness));
                    }
                }
            }
            let _ = self.gate.changed().await; // The sandbox keeps the sender alive.
        }
        self.sandbox.stillness.send_replace(None);
        if is_frozen {
            self.copy_for_backup(true).await;
            if let Err(error) = self.resume().await {
                self.fail(&error.to_string()).await;
            }
        }
    }

    /// If this fails the sandbox goes on running, unless its machine is what failed.
    async fn freeze(&mut self) -> Result<(), Error> {
        if self.sandbox.status().stalled {
            return Err(Error::Stalled);
        }
        let freeze = async {
            // Most of what is unwritten goes out while the workload still runs.
            self.flush(async |guest| guest.sync().await).await?;
            self.flush(async |guest| guest.freeze(true).await).await?;
            self.running()?
                .vm
                .machine
                .hold_disk()
                .await
                .map_err(Error::host)
        };
        let Err(error) = freeze.await else {
            return Ok(());
        };
        self.go_on(Ok(()), &error).await?;
        Err(error)
    }

    /// Makes the copy that a backup is owed, if this request could lead to a change that the backup must not see.
    pub(super) async fn keep_disk_for_backup(&mut self, request: Request) {
        let must_copy = match request {
            Request::Use => true,
            Request::Lend => self.is_running(),
            // Before it stops running, its clone takes in what is new in its memory.
            Request::Sleep { .. } | Request::Idle | Request::MakeRoom | Request::Shutdown => {
                self.is_running() && self.sandbox.spec.memory.is_some()
            }
            Request::Wait | Request::Expire | Request::Copy | Request::Trim | Request::Delete => {
                false
            }
        };
        if must_copy {
            self.copy_for_backup(false).await;
        }
    }

    /// If this fails then the backup does, and the sandbox goes on.
    async fn copy_for_backup(&mut self, is_frozen: bool) {
        let Some(slot) = self.sandbox.take_claim() else {
            return;
        };
        // The backup's records say that it has no disk.
        if self.phase.is_provisional() {
            return;
        }
        let mut slot = slot.lock().await;
        *slot = Some(self.copy_disks(is_frozen).await);
    }

    async fn copy_disks(&mut self, is_frozen: bool) -> Result<ScratchFolder, Error> {
        let shared = self.sandbox.shared.clone();
        let _room = shared.capacity.claim_copy(self.sandbox.disk_used())?;
        let copy = shared.scratch.folder()?;
        let destination = Destination {
            folder: copy.to_path_buf(),
            ram: false,
        };
        if self.is_running() && !is_frozen {
            self.copy_running(destination).await?;
        } else {
            self.copy_files(destination).await?;
        }
        Ok(copy)
    }

    /// For a sandbox that is being deleted, once its machine has ended. The links take no room.
    pub(super) async fn leave_disk_to_backup(&mut self) {
        let Some(slot) = self
            .sandbox
            .take_claim()
            .filter(|_| self.sandbox.folder.join(DISK).exists())
        else {
            return;
        };
        let mut slot = slot.lock().await;
        let link = async {
            let links = self.sandbox.shared.scratch.folder()?;
            self.link_files(Destination {
                folder: links.to_path_buf(),
                ram: false,
            })
            .await?;
            Ok(links)
        };
        *slot = Some(link.await);
    }

    /// For a sandbox at rest.
    pub(super) async fn link_files(&mut self, destination: Destination) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        let to = destination.folder;
        blocking(move || {
            layout::share_disks(&sandbox.spec, &sandbox.folder, &to)?;
            fs::hard_link(sandbox.folder.join(DISK), to.join(DISK))?;
            if layout::is_native(&sandbox.folder) {
                layout::mark_native(&to)
            } else {
                Ok(())
            }
        })
        .await
    }
}
