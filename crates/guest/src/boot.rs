//! The first moments of a VM: the kernel's own file systems, modules and settings.

use std::fs;

use anyhow::Context;
use dormouse_link::{RETRY_WRITES_ARGUMENT, VSOCK_ARGUMENT};
use rustix::process::{Resource, Rlimit};

use crate::boot_id;
use crate::modules::{self, Devices};
use crate::mounts::{CGROUPS, mount};
use crate::platform::has_kernel_argument;

const OPEN_FILES: Rlimit = Rlimit {
    current: Some(65_536),
    maximum: Some(1_048_576),
};

const SYSCTLS: [(&str, &str); 4] = [
    // Helpers that the kernel starts (`core_pattern`, say) run outside the workload's namespaces.
    ("kernel/usermodehelper/bset", "0 0"),
    // Real-time tasks in the workload leave a fifth of each CPU to init.
    ("kernel/sched_rt_runtime_us", "800000"),
    ("fs/inotify/max_user_watches", "524288"),
    ("vm/overcommit_memory", "1"),
];

/// Prepares the kernel, and returns which of the optional devices this VM has.
pub fn prepare() -> anyhow::Result<Devices> {
    mount("proc", "/proc", "proc", "")?;
    mount("sysfs", "/sys", "sysfs", "")?;
    mount("devtmpfs", "/dev", "devtmpfs", "")?;
    // Without `favordynmods` each process that joins a cgroup waits for an RCU grace period. Linux
    // has it from 6.0.
    if mount("cgroup2", CGROUPS, "cgroup2", "nsdelegate,favordynmods").is_err() {
        mount("cgroup2", CGROUPS, "cgroup2", "nsdelegate")?;
    }

    let devices = Devices {
        vsock: has_kernel_argument(VSOCK_ARGUMENT)?,
        device_mapper: has_kernel_argument(RETRY_WRITES_ARGUMENT)?,
    };
    modules::load_at_boot(devices)?;
    boot_id::renew().context("cannot make a boot id")?;

    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    rustix::process::setrlimit(Resource::Nofile, OPEN_FILES)?;
    Ok(devices)
}
