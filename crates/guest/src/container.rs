//! What differs when this is a container's init and not a VM's.
//!
//! The host has mounted the disks and set the limits, and it is the host that freezes a container.
//! The kernel is the host's own, so here the seal is a boundary: the workload gets none of the
//! capabilities that init has.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::Context;
use dormouse_link::container::{LINK_FD, RESERVED_CLUSTERS_FD, ROOT};
use rustix::io::{Errno, FdFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit};
use rustix::thread::{CapabilitySet as Caps, CapabilitySets};
use tokio::net::UnixListener;

use crate::{boot_id, disk_space, mounts};

/// The capabilities that root needs to install packages and run services.
const WORKLOAD_CAPABILITIES: Caps = Caps::CHOWN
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

/// Does for a container what `boot::prepare` does for a VM. Call it once.
#[expect(unsafe_code)]
pub fn prepare() -> io::Result<()> {
    reset_signals();
    // SAFETY: the host passes this descriptor, and nothing else here uses it.
    let reserved_clusters = unsafe { std::fs::File::from_raw_fd(RESERVED_CLUSTERS_FD) };
    rustix::io::fcntl_setfd(&reserved_clusters, FdFlags::CLOEXEC)?;
    disk_space::prepare(reserved_clusters)?;
    boot_id::renew()
}

/// Gives signals their default actions. One that whoever started the server had it ignore would be
/// ignored by every command too.
#[expect(unsafe_code)]
fn reset_signals() {
    const SIGNAL_SET_BYTES: usize = 8;
    let default_action = [0u64; 4];
    let no_old_action = std::ptr::null_mut::<u64>();
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
        // This is a raw system call because the C library refuses its own two signals, which its
        // `posix_spawn` leaves ignored.
        // SAFETY: the kernel reads an action of four words, and one of zeros installs no handler.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                default_action.as_ptr(),
                no_old_action,
                SIGNAL_SET_BYTES,
            )
        };
    }
}

/// The socket on which the host connects the link. Call it once.
#[expect(unsafe_code)]
pub fn link_listener() -> io::Result<UnixListener> {
    // SAFETY: the host passes this descriptor, and nothing else here uses it.
    let listener = unsafe { std::os::unix::net::UnixListener::from_raw_fd(LINK_FD) };
    rustix::io::fcntl_setfd(&listener, FdFlags::CLOEXEC)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Moves the stub into the workload's root, and leaves nothing of init's root within its reach. The
/// stub must have a mount namespace of its own.
pub fn enter_root() -> anyhow::Result<()> {
    // The kernel makes a new /proc only while the old one can be seen.
    let proc = new_proc()?;
    let sys = mounts::clone_tree("/sys")?;
    let dev = mounts::clone_tree("/dev")?;

    // A mount that the host has made is locked in its place, and a copy is not.
    mounts::attach(mounts::clone_tree(ROOT)?, ROOT)?;
    std::env::set_current_dir(ROOT)?;
    rustix::process::pivot_root(".", ".").context("cannot change the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;

    mounts::attach(proc, "/proc")?;
    mounts::attach(sys, "/sys")?;
    mounts::attach(dev, "/dev")
}

/// A /proc of the caller's PID namespace, which is not attached anywhere yet.
fn new_proc() -> anyhow::Result<OwnedFd> {
    let file_system = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&file_system)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    rustix::mount::fsmount(file_system, FsMountFlags::FSMOUNT_CLOEXEC, flags)
        .context("cannot make /proc")
}

/// The stub's last step. Root in the workload can take the stub over, so it keeps no capability.
pub fn seal_stub() -> anyhow::Result<()> {
    rustix::mount::mount_bind_recursive("/proc/sys", "/proc/sys")?;
    let flags = MountFlags::BIND
        | MountFlags::RDONLY
        | MountFlags::NOSUID
        | MountFlags::NODEV
        | MountFlags::NOEXEC;
    rustix::mount::mount_remount("/proc/sys", flags, "")
        .context("cannot make /proc/sys read-only")?;

    narrow_bounding_set()?;
    let no_capabilities = CapabilitySets {
        effective: Caps::empty(),
        permitted: Caps::empty(),
        inheritable: Caps::empty(),
    };
    rustix::thread::set_capabilities(None, no_capabilities)?;
    Ok(())
}

/// Puts the calling process under the seal. With the limit on tasks, a fork bomb leaves room for
/// init and for other users' commands.
///
/// For use before an exec: it allocates nothing and takes no lock.
pub fn seal(max_tasks: u64) -> io::Result<()> {
    let limit = Rlimit {
        current: Some(max_tasks),
        maximum: Some(max_tasks),
    };
    rustix::process::setrlimit(Resource::Nproc, limit)?;
    narrow_bounding_set()
}

/// Leaves only [`WORKLOAD_CAPABILITIES`] for an exec to gain.
fn narrow_bounding_set() -> io::Result<()> {
    for bit in 0..64 {
        let capability = Caps::from_bits_retain(1 << bit);
        if WORKLOAD_CAPABILITIES.contains(capability) {
            continue;
        }
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            Ok(()) => {}
            Err(Errno::INVAL) => break, // The kernel has no more.
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
