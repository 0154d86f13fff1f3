//! Checks whether this host can run sandboxes, and says what to do where it cannot. It changes nothing.

use std::path::Path;

use dormouse_api::home::Home;
use dormouse_image::tool;
use dormouse_vmm::Qemu;
use rustix::fs::Access;
use serde::Serialize;

use crate::config::Config;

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
    let config = Config::load(&home.config_file()).and_then(|config| config.gateway(&home.root).map(|_| config));
    let qemu = config.as_ref().map_or_else(|_| Qemu::PROGRAM.into(), |config| config.qemu(&home.root));
    let kvm = Qemu::open_kvm().map(|()| "/dev/kvm opens; the server tries a guest on it before relying on it".into());
    let kvm = kvm.map_err(|error| {
        let advice = if error.kind() == std::io::ErrorKind::PermissionDenied { "; join the `kvm` group" } else { "" };
        anyhow::anyhow!("{error}, so guests are emulated, which is slower and isolates less{advice}")
    });
    let mut checks = vec![
        check("config", Verdict::Error, config.map(|_| home.config_file().display().to_string())),
        check("qemu", Verdict::Error, Qemu::find(&qemu).map(|qemu| qemu.version().to_owned()).map_err(Into::into)),
        check("kvm", Verdict::Warning, kvm),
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
