//! How mmdebstrap gets to act as root in a new template: in a user namespace, or else under
//! fakechroot.

use std::path::Path;
use std::process::Command;

use anyhow::bail;
use dormouse_image::{SUITE, keyring_options, tool};

const APPARMOR_SETTING: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Namespace,
    /// Slower, and only for a host that has the guests' own C library, since the new root's
    /// programs run with the host's.
    Fakechroot,
}

/// What decides how to do without a namespace.
struct Host {
    os_release: String,
    is_restricted_by_apparmor: bool,
    is_root: bool,
}

/// Finds the mode that works for this user. The error says how to make one work.
pub fn detect_mode(scratch: &Path) -> anyhow::Result<Mode> {
    let Err(refusal) = probe_namespace(scratch) else {
        return Ok(Mode::Namespace);
    };
    Host::inspect()
        .fallback_mode()
        .map_err(|advice| refusal.context(advice))
}

/// Tries what mmdebstrap will do in a namespace: mounting `/proc`, and becoming another user.
fn probe_namespace(scratch: &Path) -> anyhow::Result<()> {
    let mut command = unshare(scratch)?;
    command.args(["--mount-proc", "setpriv"]);
    command.args([
        "--reuid",
        "1000",
        "--regid",
        "1000",
        "--clear-groups",
        "true",
    ]);
    tool::run(&mut command)
}

impl Host {
    fn inspect() -> Self {
        let apparmor_setting = std::fs::read_to_string(APPARMOR_SETTING).unwrap_or_default();
        Self {
            os_release: std::fs::read_to_string("/etc/os-release").unwrap_or_default(),
            is_restricted_by_apparmor: apparmor_setting.trim() == "1",
            is_root: is_root(),
        }
    }

    /// The mode to use where no namespace can be made. The error is advice for the operator.
    fn fallback_mode(&self) -> anyhow::Result<Mode> {
        if self.os_release.contains(SUITE) {
            return Ok(Mode::Fakechroot);
        }
        if self.is_root {
            bail!(
                "templates are built in a mount namespace, and root cannot make one here; it needs \
                 CAP_SYS_ADMIN"
            );
        }
        if self.is_restricted_by_apparmor {
            bail!(
                "templates are built in a user namespace, which AppArmor restricts on this host; \
                 as root, run `apparmor-profile install {}`, and start the server again; \
                 docs/getting-started/install.md says where that script is",
                std::env::current_exe()?.display()
            );
        }
        bail!(
            "templates are built in a user namespace, and this user cannot make one; it needs the \
             package `uidmap`, a range in /etc/subuid and /etc/subgid, and a kernel that allows \
             them"
        )
    }
}

/// The start of a command that runs in new namespaces.
///
/// A user's namespace is made here rather than by mmdebstrap, whose root could not enter a private
/// cache folder.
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

/// The start of a command that runs mmdebstrap in the mode that works here.
pub fn mmdebstrap(scratch: &Path) -> anyhow::Result<Command> {
    tool::find("mmdebstrap")?;
    let mut command = match detect_mode(scratch)? {
        Mode::Namespace => in_namespace(scratch)?,
        Mode::Fakechroot => under_fakechroot(scratch)?,
    };
    command.args(keyring_options());
    Ok(command)
}

fn in_namespace(scratch: &Path) -> anyhow::Result<Command> {
    let mode = if is_root() {
        "--mode=root"
    } else {
        "--mode=unshare"
    };
    let mut command = unshare(scratch)?;
    command.args(["mmdebstrap", mode]);
    Ok(command)
}

fn under_fakechroot(scratch: &Path) -> anyhow::Result<Command> {
    tool::find("fakechroot")?;
    tool::find("fakeroot")?;
    let mut command = tool::command("mmdebstrap", scratch)?;
    command.arg("--mode=fakechroot");
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user_on(release: &str) -> Host {
        Host {
            os_release: format!("VERSION_CODENAME={release}\n"),
            is_restricted_by_apparmor: false,
            is_root: false,
        }
    }

    fn advice(host: &Host) -> String {
        host.fallback_mode().unwrap_err().to_string()
    }

    #[test]
    fn fakechroot_serves_the_guests_own_release() {
        assert_eq!(
            user_on("bookworm").fallback_mode().unwrap(),
            Mode::Fakechroot
        );
    }

    #[test]
    fn a_user_on_another_release_is_told_of_subordinate_ids() {
        assert!(advice(&user_on("noble")).contains("/etc/subuid"));
    }

    #[test]
    fn a_user_under_apparmor_is_told_to_install_the_profile() {
        let host = Host {
            is_restricted_by_apparmor: true,
            ..user_on("noble")
        };
        assert!(advice(&host).contains("apparmor-profile install /"));
    }

    #[test]
    fn root_is_told_which_capability_it_lacks() {
        let host = Host {
            is_restricted_by_apparmor: true,
            is_root: true,
            ..user_on("noble")
        };
        assert!(advice(&host).contains("CAP_SYS_ADMIN"));
    }
}
