//! Takes packages for guests from npm and conda-forge, with the operator's own programs and
//! settings.

use std::path::{Path, PathBuf};

use dormouse_arch::Arch;
use dormouse_image::tool;
use fs_err as fs;

/// The version of the C library in guests, which is Debian 12's.
const GUEST_GLIBC: &str = "2.36";

/// Finds a file of settings in the operator's home, such as one that names a registry.
///
/// Programs are run with another home, and would not find the file by themselves.
pub fn operator_settings(name: &str) -> Option<PathBuf> {
    let path = std::env::home_dir()?.join(name);
    path.is_file().then_some(path)
}

/// Installs npm packages into `root/node_modules`, without running their scripts.
pub fn npm_install(scratch: &Path, root: &Path, packages: &[&str]) -> anyhow::Result<()> {
    fs::create_dir_all(root)?;
    let mut npm = tool::command("npm", scratch)?;
    npm.args(["install", "--ignore-scripts", "--no-audit", "--no-fund"]);
    npm.args(["--no-update-notifier", "--no-package-lock"]);
    npm.arg("--prefix").arg(root);
    npm.arg("--cache").arg(scratch.join("npm"));
    npm.args(packages.iter().map(|package| Arch::guest().fill(package)));
    if let Some(settings) = operator_settings(".npmrc") {
        npm.arg("--userconfig").arg(settings);
    }
    tool::run(&mut npm)?;

    // This file, if npm has written it, records where each package came from. A registry's address
    // may hold the operator's credentials.
    let _ = fs::remove_file(root.join("node_modules/.package-lock.json"));
    Ok(())
}

/// One program from a conda-forge package.
pub struct CondaProgram {
    /// The package, with its version.
    pub package: &'static str,
    pub program: &'static str,
    /// Where guests will see the files. Conda writes that folder into its programs.
    pub mount: &'static str,
    /// Whether the program needs a shared library, given the library's file name.
    pub needs_library: fn(&str) -> bool,
}

impl CondaProgram {
    /// Puts the program into `root/bin`, and the libraries that it needs into `root/lib`.
    pub fn install(&self, scratch: &Path, root: &Path) -> anyhow::Result<()> {
        let environment = scratch.join("conda");
        self.create_environment(scratch, &environment)?;

        fs::create_dir_all(root.join("bin"))?;
        fs::create_dir_all(root.join("lib"))?;
        let program = Path::new("bin").join(self.program);
        fs::rename(environment.join(&program), root.join(&program))?;

        for library in fs::read_dir(environment.join("lib"))? {
            let library = library?;
            let name = library.file_name().to_string_lossy().into_owned();
            if name.contains(".so") && (self.needs_library)(&name) {
                fs::rename(library.path(), root.join("lib").join(name))?;
            }
        }
        Ok(())
    }

    fn create_environment(&self, scratch: &Path, environment: &Path) -> anyhow::Result<()> {
        let mut mamba = tool::command("micromamba", scratch)?;
        mamba.env("MAMBA_ROOT_PREFIX", scratch.join("mamba"));
        mamba.env("CONDA_PKGS_DIRS", scratch.join("mamba/pkgs"));
        if let Some(settings) = operator_settings(".condarc") {
            mamba.env("CONDARC", settings);
        }
        // Otherwise it would choose builds for the host's C library.
        mamba.env("CONDA_OVERRIDE_GLIBC", GUEST_GLIBC);

        mamba.args(["create", "--yes", "--quiet"]);
        mamba.args(["--override-channels", "--channel", "conda-forge"]);
        mamba.arg(self.package);
        mamba.args(["--relocate-prefix", self.mount]);
        mamba.args(["--platform", Arch::guest().conda()]);
        mamba.arg("--prefix").arg(environment);
        tool::run(&mut mamba)
    }
}
