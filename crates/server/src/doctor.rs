//! Checks whether this host can run sandboxes, and says what to do where it cannot. It changes nothing.

use std::path::Path;

use dormouse_api::home::Home;
use dormouse_image::tool;
use dormouse_vmm::{Driver as _, Firecracker, Qemu, landlock_version, open_kvm};
use rustix::fs::Access;
use serde::Serialize;

use crate::config::{Config, Driver};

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
        Ok(detail) => Check { name, verdict: Verdict::Ok, detail },
        Err(error) => Check { name, verdict: otherwise, detail: format!("{error:#}") },
    }
}

pub fn doctor(home: &Home) -> Vec<Check> {
    let config = Config::load(&home.config_file())
        .and_then(|config| config.gateway.settings(&home.root).and(config.gateway.network()).map(|_| config));
    let default = Config::default();
    let settings = config.as_ref().unwrap_or(&default);
    let (qemu, firecracker) =
        (Qemu::find(&settings.qemu(&home.root)), Firecracker::find(&settings.firecracker(&home.root)));
    let (without_qemu, without_firecracker) = match settings.vmm.driver {
        Driver::Firecracker => (Verdict::Warning, Verdict::Error),
        _ => (Verdict::Error, Verdict::Warning),
    };
    let confinement = confinement(qemu.as_ref().ok().filter(|_| without_qemu == Verdict::Error));
    let firecracker = firecracker.map(|found| format!("{}; 1.16.0 and 1.16.1 are refused", found.version()));
    let kvm = open_kvm().map(|()| "/dev/kvm opens; the server tries a guest on it before relying on it".into());
    let kvm = kvm.map_err(|error| {
        let advice = if error.kind() == std::io::ErrorKind::PermissionDenied { "; join the `kvm` group" } else { "" };
        anyhow::anyhow!("{error}, so guests are emulated, which is slower and isolates less{advice}")
    });
    let mut checks = vec![
        check("config", Verdict::Error, config.map(|_| home.config_file().display().to_string())),
        check("qemu", without_qemu, qemu.map(|qemu| qemu.version().to_owned()).map_err(Into::into)),
        check("firecracker", without_firecracker, firecracker.map_err(Into::into)),
        check("kvm", Verdict::Warning, kvm),
        check("confinement", Verdict::Warning, confinement),
    ];
    for (program, _) in tool::PACKAGES {
        // Only `harness install` needs npm.
        let otherwise = if program == "npm" { Verdict::Warning } else { Verdict::Error };
        checks.push(check(program, otherwise, tool::find(program).map(|path| path.display().to_string())));
    }
    let keyring =
        fs_err::metadata("/usr/share/keyrings/debian-archive-keyring.gpg").map(|_| "Debian's is installed".into());
    let missing =
        |_| anyhow::anyhow!("Debian's packages cannot be verified; run `sudo apt-get install debian-archive-keyring`");
    checks.push(check("keyring", Verdict::Error, keyring.map_err(missing)));
    checks.extend([folder("home", &home.root), folder("cache", &home.cache)]);
    checks
}

fn confinement(qemu: Option<&Qemu>) -> anyhow::Result<String> {
    let why = qemu
        .map_or_else(|| landlock_version().is_none().then(|| "the kernel has no Landlock".into()), Qemu::unconfined);
    if let Some(why) = why {
        anyhow::bail!("VMMs are not confined to their own files, since {why}");
    }
    anyhow::ensure!(
        qemu.is_none_or(Qemu::protects_shared_ram),
        "QEMU before 8.2 opens a template's RAM for writing, so a guest that broke into it could reach others; \
         use a newer one, or Firecracker, for users who do not trust each other"
    );
    let version = landlock_version().unwrap_or_default();
    anyhow::ensure!(
        version >= 9,
        "Landlock {version} keeps each VMM to its own files, but only 9 keeps it from others' sockets"
    );
    Ok(format!("Landlock {version} keeps each VMM to its own files"))
}

fn folder(name: &'static str, path: &Path) -> Check {
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let free =
        rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK).and_then(|()| rustix::fs::statvfs(existing));
    let (verdict, detail) = match free.map(|disk| (disk.f_bavail * disk.f_frsize) >> 30) {
        Err(error) => (Verdict::Error, format!("cannot write in {}: {error}", existing.display())),
        Ok(gib) if gib < LOW_DISK_GIB => {
            (Verdict::Warning, format!("{} has under {LOW_DISK_GIB} GiB of disk free", path.display()))
        }
        Ok(gib) => (Verdict::Ok, format!("{}, {gib} GiB free", path.display())),
    };
    Check { name, verdict, detail }
}
