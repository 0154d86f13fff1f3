//! The trial of a driver: a real guest, with two CPUs and a disk, must boot, sleep, wake and fork with its RAM and its
//! disk intact.

use std::time::Duration;

use dormouse_vmm::{Afterwards, Drive, Driver, Image, MachineSpec};

use crate::layout::{self, DISK, RAM};
use crate::scratch::{Scratch, ScratchFolder};
use crate::vm::Vm;
use crate::{Error, blocking};

const DISK_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finding {
    Works,
    NoBoot(String),
    NoSnapshots(String),
}

struct Trial<'a> {
    driver: &'a dyn Driver,
    spec: MachineSpec,
    patience: Duration,
    /// The machine that boots, the one that is woken from it, and that one's fork. Each has the folder of its index.
    machines: Vec<Vm>,
    folders: [ScratchFolder; 3],
}

/// `patience` is for each answer of the guest's.
pub async fn run(
    driver: &dyn Driver,
    spec: &MachineSpec,
    scratch: &Scratch,
    patience: Duration,
) -> Result<Finding, Error> {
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
        patience,
        machines: Vec::new(),
        folders: [scratch.folder()?, scratch.folder()?, scratch.folder()?],
    };
    let finding = match trial.boot().await {
        Ok(checksum) => match trial.sleep_and_fork(checksum).await {
            Ok(()) => Ok(Finding::Works),
            Err(error) => blame_driver(error).map(Finding::NoSnapshots),
        },
        Err(error) => blame_driver(error).map(Finding::NoBoot),
    };
    for vm in trial.machines {
        vm.kill("the trial is over").await;
    }
    for folder in trial.folders {
        folder.remove().await;
    }
    finding
}

fn blame_driver(error: Error) -> Result<String, Error> {
    match error {
        Error::DiskFull => Err(error),
        _ => Ok(error.to_string()),
    }
}

impl Trial<'_> {
    fn spec_of(&self, index: usize) -> MachineSpec {
        MachineSpec {
            folder: self.folders[index].to_path_buf(),
            ..self.spec.clone()
        }
    }

    /// Returns the guest's checksum.
    async fn boot(&mut self) -> Result<u64, Error> {
        let disk = self.folders[0].join(DISK);
        blocking(|| fs_err::File::create(disk)?.set_len(DISK_BYTES)).await?;
        self.machines
            .push(Vm::attend(self.driver.start(&self.spec_of(0)).await?));
        self.stir(0, 1).await
    }

    async fn sleep_and_fork(&mut self, checksum: u64) -> Result<(), Error> {
        self.copy(0).await?;
        self.check(1, checksum, "a sleep").await?;

        let checksum = self.stir(1, 2).await?;
        self.copy(1).await?;
        self.check(1, checksum, "a fork, in the parent").await?;
        self.check(2, checksum, "a fork, in the child").await
    }

    async fn stir(&mut self, index: usize, number: u64) -> Result<u64, Error> {
        self.machines[index]
            .within(self.patience, async |guest| guest.stir(number).await)
            .await
    }

    /// Saves a machine and restores it as the next. Both are then paused.
    async fn copy(&mut self, index: usize) -> Result<(), Error> {
        let from = self.folders[index].to_path_buf();
        let to = self.folders[index + 1].to_path_buf();
        let unsealed = self.machines[index]
            .save(&from.join(RAM), Afterwards::GoesOn)
            .await?;
        let image: Image = blocking(move || {
            layout::copy_disk(&from, &to)?;
            unsealed.seal()
        })
        .await?;
        self.machines.push(Vm::attend(
            self.driver
                .restore(&self.spec_of(index + 1), &image)
                .await?,
        ));
        Ok(())
    }

    async fn check(&mut self, index: usize, expected: u64, after: &str) -> Result<(), Error> {
        self.machines[index].go_on().await?;
        if self.stir(index, 0).await? != expected {
            return Err(Error::Lost(format!(
                "the guest's RAM or disk had changed after {after}"
            )));
        }
        Ok(())
    }
}
