//! A VMM with nothing of the server around it: no record, checksum, confinement or identity. Benchmarks measure
//! everything else against it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_vmm::{Afterwards, Container, Driver, Image, MachineSpec, Pipe, Port, SaveRam};

use crate::layout::{self, RAM};
use crate::scratch::Scratch;
use crate::vm::Vm;
use crate::{Error, Guest, Platform, Spec, blocking};

const PATIENCE: Duration = Duration::from_secs(600);

/// A copy of a sandbox or snapshot of a template with no further disks, ready to be started.
pub struct Prepared {
    driver: Arc<dyn Driver>,
    spec: MachineSpec,
}

pub struct Bare {
    vm: Vm,
    spec: MachineSpec,
}

/// Ends every machine in the folders of `folder`, and removes those.
pub async fn clear(folder: &Path) -> Result<(), Error> {
    Scratch::open(folder.to_owned()).await.map(drop)
}

/// Makes `to` a copy of the snapshot in `from` that has all its RAM in one file, which is all that a VMM can load itself.
pub async fn flatten(platform: &Platform, from: &Path, to: &Path) -> Result<(), Error> {
    let image = Image::open(&from.join(RAM), &platform.driver().fingerprint())?;
    let (from, to) = (from.to_owned(), to.to_owned());
    blocking(move || {
        fs_err::create_dir_all(&to)?;
        layout::share_disks(&Spec::default(), &from, &to)?;
        layout::copy_disk(&from, &to)?;
        image.flatten(&to.join(RAM))?;
        Ok(())
    })
    .await
}

impl Prepared {
    /// Makes the folder `to`.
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
        let machine = MachineSpec {
            confined: false,
            cgroups: None,
            ..platform.machine(to, &spec).await?
        };
        let (from, to) = (from.to_owned(), to.to_owned());
        blocking(move || {
            fs_err::create_dir_all(&to)?;
            layout::copy(&spec, &from, &to).and_then(|()| layout::make_durable(&to))
        })
        .await?;
        Ok(Self {
            driver: platform.driver().clone(),
            spec: machine,
        })
    }

    pub fn saving(self, how: SaveRam) -> Self {
        Self {
            driver: self.driver.saving(how),
            ..self
        }
    }

    /// Returns once `/bin/true` has exited.
    pub async fn restore(self) -> Result<Bare, Error> {
        let image = Image::open(&self.spec.folder.join(RAM), &self.driver.fingerprint())?;
        let mut bare = Bare {
            vm: Vm::attend(self.driver.restore(&self.spec, &image).await?),
            spec: self.spec,
        };
        bare.vm.go_on().await?;
        let run = async |guest: Guest| {
            guest.thaw().await?;
            guest.run("user", &["/bin/true"]).await
        };
        bare.vm.within(PATIENCE, run).await.map(|()| bare)
    }

    /// How long a bare `runc run` of `/bin/true` takes on these disks.
    pub async fn time_runc(self, runtime: &Container) -> Result<Duration, Error> {
        Ok(runtime.time_bare(&self.spec, &["/bin/true"]).await?)
    }

    /// Returns once init has answered. The machine has a spare port.
    pub async fn boot(self) -> Result<Bare, Error> {
        let spec = MachineSpec {
            spare_port: true,
            ..self.spec
        };
        let mut vm = Vm::attend(self.driver.start(&spec).await?);
        vm.within(PATIENCE, async |guest| guest.ping().await)
            .await
            .map(|_| Bare { vm, spec })
    }
}

impl Bare {
    pub fn pid(&self) -> u32 {
        self.vm.machine.pid()
    }

    /// How long the VMM takes to write a snapshot, not counting any wait for the disk that it does not do itself.
    pub async fn time_snapshot(&mut self) -> Result<Duration, Error> {
        let started = Instant::now();
        self.vm
            .save(
                &self.spec.folder.join(layout::UNPUBLISHED),
                Afterwards::Stops,
            )
            .await
            .map(|_| started.elapsed())
    }

    /// Runs a command as root in a machine that was booted.
    pub async fn run(&self, argv: &[&str]) -> Result<(), Error> {
        self.vm.guest.mount(&Spec::default()).await?;
        self.vm.guest.run("root", argv).await
    }

    pub async fn spare_port(&self) -> std::io::Result<Box<dyn Pipe>> {
        self.vm.machine.connect(Port::Spare).await
    }

    pub async fn end(self) -> Result<(), Error> {
        self.vm.kill("it has been measured").await;
        blocking(move || fs_err::remove_dir_all(self.spec.folder)).await
    }
}
