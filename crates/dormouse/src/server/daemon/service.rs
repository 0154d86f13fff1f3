//! The package's systemd service. `up` keeps its flags in a drop-in, so that they outlast a reboot.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_server::Driver;
use fs_err as fs;
use rustix::process::geteuid;

use crate::arguments::ServerOptions;

const UNIT: &str = "dormouse.service";
const DROP_IN: &str = "/etc/systemd/system/dormouse.service.d/up.conf";
const USER: &str = "dormouse";
const AS_ROOT: &str = "User=root\nGroup=root\n";
/// What systemd gives a service.
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SERVE: &str = "ExecStart=/usr/bin/dormouse serve";

/// `flags` are laid over those of the `earlier` drop-in.
fn drop_in(earlier: &str, flags: &[String], configured: Driver) -> String {
    let name = |flag: &str| flag.split('=').next().map(str::to_owned);
    let kept = earlier
        .lines()
        .filter_map(|line| line.strip_prefix(SERVE))
        .flat_map(str::split_whitespace);
    let kept = kept
        .filter(|old| !flags.iter().any(|new| name(new) == name(old)))
        .map(str::to_owned);
    let mut all: Vec<_> = kept
        .chain(flags.iter().map(|flag| flag.replace('%', "%%")))
        .collect();
    all.sort();
    let driver = all
        .iter()
        .find_map(|flag| flag.strip_prefix("--driver=")?.parse().ok())
        .unwrap_or(configured);
    let user = if driver == Driver::Container {
        AS_ROOT
    } else {
        ""
    };
    let flags: String = all.iter().map(|flag| format!(" {flag}")).collect();
    format!(
        "# `dormouse up` writes this file. Delete it to forget its flags.\n[Service]\nExecStart=\n{SERVE}{flags}\n{user}"
    )
}

fn run(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let ran = Command::new(program)
        .args(arguments)
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
}

/// Starts it now and at each boot, or restarts it if its flags change. Returns its URL.
pub fn start(home: &Home, options: &ServerOptions) -> anyhow::Result<String> {
    ensure!(
        geteuid().is_root(),
        "this is the home of the package's service; start that with `sudo dormouse up`"
    );
    let earlier = fs::read_to_string(DROP_IN).unwrap_or_default();
    let wanted = drop_in(
        &earlier,
        &options.flags(),
        dormouse_server::configured_driver(home)?,
    );
    if wanted != earlier {
        fs::create_dir_all(Path::new(DROP_IN).parent().unwrap_or(Path::new("/")))?;
        fs::write(DROP_IN, &wanted)?;
        run("systemctl", &["daemon-reload"])?;
    }
    run("systemctl", &["enable", UNIT])?;
    let _ = run("systemctl", &["reset-failed", UNIT]); // It may never have been loaded.
    let since = format!("--since=@{}", jiff::Timestamp::now().as_second());
    if let Err(error) = run(
        "systemctl",
        &[
            if wanted == earlier {
                "start"
            } else {
                "restart"
            },
            UNIT,
        ],
    ) {
        let log = run("journalctl", &["--unit", UNIT, "--output=cat", &since]).unwrap_or_default();
        match log
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix("error: "))
        {
            Some(why) => bail!("{why}"),
            None => return Err(error),
        }
    }
    Ok(home
        .address()?
        .with_context(|| format!("the service has ended; `journalctl -u {UNIT}` says why"))?
        .url)
}

/// A server that another user ran there would leave files that the service cannot open.
pub fn check_user(home: &Home) -> anyhow::Result<()> {
    let is_anothers =
        || fs::metadata(&home.root).is_ok_and(|about| about.uid() != geteuid().as_raw());
    ensure!(
        !(home.is_the_services() && is_anothers()),
        "this is the service's home; use `sudo dormouse up`, or set DORMOUSE_HOME"
    );
    Ok(())
}

/// Runs this command again as the service's user, if root has asked about the service's home. Root may do much that
/// the service may not, such as opening `/dev/kvm`. It returns only if that is not called for, or has failed.
pub fn become_its_user(home: &Home) -> anyhow::Result<()> {
    if !(home.is_the_services() && geteuid().is_root()) {
        return Ok(());
    }
    // A configuration that cannot be read is for the command to report.
    let driver = dormouse_server::configured_driver(home).unwrap_or_default();
    let next_start = drop_in(
        &fs::read_to_string(DROP_IN).unwrap_or_default(),
        &[],
        driver,
    );
    if next_start.contains(AS_ROOT) {
        return Ok(());
    }
    crate::output::note(format_args!("checking as `{USER}`, who runs the service"));
    let mut command = Command::new("setpriv");
    command.args([
        "--reuid",
        USER,
        "--regid",
        USER,
        "--init-groups",
        "--reset-env",
        "env",
    ]);
    for (name, folder) in [
        ("DORMOUSE_HOME", &home.root),
        ("DORMOUSE_CACHE", &home.cache),
    ] {
        command.arg(format!("{name}={}", folder.display()));
    }
    command
        .arg(format!("PATH={SERVICE_PATH}"))
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1));
    Err(command.current_dir("/").exec()).context("cannot run `setpriv`")
}

/// For a unit of `Type=notify`, as sd_notify(3) describes.
pub fn report_ready() {
    let Ok(name) = std::env::var("NOTIFY_SOCKET") else {
        return;
    };
    let address = name.strip_prefix('@').map_or_else(
        || SocketAddr::from_pathname(&name),
        SocketAddr::from_abstract_name,
    );
    // If this fails, the manager says that the start has timed out.
    let _ = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_kept_from_one_up_to_the_next_and_only_containers_get_root() {
        let up = |earlier: &str, flag: &str| drop_in(earlier, &[flag.into()], Driver::Auto);
        let second = up(&up("", "--domain=a.test"), "--driver=container");
        assert!(
            second.ends_with("serve --domain=a.test --driver=container\nUser=root\nGroup=root\n"),
            "{second}"
        );
        assert_eq!(up(&second, "--domain=a.test"), second);
        assert!(up(&second, "--driver=qemu").ends_with("serve --domain=a.test --driver=qemu\n"));
        assert!(drop_in("", &[], Driver::Container).contains("User=root"));
    }
}
