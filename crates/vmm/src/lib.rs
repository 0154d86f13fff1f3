//! Starts, saves, restores, finds and ends machines, behind one trait for every VMM.
//!
//! A machine lives in a folder of its own and is a process that outlives its server. This crate knows nothing of
//! users, SQL or policy, nor what is said over the link.

mod cgroup;
mod confine;
mod console;
mod container;
mod descriptors;
mod disk_errors;
mod fingerprint;
mod firecracker;
mod launch;
mod machine;
mod process;
mod qemu;
mod ram;
mod seccomp;
mod sparse;
mod spawn;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

pub use cgroup::{Cgroups, Limits};
pub use confine::landlock_version;
pub use console::{last_words, read_console};
pub use container::{Container, NATIVE};
pub use fingerprint::Fingerprint;
pub use firecracker::Firecracker;
pub use launch::locate;
pub use machine::{Afterwards, Machine};
pub use process::{Usage, usage_of};
pub use qemu::{Acceleration, Qemu};
pub use ram::{Image, Unsealed, can_reach_children};
pub use sparse::{clone_file, punch};

/// Where a guest listens for [`Port::Spare`] if the link is on vsock. On QEMU it is the second virtio-serial port.
pub const SPARE_VSOCK_PORT: u32 = 2025;

const KERNEL_ARGUMENTS: &[&str] = &[
    "quiet panic=-1",
    // Root in the workload can then neither read nor change the kernel's memory, and so not init's.
    "lockdown=confidentiality lsm=lockdown,landlock,yama",
    // Work at boot that a microVM has no use for.
    "cryptomgr.notests audit=0 i8042.noaux i8042.nokbd no_timer_check noreplace-smp",
];

#[derive(Debug, Clone, Default)]
pub struct MachineSpec {
    /// Holds the machine's drives, sockets and logs. It may be moved while the machine runs.
    pub folder: PathBuf,
    /// For a container, init itself.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub cpus: u32,
    pub ram_mib: u64,
    /// The guest sees them in this order, from `/dev/vda`.
    pub drives: Vec<Drive>,
    /// Whether the VMM is kept from every file but its own.
    pub confined: bool,
    pub cgroups: Option<Arc<Cgroups>>,
    /// Whether its overlay is to be read as a layer. Only a container's is mounted here.
    pub for_layer: bool,
    /// Adds a channel like the link's, to measure that against.
    pub spare_port: bool,
}

#[derive(Debug, Clone)]
pub struct Drive {
    /// A file in the machine's folder.
    pub file: String,
    /// A guest's flush of a writable drive is durable on the host.
    pub writable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Link,
    Spare,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SaveRam {
    /// Only the pages that have changed, wherever the host allows that.
    #[default]
    Changed,
    /// The VMM's own full snapshot. It is slow, and needs nothing of the host.
    Full,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("QEMU is not installed: `{0}` was not found; install it with `sudo apt-get install {package}`", package = Qemu::package())]
    QemuMissing(PathBuf),
    #[error("Firecracker is not installed: `{0}` was not found")]
    FirecrackerMissing(PathBuf),
    #[error(
        "`{program}` is {version}, which {fault}; use release {}",
        Firecracker::RECOMMENDED
    )]
    FirecrackerFaulty {
        program: PathBuf,
        version: String,
        fault: &'static str,
    },
    #[error("a server that runs as root needs Firecracker's `jailer`, beside it or on PATH")]
    JailerMissing,
    #[error("the `container` driver needs {0}")]
    NoContainers(String),
    #[error(
        "a VM has written this sandbox's disk, so the `container` driver will not mount it; \
        start the server with a VM driver to use it, or to copy its files out"
    )]
    VmDisk,
    #[error("cannot run `{program}`")]
    Start { program: PathBuf, source: io::Error },
    /// Trying again will not help. The text completes "the saved RAM …".
    #[error("the saved RAM {0}")]
    Unusable(String),
    /// The image may be to blame, or the host.
    #[error("the saved RAM did not load: {0}")]
    Load(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}

#[async_trait]
pub trait Driver: Send + Sync {
    fn name(&self) -> &'static str;

    /// One that is not has no kernel of its own, and no RAM to save.
    fn is_vm(&self) -> bool {
        true
    }

    /// Whether guests run on the real CPU, rather than under emulation.
    fn accelerated(&self) -> bool;

    fn uses_vsock(&self) -> bool;

    /// The most CPUs that one of its machines can have.
    fn max_cpus(&self) -> u32 {
        64
    }

    fn fingerprint(&self) -> Fingerprint;

    fn saves(&self) -> SaveRam;

    fn saving(&self, how: SaveRam) -> Arc<dyn Driver>;

    /// Why its VMMs cannot be confined to their own files, if they cannot.
    fn unconfined(&self) -> Option<String>;

    /// Returns once the VMM is running. Whether the guest comes up shows on the link.
    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error>;

    /// Returns a paused machine, which has written to no drive. It does not depend on `image` staying where it is.
    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error>;
}

/// Whether KVM is worth a trial. That the device opens does not mean that a guest boots on it.
pub fn open_kvm() -> io::Result<()> {
    fs_err::File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .map(drop)
}

/// The machine that an earlier server left running in `folder`, if any, whichever driver started it.
pub async fn adopt(folder: &Path) -> Result<Option<Machine>, Error> {
    let record = launch::Record::read(folder);
    if let Some(traces) = record.container.clone() {
        return container::adopt(folder, record, traces).await;
    }
    let Some(launched) = launch::find(folder, record)? else {
        return Ok(None);
    };
    Ok(Some(match launched.record.driver.as_str() {
        firecracker::NAME => firecracker::attend(launched)?,
        _ => qemu::attend(launched).await.0,
    }))
}

/// Whether a machine runs in `folder`. Unlike [`adopt`] it changes nothing, so it needs no lock on the home.
pub fn is_running(folder: &Path) -> bool {
    let Ok(pid) = std::fs::read_to_string(folder.join(launch::PID_FILE)) else {
        return false;
    };
    let record = launch::Record::read(folder);
    match &record.container {
        Some(traces) => pid
            .trim()
            .parse::<u32>()
            .is_ok_and(|pid| usage_of(pid).is_some() && traces.cgroup.holds(pid)),
        None => process::Process::find(&pid, &[folder, &folder.join(record.workplace())]).is_some(),
    }
}

/// The first two numbers of the version in `text`.
fn major_minor(text: &str) -> Option<(u32, u32)> {
    text.split_whitespace().find_map(|word| {
        let mut parts = word
            .trim_start_matches('v')
            .split(['.', '-'])
            .map(str::parse);
        Some((parts.next()?.ok()?, parts.next()?.ok()?))
    })
}

/// Saved RAM outlasts the bug fixes within one.
fn series(version: &str) -> String {
    major_minor(version).map_or_else(
        || version.to_owned(),
        |(major, minor)| format!("{major}.{minor}"),
    )
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)?
}
