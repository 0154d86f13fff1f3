//! A VMM's process, held by descriptor so that a reused pid is never mistaken for it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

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
        Ok(Self { pid, fd: unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }? })
    }

    /// The process whose number is in `pid_file`, if it still works in `folder`.
    pub fn find(folder: &Path, pid_file: &str) -> Option<Self> {
        let process = Self::open(std::fs::read_to_string(folder.join(pid_file)).ok()?.trim().parse().ok()?).ok()?;
        let identity = |path: &Path| std::fs::metadata(path).ok().map(|about| (about.dev(), about.ino()));
        let cwd = identity(Path::new(&format!("/proc/{}/cwd", process.pid)))?;
        (Some(cwd) == identity(folder)).then_some(process)
    }

    pub async fn ended(&self) {
        let _ = self.fd.readable().await;
        // This fails for an adopted process, which is someone else's to reap.
        let _ = rustix::process::waitid(WaitId::PidFd(self.fd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }

    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.fd, Signal::KILL); // It may have ended already.
    }
}

/// A machine's folder, open. A socket's path may be 108 bytes at most, and this gives short ones in a folder of any depth.
pub struct Folder(fs_err::File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs_err::File::open(path).map(Self)
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}
