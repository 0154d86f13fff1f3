//! The first moments of the machine: the kernel's own file systems, modules and settings.

use std::ffi::CString;
use std::fs;

use anyhow::Context;
use dormouse_link::{RETRY_WRITES_ARGUMENT, VSOCK_ARGUMENT};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};

use crate::{identity, modules};

pub const CGROUPS: &str = "/sys/fs/cgroup";

const SETTINGS: [(&str, &str); 4] = [
    // Helpers that the kernel starts (`core_pattern`, say) run outside the workload's namespaces.
    ("kernel/usermodehelper/bset", "0 0"),
    // Real-time tasks in the workload leave a fifth of each CPU to init.
    ("kernel/sched_rt_runtime_us", "800000"),
    ("fs/inotify/max_user_watches", "524288"),
    ("vm/overcommit_memory", "1"),
];

/// Returns whether the link is on vsock.
pub fn prepare() -> anyhow::Result<bool> {
    mount("proc", "/proc", "proc", "")?;
    mount("sysfs", "/sys", "sysfs", "")?;
    mount("devtmpfs", "/dev", "devtmpfs", "")?;
    // Without `favordynmods` each process that joins a cgroup waits for an RCU grace period. Linux has it from 6.0.
    mount("cgroup2", CGROUPS, "cgroup2", "nsdelegate,favordynmods")
        .or_else(|_| mount("cgroup2", CGROUPS, "cgroup2", "nsdelegate"))?;
    let on_vsock = has_argument(VSOCK_ARGUMENT)?;
    modules::load_at_boot(on_vsock, has_argument(RETRY_WRITES_ARGUMENT)?)?;
    identity::renew_boot_id().context("cannot make a boot id")?;
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(65_536),
            maximum: Some(1_048_576),
        },
    )?;
    Ok(on_vsock)
}

/// Whether the kernel's command line has this word.
pub fn has_argument(argument: &str) -> std::io::Result<bool> {
    Ok(fs::read_to_string("/proc/cmdline")?
        .split_whitespace()
        .any(|word| word == argument))
}

pub fn mount(source: &str, target: &str, kind: &str, options: &str) -> anyhow::Result<()> {
    mount_with(source, target, kind, MountFlags::empty(), options)
}

pub fn mount_with(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> anyhow::Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot make {target}"))?;
    rustix::mount::mount(
        source,
        target,
        kind,
        flags,
        CString::new(options)?.as_c_str(),
    )
    .with_context(|| format!("cannot mount {source} as {kind} on {target}"))
}
