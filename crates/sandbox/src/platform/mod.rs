//! What every machine on this host boots with: the kernel, the initramfs and a driver that is known to work.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dormouse_image::{Cache, Kernel, Progress};
use dormouse_vmm::{Cgroups, Driver, Image, MachineSpec, SaveRam};
use tokio::sync::OnceCell;

use crate::scratch::Scratch;
use crate::trial::{self, Finding};
use crate::{Error, Spec, layout};

const LEAN: &str = "lean";
const DEBIANS: &str = "kernel";
const LEAN_TRIAL: Duration = Duration::from_secs(60);
/// The patience with a driver that has passed before, in another version. A busy host must not cost it its place.
const PROVEN_TRIAL: Duration = Duration::from_secs(120);
/// The cache's note of a trial that was passed.
const PASSED: &str = "passed-trial";

/// A faster driver that may or may not work here.
pub struct Candidate {
    pub driver: Arc<dyn Driver>,
    /// Names the VMM's version and the host's kernel. A trial that is passed is not run again for the same.
    pub version: String,
    /// How long its guest has to come up.
    pub patience: Duration,
}

pub struct Platform {
    folder: PathBuf,
    cache: Cache,
    /// The best first.
    candidates: Vec<Candidate>,
    fallback: Arc<dyn Driver>,
    pub(crate) cgroups: Option<Arc<Cgroups>>,
    ready: OnceCell<Ready>,
    changing_kernel: tokio::sync::Mutex<()>,
}

struct Ready {
    boot: Mutex<Boot>,
    driver: Arc<dyn Driver>,
    rejected: Vec<String>,
}

#[derive(Clone)]
struct Boot {
    kernel: PathBuf,
    initramfs: PathBuf,
    /// Names both.
    digest: String,
}

impl Ready {
    fn boot(&self) -> std::sync::MutexGuard<'_, Boot> {
        self.boot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Boot {
    /// Each kernel has an initramfs of its own, so that a machine that is starting never gets half of each. It blocks.
    fn of(kernel: &Kernel, initramfs: PathBuf) -> anyhow::Result<Self> {
        let content = dormouse_image::initramfs(&dormouse_image::guest_init()?, kernel)?;
        keep_current(&initramfs, &content)?;
        let image = fs_err::metadata(kernel.image())?;
        let digest = format!(
            "{} {} {:?}",
            blake3::hash(&content),
            image.len(),
            image.modified()?
        );
        Ok(Self {
            kernel: kernel.image(),
            initramfs,
            digest,
        })
    }
}

impl Platform {
    /// `folder` will hold the kernel and the initramfs.
    pub fn new(
        folder: PathBuf,
        cache: Cache,
        candidates: Vec<Candidate>,
        fallback: Arc<dyn Driver>,
    ) -> Self {
        Self {
            folder,
            cache,
            candidates,
            fallback,
            cgroups: None,
            ready: OnceCell::new(),
            changing_kernel: Default::default(),
        }
    }

    pub fn limited_by(self, cgroups: Option<Cgroups>) -> Self {
        Self {
            cgroups: cgroups.map(Arc::new),
            ..self
        }
    }

    /// Until [`Platform::prepare`] has succeeded this is the fallback.
    pub fn driver(&self) -> &Arc<dyn Driver> {
        self.ready
            .get()
            .map_or(&self.fallback, |ready| &ready.driver)
    }

    /// The chosen driver, and then the others on KVM. A sandbox may need one of those that it had before the choice
    /// changed, as it does when Firecracker is installed.
    fn drivers(&self) -> impl Iterator<Item = &Arc<dyn Driver>> {
        let all = self
            .candidates
            .iter()
            .map(|candidate| &candidate.driver)
            .chain([&self.fallback]);
        std::iter::once(self.driver()).chain(all.filter(|driver| driver.accelerated()))
    }

    /// The saved RAM in `folder`, and a driver that can load it. The error is the chosen driver's.
    pub(crate) fn open_image(
        &self,
        folder: &Path,
    ) -> Result<(Image, &Arc<dyn Driver>), dormouse_vmm::Error> {
        let open = |driver| {
            Ok((
                Image::open(folder, &Driver::fingerprint(Arc::as_ref(driver)))?,
                driver,
            ))
        };
        open(self.driver()).or_else(|error| {
            self.drivers()
                .skip(1)
                .find_map(|other| open(other).ok())
                .ok_or(error)
        })
    }

    pub(crate) fn driver_for_boot(&self, cpus: u32) -> Result<&Arc<dyn Driver>, Error> {
        match self.drivers().find(|driver| cpus <= driver.max_cpus()) {
            Some(driver) => Ok(driver),
            None => Err(self.too_many_cpus(cpus)),
        }
    }

    /// Refuses a new sandbox that the chosen driver cannot run.
    pub(crate) fn check_cpus(&self, cpus: u32) -> Result<(), Error> {
        if cpus > self.driver().max_cpus() {
            Err(self.too_many_cpus(cpus))
        } else {
            Ok(())
        }
    }

    fn too_many_cpus(&self, cpus: u32) -> Error {
        let driver = self.driver();
        Error::Invalid(format!(
            "with the `{}` driver a sandbox may have from 1 to {} CPUs, not {cpus}",
            driver.name(),
            driver.max_cpus()
        ))
    }

    pub fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    /// What failed its trial, and why.
    pub fn rejected(&self) -> &[String] {
        self.ready.get().map_or(&[], |ready| &ready.rejected)
    }

    /// Fetches the kernel and runs the trials, if that has not been done.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.ready().await.map(drop)
    }

    /// Changes whenever a machine that is booted today would differ from one booted before.
    pub(crate) async fn version(&self) -> Result<String, Error> {
        let ready = self.ready().await?;
        Ok(format!(
            "{driver} {saves:?} {boot} {can_write_pages}",
            driver = ready.driver.fingerprint().name,
            saves = ready.driver.saves(),
            boot = ready.boot().digest,
            // Otherwise each sandbox would need its own copy of a snapshot that has pages to prefetch.
            can_write_pages = dormouse_vmm::can_access_vmm_memory(),
        ))
    }

    pub(crate) async fn machine(&self, folder: &Path, spec: &Spec) -> Result<MachineSpec, Error> {
        let smallest = self.smallest(&self.ready().await?.boot());
        let (folder, drives) = (folder.to_owned(), layout::drives(spec));
        Ok(MachineSpec {
            folder,
            cpus: spec.cpus,
            ram_mib: spec.ram_mib,
            for_layer: spec.for_layer,
            drives,
            ..smallest
        })
    }

    fn smallest(&self, boot: &Boot) -> MachineSpec {
        MachineSpec {
            kernel: boot.kernel.clone(),
            initramfs: boot.initramfs.clone(),
            cpus: 1,
            ram_mib: 256,
            confined: true,
            cgroups: self.cgroups.clone(),
            ..MachineSpec::default()
        }
    }

    pub fn has_lean_kernel(&self) -> bool {
        Kernel::find_lean(&self.folder.join(LEAN)).is_some()
    }

    /// Whether there is a lean kernel that is not used, since an earlier release has built it.
    pub fn has_outdated_lean_kernel(&self) -> bool {
        self.folder.join(LEAN).exists() && !self.has_lean_kernel()
    }

    /// Compiles the lean kernel, and once it has passed a trial uses it for every boot.
    pub async fn build_lean_kernel(
        &self,
        fresh: bool,
        progress: impl Fn(f32, &str) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let busy = |_| Error::Conflict("the kernel is being built already".into());
        let (_alone, ready) = (
            self.changing_kernel.try_lock().map_err(busy)?,
            self.ready().await?,
        );
        if !ready.driver.is_vm() {
            return Err(Error::Conflict("containers have the host's kernel".into()));
        }
        let scratch = Scratch::open(self.folder.join("trial")).await?;
        let (staging, cache) = (scratch.folder()?, self.cache.clone());
        let folder = staging.to_path_buf();
        let (kernel, boot) = off_thread(move || {
            let progress: Progress = &progress;
            let kernel = Kernel::build_lean(&folder.join(LEAN), &cache, fresh, progress)?;
            progress(1.0, "trying it");
            Boot::of(&kernel, folder.join("initramfs")).map(|boot| (kernel, boot))
        })
        .await?;
        if let Finding::NoBoot(why) | Finding::NoSnapshots(why) =
            trial::run(&*ready.driver, &self.smallest(&boot), &scratch, LEAN_TRIAL).await?
        {
            return Err(Error::Boot(format!(
                "the new kernel failed its trial, and is not used: {why}"
            )));
        }
        let folder = self.folder.join(LEAN);
        off_thread(move || Ok(kernel.move_to(&folder)?)).await?;
        let boot = self.assemble().await?;
        *ready.boot() = boot;
        Ok(())
    }

    /// Goes back to Debian's. Returns whether there was a lean one.
    pub async fn remove_lean_kernel(&self) -> Result<bool, Error> {
        let busy = |_| Error::Conflict("the kernel is being built; wait for that".into());
        let _alone = self.changing_kernel.try_lock().map_err(busy)?;
        if !self.folder.join(LEAN).exists() {
            return Ok(false);
        }
        if let Some(ready) = self.ready.get() {
            let boot = self.assemble_with(None).await?;
            *ready.boot() = boot;
        }
        fs_err::remove_dir_all(self.folder.join(LEAN))
            .map(|()| true)
            .map_err(Error::host)
    }

    async fn assemble(&self) -> Result<Boot, Error> {
        self.assemble_with(Kernel::find_lean(&self.folder.join(LEAN)))
            .await
    }

    async fn assemble_with(&self, lean: Option<Kernel>) -> Result<Boot, Error> {
        let (folder, cache, is_vm) = (
            self.folder.clone(),
            self.cache.clone(),
            self.fallback.is_vm(),
        );
        let mut drivers = self
            .candidates
            .iter()
            .map(|candidate| &candidate.driver)
            .chain([&self.fallback]);
        let needs_firecrackers = drivers.any(|driver| driver.uses_vsock());
        off_thread(move || {
            fs_err::create_dir_all(&folder)?;
            let initramfs = folder.join("initramfs");
            match lean {
                _ if !is_vm => {
                    let (init, program) = (folder.join("init"), dormouse_image::guest_init()?);
                    keep_current(&init, &program)?;
                    fs_err::set_permissions(&init, PermissionsExt::from_mode(0o755))?;
                    Ok(Boot {
                        kernel: init,
                        initramfs,
                        digest: blake3::hash(&program).to_string(),
                    })
                }
                Some(lean) => Boot::of(&lean, folder.join(LEAN).join("initramfs")),
                None => Boot::of(
                    &Kernel::ensure(&folder.join(DEBIANS), &cache, needs_firecrackers)?,
                    initramfs,
                ),
            }
        })
        .await
    }

    async fn ready(&self) -> Result<&Ready, Error> {
        let prepare = async || {
            let (boot, mut rejected) = (self.assemble().await?, Vec::new());
            let driver = self.choose(&boot, &mut rejected).await?;
            Ok(Ready {
                boot: boot.into(),
                driver,
                rejected,
            })
        };
        self.ready.get_or_try_init(prepare).await
    }

    async fn choose(
        &self,
        boot: &Boot,
        rejected: &mut Vec<String>,
    ) -> Result<Arc<dyn Driver>, Error> {
        let scratch = Scratch::open(self.folder.join("trial")).await?;
        for candidate in &self.candidates {
            let mut driver = candidate.driver.clone();
            loop {
                let name = driver.name();
                match self.finding(candidate, &*driver, boot, &scratch).await? {
                    Finding::Works => return Ok(driver),
                    Finding::NoSnapshots(why) if driver.saves() == SaveRam::Changed => {
                        rejected.push(format!(
                            "{name} on KVM failed its trial of saving only changed RAM: {why}"
                        ));
                        driver = driver.saving(SaveRam::Full);
                    }
                    Finding::NoBoot(why) | Finding::NoSnapshots(why) => {
                        break rejected.push(format!("{name} on KVM failed its trial: {why}"));
                    }
                }
            }
        }
        Ok(self.fallback.clone())
    }

    async fn finding(
        &self,
        candidate: &Candidate,
        driver: &dyn Driver,
        boot: &Boot,
        scratch: &Scratch,
    ) -> Result<Finding, Error> {
        let kernel = if self.has_lean_kernel() {
            " on the lean kernel"
        } else {
            ""
        };
        let about = format!("{} saving {:?}{kernel}", candidate.version, driver.saves());
        if self.cache.recall(PASSED, &about).is_some() {
            return Ok(Finding::Works);
        }
        let is_proven = self.cache.recall(PASSED, driver.name()).is_some();
        let patience = if is_proven {
            candidate.patience.max(PROVEN_TRIAL)
        } else {
            candidate.patience
        };
        let finding = trial::run(driver, &self.smallest(boot), scratch, patience).await?;
        // A failure is never kept, since its cause may be gone by the next start.
        if finding == Finding::Works {
            for about in [&about, driver.name()] {
                let _ = self.cache.remember(PASSED, about, ""); // Else it is just tried again.
            }
        }
        Ok(finding)
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Error::host)?
        .map_err(Error::host)
}

fn keep_current(path: &Path, content: &[u8]) -> std::io::Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == content) {
        Ok(())
    } else {
        dormouse_base::write_private(path, content)
    }
}
