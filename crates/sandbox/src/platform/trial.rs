//! The trial of a driver: a real guest, with two CPUs and a disk, must boot, sleep, wake and fork
//! with its RAM and its disk intact.

use std::time::Duration;

use dormouse_vmm::{AfterSave, Drive, Driver, Image, MachineSpec};

use crate::error::{Error, host_io};
use crate::layout::{self, DISK, RAM};
use crate::scratch::{Scratch, ScratchFolder};
use crate::vm::Vm;

const DISK_BYTES: u64 = 1 << 20;

// The indexes of the trial's machines and their folders. Each is restored from the one before.
const BOOTED: usize = 0;
const WOKEN: usize = 1;
const FORKED: usize = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Works,
    CannotBoot(String),
    CannotSnapshot(String),
}

struct Trial<'a> {
    driver: &'a dyn Driver,
    spec: MachineSpec,
    timeout: Duration,
    machines: Vec<Vm>,
    folders: [ScratchFolder; 3],
}

/// Tries `driver`, and waits up to `timeout` for each answer of the guest. A full disk is an
/// error rather than a verdict, since the driver is not to blame for it.
pub async fn run(
    driver: &dyn Driver,
    spec: &MachineSpec,
    scratch: &Scratch,
    timeout: Duration,
) -> Result<Verdict, Error> {
    let drives = vec![Drive {
        file: DISK.into(),
        writable: true,
    }];
    let mut trial = Trial {
        driver,
        spec: MachineSpec {
            cpus: 2,
            drives,
            ..spec.clone()
        },
        timeout,
        machines: Vec::new(),
        folders: [scratch.folder()?, scratch.folder()?, scratch.folder()?],
    };
    let verdict = trial.judge().await;

    for vm in trial.machines {
        vm.kill("the trial is over").await;
    }
    for folder in trial.folders {
        folder.remove().await;
    }
    verdict
}

impl Trial<'_> {
    async fn judge(&mut self) -> Result<Verdict, Error> {
        let checksum = match self.boot().await {
            Ok(checksum) => checksum,
            Err(Error::DiskFull) => return Err(Error::DiskFull),
            Err(error) => return Ok(Verdict::CannotBoot(error.to_string())),
        };
        match self.sleep_and_fork(checksum).await {
            Ok(()) => Ok(Verdict::Works),
            Err(Error::DiskFull) => Err(Error::DiskFull),
            Err(error) => Ok(Verdict::CannotSnapshot(error.to_string())),
        }
    }

    fn spec_of(&self, index: usize) -> MachineSpec {
        MachineSpec {
            folder: self.folders[index].to_path_buf(),
            ..self.spec.clone()
        }
    }

    /// Boots the first machine, and returns the checksum of its test data.
    async fn boot(&mut self) -> Result<u64, Error> {
        let disk = self.folders[BOOTED].join(DISK);
        host_io(|| fs_err::File::create(disk)?.set_len(DISK_BYTES)).await?;

        let spec = self.spec_of(BOOTED);
        let machine = self.driver.start(&spec).await?;
        self.machines.push(Vm::new(machine));
        self.mix_test_data(BOOTED, 1).await
    }

    async fn sleep_and_fork(&mut self, checksum: u64) -> Result<(), Error> {
        self.copy_to_next(BOOTED).await?;
        self.check(WOKEN, checksum, "a sleep").await?;

        let checksum = self.mix_test_data(WOKEN, 2).await?;
        self.copy_to_next(WOKEN).await?;
        self.check(WOKEN, checksum, "a fork, in the parent").await?;
        self.check(FORKED, checksum, "a fork, in the child").await
    }

    async fn mix_test_data(&mut self, index: usize, number: u64) -> Result<u64, Error> {
        self.machines[index]
            .run_with_timeout(self.timeout, async |guest| {
                guest.mix_test_data(number).await
            })
            .await
    }

    /// Saves a machine, and restores it as the next one. Both are then paused.
    async fn copy_to_next(&mut self, index: usize) -> Result<(), Error> {
        let from = self.folders[index].to_path_buf();
        let to = self.folders[index + 1].to_path_buf();
        let unsealed = self.machines[index]
            .save(&from.join(RAM), AfterSave::GoesOn)
            .await?;
        let image: Image = host_io(move || {
            layout::copy_disk(&from, &to)?;
            unsealed.seal()
        })
        .await?;

        let spec = self.spec_of(index + 1);
        let machine = self.driver.restore(&spec, &image).await?;
        self.machines.push(Vm::new(machine));
        Ok(())
    }

    /// Resumes a machine, and checks that its test data has the `expected` checksum.
    async fn check(&mut self, index: usize, expected: u64, after: &str) -> Result<(), Error> {
        self.machines[index].resume().await?;
        if self.mix_test_data(index, 0).await? != expected {
            return Err(Error::Lost(format!(
                "the guest's RAM or disk had changed after {after}"
            )));
        }
        Ok(())
    }
}
