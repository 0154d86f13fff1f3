//! A VMM's process, held by descriptor so that a reused pid is never mistaken for it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What a VMM takes of the host.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    /// The bytes of RAM that no other machine shares.
    pub own_ram: u64,
    /// The bytes of files that the VMM has mapped, such as a template's RAM. The host can drop
    /// them.
    pub shared_ram: u64,
    pub threads: u64,
}

/// The usage of a process, or `None` once it has ended.
pub fn usage_of(pid: u32) -> Option<Usage> {
    let stat = read_proc(pid, "stat")?;
    let status = read_proc(pid, "status")?;

    let own_kib = field(&status, "RssAnon:")? + field(&status, "VmSwap:").unwrap_or_default();
    let shared_kib = field(&status, "RssFile:")?;
    Some(Usage {
        cpu: cpu_time(&stat)?,
        own_ram: own_kib << 10,
        shared_ram: shared_kib << 10,
        threads: field(&status, "Threads:")?,
    })
}

fn read_proc(pid: u32, name: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/{name}")).ok()
}

/// The number that follows `name` on some line of `text`.
fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

fn cpu_time(stat: &str) -> Option<Duration> {
    // The user and system times are the 14th and 15th fields, and the name, which may hold
    // anything, the 2nd.
    let (_, after_name) = stat.rsplit_once(") ")?;
    let times = after_name.split(' ').skip(11).take(2);
    let ticks: u64 = times.flat_map(str::parse::<u64>).sum();
    Some(Duration::from_millis(
        ticks * 1000 / rustix::param::clock_ticks_per_second(),
    ))
}

/// A file's device and inode, which are the same by whatever path it is reached.
fn file_id(path: &Path) -> Option<(u64, u64)> {
    let metadata = std::fs::metadata(path).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

pub struct Process {
    pub pid: u32,
    fd: AsyncFd<OwnedFd>,
}

impl Process {
    #[expect(unsafe_code)]
    pub fn open(pid: u32) -> io::Result<Self> {
        let number = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
        let fd = rustix::process::pidfd_open(number, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives, and the `AsyncFd`
        // owns it.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
        Ok(Self { pid, fd })
    }

    /// The process with this pid, if its working folder is still one of `folders`.
    pub fn find(pid: u32, folders: &[&Path]) -> Option<Self> {
        let process = Self::open(pid).ok()?;
        let cwd = file_id(Path::new(&format!("/proc/{pid}/cwd")))?;
        if !folders.iter().any(|folder| file_id(folder) == Some(cwd)) {
            return None;
        }
        Some(process)
    }

    pub fn usage(&self) -> Option<Usage> {
        usage_of(self.pid)
    }

    /// The bytes that the process has written to disks.
    pub fn bytes_written(&self) -> Option<u64> {
        field(&read_proc(self.pid, "io")?, "write_bytes:")
    }

    /// Waits for the process to end, and reaps it.
    pub async fn ended(&self) {
        let _ = self.fd.readable().await;
        // This fails for an adopted process, which is someone else's to reap.
        let _ = rustix::process::waitid(
            WaitId::PidFd(self.fd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    pub fn kill(&self) {
        // It may have ended already.
        let _ = rustix::process::pidfd_send_signal(&self.fd, Signal::KILL);
    }
}
