//! systemd as the workload's first process. It runs as in a container, so the kernel, the disks and
//! the network stay init's.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use dormouse_link::message::SYSTEMD;
use rustix::process::{Pid, Signal};

const FSTAB: &str = "/run/systemd/fstab";
/// The units that never start. An image's own settings under /etc win over these.
const MASKED: [&str; 16] = [
    // They would undo init's routes or its name server, or wait for a network card.
    "systemd-networkd.service",
    "systemd-networkd.socket",
    "systemd-networkd-wait-online.service",
    "systemd-resolved.service",
    "NetworkManager.service",
    "NetworkManager-wait-online.service",
    "networking.service",
    "dhcpcd.service",
    // A cloud image's fstab names a disk that is not there, and nobody can type at the console.
    "systemd-remount-fs.service",
    "systemd-growfs-root.service",
    "console-getty.service",
    "getty-static.service",
    // The clock jumps at every create and wake, and these would then go out unasked.
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "motd-news.timer",
    "ua-timer.timer",
];

/// The path of systemd, if the image has it. Call it from inside the workload.
pub fn find() -> Option<&'static str> {
    SYSTEMD.into_iter().find(|path| Path::new(path).is_file())
}

/// Replaces the stub with systemd.
pub fn take_over(arguments: Vec<String>) -> io::Result<Infallible> {
    fs::create_dir_all("/run/systemd/system")?;
    for unit in MASKED {
        // The image may have such a link already.
        let _ = std::os::unix::fs::symlink("/dev/null", format!("/run/systemd/system/{unit}"));
    }
    // Every service would inherit the stub's score, and none could then be ended for want of RAM.
    fs::write("/proc/self/oom_score_adj", "0")?;

    let mut command = Command::new(find().ok_or(io::ErrorKind::NotFound)?);
    command
        .args(arguments)
        .env_clear()
        .env("container", "dormouse")
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    if let Ok(fstab) = fs::read_to_string("/etc/fstab")
        && let Some(rest) = without_disks(&fstab)
    {
        fs::write(FSTAB, rest)?;
        command.env("SYSTEMD_FSTAB", FSTAB);
    }
    Err(command.exec())
}

/// The lines of `fstab` that name no disk, or `None` if that is all of them. systemd would wait for
/// a disk, and then go into rescue mode.
fn without_disks(fstab: &str) -> Option<String> {
    let (disks, rest): (Vec<_>, Vec<_>) = fstab.lines().partition(|line| names_a_disk(line));
    if disks.is_empty() {
        return None;
    }
    Some(rest.join("\n") + "\n")
}

fn names_a_disk(line: &str) -> bool {
    const PREFIXES: [&str; 5] = ["LABEL=", "UUID=", "PARTLABEL=", "PARTUUID=", "/dev/"];
    let source = line.trim_start();
    PREFIXES.iter().any(|prefix| source.starts_with(prefix))
}

/// Asks the systemd that has this pid to stop its units and exit.
#[expect(unsafe_code)]
pub fn power_off(pid: u32) {
    // SAFETY: it only sends a signal.
    unsafe { libc::kill(pid.cast_signed(), libc::SIGRTMIN() + 4) };
}

/// Moves the journal from one machine id to another, since `journalctl` shows only the folder of
/// the machine's id. Call it from inside the workload.
pub fn move_journal(from: &str, to: &str) {
    let folder = Path::new("/var/log/journal");
    let _ = fs::rename(folder.join(from), folder.join(to)); // It may be kept in RAM, or not at all.
}

/// Ends journald, which reads the ids of the machine and the boot only as it starts. systemd starts
/// it again, and keeps its sockets.
pub fn restart_journald(cgroup: &str) {
    let procs = format!("{cgroup}/system.slice/systemd-journald.service/cgroup.procs");
    for line in fs::read_to_string(procs).unwrap_or_default().lines() {
        if let Some(pid) = line.parse().ok().and_then(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, Signal::TERM);
        }
    }
}
