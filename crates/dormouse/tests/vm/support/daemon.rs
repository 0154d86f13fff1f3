//! Other people's servers, run on loopback for the length of a test.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use super::wait_until;

/// How much of the end of a daemon's log a failing test prints.
const LOG_TAIL_BYTES: usize = 1500;

/// A free port of loopback. It is below the range that the system hands out by itself, so it stays
/// free until its server listens.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + 100 * u16::try_from(std::process::id() % 100).unwrap();
    loop {
        let port = first + NEXT.fetch_add(1, Ordering::Relaxed);
        let address = ("127.0.0.1", port);
        if TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok() {
            return port;
        }
    }
}

pub fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

/// The path of a program or file that `make test` has put in Cargo's target folder.
pub fn tool(path: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(path)
}

/// A server that is killed when this is dropped.
pub struct Daemon {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Daemon {
    /// Starts a server, and returns once it listens on `port`.
    pub fn start(command: &mut Command, port: u16) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(log.as_file().try_clone().unwrap())
            .stderr(log.as_file().try_clone().unwrap());
        let spawned = command.spawn();
        let child = match spawned {
            Ok(child) => child,
            Err(error) => panic!("{command:?}: {error}; `make test` installs it"),
        };

        let mut daemon = Self { child, log };
        wait_until("a helper to listen", || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{command:?}");
            is_listening(port)
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.log.path()).unwrap_or_default();
            let start = log.ceil_char_boundary(log.len().saturating_sub(LOG_TAIL_BYTES));
            eprintln!("--- a helper's log\n{}", &log[start..]);
        }
    }
}
