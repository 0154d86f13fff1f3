//! Starts, saves, restores, finds and ends machines, behind one trait for every VMM.
//!
//! A machine lives in a folder of its own and is a process that outlives its server. This crate
//! knows nothing of users, SQL or policy, nor what is said over the link.

mod cgroup;
mod confine;
mod console;
mod container;
mod descriptors;
mod disk_errors;
mod fingerprint;
mod firecracker;
mod folder;
mod launch;
mod machine;
mod process;
mod program;
mod qemu;
mod ram;
mod record;
mod seccomp;
mod sparse;
mod spawn;
mod spec;
mod stand_in;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::folder::PID_FILE;
use crate::process::Process;
use crate::record::Record;

pub use cgroup::{Cgroups, Limits};
pub use confine::landlock_version;
pub use console::{failure_summary, read_console};
pub use container::Container;
pub use fingerprint::{Fingerprint, Mismatch};
pub use firecracker::{Firecracker, ReleaseError};
pub use folder::NATIVE;
pub use machine::{AfterSave, Machine};
pub use process::{Usage, usage_of};
pub use program::locate;
pub use qemu::{Acceleration, Qemu};
pub use ram::{Image, Unsealed, UnusableRam, can_access_vmm_memory};
pub use sparse::{clone_file, punch_hole};
pub use spec::{Drive, MachineSpec, Port, SPARE_VSOCK_PORT, SaveRam};
pub use stand_in::stand_in_machine;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "QEMU is not installed: `{0}` was not found; \
        install it with `sudo apt-get install {package}`",
        package = Qemu::package()
    )]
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
    /// The saved RAM cannot be loaded, and trying again will not help.
    #[error("the saved RAM {0}")]
    Unusable(UnusableRam),
    /// Loading the saved RAM has failed. The image may be to blame, or the host.
    #[error("the saved RAM did not load: {0}")]
    Load(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A connection to one of a guest's [`Port`]s.
pub trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}

/// One way of running machines: Firecracker, QEMU or containers.
#[async_trait]
pub trait Driver: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether the driver's machines are VMs. Others have no kernel of their own, and no RAM to
    /// save.
    fn is_vm(&self) -> bool {
        true
    }

    /// Whether guests run on the real CPU, rather than under emulation.
    fn accelerated(&self) -> bool;

    /// Whether the link is on vsock.
    fn uses_vsock(&self) -> bool;

    /// The most CPUs that one of the driver's machines can have.
    fn max_cpus(&self) -> u32 {
        64
    }

    /// What saved RAM must match for this driver to load it.
    fn fingerprint(&self) -> Fingerprint;

    /// How the driver's machines save their RAM.
    fn saves(&self) -> SaveRam;

    /// A copy of the driver whose machines save their RAM in this way.
    fn saving(&self, how: SaveRam) -> Arc<dyn Driver>;

    /// Why the driver's VMMs cannot be confined to their own files, if they cannot.
    fn unconfined(&self) -> Option<String>;

    /// Returns once the VMM is running. Whether the guest comes up shows on the link.
    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error>;

    /// Returns a paused machine, which has written to no drive. It does not depend on `image`
    /// staying where it is.
    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error>;
}

/// Whether KVM is worth a trial. That the device opens does not mean that a guest boots on it.
pub fn open_kvm() -> io::Result<()> {
    fs_err::File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")?;
    Ok(())
}

/// The machine that an earlier server left running in `folder`, if any, whichever driver started
/// it.
pub async fn adopt(folder: &Path) -> Result<Option<Machine>, Error> {
    let record = Record::read(folder);
    if let Some(container) = record.container.clone() {
        return container::adopt(folder, record, container).await;
    }
    let Some(vmm) = launch::find(folder, record)? else {
        return Ok(None);
    };

    tracing::debug!(pid = vmm.process.pid, driver = %vmm.record.driver, "VMM adopted");
    let machine = if vmm.record.is_firecracker() {
        firecracker::adopt(vmm)?
    } else {
        qemu::adopt(vmm).await
    };
    Ok(Some(machine))
}

/// Whether a machine runs in `folder`. Unlike [`adopt`] it changes nothing, so it needs no lock on
/// the home.
pub fn is_running(folder: &Path) -> bool {
    let Ok(text) = std::fs::read_to_string(folder.join(PID_FILE)) else {
        return false;
    };
    let Ok(pid) = text.trim().parse::<u32>() else {
        return false;
    };
    let record = Record::read(folder);
    match &record.container {
        Some(container) => container.cgroup.has_running(pid),
        None => Process::find(pid, &[folder, &folder.join(record.working_folder())]).is_some(),
    }
}
