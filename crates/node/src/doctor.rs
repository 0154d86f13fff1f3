//! Checks whether this host can run sandboxes, and says what to do where it cannot.
//!
//! The checks change nothing. Each returns what it found, or an error with the remedy.

use std::path::Path;
use std::process::Command;

use anyhow::{bail, ensure};
use dormouse_api::home::Home;
use dormouse_image::tool;
use dormouse_templates::bootstrap::{self, Mode};
use dormouse_vmm::{Container, Driver as _, Firecracker, Qemu, landlock_version};
use rustix::fs::Access;
use serde::Serialize;

use crate::config::{Config, Driver, Vmm};
use crate::machines::NoKvm;

const LOW_DISK_GIB: u64 = 5;
/// Only harnesses and the code interpreter need these programs.
const OPTIONAL_PROGRAMS: [&str; 2] = ["npm", "pip3"];
/// The first version of git that can merge without a checkout.
const MIN_GIT_VERSION: [u32; 2] = [2, 38];

/// The result of one check.
#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Error,
}

impl Check {
    /// A check whose verdict is `on_failure` if `outcome` is an error.
    fn new(name: &'static str, on_failure: Verdict, outcome: anyhow::Result<String>) -> Self {
        let (verdict, detail) = match outcome {
            Ok(detail) => (Verdict::Ok, detail),
            Err(error) => (on_failure, format!("{error:#}")),
        };
        Self {
            name,
            verdict,
            detail,
        }
    }
}

/// Runs every check. If the configuration cannot be used, the others assume the defaults.
pub fn doctor(home: &Home) -> Vec<Check> {
    let (config, config_outcome) = match Config::check(home) {
        Ok(config) => (config, Ok(home.config_file().display().to_string())),
        Err(error) => (Config::default(), Err(error)),
    };
    let kernel_settings = Path::new("/proc/sys/kernel");

    let mut checks = vec![Check::new("config", Verdict::Error, config_outcome)];
    checks.extend(driver_checks(&config.vmm, &home.root));
    checks.extend([
        Check::new("namespaces", Verdict::Error, namespaces()),
        Check::new("ptrace", Verdict::Warning, ptrace(kernel_settings)),
    ]);
    checks.extend(tool::PACKAGES.map(|(program, _)| program_check(program)));
    checks.extend([
        Check::new("git", Verdict::Warning, git()),
        Check::new("keyring", Verdict::Error, keyring()),
        folder_check("home", &home.root),
        folder_check("cache", &home.cache),
    ]);
    checks
}

/// Checks every driver. Only the one that the configuration needs is an error if it is missing.
fn driver_checks(vmm: &Vmm, home: &Path) -> [Check; 5] {
    let needed = match vmm.driver {
        Driver::Auto => Driver::Qemu,
        named => named,
    };
    let if_missing = |driver: Driver| {
        if driver == needed {
            Verdict::Error
        } else {
            Verdict::Warning
        }
    };

    let qemu = Qemu::find(&vmm.qemu(home));
    let confinement = match &qemu {
        Ok(qemu) if needed == Driver::Qemu => confinement(Some(qemu)),
        _ => confinement(None),
    };
    let qemu = qemu.map(|qemu| qemu.version().to_owned());
    let qemu = qemu.map_err(anyhow::Error::from);
    let firecracker = firecracker(vmm, home);
    let containers = containers(vmm, home);
    [
        Check::new("qemu", if_missing(Driver::Qemu), qemu),
        Check::new("firecracker", if_missing(Driver::Firecracker), firecracker),
        Check::new("kvm", Verdict::Warning, kvm()),
        Check::new("confinement", Verdict::Warning, confinement),
        Check::new("containers", if_missing(Driver::Container), containers),
    ]
}

fn firecracker(vmm: &Vmm, home: &Path) -> anyhow::Result<String> {
    let is_fetched = vmm.firecracker_release(home).is_some();
    match Firecracker::find(&vmm.firecracker(home)) {
        Ok(found) => Ok(found.version().to_owned()),
        Err(dormouse_vmm::Error::FirecrackerMissing(_)) if is_fetched => {
            Ok("it is not here yet; on a host with KVM the server fetches it as it starts".into())
        }
        Err(error) => Err(error.into()),
    }
}

fn containers(vmm: &Vmm, home: &Path) -> anyhow::Result<String> {
    let runtime = Container::find(&vmm.runc(home))?;
    Ok(runtime.version().to_owned())
}

fn kvm() -> anyhow::Result<String> {
    if let Some(NoKvm { reason, advice }) = NoKvm::of_host() {
        bail!("{reason}, so guests are emulated, which is slower and isolates less; {advice}");
    }
    Ok("/dev/kvm opens; the server tries a guest on it before relying on it".into())
}

/// Checks that VMMs can be confined. `qemu` is given if it is the VMM in use, since it has
/// requirements of its own.
fn confinement(qemu: Option<&Qemu>) -> anyhow::Result<String> {
    let version = landlock_version();
    let obstacle = match qemu {
        Some(qemu) => qemu.unconfined(),
        None if version.is_none() => Some("the kernel has no Landlock".into()),
        None => None,
    };
    if let Some(reason) = obstacle {
        bail!("VMMs are not confined to their own files, since {reason}");
    }
    let version = version.unwrap_or_default();
    Ok(format!(
        "Landlock {version} keeps each VMM to its own files"
    ))
}

/// Checks for user namespaces, which only the build of a template uses.
fn namespaces() -> anyhow::Result<String> {
    let detail = match bootstrap::detect_mode(Path::new("/"))? {
        Mode::Namespace => "templates are built in a namespace",
        Mode::Fakechroot => {
            "this user has no user namespace, so templates are built under fakechroot, \
             which is slower"
        }
    };
    Ok(detail.into())
}

/// Checks that the server may read a VMM's memory, which it does to save only what has changed.
fn ptrace(kernel_settings: &Path) -> anyhow::Result<String> {
    match read_number(&kernel_settings.join("yama/ptrace_scope")) {
        None | Some(0 | 1) => Ok("the server can read the memory of its VMMs".into()),
        Some(scope) => bail!(
            "kernel.yama.ptrace_scope is {scope}, so each sleeping sandbox keeps all of its RAM \
             and shares none, which is slower and loses nothing; 1 avoids that"
        ),
    }
}

fn read_number(path: &Path) -> Option<u32> {
    let text = std::fs::read_to_string(path).ok()?;
    text.trim().parse().ok()
}

fn program_check(program: &'static str) -> Check {
    let if_missing = if OPTIONAL_PROGRAMS.contains(&program) {
        Verdict::Warning
    } else {
        Verdict::Error
    };
    let path = tool::find(program).map(|path| path.display().to_string());
    Check::new(program, if_missing, path)
}

fn git() -> anyhow::Result<String> {
    let output = Command::new("git").arg("version").output();
    let stdout = output.map(|output| output.stdout).unwrap_or_default();
    let line = String::from_utf8_lossy(&stdout);

    // The line is like `git version 2.39.5`.
    let version = line.split_whitespace().nth(2).unwrap_or_default();
    let numbers = version
        .split('.')
        .map_while(|part| part.parse::<u32>().ok());
    ensure!(
        numbers.ge(MIN_GIT_VERSION),
        "memory needs git 2.38 or newer; run `sudo apt-get install git`"
    );
    Ok(version.to_owned())
}

fn keyring() -> anyhow::Result<String> {
    ensure!(
        Path::new(dormouse_image::KEYRING).exists(),
        "Debian's packages cannot be verified; run `sudo apt-get install debian-archive-keyring`"
    );
    Ok("Debian's is installed".into())
}

/// Checks that a folder can be written in, or created, and that its disk has room.
fn folder_check(name: &'static str, path: &Path) -> Check {
    let nearest = path.ancestors().find(|folder| folder.exists());
    let existing = nearest.unwrap_or(path);
    let shown = path.display();

    let (verdict, detail) = match writable_gib(existing) {
        Err(error) => {
            let detail = format!("cannot write in {}: {error}", existing.display());
            (Verdict::Error, detail)
        }
        Ok(gib) if gib < LOW_DISK_GIB => {
            let detail = format!("{shown} has under {LOW_DISK_GIB} GiB of disk free");
            (Verdict::Warning, detail)
        }
        Ok(gib) => (Verdict::Ok, format!("{shown}, {gib} GiB free")),
    };
    Check {
        name,
        verdict,
        detail,
    }
}

/// How many GiB this user could write in a folder.
fn writable_gib(folder: &Path) -> rustix::io::Result<u64> {
    rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK)?;
    let disk = rustix::fs::statvfs(folder)?;
    Ok((disk.f_bavail * disk.f_frsize) >> 30)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ptrace_with_scope(scope: &str) -> anyhow::Result<String> {
        let kernel = tempfile::tempdir().unwrap();
        std::fs::create_dir(kernel.path().join("yama")).unwrap();
        std::fs::write(kernel.path().join("yama/ptrace_scope"), scope).unwrap();
        ptrace(kernel.path())
    }

    #[test]
    fn a_kernel_without_yama_passes() {
        let kernel = tempfile::tempdir().unwrap();
        assert!(ptrace(kernel.path()).is_ok());
    }

    #[test]
    fn yama_passes_where_it_lets_the_server_read_its_vmms() {
        assert!(ptrace_with_scope("1\n").is_ok());
    }

    #[test]
    fn yama_is_a_warning_where_it_bars_the_server_from_its_vmms() {
        let error = ptrace_with_scope("2\n").unwrap_err();
        assert!(error.to_string().contains("keeps all of its RAM"));
    }
}
