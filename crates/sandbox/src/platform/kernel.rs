//! The files that a machine boots from: Debian's kernel or the lean one, and an initramfs.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dormouse_image::{Kernel, Progress};

use super::trial::{self, Verdict};
use super::{BootFiles, Platform};
use crate::error::Error;

const LEAN_FOLDER: &str = "lean";
const DEBIAN_FOLDER: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const LEAN_TRIAL_TIMEOUT: Duration = Duration::from_secs(60);

impl Platform {
    fn lean_folder(&self) -> PathBuf {
        self.folder.join(LEAN_FOLDER)
    }

    pub(super) fn lean_kernel(&self) -> Option<Kernel> {
        Kernel::find_lean(&self.lean_folder())
    }

    pub fn has_lean_kernel(&self) -> bool {
        self.lean_kernel().is_some()
    }

    /// Whether there is a lean kernel that is not used, since an earlier release has built it.
    pub fn has_outdated_lean_kernel(&self) -> bool {
        self.lean_folder().exists() && !self.has_lean_kernel()
    }

    /// Compiles the lean kernel. Once that has passed a trial, every boot uses it.
    pub async fn build_lean_kernel(
        &self,
        fresh: bool,
        progress: impl Fn(f32, &str) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let Ok(_changing) = self.changing_kernel.try_lock() else {
            return Err(Error::Conflict("the kernel is being built already".into()));
        };
        let prepared = self.prepared().await?;
        if !prepared.driver.is_vm() {
            return Err(Error::Conflict("containers have the host's kernel".into()));
        }

        let scratch = self.open_trial_scratch().await?;
        let staging = scratch.folder()?;
        let folder = staging.to_path_buf();
        let cache = self.cache.clone();
        let guest_init = self.guest_init;
        let (kernel, staged_files) = run_blocking(move || {
            let progress: Progress = &progress;
            let kernel = Kernel::build_lean(&folder.join(LEAN_FOLDER), &cache, fresh, progress)?;
            progress(1.0, "trying it");
            let files = files_for_vm(&kernel, guest_init, folder.join(INITRAMFS))?;
            Ok((kernel, files))
        })
        .await?;

        let machine = self.minimal_machine(&staged_files);
        let verdict = trial::run(&*prepared.driver, &machine, &scratch, LEAN_TRIAL_TIMEOUT).await?;
        if let Verdict::CannotBoot(reason) | Verdict::CannotSnapshot(reason) = verdict {
            return Err(Error::Boot(format!(
                "the new kernel failed its trial, and is not used: {reason}"
            )));
        }

        let lean_folder = self.lean_folder();
        run_blocking(move || Ok(kernel.move_to(&lean_folder)?)).await?;
        let boot_files = self.assemble_boot_files(self.lean_kernel()).await?;
        *prepared.boot_files.lock() = boot_files;
        Ok(())
    }

    /// Goes back to Debian's kernel. Returns whether there was a lean one.
    pub async fn remove_lean_kernel(&self) -> Result<bool, Error> {
        let Ok(_changing) = self.changing_kernel.try_lock() else {
            return Err(Error::Conflict(
                "the kernel is being built; wait for that".into(),
            ));
        };
        if !self.lean_folder().exists() {
            return Ok(false);
        }
        if let Some(prepared) = self.prepared.get() {
            let boot_files = self.assemble_boot_files(None).await?;
            *prepared.boot_files.lock() = boot_files;
        }
        fs_err::remove_dir_all(self.lean_folder()).map_err(Error::host)?;
        Ok(true)
    }

    /// Writes the files for booting `lean`. Without one, it fetches Debian's kernel if need be.
    pub(super) async fn assemble_boot_files(
        &self,
        lean: Option<Kernel>,
    ) -> Result<BootFiles, Error> {
        let folder = self.folder.clone();
        let cache = self.cache.clone();
        let guest_init = self.guest_init;
        let is_vm = self.fallback.is_vm();
        let needs_vsock = self.all_drivers().any(|driver| driver.uses_vsock());
        run_blocking(move || {
            fs_err::create_dir_all(&folder)?;
            if !is_vm {
                return files_for_container(guest_init, &folder);
            }
            if let Some(lean) = lean {
                return files_for_vm(&lean, guest_init, folder.join(LEAN_FOLDER).join(INITRAMFS));
            }
            let debian = Kernel::ensure(&folder.join(DEBIAN_FOLDER), &cache, needs_vsock)?;
            files_for_vm(&debian, guest_init, folder.join(INITRAMFS))
        })
        .await
    }
}

/// Writes the kernel's initramfs. Each kernel has its own, so that a machine that is starting
/// while the kernel changes never gets half of each pair.
fn files_for_vm(
    kernel: &Kernel,
    embedded_init: &'static [u8],
    initramfs: PathBuf,
) -> anyhow::Result<BootFiles> {
    let init = dormouse_image::guest_init(embedded_init)?;
    let content = dormouse_image::initramfs(&init, kernel)?;
    write_if_changed(&initramfs, &content)?;

    let image = fs_err::metadata(kernel.image())?;
    let hash = blake3::hash(&content);
    Ok(BootFiles {
        kernel: kernel.image(),
        initramfs,
        digest: format!("{hash} {} {:?}", image.len(), image.modified()?),
    })
}

/// Writes init as a program, since a container has no kernel of its own.
fn files_for_container(embedded_init: &'static [u8], folder: &Path) -> anyhow::Result<BootFiles> {
    let path = folder.join("init");
    let init = dormouse_image::guest_init(embedded_init)?;
    write_if_changed(&path, &init)?;
    fs_err::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    Ok(BootFiles {
        kernel: path,
        initramfs: folder.join(INITRAMFS),
        digest: blake3::hash(&init).to_string(),
    })
}

fn write_if_changed(path: &Path, content: &[u8]) -> std::io::Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    dormouse_base::write_private(path, content)
}

/// Runs work of the image crate, whose errors are `anyhow`'s, off the async threads.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Error> {
    dormouse_base::blocking(work).await.map_err(Error::host)
}
