//! How mmdebstrap gets to act as root in a new template: in a user namespace, or else under fakechroot.

use std::path::Path;
use std::process::Command;

use anyhow::bail;
use dormouse_image::{SUITE, keyring_options, tool};

const APPARMOR_SETTING: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Namespace,
    /// Slower, and only for a host with the guests' own C library, since the new root's programs run with the host's.
    Fakechroot,
}

/// The way that this user has. The error says how to get one.
pub fn way(scratch: &Path) -> anyhow::Result<Way> {
    let probe = [
        "--mount-proc",
        "setpriv",
        "--reuid",
        "1000",
        "--regid",
        "1000",
        "--clear-groups",
        "true",
    ];
    let Err(refusal) = unshare(scratch).and_then(|mut command| tool::run(command.args(probe)))
    else {
        return Ok(Way::Namespace);
    };
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let way = without_namespace(&read("/etc/os-release"), &read(APPARMOR_SETTING), is_root());
    way.map_err(|advice| refusal.context(advice))
}

fn without_namespace(
    os_release: &str,
    apparmor_setting: &str,
    is_root: bool,
) -> anyhow::Result<Way> {
    if os_release.contains(SUITE) {
        return Ok(Way::Fakechroot);
    }
    if is_root {
        bail!(
            "templates are built in a mount namespace, and root cannot make one here; it needs CAP_SYS_ADMIN"
        )
    }
    if apparmor_setting.trim() == "1" {
        bail!(
            "templates are built in a user namespace, which AppArmor restricts on this host; as root, run \
             `apparmor-profile install {}`, and start the server again; docs/getting-started/install.md says where that script is",
            std::env::current_exe()?.display()
        );
    }
    bail!(
        "templates are built in a user namespace, and this user cannot make one; it needs the package `uidmap`, a \
         range in /etc/subuid and /etc/subgid, and a kernel that allows them"
    )
}

/// A user's namespace is made here rather than by mmdebstrap, whose root could not enter a private cache folder.
fn unshare(scratch: &Path) -> anyhow::Result<Command> {
    let mut command = tool::command("unshare", scratch)?;
    if !is_root() {
        command.args(["--map-auto", "--map-root-user"]);
    }
    command.args(["--mount", "--pid", "--fork", "--kill-child"]);
    Ok(command)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn mmdebstrap(scratch: &Path) -> anyhow::Result<Command> {
    tool::find("mmdebstrap")?;
    let mut command;
    match way(scratch)? {
        Way::Namespace => {
            command = unshare(scratch)?;
            command.args([
                "mmdebstrap",
                if is_root() {
                    "--mode=root"
                } else {
                    "--mode=unshare"
                },
            ]);
        }
        Way::Fakechroot => {
            tool::find("fakechroot")?;
            tool::find("fakeroot")?;
            command = tool::command("mmdebstrap", scratch)?;
            command.arg("--mode=fakechroot");
        }
    }
    command.args(keyring_options());
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fakechroot_serves_only_the_guests_own_release_and_other_hosts_are_told_what_to_do() {
        assert_eq!(
            without_namespace("VERSION_CODENAME=bookworm\n", "", false).unwrap(),
            Way::Fakechroot
        );
        let advice = |setting, is_root| {
            without_namespace("VERSION_CODENAME=noble\n", setting, is_root)
                .unwrap_err()
                .to_string()
        };
        assert!(advice("1\n", false).contains("apparmor-profile install /"));
        assert!(advice("0\n", false).contains("/etc/subuid"));
        assert!(advice("1\n", true).contains("CAP_SYS_ADMIN"));
    }
}
