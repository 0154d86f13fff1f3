//! Mounts a container's disks in a namespace that only it keeps alive, so that they are unmounted
//! however it ends.
//!
//! Owners are shifted as the disks are mounted. A disk therefore holds the same ids as a VM's, and
//! a VM can boot it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use dormouse_link::container::{DISK, DRIVES, ROOT};
use fs_err as fs;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
};
use rustix::thread::UnshareFlags;

use super::disk_server;
use super::loop_device::LoopDevice;
use crate::Error;
use crate::folder::Folder;
use crate::spec::{Drive, MachineSpec};

/// The folder in which a container is put together. A tmpfs covers it, in that namespace alone.
/// runc must be able to reach it as the container's root, which cannot enter a home.
pub const STAGE: &str = "/dev/shm";
/// The root that init sees.
pub const INIT_ROOT: &str = "/dev/shm/root";
const TEMPLATE: &str = "/dev/shm/template";

/// How many user and group ids a container has.
pub const IDS: u32 = 1 << 16;
/// The first of all containers' ids. It is above the ranges that distributions and systemd hand
/// out.
const FIRST_ID: u32 = 0x7000_0000;
/// How many containers' ids there is room for.
const RANGES: u32 = 4094;

pub struct Staged {
    /// The host's id for the container's root. No other running container has it.
    pub first_id: u32,
    /// The number of the writable disk's loop device.
    pub device: u64,
    /// The name of the writable disk's file.
    pub disk: String,
    /// The setting with which init keeps the disk within a quota.
    pub reserved_clusters: fs::File,
}

/// Runs `work` on a thread that ends with it, since namespaces and credentials belong to threads.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _ = done.send(work()); // The caller may have stopped waiting.
    })?;
    result.await.map_err(io::Error::other)?
}

/// Puts "cannot DOING" in front of an error's text.
fn cannot(doing: &str, error: impl Into<io::Error>) -> io::Error {
    let error: io::Error = error.into();
    io::Error::new(error.kind(), format!("cannot {doing}: {error}"))
}

/// Moves this thread into a new mount namespace, and mounts the container's root there. Call it
/// through [`on_own_thread`].
pub fn stage(spec: &MachineSpec) -> io::Result<Staged> {
    let [disk, template, extra @ ..] = &spec.drives[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let init = &spec.kernel;
    let served = disk_server::serve(init, &Folder::open(&spec.folder)?, &disk.file)
        .map_err(|error| cannot("serve the disk", error))?;
    let writable = LoopDevice::writable(&served)?;
    let first_id = first_id_for(&writable)?;
    let users = user_namespace(first_id)?;

    enter_empty_stage()?;
    make_init_root(init)?;

    let options = ["noinit_itable", "discard", "errors=remount-ro"];
    let target = format!("{INIT_ROOT}{DISK}");
    mount_disk(&writable, "ext4", &options, &users, &target)?;
    mount_read_only(spec, template, &users, TEMPLATE)?;
    for (index, drive) in extra.iter().enumerate() {
        let target = format!("{INIT_ROOT}{DRIVES}/{index}");
        mount_read_only(spec, drive, &users, &target)?;
    }

    // An overlay writes as whoever mounted it, who must have an id on the disk.
    set_file_owner(first_id)?;
    mount_overlay(spec)?;
    set_file_owner(0)?;

    let setting = format!("/sys/fs/ext4/loop{}/reserved_clusters", writable.number);
    Ok(Staged {
        first_id,
        device: writable.device.metadata()?.rdev(),
        disk: disk.file.clone(),
        reserved_clusters: fs::File::options().read(true).write(true).open(setting)?,
    })
}

/// A container's range of ids follows from the number of its loop device, which no other running
/// container has.
fn first_id_for(writable: &LoopDevice) -> io::Result<u32> {
    if writable.number >= RANGES {
        let message = format!("the host has over {RANGES} loop devices in use");
        return Err(io::Error::other(message));
    }
    Ok(FIRST_ID + IDS * writable.number)
}

/// Moves this thread into a private mount namespace, in which [`STAGE`] is empty.
#[expect(unsafe_code)]
fn enter_empty_stage() -> io::Result<()> {
    let flags = UnshareFlags::FS | UnshareFlags::NEWNS;
    // SAFETY: only unsharing the descriptor table is unsound, and that flag is not given.
    let unshared = unsafe { rustix::thread::unshare_unsafe(flags) };
    unshared.map_err(|error| cannot("make a mount namespace", error))?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;

    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount("tmpfs", STAGE, "tmpfs", flags, c"mode=755,size=1m")?;
    rustix::process::umask(Mode::from(0o022));
    Ok(())
}

/// Makes [`INIT_ROOT`], with its mount points and the program `init`.
fn make_init_root(init: &Path) -> io::Result<()> {
    for folder in ["/proc", "/sys", "/dev", ROOT] {
        fs::create_dir_all(format!("{INIT_ROOT}{folder}"))?;
    }
    let target = format!("{INIT_ROOT}/init");
    fs::write(&target, "")?;
    rustix::mount::mount_bind(init, &target).map_err(|error| cannot("mount init", error))?;
    rustix::mount::mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    Ok(())
}

/// Mounts the workload's root, which is the writable disk over the template.
fn mount_overlay(spec: &MachineSpec) -> io::Result<()> {
    let upper = format!("{INIT_ROOT}{DISK}/upper");
    let work = format!("{INIT_ROOT}{DISK}/work");
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;

    let redirects = if spec.for_layer { "off" } else { "on" };
    let options = CString::new(format!(
        "lowerdir={TEMPLATE},upperdir={upper},workdir={work},\
         redirect_dir={redirects},index=off,metacopy=off"
    ))?;
    let root = format!("{INIT_ROOT}{ROOT}");
    rustix::mount::mount("overlay", root, "overlay", MountFlags::NODEV, &*options)
        .map_err(|error| cannot("mount the overlay", error))
}

fn mount_read_only(
    spec: &MachineSpec,
    drive: &Drive,
    users: &fs::File,
    target: &str,
) -> io::Result<()> {
    let device = LoopDevice::shared(&spec.folder.join(&drive.file))?;
    mount_disk(&device, "squashfs", &["ro"], users, target)
}

/// Mounts `source` at `target`, with its owners shifted into the user namespace `users`.
fn mount_disk(
    source: &LoopDevice,
    kind: &str,
    options: &[&str],
    users: &fs::File,
    target: &str,
) -> io::Result<()> {
    let failed = |error: io::Error| cannot(&format!("mount a disk as {kind}"), error);
    let mount = mount_detached(source, kind, options).map_err(failed)?;
    shift_owners(&mount, users).map_err(failed)?;
    attach(mount, target).map_err(failed)
}

fn mount_detached(source: &LoopDevice, kind: &str, options: &[&str]) -> io::Result<OwnedFd> {
    let system = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&system, "source", source.device.path())?;
    for option in options {
        match option.split_once('=') {
            Some((name, value)) => rustix::mount::fsconfig_set_string(&system, name, value)?,
            None => rustix::mount::fsconfig_set_flag(&system, *option)?,
        }
    }
    rustix::mount::fsconfig_create(&system)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME;
    let mount = rustix::mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    Ok(mount)
}

/// Makes a detached mount an id-mapped one.
#[expect(unsafe_code)]
fn shift_owners(mount: &OwnedFd, users: &fs::File) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        attr_clr: 0,
        propagation: 0,
        userns_fd: u64::from(users.as_raw_fd().cast_unsigned()),
    };
    // SAFETY: the call reads an empty path, and a `mount_attr` of the stated size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

fn attach(mount: OwnedFd, target: &str) -> io::Result<()> {
    fs::create_dir_all(target)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    rustix::mount::move_mount(mount, "", CWD, target, flags)?;
    Ok(())
}

/// Has this thread alone make its files as the user and group `id`. It keeps root's capabilities,
/// some of which the change would take.
#[expect(unsafe_code)]
fn set_file_owner(id: u32) -> io::Result<()> {
    let capabilities = rustix::thread::capabilities(None)?;
    // SAFETY: both calls take a number, and touch no memory.
    unsafe {
        libc::setfsgid(id);
        libc::setfsuid(id);
    }
    rustix::thread::set_capabilities(None, capabilities)?;
    Ok(())
}

/// A user namespace with no process in it, that maps ids as the container's own does. Each is made
/// once.
fn user_namespace(first_id: u32) -> io::Result<Arc<fs::File>> {
    static MADE: Mutex<BTreeMap<u32, Arc<fs::File>>> = Mutex::new(BTreeMap::new());
    let mut made = MADE.lock();
    if let Some(namespace) = made.get(&first_id) {
        return Ok(namespace.clone());
    }
    let namespace = Arc::new(make_user_namespace(first_id)?);
    made.insert(first_id, namespace.clone());
    Ok(namespace)
}

/// A process with several threads cannot make a user namespace, so a child that only waits makes
/// it.
#[expect(unsafe_code)]
fn make_user_namespace(first_id: u32) -> io::Result<fs::File> {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped());
    // SAFETY: between fork and exec the closure makes one system call, which leaves the descriptor
    // table alone.
    unsafe { command.pre_exec(|| Ok(rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER)?)) };
    let mut child = command
        .spawn()
        .map_err(|error| cannot("make a user namespace", error))?;

    let namespace = map_ids_of(child.id(), first_id);
    child.kill()?;
    child.wait()?;
    namespace
}

/// Maps the ids of a process's new user namespace, and opens that namespace.
fn map_ids_of(pid: u32, first_id: u32) -> io::Result<fs::File> {
    let mapping = format!("0 {first_id} {IDS}");
    fs::write(format!("/proc/{pid}/uid_map"), &mapping)?;
    fs::write(format!("/proc/{pid}/gid_map"), &mapping)?;
    fs::File::open(format!("/proc/{pid}/ns/user"))
}
