//! systemd as the workload's first process. It runs as in a container, so the kernel, the disks and the network stay init's.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use dormouse_link::message::SYSTEMD;
use rustix::process::Pid;

const FSTAB: &str = "/run/systemd/fstab";
/// An image's own settings under /etc win over these.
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

/// Call it from inside the workload.
pub fn find() -> Option<&'static str> {
    SYSTEMD.into_iter().find(|path| Path::new(path).is_file())
}

/// For the stub. It returns only if it fails.
pub fn take_over(arguments: Vec<String>) -> io::Result<()> {
    fs::create_dir_all("/run/systemd/system")?;
    for unit in MASKED {
        let _ = std::os::unix::fs::symlink("/dev/null", format!("/run/systemd/system/{unit}")); // The image may have one.
    }
    // Every service would inherit the stub's, and none could then be ended for want of RAM.
    fs::write("/proc/self/oom_score_adj", "0")?;
    let mut command = Command::new(find().ok_or(io::ErrorKind::NotFound)?);
    command
        .args(arguments)
        .env_clear()
        .env("container", "dormouse")
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    if let Some(rest) = fs::read_to_string("/etc/fstab")
        .ok()
        .and_then(|table| without_disks(&table))
    {
        fs::write(FSTAB, rest)?;
        command.env("SYSTEMD_FSTAB", FSTAB);
    }
    Err(command.exec())
}

/// None if it names no disk. systemd would wait for one, and then go into rescue mode.
fn without_disks(fstab: &str) -> Option<String> {
    let is_disk = |line: &&str| {
        ["LABEL=", "UUID=", "PARTLABEL=", "PARTUUID=", "/dev/"]
            .iter()
            .any(|start| line.trim_start().starts_with(start))
    };
    let (disks, rest): (Vec<_>, Vec<_>) = fstab.lines().partition(is_disk);
    (!disks.is_empty()).then(|| rest.join("\n") + "\n")
}

#[expect(unsafe_code)]
pub fn power_off(pid: u32) {
    // SAFETY: it only sends a signal.
    unsafe { libc::kill(pid.cast_signed(), libc::SIGRTMIN() + 4) };
}

/// `journalctl` shows only the folder of the machine's id. Call it from inside the workload.
pub fn move_journal(from: &str, to: &str) {
    let folder = Path::new("/var/log/journal");
    let _ = fs::rename(folder.join(from), folder.join(to)); // It may be kept in RAM, or not at all.
}

/// journald reads the ids of the machine and the boot only as it starts. systemd starts it again, and keeps its sockets.
pub fn restart_journald(cgroup: &str) {
    let pids = fs::read_to_string(format!(
        "{cgroup}/system.slice/systemd-journald.service/cgroup.procs"
    ));
    for pid in pids
        .unwrap_or_default()
        .lines()
        .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
    {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
    }
}
