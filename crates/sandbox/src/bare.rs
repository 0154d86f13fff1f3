//! A VMM with nothing of the server around it: no record, checksum, confinement or identity.
//! Benchmarks measure everything else against it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_vmm::{AfterSave, Container, Driver, Image, MachineSpec, Pipe, Port, SaveRam};

use crate::error::{Error, host_io};
use crate::guest::Guest;
use crate::layout::{self, RAM, UNPUBLISHED_RAM};
use crate::platform::Platform;
use crate::scratch::Scratch;
use crate::spec::Spec;
use crate::vm::Vm;

const TIMEOUT: Duration = Duration::from_secs(600);

/// A copy of a sandbox or a shape that has no extra disks, ready to be started.
pub struct BareCopy {
    driver: Arc<dyn Driver>,
    spec: MachineSpec,
}

/// A bare machine that is running.
pub struct BareMachine {
    vm: Vm,
    spec: MachineSpec,
}

/// Ends every machine in the folders of `folder`, and removes those folders.
pub async fn clear(folder: &Path) -> Result<(), Error> {
    Scratch::open(folder.to_owned()).await?;
    Ok(())
}

/// Copies the snapshot in `from` to `to`, with all its RAM in one file. That is the only form
/// that a VMM can load by itself.
pub async fn flatten(platform: &Platform, from: &Path, to: &Path) -> Result<(), Error> {
    let image = Image::open(&from.join(RAM), &platform.driver().fingerprint())?;
    let from = from.to_owned();
    let to = to.to_owned();
    host_io(move || {
        fs_err::create_dir_all(&to)?;
        layout::share_read_only_disks(&Spec::default(), &from, &to)?;
        layout::copy_disk(&from, &to)?;
        image.flatten(&to.join(RAM))?;
        Ok(())
    })
    .await
}

impl BareCopy {
    /// Makes the folder `to`, as a copy of `from`.
    pub async fn new(
        platform: &Platform,
        from: &Path,
        to: &Path,
        cpus: u32,
        ram_mib: u64,
    ) -> Result<Self, Error> {
        let spec = Spec {
            cpus,
            ram_mib,
            ..Spec::default()
        };
        let mut machine = platform.machine_spec(to, &spec).await?;
        machine.confined = false;
        machine.cgroups = None;

        let from = from.to_owned();
        let to = to.to_owned();
        host_io(move || {
            fs_err::create_dir_all(&to)?;
            layout::copy_all(&spec, &from, &to)?;
            layout::make_durable(&to)
        })
        .await?;
        Ok(Self {
            driver: platform.driver().clone(),
            spec: machine,
        })
    }

    /// Chooses how the machine saves its RAM.
    pub fn saving(self, how: SaveRam) -> Self {
        Self {
            driver: self.driver.saving(how),
            ..self
        }
    }

    /// Restores the machine, and returns once `/bin/true` has exited in it.
    pub async fn restore(self) -> Result<BareMachine, Error> {
        let Self { driver, spec } = self;
        let image = Image::open(&spec.folder.join(RAM), &driver.fingerprint())?;
        let mut vm = Vm::new(driver.restore(&spec, &image).await?);
        vm.resume().await?;

        let run_true = async |guest: Guest| {
            guest.thaw().await?;
            guest.run("user", &["/bin/true"]).await
        };
        vm.run_with_timeout(TIMEOUT, run_true).await?;
        Ok(BareMachine { vm, spec })
    }

    /// How long a bare `runc run` of `/bin/true` takes on these disks.
    pub async fn time_runc(self, runtime: &Container) -> Result<Duration, Error> {
        Ok(runtime.time_bare(&self.spec, &["/bin/true"]).await?)
    }

    /// Boots the machine with a spare port, and returns once init has answered.
    pub async fn boot(self) -> Result<BareMachine, Error> {
        let Self { driver, mut spec } = self;
        spec.spare_port = true;
        let mut vm = Vm::new(driver.start(&spec).await?);
        vm.run_with_timeout(TIMEOUT, async |guest| guest.ping().await)
            .await?;
        Ok(BareMachine { vm, spec })
    }
}

impl BareMachine {
    pub fn pid(&self) -> u32 {
        self.vm.machine.pid()
    }

    /// How long the VMM takes to write a snapshot. Waiting for the disk counts only if the VMM
    /// itself does that.
    pub async fn time_snapshot(&mut self) -> Result<Duration, Error> {
        let started = Instant::now();
        let into = self.spec.folder.join(UNPUBLISHED_RAM);
        let _unsealed = self.vm.save(&into, AfterSave::Stops).await?;
        Ok(started.elapsed())
    }

    /// Runs a command as root in a machine that was booted.
    pub async fn run(&self, argv: &[&str]) -> Result<(), Error> {
        self.vm.guest.mount(&Spec::default()).await?;
        self.vm.guest.run("root", argv).await
    }

    pub async fn spare_port(&self) -> std::io::Result<Box<dyn Pipe>> {
        self.vm.machine.connect(Port::Spare).await
    }

    /// Ends the machine, and removes its folder.
    pub async fn end(self) -> Result<(), Error> {
        self.vm.kill("it has been measured").await;
        host_io(move || fs_err::remove_dir_all(self.spec.folder)).await
    }
}
