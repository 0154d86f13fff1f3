//! Controls the package's systemd service.
//!
//! `up` keeps its flags in a drop-in file of the unit, so that they outlast a reboot.

use std::io;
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

use super::options::ServerOptions;
use crate::output::note;

const UNIT: &str = "dormouse.service";
const DROP_IN_FILE: &str = "/etc/systemd/system/dormouse.service.d/up.conf";
const SERVICE_USER: &str = "dormouse";
/// The `PATH` that systemd gives a service.
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const EXEC_START: &str = "ExecStart=/usr/bin/dormouse serve";
const RUN_AS_ROOT: &str = "User=root\nGroup=root\n";

/// Starts the service now and at each boot, or restarts it if its flags change. Returns its URL.
pub fn start(home: &Home, options: &ServerOptions) -> anyhow::Result<String> {
    ensure!(
        geteuid().is_root(),
        "this is the home of the package's service; start that with `sudo dormouse up`"
    );
    let old_drop_in = read_drop_in();
    let configured_driver = dormouse_server::configured_driver(home)?;
    let new_drop_in = render_drop_in(&old_drop_in, &options.to_flags(), configured_driver);
    let has_changed = new_drop_in != old_drop_in;
    if has_changed {
        write_drop_in(&new_drop_in)?;
        run("systemctl", &["daemon-reload"])?;
    }

    run("systemctl", &["enable", UNIT])?;
    // This fails if the unit has never been loaded.
    let _ = run("systemctl", &["reset-failed", UNIT]);

    let started_at = jiff::Timestamp::now();
    let verb = if has_changed { "restart" } else { "start" };
    if let Err(error) = run("systemctl", &[verb, UNIT]) {
        match last_logged_error(started_at) {
            Some(reason) => bail!("{reason}"),
            None => return Err(error),
        }
    }

    let Some(address) = home.address()? else {
        bail!("the service has ended; `journalctl -u {UNIT}` says why");
    };
    Ok(address.url)
}

/// The last error that the service has printed since a given time.
fn last_logged_error(since: jiff::Timestamp) -> Option<String> {
    let since = format!("--since=@{}", since.as_second());
    let log = run("journalctl", &["--unit", UNIT, "--output=cat", &since]).ok()?;
    let mut newest_first = log.lines().rev();
    let reason = newest_first.find_map(|line| line.strip_prefix("error: "))?;
    Some(reason.to_owned())
}

/// Runs a program, and returns its stdout. If the program fails, its stderr is the error.
fn run(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn read_drop_in() -> String {
    fs::read_to_string(DROP_IN_FILE).unwrap_or_default()
}

fn write_drop_in(text: &str) -> io::Result<()> {
    if let Some(folder) = Path::new(DROP_IN_FILE).parent() {
        fs::create_dir_all(folder)?;
    }
    fs::write(DROP_IN_FILE, text)
}

/// The text of a drop-in that has the flags of the old one, with `new_flags` laid over them.
fn render_drop_in(old_drop_in: &str, new_flags: &[String], configured_driver: Driver) -> String {
    let flags = merge_flags(old_drop_in, new_flags);
    let driver = flags
        .iter()
        .find_map(|flag| flag.strip_prefix("--driver=")?.parse().ok())
        .unwrap_or(configured_driver);

    let mut text = String::from("# `dormouse up` writes this file. Delete it to forget its flags.");
    // The empty setting clears the unit's own command.
    text.push_str("\n[Service]\nExecStart=\n");
    text.push_str(EXEC_START);
    for flag in &flags {
        text.push(' ');
        text.push_str(flag);
    }
    text.push('\n');
    if driver == Driver::Container {
        text.push_str(RUN_AS_ROOT);
    }
    text
}

/// The new flags and those old ones that they do not replace, sorted, and escaped for systemd.
fn merge_flags(old_drop_in: &str, new_flags: &[String]) -> Vec<String> {
    let old_flags = old_drop_in
        .lines()
        .filter_map(|line| line.strip_prefix(EXEC_START))
        .flat_map(str::split_whitespace);

    let mut flags = Vec::new();
    for old in old_flags {
        let is_replaced = new_flags.iter().any(|new| flag_name(new) == flag_name(old));
        if !is_replaced {
            flags.push(old.to_owned());
        }
    }
    for new in new_flags {
        flags.push(new.replace('%', "%%"));
    }
    flags.sort();
    flags
}

fn flag_name(flag: &str) -> &str {
    flag.split_once('=').map_or(flag, |(name, _value)| name)
}

/// Refuses to run a server in the service's home as another user than that home's owner. Such a
/// server would leave files that the service cannot open.
pub fn check_user(home: &Home) -> anyhow::Result<()> {
    if !home.is_service_home() {
        return Ok(());
    }
    let our_uid = geteuid().as_raw();
    let has_other_owner = fs::metadata(&home.root).is_ok_and(|folder| folder.uid() != our_uid);
    ensure!(
        !has_other_owner,
        "this is the service's home; use `sudo dormouse up`, or set DORMOUSE_HOME"
    );
    Ok(())
}

/// Runs this command again as the service's user, if root has asked about the service's home.
/// Root may do much that the service may not, such as opening `/dev/kvm`.
///
/// This function returns only if no change of user is needed, or if the change has failed.
pub fn rerun_as_service_user(home: &Home) -> anyhow::Result<()> {
    if !home.is_service_home() || !geteuid().is_root() {
        return Ok(());
    }
    // A configuration that cannot be read is for the command itself to report.
    let driver = dormouse_server::configured_driver(home).unwrap_or_default();
    let next_drop_in = render_drop_in(&read_drop_in(), &[], driver);
    if next_drop_in.contains(RUN_AS_ROOT) {
        return Ok(());
    }

    note(format_args!(
        "checking as `{SERVICE_USER}`, who runs the service"
    ));
    let error = Command::new("setpriv")
        .args(["--reuid", SERVICE_USER, "--regid", SERVICE_USER])
        .args(["--init-groups", "--reset-env", "env"])
        .arg(format!("DORMOUSE_HOME={}", home.root.display()))
        .arg(format!("DORMOUSE_CACHE={}", home.cache.display()))
        .arg(format!("PATH={SERVICE_PATH}"))
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .current_dir("/")
        .exec();
    Err(error).context("cannot run `setpriv`")
}

/// Tells systemd that the server is ready, as sd_notify(3) describes for a unit of `Type=notify`.
pub fn notify_ready() {
    if let Ok(socket_name) = std::env::var("NOTIFY_SOCKET") {
        // If this fails, systemd reports that the start has timed out.
        let _ = send_ready(&socket_name);
    }
}

fn send_ready(socket_name: &str) -> io::Result<()> {
    let address = match socket_name.strip_prefix('@') {
        Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name)?,
        None => SocketAddr::from_pathname(socket_name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drop-in after one `up` with each of these flags in turn.
    fn after_ups(flags: &[&str]) -> String {
        let mut drop_in = String::new();
        for flag in flags {
            drop_in = render_drop_in(&drop_in, &[flag.to_string()], Driver::Auto);
        }
        drop_in
    }

    #[test]
    fn flags_are_kept_from_one_up_to_the_next() {
        let drop_in = after_ups(&["--domain=a.test", "--driver=container"]);
        let ending = "serve --domain=a.test --driver=container\nUser=root\nGroup=root\n";
        assert!(drop_in.ends_with(ending), "{drop_in}");
    }

    #[test]
    fn repeating_a_flag_changes_nothing() {
        assert_eq!(
            after_ups(&["--domain=a.test", "--driver=container", "--domain=a.test"]),
            after_ups(&["--domain=a.test", "--driver=container"])
        );
    }

    #[test]
    fn leaving_the_container_driver_gives_root_up() {
        let drop_in = after_ups(&["--domain=a.test", "--driver=container", "--driver=qemu"]);
        let ending = "serve --domain=a.test --driver=qemu\n";
        assert!(drop_in.ends_with(ending), "{drop_in}");
    }

    #[test]
    fn a_container_driver_in_the_configuration_gets_root() {
        assert!(render_drop_in("", &[], Driver::Container).contains("User=root"));
    }
}
