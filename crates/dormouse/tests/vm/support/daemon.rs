//! Other people's servers, run on loopback for the length of a test.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use super::eventually;

/// The system hands out none of these by itself, so one stays free until its server listens.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + 100 * u16::try_from(std::process::id() % 100).unwrap();
    let is_free = |port: &u16| {
        TcpListener::bind(("127.0.0.1", *port)).is_ok()
            && UdpSocket::bind(("127.0.0.1", *port)).is_ok()
    };
    std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed))
        .find(is_free)
        .unwrap()
}

/// One that `make test` has put in Cargo's target folder.
pub fn tool(path: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(path)
}

pub struct Daemon {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Daemon {
    /// Returns once it listens on `port`.
    pub fn start(command: &mut Command, port: u16) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let out = || log.as_file().try_clone().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(out())
            .stderr(out())
            .spawn();
        let mut daemon = Self {
            child: child
                .unwrap_or_else(|error| panic!("{command:?}: {error}; `make test` installs it")),
            log,
        };
        eventually("a helper to listen", || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{command:?}");
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.log.path()).unwrap_or_default();
            eprintln!(
                "--- a helper's log\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(1500))..]
            );
        }
    }
}
