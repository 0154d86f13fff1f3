//! Checks whether this host can run sandboxes, and says what to do where it cannot. It changes nothing.

use std::path::Path;

use dormouse_api::home::Home;
use dormouse_image::tool;
use dormouse_templates::bootstrap::{self, Way};
use dormouse_vmm::{Container, Driver as _, Firecracker, Qemu, landlock_version};
use rustix::fs::Access;
use serde::Serialize;

use crate::config::{Config, Driver};
use crate::machines::NoKvm;

const LOW_DISK_GIB: u64 = 5;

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

fn check(name: &'static str, otherwise: Verdict, found: anyhow::Result<String>) -> Check {
    match found {
        Ok(detail) => Check {
            name,
            verdict: Verdict::Ok,
            detail,
        },
        Err(error) => Check {
            name,
            verdict: otherwise,
            detail: format!("{error:#}"),
        },
    }
}

pub fn doctor(home: &Home) -> Vec<Check> {
    let config = Config::check(home);
    let default = Config::default();
    let settings = config.as_ref().unwrap_or(&default);
    let (qemu, firecracker) = (
        Qemu::find(&settings.qemu(&home.root)),
        Firecracker::find(&settings.firecracker(&home.root)),
    );
    let (without_qemu, without_firecracker) = match settings.vmm.driver {
        Driver::Firecracker => (Verdict::Warning, Verdict::Error),
        Driver::Container => (Verdict::Warning, Verdict::Warning),
        _ => (Verdict::Error, Verdict::Warning),
    };
    let confinement = confinement(
        qemu.as_ref()
            .ok()
            .filter(|_| without_qemu == Verdict::Error),
    );
    let firecracker = match firecracker {
        Err(dormouse_vmm::Error::FirecrackerMissing(_))
            if settings.firecracker_release(&home.root).is_some() =>
        {
            Ok("it is not here yet; on a host with KVM the server fetches it as it starts".into())
        }
        found => found.map(|found| found.version().to_owned()),
    };
    let kvm = match NoKvm::of_host() {
        None => Ok("/dev/kvm opens; the server tries a guest on it before relying on it".into()),
        Some(NoKvm { why, advice }) => Err(anyhow::anyhow!(
            "{why}, so guests are emulated, which is slower and isolates less; {advice}"
        )),
    };
    let containers =
        Container::find(&settings.runc(&home.root)).map(|found| found.version().to_owned());
    let without_containers = if settings.vmm.driver == Driver::Container {
        Verdict::Error
    } else {
        Verdict::Warning
    };
    let mut checks = vec![
        check(
            "config",
            Verdict::Error,
            config.map(|_| home.config_file().display().to_string()),
        ),
        check(
            "qemu",
            without_qemu,
            qemu.map(|qemu| qemu.version().to_owned())
                .map_err(Into::into),
        ),
        check(
            "firecracker",
            without_firecracker,
            firecracker.map_err(Into::into),
        ),
        check("kvm", Verdict::Warning, kvm),
        check("confinement", Verdict::Warning, confinement),
        check(
            "containers",
            without_containers,
            containers.map_err(Into::into),
        ),
        check("namespaces", Verdict::Error, namespaces()),
        check(
            "ptrace",
            Verdict::Warning,
            ptrace(Path::new("/proc/sys/kernel")),
        ),
    ];
    for (program, _) in tool::PACKAGES {
        // Only harnesses and the code interpreter need these.
        let otherwise = if ["npm", "pip3"].contains(&program) {
            Verdict::Warning
        } else {
            Verdict::Error
        };
        checks.push(check(
            program,
            otherwise,
            tool::find(program).map(|path| path.display().to_string()),
        ));
    }
    checks.push(check("git", Verdict::Warning, git()));
    let keyring = fs_err::metadata(dormouse_image::KEYRING).map(|_| "Debian's is installed".into());
    let missing = |_| {
        anyhow::anyhow!(
            "Debian's packages cannot be verified; run `sudo apt-get install debian-archive-keyring`"
        )
    };
    checks.push(check("keyring", Verdict::Error, keyring.map_err(missing)));
    checks.extend([folder("home", &home.root), folder("cache", &home.cache)]);
    checks
}

fn confinement(qemu: Option<&Qemu>) -> anyhow::Result<String> {
    let why = qemu.map_or_else(
        || {
            landlock_version()
                .is_none()
                .then(|| "the kernel has no Landlock".into())
        },
        Qemu::unconfined,
    );
    if let Some(why) = why {
        anyhow::bail!("VMMs are not confined to their own files, since {why}");
    }
    let version = landlock_version().unwrap_or_default();
    Ok(format!(
        "Landlock {version} keeps each VMM to its own files"
    ))
}

/// Merging without a checkout came with version 2.38.
fn git() -> anyhow::Result<String> {
    let said = std::process::Command::new("git")
        .arg("version")
        .output()
        .map(|ran| ran.stdout)
        .unwrap_or_default();
    let version = String::from_utf8_lossy(&said)
        .split_whitespace()
        .nth(2)
        .unwrap_or_default()
        .to_owned();
    let numbers: Vec<u32> = version
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect();
    anyhow::ensure!(
        numbers >= vec![2, 38],
        "memory needs git 2.38 or newer; run `sudo apt-get install git`"
    );
    Ok(version)
}

fn sysctl(kernel: &Path, name: &str) -> Option<u32> {
    std::fs::read_to_string(kernel.join(name))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Only building a template has a use for one.
fn namespaces() -> anyhow::Result<String> {
    Ok(match bootstrap::way(Path::new("/"))? {
        Way::Namespace => "templates are built in a namespace".into(),
        Way::Fakechroot => {
            "this user has no user namespace, so templates are built under fakechroot, which is slower".into()
        }
    })
}

/// The server reads a VMM's memory in order to save only what has changed.
fn ptrace(kernel: &Path) -> anyhow::Result<String> {
    match sysctl(kernel, "yama/ptrace_scope") {
        None | Some(0 | 1) => Ok("the server can read the memory of its VMMs".into()),
        Some(scope) => anyhow::bail!(
            "kernel.yama.ptrace_scope is {scope}, so each sleeping sandbox keeps all of its RAM and shares none, which is \
             slower and loses nothing; 1 avoids that"
        ),
    }
}

fn folder(name: &'static str, path: &Path) -> Check {
    let existing = path
        .ancestors()
        .find(|folder| folder.exists())
        .unwrap_or(path);
    let free = rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK)
        .and_then(|()| rustix::fs::statvfs(existing));
    let (verdict, detail) = match free.map(|disk| (disk.f_bavail * disk.f_frsize) >> 30) {
        Err(error) => (
            Verdict::Error,
            format!("cannot write in {}: {error}", existing.display()),
        ),
        Ok(gib) if gib < LOW_DISK_GIB => (
            Verdict::Warning,
            format!(
                "{} has under {LOW_DISK_GIB} GiB of disk free",
                path.display()
            ),
        ),
        Ok(gib) => (Verdict::Ok, format!("{}, {gib} GiB free", path.display())),
    };
    Check {
        name,
        verdict,
        detail,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yama_is_a_warning_only_where_it_bars_the_server_from_its_vmms() {
        let kernel = tempfile::tempdir().unwrap();
        let kernel = kernel.path();
        assert!(ptrace(kernel).is_ok());
        std::fs::create_dir(kernel.join("yama")).unwrap();
        std::fs::write(kernel.join("yama/ptrace_scope"), "1\n").unwrap();
        assert!(ptrace(kernel).is_ok());
        std::fs::write(kernel.join("yama/ptrace_scope"), "2\n").unwrap();
        assert!(
            ptrace(kernel)
                .unwrap_err()
                .to_string()
                .contains("keeps all of its RAM")
        );
    }
}
