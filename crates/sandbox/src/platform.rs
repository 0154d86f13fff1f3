//! What every machine on this host boots with: the kernel, the initramfs and a driver that is known to work.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_image::{Cache, GUEST_INIT, Kernel};
use dormouse_vmm::{Drive, Driver, MachineSpec};
use tokio::sync::OnceCell;

use crate::Error;
use crate::vm::Vm;

/// A faster driver that may or may not work here.
pub struct Candidate {
    pub driver: Arc<dyn Driver>,
    /// Names the VMM's version and the host's kernel. A trial is run once for each.
    pub version: String,
    /// How long its guest has to come up.
    pub patience: Duration,
}

pub struct Platform {
    folder: PathBuf,
    cache: Cache,
    candidate: Option<Candidate>,
    fallback: Arc<dyn Driver>,
    ready: OnceCell<Ready>,
}

struct Ready {
    kernel: PathBuf,
    driver: Arc<dyn Driver>,
    /// Why the candidate is not used.
    rejected: Option<String>,
}

impl Platform {
    /// `folder` will hold the kernel and the initramfs.
    pub fn new(folder: PathBuf, cache: Cache, candidate: Option<Candidate>, fallback: Arc<dyn Driver>) -> Self {
        Self { folder, cache, candidate, fallback, ready: OnceCell::new() }
    }

    /// Until [`Platform::prepare`] has succeeded this is the fallback.
    pub fn driver(&self) -> &Arc<dyn Driver> {
        self.ready.get().map_or(&self.fallback, |ready| &ready.driver)
    }

    pub fn rejected(&self) -> Option<&str> {
        self.ready.get()?.rejected.as_deref()
    }

    /// Fetches the kernel and runs the trial, if that has not been done.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.ready().await.map(drop)
    }

    pub(crate) async fn machine(
        &self,
        folder: &Path,
        cpus: u32,
        ram_mib: u64,
        drives: Vec<Drive>,
    ) -> Result<MachineSpec, Error> {
        Ok(MachineSpec { cpus, ram_mib, drives, ..self.smallest(folder, &self.ready().await?.kernel) })
    }

    fn smallest(&self, folder: &Path, kernel: &Path) -> MachineSpec {
        MachineSpec {
            folder: folder.to_owned(),
            kernel: kernel.to_owned(),
            initramfs: self.folder.join("initramfs"),
            cpus: 1,
            ram_mib: 256,
            drives: Vec::new(),
            link_name: dormouse_link::PORT_NAME,
        }
    }

    async fn ready(&self) -> Result<&Ready, Error> {
        let prepare = async || {
            let (folder, cache) = (self.folder.clone(), self.cache.clone());
            let assemble = move || {
                fs_err::create_dir_all(&folder)?;
                let kernel = Kernel::ensure(&folder.join("kernel"), &cache)?;
                let (path, initramfs) = (folder.join("initramfs"), dormouse_image::initramfs(GUEST_INIT, &kernel)?);
                if !std::fs::read(&path).is_ok_and(|old| old == initramfs) {
                    dormouse_store::write_private(&path, &initramfs)?;
                }
                anyhow::Ok(kernel.image())
            };
            let kernel = tokio::task::spawn_blocking(assemble).await.map_err(Error::host)?.map_err(Error::host)?;
            let (driver, rejected) = match &self.candidate {
                None => (&self.fallback, None),
                Some(candidate) => match self.verdict(candidate, &kernel).await? {
                    None => (&candidate.driver, None),
                    rejected => (&self.fallback, rejected),
                },
            };
            Ok(Ready { kernel, driver: driver.clone(), rejected })
        };
        self.ready.get_or_try_init(prepare).await
    }

    /// Why a guest does not boot on the candidate, if it does not.
    async fn verdict(&self, candidate: &Candidate, kernel: &Path) -> Result<Option<String>, Error> {
        const WORKS: &str = "works";
        let finding = match self.cache.recall("trial", &candidate.version) {
            Some(finding) => finding,
            None => {
                let folder = self.folder.join("trial");
                fs_err::create_dir_all(&folder).map_err(Error::host)?;
                // A server that was killed during a trial has left its machine.
                if let Some(stray) = candidate.driver.adopt(&folder).await.map_err(Error::host)? {
                    stray.kill().await;
                }
                let machine = candidate.driver.start(&self.smallest(&folder, kernel)).await.map_err(Error::host)?;
                let mut vm = Vm::attend(machine, &folder);
                let booted = vm.within(candidate.patience, async |guest| guest.ping().await).await;
                vm.kill("the trial is over").await;
                let finding = booted.map_or_else(|error| error.to_string(), |()| WORKS.to_owned());
                let _ = self.cache.remember("trial", &candidate.version, &finding); // Else it is just tried again.
                finding
            }
        };
        Ok((finding != WORKS).then_some(finding))
    }
}
