//! Takes packages for guests from npm and conda-forge, with the operator's own programs and settings.

use std::path::{Path, PathBuf};

use dormouse_arch::Arch;
use dormouse_image::tool;
use fs_err as fs;

/// A file of the operator's that says which registry to use. Programs run with another home, and would not find it.
pub fn own_settings(name: &str) -> Option<PathBuf> {
    std::env::home_dir()
        .map(|home| home.join(name))
        .filter(|path| path.is_file())
}

pub fn npm_install(scratch: &Path, root: &Path, packages: &[&str]) -> anyhow::Result<()> {
    fs::create_dir_all(root)?;
    let mut npm = tool::command("npm", scratch)?;
    npm.args([
        "install",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
        "--no-package-lock",
    ]);
    npm.arg("--prefix")
        .arg(root)
        .arg("--cache")
        .arg(scratch.join("npm"));
    npm.args(packages.iter().map(|package| Arch::guest().fill(package)));
    if let Some(settings) = own_settings(".npmrc") {
        npm.arg("--userconfig").arg(settings);
    }
    tool::run(&mut npm)?;
    // It records where each package came from, and a registry's address may hold the operator's credentials.
    let _ = fs::remove_file(root.join("node_modules/.package-lock.json"));
    Ok(())
}

/// Puts one program of a package into `root/bin`, and the shared libraries that `is_needed` into `root/lib`.
///
/// Conda's programs have their own folder written into them, so `mount` must be where guests see `root`.
pub fn conda_install(
    scratch: &Path,
    package: &str,
    program: &str,
    root: &Path,
    mount: &str,
    is_needed: impl Fn(&str) -> bool,
) -> anyhow::Result<()> {
    let (prefix, mut mamba) = (scratch.join("conda"), tool::command("micromamba", scratch)?);
    mamba
        .env("MAMBA_ROOT_PREFIX", scratch.join("mamba"))
        .env("CONDA_PKGS_DIRS", scratch.join("mamba/pkgs"));
    mamba.envs(own_settings(".condarc").map(|path| ("CONDARC", path)));
    // It would go by the host's C library, and guests have Debian 12's.
    mamba.env("CONDA_OVERRIDE_GLIBC", "2.36");
    mamba.args([
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
        package,
    ]);
    mamba.args(["--relocate-prefix", mount]);
    tool::run(
        mamba
            .args(["--platform", Arch::guest().conda(), "--prefix"])
            .arg(&prefix),
    )?;
    ["bin", "lib"]
        .iter()
        .try_for_each(|folder| fs::create_dir_all(root.join(folder)))?;
    fs::rename(
        prefix.join("bin").join(program),
        root.join("bin").join(program),
    )?;
    for library in fs::read_dir(prefix.join("lib"))? {
        let library = library?;
        let name = library.file_name().to_string_lossy().into_owned();
        if name.contains(".so") && is_needed(&name) {
            fs::rename(library.path(), root.join("lib").join(name))?;
        }
    }
    Ok(())
}
