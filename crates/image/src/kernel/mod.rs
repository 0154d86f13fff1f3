//! The guests' kernel, in a folder of a home: Debian's cloud kernel, or the lean one that is
//! compiled here.

mod bzimage;
mod debian;
mod lean;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use dormouse_arch::Arch;
use fs_err as fs;

use crate::cache::{BuiltFile, Cache};
use crate::{Progress, SUITE, keyring_options, tool};

const IMAGE: &str = "vmlinux";
/// The folder of the modules that init loads at boot. They are named in the order of loading.
pub const MODULES: &str = "modules";
/// The folder of the modules that init loads when the kernel asks. Each line of its file `index` is
/// a name that may be asked for, and then the files to load for it.
pub const OPTIONAL: &str = "optional";
/// A module that only folders with all of the modules for Firecracker have.
const NEWEST_MODULE: &str = "dm_multipath";

/// A folder with a kernel and its modules.
#[derive(Debug, Clone)]
pub struct Kernel {
    folder: PathBuf,
}

/// A file for a kernel's folder.
struct KernelFile {
    name: String,
    content: Vec<u8>,
}

impl Kernel {
    fn at(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
        }
    }

    /// The lean kernel in `folder`, unless it was built from another recipe, and so may lack what
    /// init needs.
    pub fn find_lean(folder: &Path) -> Option<Self> {
        let recipe = std::fs::read_to_string(folder.join(lean::RECIPE_FILE)).ok()?;
        if recipe != lean::recipe() {
            return None;
        }
        Some(Self::at(folder))
    }

    /// Debian's kernel in `folder`, which is filled from the cache or from Debian if it lacks
    /// anything.
    ///
    /// A home goes on working with no network, unless what it lacks are the modules for Firecracker
    /// and those are needed.
    pub fn ensure(
        folder: &Path,
        cache: &Cache,
        needs_firecracker_modules: bool,
    ) -> anyhow::Result<Self> {
        let present = Self::at(folder);
        if present.has_module(NEWEST_MODULE) {
            return Ok(present);
        }

        let can_boot = present.files(OPTIONAL).is_ok() && !needs_firecracker_modules;
        match Self::install_debian(folder, cache) {
            Err(error) if can_boot => {
                let error = format!("{error:#}");
                tracing::warn!(%error, "keeping the kernel that is installed");
                Ok(present)
            }
            installed => installed,
        }
    }

    fn install_debian(folder: &Path, cache: &Cache) -> anyhow::Result<Self> {
        let fresh = false;
        let packed = cache
            .get("kernel", &debian::recipe(), fresh, debian::fetch)
            .context("cannot fetch Debian's cloud kernel")?;
        Self::unpack(&packed, folder)
    }

    fn has_module(&self, part_of_name: &str) -> bool {
        let modules = self.files(MODULES).unwrap_or_default();
        modules
            .iter()
            .filter_map(|module| module.file_name())
            .any(|name| name.to_string_lossy().contains(part_of_name))
    }

    /// Puts the lean kernel into `folder`. With `fresh` it is compiled even if the cache has it.
    pub fn build_lean(
        folder: &Path,
        cache: &Cache,
        fresh: bool,
        progress: Progress,
    ) -> anyhow::Result<Self> {
        let build = |scratch: &Path, out: &Path| lean::build(scratch, out, progress);
        let packed = cache.get("lean-kernel", &lean::recipe(), fresh, build)?;
        Self::unpack(&packed, folder)
    }

    /// Unpacks what [`pack`] has written, durably, in place of `folder`.
    fn unpack(packed: &BuiltFile, folder: &Path) -> anyhow::Result<Self> {
        let parent = folder.parent().context("the kernel needs a folder")?;
        let staging = tempfile::tempdir_in(parent)?;
        let mut archive = tar::Archive::new(fs::File::open(&packed.path)?);
        archive
            .unpack(staging.path())
            .context("cannot unpack the kernel")?;

        let kernel = Self::at(staging.path());
        kernel.sync_files()?;
        Ok(kernel.move_to(folder)?)
    }

    fn sync_files(&self) -> io::Result<()> {
        let mut files = self.files(MODULES).unwrap_or_default();
        files.extend(self.files(OPTIONAL).unwrap_or_default());
        files.push(self.image());
        for file in files {
            fs::File::open(file)?.sync_all()?;
        }
        Ok(())
    }

    /// Moves the kernel to `folder`, in place of any that is there.
    pub fn move_to(self, folder: &Path) -> io::Result<Self> {
        let trash = tempfile::tempdir_in(folder.parent().unwrap_or(folder))?;
        // There may be no kernel to replace.
        let _ = fs::rename(folder, trash.path());
        fs::rename(&self.folder, folder)?;
        Ok(Self::at(folder))
    }

    /// The file that a VMM boots.
    pub fn image(&self) -> PathBuf {
        self.folder.join(IMAGE)
    }

    /// The files in [`MODULES`] or [`OPTIONAL`], sorted.
    pub(crate) fn files(&self, subfolder: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(self.folder.join(subfolder))? {
            paths.push(entry?.path());
        }
        paths.sort();
        Ok(paths)
    }
}

/// Unpacks a package of the guests' release into `scratch/package`, and runs none of its scripts.
/// `name` is a shell word, and so may be a command substitution.
fn download_package(scratch: &Path, name: &str) -> anyhow::Result<()> {
    let script = format!(
        r#"set -e; export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"; cd "$HOME"; package={name}
        apt-get -q download "$package"; dpkg-deb -x "$package"_*.deb package"#
    );
    let mut command = tool::command("mmdebstrap", scratch)?;
    command
        .args(["--mode=chrootless", "--variant=extract"])
        .args(["--skip=check/chrootless", "--skip=check/qemu"])
        .args(keyring_options())
        .arg(format!("--architectures={}", Arch::guest().debian()))
        .arg(format!("--extract-hook={script}"))
        .args([SUITE, "/dev/null"]);
    tool::run(&mut command)
}

/// Writes a kernel as the cache keeps it: a tar of its folder.
fn pack(out: &Path, image: Vec<u8>, other_files: Vec<KernelFile>) -> anyhow::Result<()> {
    let image = KernelFile {
        name: IMAGE.to_owned(),
        content: image,
    };
    let mut archive = tar::Builder::new(fs::File::create(out)?);
    for file in std::iter::once(image).chain(other_files) {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(file.content.len() as u64);
        archive.append_data(&mut header, &file.name, file.content.as_slice())?;
    }
    archive.finish()?;
    Ok(())
}
