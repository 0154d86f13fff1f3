//! What a caller asks of a machine, whichever driver runs it.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroups;

/// The port that a guest listens on for [`Port::Spare`] if the link is on vsock. On QEMU it listens
/// on the second virtio-serial port.
pub const SPARE_VSOCK_PORT: u32 = 2025;

/// What every VM has on its kernel's command line.
pub const KERNEL_ARGUMENTS: &[&str] = &[
    "quiet panic=-1",
    // Root in the workload can then neither read nor change the kernel's memory, and so not init's.
    "lockdown=confidentiality lsm=lockdown,landlock,yama",
    // Work at boot that a microVM has no use for.
    "cryptomgr.notests audit=0 i8042.noaux i8042.nokbd no_timer_check noreplace-smp",
];

#[derive(Debug, Clone, Default)]
pub struct MachineSpec {
    /// The folder that holds the machine's drives, sockets and logs. It may be moved while the
    /// machine runs.
    pub folder: PathBuf,
    /// The guest's kernel or, for a container, init itself.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub cpus: u32,
    pub ram_mib: u64,
    /// The drives, in the order in which the guest sees them, from `/dev/vda`.
    pub drives: Vec<Drive>,
    /// Whether the VMM is kept from every file but its own.
    pub confined: bool,
    /// Where the VMM's cgroup is made. Without this, a VMM has no limits.
    pub cgroups: Option<Arc<Cgroups>>,
    /// Whether the machine's overlay is to be read as a layer. This matters only for a container,
    /// since a VM mounts its own.
    pub for_layer: bool,
    /// Whether to add a channel like the link's, to measure the link against.
    pub spare_port: bool,
}

#[derive(Debug, Clone)]
pub struct Drive {
    /// The name of a file in the machine's folder.
    pub file: String,
    /// Whether the guest may write to the drive. Its flushes are then durable on the host.
    pub writable: bool,
}

/// A channel to a guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Link,
    /// The channel that [`MachineSpec::spare_port`] adds.
    Spare,
}

/// How much of a machine's RAM a save writes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SaveRam {
    /// Only the pages that have changed, wherever the host allows that.
    #[default]
    Changed,
    /// The VMM's own full snapshot. It is slow, and needs nothing of the host.
    Full,
}
