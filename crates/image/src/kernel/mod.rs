//! The guests' kernel, in a folder of a home: Debian's cloud kernel, or the lean one that is compiled here.

mod debian;
mod lean;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use dormouse_arch::Arch;
use fs_err as fs;

use crate::{Built, Cache, Progress, SUITE, tool};

const IMAGE: &str = "vmlinux";
/// Those that init loads at boot, named in the order of loading.
pub const MODULES: &str = "modules";
/// Those that it loads when the kernel asks. Each line of the file `index` is a name, and the files that it takes.
pub const OPTIONAL: &str = "optional";

#[derive(Debug, Clone)]
pub struct Kernel(PathBuf);

impl Kernel {
    /// The lean kernel in `folder`, unless it was built from another recipe, and so may lack what init needs.
    pub fn find_lean(folder: &Path) -> Option<Self> {
        let recipe = std::fs::read_to_string(folder.join(lean::RECIPE)).ok()?;
        (recipe == lean::recipe()).then(|| Self(folder.to_owned()))
    }

    /// Debian's in `folder`, which is filled from the cache or from Debian if it lacks anything. A home goes on working
    /// with no network, unless what it lacks are the modules for Firecracker and those are needed.
    pub fn ensure(folder: &Path, cache: &Cache, needs_firecrackers: bool) -> anyhow::Result<Self> {
        let kernel = Self(folder.to_owned());
        if kernel.has_module("dm_multipath") {
            return Ok(kernel);
        }
        let can_boot = kernel.files(OPTIONAL).is_ok() && !needs_firecrackers;
        let fetched = cache.get("kernel", &debian::recipe(), false, debian::fetch);
        match fetched
            .context("cannot fetch Debian's cloud kernel")
            .and_then(|packed| Self::unpack(&packed, folder))
        {
            Err(_) if can_boot => Ok(kernel),
            unpacked => unpacked,
        }
    }

    fn has_module(&self, part_of_name: &str) -> bool {
        let modules = self.files(MODULES).unwrap_or_default();
        modules
            .iter()
            .filter_map(|module| module.file_name())
            .any(|name| name.to_string_lossy().contains(part_of_name))
    }

    /// Puts the lean one into `folder`. With `fresh` it is compiled even if the cache has it.
    pub fn build_lean(
        folder: &Path,
        cache: &Cache,
        fresh: bool,
        progress: Progress,
    ) -> anyhow::Result<Self> {
        let build = |scratch: &Path, out: &Path| lean::build(scratch, out, progress);
        Self::unpack(
            &cache.get("lean-kernel", &lean::recipe(), fresh, build)?,
            folder,
        )
    }

    fn unpack(packed: &Built, folder: &Path) -> anyhow::Result<Self> {
        let staging = tempfile::tempdir_in(folder.parent().context("the kernel needs a folder")?)?;
        tar::Archive::new(fs::File::open(&packed.path)?)
            .unpack(staging.path())
            .context("cannot unpack the kernel")?;
        let kernel = Self(staging.path().to_owned());
        let modules = [MODULES, OPTIONAL]
            .into_iter()
            .flat_map(|folder| kernel.files(folder).unwrap_or_default());
        for file in modules.chain([kernel.image()]) {
            fs::File::open(file)?.sync_all()?;
        }
        Ok(kernel.move_to(folder)?)
    }

    /// It takes the place of any that is there.
    pub fn move_to(self, folder: &Path) -> io::Result<Self> {
        let replaced = tempfile::tempdir_in(folder.parent().unwrap_or(folder))?;
        let _ = fs::rename(folder, replaced.path()); // There may be none.
        fs::rename(&self.0, folder).map(|()| Self(folder.to_owned()))
    }

    pub fn image(&self) -> PathBuf {
        self.0.join(IMAGE)
    }

    pub(crate) fn files(&self, folder: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = fs::read_dir(self.0.join(folder))?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }
}

/// Unpacks a package of the guests' release into `scratch/package`. `name` is a shell's word. No script of it is run.
fn download(scratch: &Path, name: &str) -> anyhow::Result<()> {
    let script = format!(
        r#"set -e; export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"; cd "$HOME"; package={name}
        apt-get -q download "$package"; dpkg-deb -x "$package"_*.deb package"#
    );
    let mut command = tool::command("mmdebstrap", scratch)?;
    command.args([
        "--mode=chrootless",
        "--variant=extract",
        "--skip=check/chrootless",
        "--skip=check/qemu",
    ]);
    command.args(crate::keyring_options());
    command
        .arg(format!("--architectures={}", Arch::guest().debian()))
        .arg(format!("--extract-hook={script}"));
    tool::run(command.args([SUITE, "/dev/null"]))
}

/// Writes a kernel as the cache keeps it.
fn pack(out: &Path, image: Vec<u8>, others: Vec<(String, Vec<u8>)>) -> anyhow::Result<()> {
    let mut archive = tar::Builder::new(fs::File::create(out)?);
    for (name, bytes) in [(IMAGE.to_owned(), image)].into_iter().chain(others) {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..])?;
    }
    Ok(archive.finish()?)
}
