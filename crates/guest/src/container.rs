//! What differs when this is a container's init and not a machine's.
//!
//! The host has mounted the disks and set the limits, and it is the host that freezes a container. The kernel is the
//! host's own, so here the seal is a boundary: the workload gets none of the capabilities that init has.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;

use anyhow::Context;
use dormouse_link::container::{DRIVES, LINK_FD, RESERVED_CLUSTERS_FD, ROLE};
use rustix::fs::CWD;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};
use rustix::process::{Resource, Rlimit};
use rustix::thread::{CapabilitySet as Caps, CapabilitySets};
use tokio::net::UnixListener;

use crate::disks;

/// What root needs to install packages and run services.
const KEPT: Caps = Caps::CHOWN
    .union(Caps::DAC_OVERRIDE)
    .union(Caps::FOWNER)
    .union(Caps::FSETID)
    .union(Caps::KILL)
    .union(Caps::SETGID)
    .union(Caps::SETUID)
    .union(Caps::SETPCAP)
    .union(Caps::SETFCAP)
    .union(Caps::NET_BIND_SERVICE)
    .union(Caps::SYS_CHROOT)
    .union(Caps::AUDIT_WRITE);

/// How many tasks each of the workload's users may have. `None` in a machine.
pub fn tasks() -> Option<u64> {
    static TASKS: OnceLock<Option<u64>> = OnceLock::new();
    *TASKS.get_or_init(|| {
        let mut words = std::env::args().skip(1);
        words
            .next()
            .filter(|role| role == ROLE)
            .and_then(|_| words.next()?.parse().ok())
    })
}

pub fn is_one() -> bool {
    tasks().is_some()
}

/// A signal that whoever started the server had it ignore would be ignored by every command too.
#[expect(unsafe_code)]
pub fn prepare() -> io::Result<()> {
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
        // The C library refuses its own two signals, which its `posix_spawn` leaves ignored.
        // SAFETY: the kernel reads an action of four words, and one of zeros installs no handler.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                [0u64; 4].as_ptr(),
                std::ptr::null_mut::<u64>(),
                8,
            )
        };
    }
    // SAFETY: the host passes this descriptor, and nothing else here uses it.
    let setting = unsafe { std::fs::File::from_raw_fd(RESERVED_CLUSTERS_FD) };
    rustix::io::fcntl_setfd(&setting, rustix::io::FdFlags::CLOEXEC)?;
    crate::disk_space::prepare(setting)?;
    crate::identity::renew_boot_id()
}

/// Call it once.
#[expect(unsafe_code)]
pub fn listener() -> io::Result<UnixListener> {
    // SAFETY: the host passes this descriptor, and nothing else here uses it.
    let listener = unsafe { std::os::unix::net::UnixListener::from_raw_fd(LINK_FD) };
    rustix::io::fcntl_setfd(&listener, rustix::io::FdFlags::CLOEXEC)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// A copy of the mounts at `path` and below it, which is not attached anywhere yet.
pub fn copy_mounts(path: &str) -> anyhow::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    rustix::mount::open_tree(CWD, path, flags)
        .with_context(|| format!("cannot copy the mounts of {path}"))
}

pub fn attach(mounts: OwnedFd, target: &str) -> anyhow::Result<()> {
    std::fs::create_dir_all(target).with_context(|| format!("cannot make {target}"))?;
    attach_over(mounts, target)
}

/// `target` must be there, as a file for a file.
pub fn attach_over(mounts: OwnedFd, target: &str) -> anyhow::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    rustix::mount::move_mount(mounts, "", CWD, target, flags)
        .with_context(|| format!("cannot mount {target}"))
}

/// The first `count` further drives. Call it from outside the workload.
pub fn drives(count: usize) -> anyhow::Result<Vec<OwnedFd>> {
    (0..count)
        .map(|index| copy_mounts(&format!("{DRIVES}/{index}")))
        .collect()
}

/// For the stub, in its own mount namespace: leaves nothing of init's root within the workload's reach.
pub fn enter_root() -> anyhow::Result<()> {
    // The kernel makes a new /proc only while the old one can be seen.
    let processes = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&processes)?;
    let tame = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    let processes = rustix::mount::fsmount(processes, FsMountFlags::FSMOUNT_CLOEXEC, tame)
        .context("cannot make /proc")?;
    let mounts = [
        (processes, "/proc"),
        (copy_mounts("/sys")?, "/sys"),
        (copy_mounts("/dev")?, "/dev"),
    ];

    // A mount that the host has made is locked in its place, and a copy is not.
    attach(copy_mounts(disks::ROOT)?, disks::ROOT)?;
    std::env::set_current_dir(disks::ROOT)?;
    rustix::process::pivot_root(".", ".").context("cannot change the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    mounts
        .into_iter()
        .try_for_each(|(mounts, target)| attach(mounts, target))
}

/// The stub's last step. Root in the workload can take the stub over, so it keeps no capability.
pub fn finish_stub() -> anyhow::Result<()> {
    rustix::mount::mount_bind_recursive("/proc/sys", "/proc/sys")?;
    let flags = MountFlags::BIND
        | MountFlags::RDONLY
        | MountFlags::NOSUID
        | MountFlags::NODEV
        | MountFlags::NOEXEC;
    rustix::mount::mount_remount("/proc/sys", flags, "")
        .context("cannot make /proc/sys read-only")?;
    narrow_bounds()?;
    let none = Caps::empty();
    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?)
}

/// For use before an exec: it allocates nothing and takes no lock. A fork bomb then leaves room for init, and for other
/// users' commands.
pub fn seal(tasks: u64) -> io::Result<()> {
    rustix::process::setrlimit(
        Resource::Nproc,
        Rlimit {
            current: Some(tasks),
            maximum: Some(tasks),
        },
    )?;
    narrow_bounds()
}

fn narrow_bounds() -> io::Result<()> {
    for capability in (0..64)
        .map(|bit| Caps::from_bits_retain(1 << bit))
        .filter(|&one| !KEPT.contains(one))
    {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break, // The kernel has no more.
            done => done?,
        }
    }
    Ok(())
}
