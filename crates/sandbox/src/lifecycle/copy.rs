//! The steps that copy a sandbox's files, for a fork, a snapshot or a backup.

use std::path::{Path, PathBuf};
use std::time::Duration;

use dormouse_vmm::{AfterSave, Machine, Unsealed};
use tokio::time::Instant;

use super::Task;
use crate::error::{Error, host_io};
use crate::fault;
use crate::layout::{self, RAM};
use crate::sandbox::Destination;

const CONTAINERS_HAVE_NO_RAM: &str = "the `container` driver has no RAM snapshots, so it cannot \
    copy running processes; copy the disk alone with `dormouse snapshot create --cold`";
const VM_HAS_NO_RECORD: &str =
    "the record of this sandbox's VM cannot be read; put it to sleep once first";

/// A copy whose source is still frozen.
struct FrozenCopy {
    frozen_at: Instant,
    /// The copy's RAM, which is sealed only once the source runs again.
    ram: Option<Unsealed>,
}

impl Task {
    /// Copies a running sandbox. Returns how long its processes were frozen.
    pub(super) async fn copy_running(&mut self, to: Destination) -> Result<Duration, Error> {
        let sandbox = self.sandbox.clone();
        let machine = self.running()?.vm.machine.clone();
        let image_size = if to.with_ram {
            check_can_save(&machine)?;
            machine.save_size()
        } else {
            0
        };
        let _room = sandbox.shared.capacity.reserve_disk(image_size)?;
        layout::share_read_only_disks(&sandbox.spec, &sandbox.folder, &to.folder)
            .map_err(Error::host)?;

        let copy = match self.freeze_and_copy(&to.folder, to.with_ram).await {
            Ok(copy) => copy,
            Err(error) => {
                self.thaw_after_error(&error).await?;
                return Err(error);
            }
        };
        self.thaw().await?;
        let paused = copy.frozen_at.elapsed();

        if let Some(unsealed) = copy.ram {
            host_io(|| unsealed.seal()).await?;
        }
        self.restart_idle_timer();
        Ok(paused)
    }

    async fn freeze_and_copy(&mut self, to: &Path, with_ram: bool) -> Result<FrozenCopy, Error> {
        // Most of what is unwritten goes out while the workload still runs.
        self.sync_guest().await?;
        let frozen_at = Instant::now();
        self.freeze().await?;
        fault::step("copy.frozen")?;

        let vm = &mut self.running()?.vm;
        let ram = if with_ram {
            Some(vm.save(&to.join(RAM), AfterSave::GoesOn).await?)
        } else {
            vm.machine.hold_disk().await.map_err(Error::host)?;
            None
        };
        let from = self.sandbox.folder.clone();
        let to = to.to_owned();
        host_io(move || layout::copy_disk(&from, &to)).await?;
        fault::step("copy.saved")?;
        Ok(FrozenCopy { frozen_at, ram })
    }

    /// Copies a sandbox whose disk is not changing.
    pub(super) async fn copy_files(&mut self, to: Destination) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        host_io(move || {
            layout::share_read_only_disks(&sandbox.spec, &sandbox.folder, &to.folder)?;
            layout::copy_disk(&sandbox.folder, &to.folder)?;
            if to.with_ram {
                layout::share_ram(&sandbox.folder, &to.folder)?;
            }
            Ok(())
        })
        .await
    }

    /// Links the disks of a sandbox that has no machine into the folder `to`.
    pub(super) async fn link_files(&mut self, to: PathBuf) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        host_io(move || layout::link_all_disks(&sandbox.spec, &sandbox.folder, &to)).await
    }
}

fn check_can_save(machine: &Machine) -> Result<(), Error> {
    if machine.can_save() {
        return Ok(());
    }
    let reason = if machine.is_vm() {
        VM_HAS_NO_RECORD
    } else {
        CONTAINERS_HAVE_NO_RAM
    };
    Err(Error::Conflict(reason.into()))
}
