//! A VMM's process, held by descriptor so that a reused pid is never mistaken for it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::os::unix::fs::OpenOptionsExt;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What a VMM takes of the host.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    /// Bytes that no other machine shares.
    pub own_ram: u64,
    /// Bytes of files that it has mapped, such as a template's RAM. The host can drop them.
    pub shared_ram: u64,
    pub threads: u64,
}

/// `None` once the process has ended.
pub fn usage_of(pid: u32) -> Option<Usage> {
    let read = |name| std::fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    let (stat, status) = (read("stat")?, read("status")?);
    // The user and system times are the 14th and 15th fields, and the name, which may hold anything, the 2nd.
    let ticks: u64 = stat
        .rsplit_once(") ")?
        .1
        .split(' ')
        .skip(11)
        .take(2)
        .flat_map(str::parse::<u64>)
        .sum();
    let field = |name| {
        status.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
    };
    Some(Usage {
        cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
        own_ram: (field("RssAnon:")? + field("VmSwap:").unwrap_or_default()) << 10,
        shared_ram: field("RssFile:")? << 10,
        threads: field("Threads:")?,
    })
}

pub struct Process {
    pub pid: u32,
    fd: AsyncFd<OwnedFd>,
}

impl Process {
    #[expect(unsafe_code)]
    pub fn open(pid: u32) -> io::Result<Self> {
        let fd = rustix::process::pidfd_open(
            Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::NotFound)?,
            PidfdFlags::empty(),
        )?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives, and the `AsyncFd` owns it.
        Ok(Self {
            pid,
            fd: unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?,
        })
    }

    /// The process with this number, if it still works in one of `folders`.
    pub fn find(pid: &str, folders: &[&Path]) -> Option<Self> {
        let process = Self::open(pid.trim().parse().ok()?).ok()?;
        let identity = |path: &Path| {
            std::fs::metadata(path)
                .ok()
                .map(|about| (about.dev(), about.ino()))
        };
        let cwd = identity(Path::new(&format!("/proc/{}/cwd", process.pid)))?;
        folders
            .iter()
            .any(|folder| identity(folder) == Some(cwd))
            .then_some(process)
    }

    pub fn usage(&self) -> Option<Usage> {
        usage_of(self.pid)
    }

    pub async fn ended(&self) {
        let _ = self.fd.readable().await;
        // This fails for an adopted process, which is someone else's to reap.
        let _ = rustix::process::waitid(
            WaitId::PidFd(self.fd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.fd, Signal::KILL); // It may have ended already.
    }
}

/// An open folder. Its paths stay good when it is moved, and are short enough for sockets however deep it lies.
pub struct Folder(fs_err::File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs_err::File::open(path).map(Self)
    }

    /// Refuses a symbolic link.
    pub fn open_exactly(path: &Path) -> io::Result<Self> {
        fs_err::File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY)
            .open(path)
            .map(Self)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }
}
