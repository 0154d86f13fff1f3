//! Starts, finds and ends machines, behind one trait for every VMM.
//!
//! A machine lives in a folder of its own and is a process that outlives its server. This crate knows nothing of
//! users, SQL or policy, nor what is said over the link.

mod console;
mod process;
mod qemu;

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

pub use console::{last_words, read_console};
pub use qemu::{Acceleration, Qemu};

#[derive(Debug, Clone)]
pub struct MachineSpec {
    /// Holds the machine's sockets and logs.
    pub folder: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub cpus: u32,
    pub ram_mib: u64,
    /// The guest sees them in this order, from `/dev/vda`.
    pub drives: Vec<Drive>,
    /// What the guest knows the link's port by.
    pub link_name: &'static str,
}

#[derive(Debug, Clone)]
pub struct Drive {
    /// A file in the machine's folder.
    pub file: String,
    /// A guest's flush of a writable drive is durable on the host.
    pub writable: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("QEMU is not installed: `{0}` was not found; install it with `sudo apt-get install qemu-system-x86`")]
    QemuMissing(PathBuf),
    #[error("cannot run `{program}`")]
    Start { program: PathBuf, source: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}

#[async_trait]
pub trait Driver: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether guests run on the real CPU, rather than under emulation.
    fn accelerated(&self) -> bool;

    /// Returns once the VMM's process exists. Whether the guest comes up shows on the link.
    async fn start(&self, spec: &MachineSpec) -> Result<Box<dyn Machine>, Error>;

    /// The machine that an earlier server left running in `folder`, if any.
    async fn adopt(&self, folder: &Path) -> Result<Option<Box<dyn Machine>>, Error>;
}

/// Dropping it leaves the machine running.
#[async_trait]
pub trait Machine: Send + Sync {
    fn pid(&self) -> u32;

    /// A new pipe for the link. The one before must have been dropped.
    async fn connect(&self) -> io::Result<Box<dyn Pipe>>;

    /// True while the machine is paused because the host's disk is full. It goes on by itself once there is room,
    /// and the guest sees no failed write.
    fn stalled(&self) -> watch::Receiver<bool>;

    /// Returns once the VMM has ended and its console has been saved.
    async fn ended(&self);

    /// Pulls the plug, and waits for the end.
    async fn kill(&self);
}
