//! The trial of a driver: a real guest must boot, sleep, wake and fork with its checksums intact.

use std::path::Path;
use std::time::Duration;

use dormouse_vmm::{Driver, Image, MachineSpec};
use serde::{Deserialize, Serialize};

use crate::scratch::Scratch;
use crate::vm::Vm;
use crate::{Error, blocking};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finding {
    Works,
    NoBoot(String),
    NoSnapshots(String),
}

/// `patience` is for each answer of the guest's.
pub async fn run(
    driver: &dyn Driver,
    spec: &MachineSpec,
    scratch: &Scratch,
    patience: Duration,
) -> Result<Finding, Error> {
    let folders = [scratch.folder()?, scratch.folder()?, scratch.folder()?];
    let [first, second, third] =
        folders.each_ref().map(|folder| MachineSpec { folder: folder.to_path_buf(), ..spec.clone() });
    let mut machines = Vec::new();
    let boot = async {
        machines.push(Vm::attend(driver.start(&first).await?));
        stir(&mut machines[0], patience, 1).await
    };
    let booted = boot.await;
    let mut snapshots = async |expected| {
        let image = save(&mut machines[0], &first.folder).await?;
        machines.push(Vm::attend(driver.restore(&second, &image).await?));
        check(&mut machines[1], patience, expected, "a sleep").await?;

        let expected = stir(&mut machines[1], patience, 2).await?;
        let image = save(&mut machines[1], &second.folder).await?;
        machines.push(Vm::attend(driver.restore(&third, &image).await?));
        check(&mut machines[1], patience, expected, "a fork, in the parent").await?;
        check(&mut machines[2], patience, expected, "a fork, in the child").await
    };
    let found = match booted {
        Ok(checksum) => snapshots(checksum).await.map_err(|error| (Finding::NoSnapshots(error.to_string()), error)),
        Err(error) => Err((Finding::NoBoot(error.to_string()), error)),
    };
    for vm in machines {
        vm.kill("the trial is over").await;
    }
    for folder in folders {
        folder.remove().await;
    }
    match found {
        Ok(()) => Ok(Finding::Works),
        // That says nothing of the driver.
        Err((_, Error::DiskFull)) => Err(Error::DiskFull),
        Err((finding, _)) => Ok(finding),
    }
}

async fn stir(vm: &mut Vm, patience: Duration, number: u64) -> Result<u64, Error> {
    vm.within(patience, async |guest| guest.stir(number).await).await
}

async fn save(vm: &mut Vm, folder: &Path) -> Result<Image, Error> {
    let unsealed = vm.save(&folder.join(crate::layout::RAM)).await?;
    blocking(|| unsealed.seal()).await
}

async fn check(vm: &mut Vm, patience: Duration, expected: u64, after: &str) -> Result<(), Error> {
    vm.go_on().await?;
    match stir(vm, patience, 0).await? == expected {
        true => Ok(()),
        false => Err(Error::Lost(format!("the guest's RAM had changed after {after}"))),
    }
}
