//! What every machine on this host boots with: the kernel, the initramfs, and a driver that is
//! known to work.

mod kernel;
mod selection;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_image::Cache;
use dormouse_vmm::{Cgroups, Driver, Image, MachineSpec};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::Error;
use crate::layout;
use crate::scratch::Scratch;
use crate::spec::Spec;

/// A faster driver that may or may not work here.
pub struct Candidate {
    pub driver: Arc<dyn Driver>,
    /// Names the VMM's version and the host's kernel. A version that has passed its trial is not
    /// tried again.
    pub version: String,
    /// How long the trial waits for each answer of its guest.
    pub timeout: Duration,
}

pub struct Platform {
    folder: PathBuf,
    cache: Cache,
    /// The drivers to try, the best first.
    candidates: Vec<Candidate>,
    /// The driver that is used if no candidate passes its trial.
    fallback: Arc<dyn Driver>,
    /// The program that is every guest's PID 1, as the binary embeds it.
    guest_init: &'static [u8],
    pub(crate) cgroups: Option<Arc<Cgroups>>,
    prepared: OnceCell<PreparedPlatform>,
    /// Held while the lean kernel is built or removed.
    changing_kernel: tokio::sync::Mutex<()>,
}

/// The result of [`Platform::prepare`].
struct PreparedPlatform {
    boot_files: Mutex<BootFiles>,
    driver: Arc<dyn Driver>,
    /// A line for each trial that failed.
    rejected: Vec<String>,
}

struct BootFiles {
    /// The kernel's image, or for containers init itself.
    kernel: PathBuf,
    initramfs: PathBuf,
    /// A text that changes whenever either file does.
    digest: String,
}

impl Platform {
    /// `folder` will hold the kernel and the initramfs.
    pub fn new(
        folder: PathBuf,
        cache: Cache,
        candidates: Vec<Candidate>,
        fallback: Arc<dyn Driver>,
        guest_init: &'static [u8],
    ) -> Self {
        Self {
            folder,
            cache,
            candidates,
            fallback,
            guest_init,
            cgroups: None,
            prepared: OnceCell::new(),
            changing_kernel: tokio::sync::Mutex::default(),
        }
    }

    /// Puts each machine in a cgroup of its own, if there are cgroups.
    pub fn limited_by(self, cgroups: Option<Cgroups>) -> Self {
        Self {
            cgroups: cgroups.map(Arc::new),
            ..self
        }
    }

    /// Fetches the kernel and runs the trials, if that has not been done.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.prepared().await?;
        Ok(())
    }

    async fn prepared(&self) -> Result<&PreparedPlatform, Error> {
        self.prepared.get_or_try_init(|| self.prepare_now()).await
    }

    async fn prepare_now(&self) -> Result<PreparedPlatform, Error> {
        let boot_files = self.assemble_boot_files(self.lean_kernel()).await?;
        let mut rejected = Vec::new();
        let driver = self.choose_driver(&boot_files, &mut rejected).await?;
        tracing::info!(driver = driver.name(), "driver chosen");
        Ok(PreparedPlatform {
            boot_files: Mutex::new(boot_files),
            driver,
            rejected,
        })
    }

    /// The chosen driver. Until [`Platform::prepare`] has succeeded, that is the fallback.
    pub fn driver(&self) -> &Arc<dyn Driver> {
        match self.prepared.get() {
            Some(prepared) => &prepared.driver,
            None => &self.fallback,
        }
    }

    pub fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    /// Which drivers failed their trials, and why.
    pub fn rejected(&self) -> &[String] {
        match self.prepared.get() {
            Some(prepared) => &prepared.rejected,
            None => &[],
        }
    }

    /// The candidates, and then the fallback.
    fn all_drivers(&self) -> impl Iterator<Item = &Arc<dyn Driver>> {
        let candidates = self.candidates.iter().map(|candidate| &candidate.driver);
        candidates.chain([&self.fallback])
    }

    /// The drivers on KVM. A sandbox may need one that it had before the choice changed, as the
    /// choice does when Firecracker is installed.
    fn accelerated_drivers(&self) -> impl Iterator<Item = &Arc<dyn Driver>> {
        self.all_drivers().filter(|driver| driver.accelerated())
    }

    /// Opens the saved RAM in `folder`, and finds a driver that can load it. If none can, the
    /// error is the chosen driver's.
    pub(crate) fn open_image(
        &self,
        folder: &Path,
    ) -> Result<(Image, &Arc<dyn Driver>), dormouse_vmm::Error> {
        let chosen = self.driver();
        let error = match Image::open(folder, &chosen.fingerprint()) {
            Ok(image) => return Ok((image, chosen)),
            Err(error) => error,
        };
        for other in self.accelerated_drivers() {
            if let Ok(image) = Image::open(folder, &other.fingerprint()) {
                return Ok((image, other));
            }
        }
        Err(error)
    }

    /// The chosen driver, or another on KVM if the chosen one cannot give a guest so many CPUs.
    pub(crate) fn driver_for_boot(&self, cpus: u32) -> Result<&Arc<dyn Driver>, Error> {
        let chosen = self.driver();
        if cpus <= chosen.max_cpus() {
            return Ok(chosen);
        }
        self.accelerated_drivers()
            .find(|driver| cpus <= driver.max_cpus())
            .ok_or_else(|| self.too_many_cpus(cpus))
    }

    /// Refuses a new sandbox that the chosen driver cannot run.
    pub(crate) fn check_cpus(&self, cpus: u32) -> Result<(), Error> {
        if cpus > self.driver().max_cpus() {
            return Err(self.too_many_cpus(cpus));
        }
        Ok(())
    }

    fn too_many_cpus(&self, cpus: u32) -> Error {
        let driver = self.driver();
        Error::Invalid(format!(
            "with the `{}` driver a sandbox may have from 1 to {} CPUs, not {cpus}",
            driver.name(),
            driver.max_cpus()
        ))
    }

    /// A text that changes whenever a machine booted now would differ from one booted before.
    /// It is hashed into the keys of shapes and spares.
    pub(crate) async fn version(&self) -> Result<String, Error> {
        let prepared = self.prepared().await?;
        let driver = prepared.driver.fingerprint().name;
        let saves = prepared.driver.saves();
        let boot = prepared.boot_files.lock().digest.clone();
        // Without that access, each sandbox would need its own copy of a snapshot that has pages
        // to prefetch.
        let can_write_pages = dormouse_vmm::can_access_vmm_memory();
        Ok(format!("{driver} {saves:?} {boot} {can_write_pages}"))
    }

    /// Describes the machine of a sandbox with `spec` that runs in `folder`.
    pub(crate) async fn machine_spec(
        &self,
        folder: &Path,
        spec: &Spec,
    ) -> Result<MachineSpec, Error> {
        let prepared = self.prepared().await?;
        let minimal = self.minimal_machine(&prepared.boot_files.lock());
        Ok(MachineSpec {
            folder: folder.to_owned(),
            cpus: spec.cpus,
            ram_mib: spec.ram_mib,
            for_layer: spec.for_layer,
            drives: layout::drives(spec),
            ..minimal
        })
    }

    fn minimal_machine(&self, boot_files: &BootFiles) -> MachineSpec {
        MachineSpec {
            kernel: boot_files.kernel.clone(),
            initramfs: boot_files.initramfs.clone(),
            cpus: 1,
            ram_mib: 256,
            confined: true,
            cgroups: self.cgroups.clone(),
            ..MachineSpec::default()
        }
    }

    async fn open_trial_scratch(&self) -> Result<Scratch, Error> {
        Scratch::open(self.folder.join("trial")).await
    }
}
