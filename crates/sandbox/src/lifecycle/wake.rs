//! The ways in which a sandbox gets a running machine: from the pool, from saved RAM, by a boot,
//! or by adopting one that an earlier server left.

use std::io;

use dormouse_link::message::Identity;
use dormouse_vmm::{Error as VmmError, Machine, MachineSpec};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tokio::time::Instant;

use super::phase::StoredPhase;
use super::resources::discard_unpublished_ram;
use super::{Resources, Running, Task};
use crate::capacity::Reservation;
use crate::error::{Error, host_io};
use crate::guest::Guest;
use crate::layout::{self, RAM};
use crate::metrics::{Operation, ProblemKind};
use crate::sandbox::{PooledVm, Sandbox, ShapeSpec};
use crate::status::{Phase, State, Status};
use crate::vm::Vm;
use crate::{disk_usage, fault, start};

/// The room on the host's disk without which a failure to load RAM is not blamed on the image.
const MIN_ROOM_TO_LOAD: u64 = 1 << 20;

/// Where a machine comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Boot,
    Restore,
    Adoption,
}

/// How a sandbox has come up.
enum Launch {
    Restored,
    Booted {
        /// Why the sandbox's saved RAM was of no use, if it had any.
        notice: Option<String>,
    },
}

/// How an attempt to restore saved RAM has ended.
enum Restore {
    Succeeded,
    /// The sandbox must boot instead, and can use the same reservation.
    RamLost {
        reason: String,
        ram: Reservation,
    },
}

impl Task {
    /// Gets the sandbox a running machine. Returns what the caller should be told, if the saved
    /// RAM was of no use or the memory could not be updated.
    pub(super) async fn wake(&mut self) -> Result<Option<String>, Error> {
        let started = Instant::now();
        let sandbox = self.sandbox.clone();
        let shared = &sandbox.shared;
        let is_first_run = self.phase.is_provisional();
        check_can_wake(&sandbox)?;
        let _admission = shared.admit(&sandbox).await?;
        let was_memory_saved = sandbox.mark_memory_unsaved();

        // A new sandbox gets its disk from a shape, unless it was made as a copy.
        let mut shape = None;
        let mut pooled = None;
        if is_first_run && !layout::has_disk(&sandbox.folder) {
            let spec = ShapeSpec::of(shared, &sandbox.spec).await?;
            pooled = shared.shapes.pool.take(&spec.key()).await;
            shape = Some(spec);
        }
        let launched = match pooled {
            Some(pooled) => self.launch_from_pool(pooled).await,
            None => {
                let ram = reserve_ram(&sandbox).await?;
                self.launch(shape.as_ref(), ram).await
            }
        };
        if let Some(shape) = &shape {
            shared.mark_shape_used(shape);
        }
        let (restored, ram_notice) = match launched {
            Ok(Launch::Restored) => (true, None),
            Ok(Launch::Booted { notice }) => (false, notice),
            Err(error) => return Err(self.undo_wake(error).await),
        };

        let guest = self.running()?.vm.guest.clone();
        let update_memory = sandbox.update_memory(guest, was_memory_saved);
        let memory_notice = self.unless_machine_fails(update_memory).await?;
        let notice = join_notices(ram_notice, memory_notice);

        let operation = if is_first_run {
            Operation::Create
        } else if restored {
            Operation::Wake
        } else {
            Operation::Boot
        };
        let elapsed = started.elapsed();
        shared.metrics.record(operation, elapsed);
        tracing::info!(
            operation = operation.label(),
            restored,
            ?elapsed,
            "sandbox is awake"
        );

        let mut status = Status::new(State::Awake);
        status.boot_ms = elapsed.as_millis().try_into().ok();
        status.restored = restored;
        status.notice.clone_from(&notice);
        self.publish_awake(status).await;
        Ok(notice)
    }

    /// Takes over the machine that an earlier server left. Every request of the handshake may be
    /// repeated, so it does not matter how far that server had got.
    pub(super) async fn adopt(&mut self) {
        match self.handshake(Origin::Adoption).await {
            Ok(()) => {
                tracing::info!("sandbox adopted");
                self.publish_awake(Status::new(State::Awake)).await;
            }
            Err(error) => self.fail(&error.to_string()).await,
        }
    }

    async fn launch_from_pool(&mut self, pooled: PooledVm) -> Result<Launch, Error> {
        let PooledVm {
            vm, folder, ram, ..
        } = pooled;
        self.sandbox.announce(Status::new(State::Starting)).await;
        self.hold_machine(vm, ram);
        // The machine's folder becomes the sandbox's, and the sandbox's own goes to scratch.
        renameat_with(
            CWD,
            &*folder,
            CWD,
            &self.sandbox.folder,
            RenameFlags::EXCHANGE,
        )
        .map_err(Error::host)?;
        fault::step("pool.taken")?;

        self.handshake(Origin::Restore).await.map_err(boot_error)?;
        Ok(Launch::Restored)
    }

    /// Starts a machine from saved RAM if there is any that works, and otherwise boots one.
    async fn launch(
        &mut self,
        shape: Option<&ShapeSpec>,
        mut ram: Reservation,
    ) -> Result<Launch, Error> {
        self.sandbox.announce(Status::new(State::Starting)).await;
        if let Some(shape) = shape {
            self.copy_shape(shape).await?;
        }

        let mut notice = None;
        if self.has_saved_ram() {
            // A shape's image is verified when it is handed out.
            let is_verified = shape.is_some();
            match self.restore(is_verified, ram).await? {
                Restore::Succeeded => return Ok(Launch::Restored),
                Restore::RamLost { reason, ram: kept } => {
                    ram = kept;
                    notice = Some(report_lost_ram(&self.sandbox, &reason).await);
                }
            }
        }
        self.boot(ram).await?;
        Ok(Launch::Booted { notice })
    }

    /// Gives a new sandbox the disk and RAM of its shape, which is made first if need be.
    async fn copy_shape(&mut self, spec: &ShapeSpec) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        let shared = &sandbox.shared;
        let room = if spec.has_start_command() {
            let template = &spec.machine.template_digest;
            shared.room_for_shape(&sandbox.owner, template).await?
        } else {
            None
        };
        let shape = tokio::select! {
            shape = shared.shape(spec, &sandbox.folder, room) => shape?,
            () = sandbox.deleted() => return Err(sandbox.not_found()),
        };
        // A start command may have written any amount, and each sandbox gets a copy of that.
        if spec.has_start_command() {
            let size = disk_usage::of_disk(&shape.folder);
            shared.check_disk_quota(&sandbox.owner, size).await?;
        }

        let to = sandbox.folder.clone();
        host_io(move || {
            layout::copy_disk(&shape.folder, &to)?;
            layout::share_ram(&shape.folder, &to)
        })
        .await?;
        if layout::has_ram(&sandbox.folder) {
            self.hold_saved_ram();
        }
        Ok(())
    }

    /// Restores the saved RAM. If this fails before the image has been retired, the image is kept.
    async fn restore(&mut self, is_verified: bool, ram: Reservation) -> Result<Restore, Error> {
        let sandbox = self.sandbox.clone();
        let shared = &sandbox.shared;
        let spec = shared
            .platform
            .machine_spec(&sandbox.folder, &sandbox.spec)
            .await?;

        // A whole image is given up only if it fails twice on a host that has room.
        let mut loaded = load_ram(&sandbox, &spec, is_verified).await;
        if matches!(loaded, Err(VmmError::Load(_))) {
            shared.capacity.check_disk(MIN_ROOM_TO_LOAD)?;
            loaded = load_ram(&sandbox, &spec, is_verified).await;
        }
        let machine = match loaded {
            Ok(machine) => machine,
            Err(error @ (VmmError::Unusable(_) | VmmError::Load(_))) => {
                let reason = error.to_string();
                return Ok(Restore::RamLost { reason, ram });
            }
            Err(error) => return Err(error.into()),
        };

        if let Err(error) = self.retire_loaded_ram().await {
            machine.kill().await;
            return Err(error);
        }
        self.hold_machine(Vm::new(machine), ram);
        fault::step("wake.retired")?;

        match self.handshake(Origin::Restore).await {
            Ok(()) => Ok(Restore::Succeeded),
            Err(error @ Error::Lost(_)) => self.give_up_restored_machine(error).await,
            Err(error) => Err(error),
        }
    }

    async fn retire_loaded_ram(&mut self) -> Result<(), Error> {
        fault::step("wake.loaded")?;
        self.retire_ram().await
    }

    /// Ends a machine whose RAM has loaded, but whose guest was then lost with `error`.
    async fn give_up_restored_machine(&mut self, error: Error) -> Result<Restore, Error> {
        let Some(running) = self.take_machine() else {
            return Err(error);
        };
        let Running { vm, ram, .. } = *running;
        vm.kill(&error.to_string()).await;
        let reason = format!("the sandbox did not come back from its saved RAM: {error}");
        Ok(Restore::RamLost { reason, ram })
    }

    async fn boot(&mut self, ram: Reservation) -> Result<(), Error> {
        self.retire_ram().await?;
        let sandbox = self.sandbox.clone();
        let platform = &sandbox.shared.platform;
        let spec = platform
            .machine_spec(&sandbox.folder, &sandbox.spec)
            .await?;
        let driver = platform.driver_for_boot(spec.cpus)?;
        tracing::debug!(driver = driver.name(), "booting");
        let machine = driver.start(&spec).await?;
        self.hold_machine(Vm::new(machine), ram);
        self.handshake(Origin::Boot).await.map_err(boot_error)
    }

    /// Sets the guest up, and meanwhile stores that the sandbox is running.
    async fn handshake(&mut self, origin: Origin) -> Result<(), Error> {
        let Resources::Machine(running) = &mut self.resources else {
            return Ok(());
        };
        let vm = &mut running.vm;
        let sandbox: &Sandbox = &self.sandbox;
        let (set_up, stored) = tokio::join!(
            set_up_machine(vm, sandbox, origin),
            store_running(&mut self.phase, sandbox, origin),
        );
        set_up?;
        stored?;
        fault::step("wake.greeted")?;
        vm.watch_liveness(sandbox.shared.settings.boot_timeout);
        Ok(())
    }

    /// Opens the guest to callers.
    async fn publish_awake(&mut self, mut status: Status) {
        self.restart_idle_timer();
        let Ok(running) = self.running() else {
            return;
        };
        let stalled = running.vm.stalled.subscribe();
        status.vmm_pid = Some(running.vm.machine.pid());
        status.guest = Some(running.vm.guest.clone());
        self.publish(status).await;

        // A stall may have begun or ended while the status was being stored.
        self.sandbox
            .status
            .send_modify(|status| status.stalled = *stalled.borrow());
    }

    /// Cleans up after a wake that has failed, and returns the error that the caller should get.
    async fn undo_wake(&mut self, error: Error) -> Error {
        // With no room for its log, a VMM cannot even say why it has not started.
        let error = match error {
            Error::Host(_) if self.sandbox.shared.capacity.is_disk_full() => Error::Stalled,
            error => error,
        };

        if self.has_saved_ram() && !self.phase.is_provisional() {
            self.sandbox.announce(Status::new(State::Asleep)).await;
        } else if let Error::Boot(reason) = &error {
            self.fail(reason).await;
        } else {
            self.fail(&error.to_string()).await;
        }

        if self.phase.is_provisional() {
            self.resources = Resources::Nothing;
            if let Err(error) = layout::reset(&self.sandbox.folder) {
                tracing::warn!(%error, "files of a failed first run stay until the next start");
            }
        }
        error
    }
}

fn check_can_wake(sandbox: &Sandbox) -> Result<(), Error> {
    let has_vm_disk = || layout::has_disk(&sandbox.folder) && !layout::is_native(&sandbox.folder);
    if !sandbox.shared.has_vms() && has_vm_disk() {
        return Err(Error::Conflict(VmmError::VmDisk.to_string()));
    }
    if sandbox.shared.capacity.is_disk_full() {
        return Err(Error::Stalled);
    }
    Ok(())
}

async fn reserve_ram(sandbox: &Sandbox) -> Result<Reservation, Error> {
    let shared = &sandbox.shared;
    let ram_mib = sandbox.spec.ram_mib;
    // Nothing is evicted for a spare.
    if sandbox.spec.spare {
        return shared
            .capacity
            .try_reserve_ram(ram_mib)
            .ok_or(Error::NoRoom);
    }
    let reserved = shared.reserve_ram(ram_mib).await;
    if reserved.is_err() {
        shared.metrics.count(ProblemKind::NoRoom);
    }
    reserved
}

/// Loads the sandbox's saved RAM into a paused machine.
async fn load_ram(
    sandbox: &Sandbox,
    spec: &MachineSpec,
    is_verified: bool,
) -> Result<Machine, VmmError> {
    let (image, driver) = sandbox
        .shared
        .platform
        .open_image(&sandbox.folder.join(RAM))?;

    // The checksums are verified while the VMM starts, which takes longer. The guest does not run
    // until both are done.
    let to_verify = image.clone();
    let verification = tokio::task::spawn_blocking(move || {
        if is_verified {
            Ok(())
        } else {
            to_verify.verify()
        }
    });
    let restored = driver.restore(spec, &image).await;
    let damage = match verification.await {
        Ok(Ok(())) => return restored,
        Ok(Err(damage)) => damage,
        Err(panic) => VmmError::Io(io::Error::other(panic)),
    };
    if let Ok(machine) = restored {
        machine.kill().await;
    }
    Err(damage)
}

/// Tells the owner that the sandbox's processes are gone, and returns that notice.
async fn report_lost_ram(sandbox: &Sandbox, reason: &str) -> String {
    let notice = format!(
        "{reason}, so it boots from its disk: its files are whole, and its processes have ended"
    );
    sandbox.shared.metrics.count(ProblemKind::RamLost);
    sandbox.notify(notice.clone()).await;
    notice
}

/// Lets the machine run and sets its guest up, unless that takes too long or a delete comes.
async fn set_up_machine(vm: &mut Vm, sandbox: &Sandbox, origin: Origin) -> Result<(), Error> {
    if origin != Origin::Boot {
        vm.resume().await?;
    }
    let timeout = sandbox.shared.settings.boot_timeout + start::extra_boot_time(&sandbox.spec);
    let set_up = |guest: Guest| set_up_guest(guest, sandbox, origin);
    tokio::select! {
        result = vm.run_with_timeout(timeout, set_up) => result,
        () = sandbox.deleted() => Err(sandbox.not_found()),
    }
}

/// Mounts the guest's disks, gives it its identity, and after a boot runs its start command.
async fn set_up_guest(guest: Guest, sandbox: &Sandbox, origin: Origin) -> Result<(), Error> {
    let spec = &sandbox.spec;
    if origin != Origin::Restore {
        guest.mount(spec).await?;
    }

    // The programs that a template starts were started without the sandbox's own variables.
    let mut environment = None;
    if spec.image.start.is_some() {
        let variables = sandbox.environment().await?;
        environment = Some(dormouse_base::canonical_json(&variables));
    }
    let make_identity = || Identity {
        environment: environment.clone(),
        ..sandbox.identity()
    };
    guest.configure(make_identity).await?;

    if origin != Origin::Boot {
        return Ok(());
    }
    match start::run(&guest, spec, sandbox.shared.has_vms()).await {
        // The sandbox's files must stay within reach, so that what is wrong can be mended.
        Err(Error::Guest(failure)) => {
            sandbox.notify(failure.message).await;
            Ok(())
        }
        result => result,
    }
}

async fn store_running(
    phase: &mut StoredPhase,
    sandbox: &Sandbox,
    origin: Origin,
) -> Result<(), Error> {
    discard_unpublished_ram(sandbox).await;
    let state = match origin {
        Origin::Boot => State::Starting,
        Origin::Restore | Origin::Adoption => State::Awake,
    };
    phase.commit(sandbox, Phase::In(state)).await
}

fn boot_error(error: Error) -> Error {
    Error::Boot(error.to_string())
}

fn join_notices(first: Option<String>, second: Option<String>) -> Option<String> {
    match (first, second) {
        (Some(first), Some(second)) => Some(format!("{first}; {second}")),
        (first, second) => first.or(second),
    }
}
