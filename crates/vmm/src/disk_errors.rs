//! Learns of failed disk requests from the log of Firecracker, or of a container's disk server.
//!
//! A write that fails for want of room is retried beneath the guest's file system, so the machine
//! is only stalled. Any other failure ends the machine, which leaves its disk as a power cut would.
//! That includes a failed flush, whatever its cause: the host's kernel has then dropped data that
//! the guest believes to be written.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::process::Process;

/// A stall is over when no write has failed for this long. Writes are retried four times a second.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LINE: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
enum Failure {
    NoRoom,
    Fatal,
}

pub struct DiskErrors {
    process: Arc<Process>,
    stalled: watch::Sender<bool>,
    stalled_until: Instant,
    /// The part of a line that has arrived so far.
    line: Vec<u8>,
    /// Whether a disk server writes the log. The machine then has no disk once the log has closed.
    is_disk_servers_log: bool,
}

impl DiskErrors {
    /// Watches the log of the machine that is this process. The receiver is true while the machine
    /// waits for room.
    pub fn new(process: Arc<Process>) -> (Self, watch::Receiver<bool>) {
        let (stalled, receiver) = watch::channel(false);
        let errors = Self {
            process,
            stalled,
            stalled_until: Instant::now(),
            line: Vec::new(),
            is_disk_servers_log: false,
        };
        (errors, receiver)
    }

    /// Marks the log as that of a container's disk server, and not of the machine's own process.
    pub fn of_disk_server(self) -> Self {
        Self {
            is_disk_servers_log: true,
            ..self
        }
    }

    /// Takes the next bytes of the log.
    pub fn scan(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte == b'\n' {
                let line = std::mem::take(&mut self.line);
                self.scan_line(&String::from_utf8_lossy(&line));
            } else if self.line.len() < MAX_LINE {
                self.line.push(byte);
            }
        }
    }

    fn scan_line(&mut self, line: &str) {
        match failure_in(line) {
            Some(Failure::NoRoom) => {
                self.stalled_until = Instant::now() + STALL_TIMEOUT;
                set_stalled(&self.stalled, true);
            }
            Some(Failure::Fatal) => {
                let pid = self.process.pid;
                tracing::warn!(
                    pid,
                    error = line,
                    "a disk request failed; killing the machine"
                );
                self.process.kill();
            }
            None => {}
        }
    }

    /// Ends the stall once no write has failed for a while. It never returns if there is no stall.
    pub async fn end_stall(&mut self) {
        if !*self.stalled.borrow() {
            return std::future::pending().await;
        }
        sleep_until(self.stalled_until).await;
        self.stalled.send_replace(false);
    }

    /// Ends any stall, and kills a container whose disk server has gone.
    pub fn log_closed(self) {
        self.stalled.send_replace(false);
        if self.is_disk_servers_log {
            self.process.kill();
        }
    }
}

/// Says whether a machine waits for room, and wakes the receivers only if that has changed.
pub fn set_stalled(sender: &watch::Sender<bool>, is_stalled: bool) {
    sender.send_if_modified(|stalled| {
        let has_changed = *stalled != is_stalled;
        *stalled = is_stalled;
        has_changed
    });
}

fn failure_in(line: &str) -> Option<Failure> {
    let (_, failure) = line.split_once("Failed to execute ")?;
    let (request, error) = failure.split_once(" block request: ")?;
    // An error with no code is the guest's own, such as a request past the end of the disk.
    let (_, code) = error.split_once("Os { code: ")?;
    let (code, _) = code.split_once(',')?;
    let is_out_of_room = matches!(code.parse(), Ok(libc::ENOSPC | libc::EDQUOT));
    let is_write = request.starts_with("Out");
    if is_write && is_out_of_room {
        Some(Failure::NoRoom)
    } else {
        Some(Failure::Fatal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(request: &str, code: i32) -> Option<Failure> {
        let error = std::io::Error::from_raw_os_error(code);
        failure_in(&format!(
            "2027-01-03T10:00:00.1 [vm:main] Failed to execute {request} virtio block request: \
             FileEngine(Sync(Transfer(IOError({error:?}))))"
        ))
    }

    #[test]
    fn a_write_without_room_only_stalls() {
        assert_eq!(failure("Out", libc::ENOSPC), Some(Failure::NoRoom));
        assert_eq!(failure("Out", libc::EDQUOT), Some(Failure::NoRoom));
    }

    #[test]
    fn a_failed_flush_or_a_broken_disk_is_fatal() {
        assert_eq!(failure("Flush", libc::ENOSPC), Some(Failure::Fatal));
        assert_eq!(failure("Out", libc::EIO), Some(Failure::Fatal));
        assert_eq!(failure("In", libc::EIO), Some(Failure::Fatal));
    }

    #[test]
    fn other_lines_mean_nothing() {
        assert_eq!(
            failure_in("Failed to execute In virtio block request: PartialTransfer"),
            None
        );
        assert_eq!(
            failure_in(
                "Cannot open on the memory backing file: Os { code: 28, kind: StorageFull }"
            ),
            None
        );
    }
}
