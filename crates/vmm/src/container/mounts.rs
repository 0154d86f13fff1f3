//! Mounts a container's disks in a namespace that only it keeps alive, so that they are unmounted however it ends.
//!
//! Owners are shifted as the disks are mounted. A disk therefore holds the same ids as a VM's, and a VM can boot it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use dormouse_link::container::{DISK, DRIVES, ROOT};
use fs_err as fs;
use rustix::fs::{CWD, Mode};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
};
use rustix::thread::UnshareFlags;

use super::disk_server;
use super::loop_device::Loop;
use crate::process::Folder;
use crate::{Error, MachineSpec};

/// Covered, in that namespace alone. runc must be able to reach it as the container's root, which cannot enter a home.
pub const STAGE: &str = "/dev/shm";
/// The root that init sees.
pub const INIT_ROOT: &str = "/dev/shm/root";
pub const IDS: u32 = 1 << 16;
/// Above the ranges that distributions and systemd hand out. There is room for this many containers' ids.
const FIRST_ID: u32 = 0x7000_0000;
const RANGES: u32 = 4094;

pub struct Staged {
    /// The host's id for the container's root. No other running container has it.
    pub first_id: u32,
    pub device: u64,
    pub disk: String,
    /// The setting with which init keeps the disk within a quota.
    pub reserved_clusters: fs::File,
}

/// Namespaces and credentials belong to threads, so `work` gets one that ends with it.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(work())))?;
    result.await.map_err(io::Error::other)?
}

fn doing<T, E: Into<io::Error>>(what: &str, done: Result<T, E>) -> io::Result<T> {
    done.map_err(Into::into)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
}

/// Call it through [`on_own_thread`].
#[expect(unsafe_code)]
pub fn stage(spec: &MachineSpec) -> io::Result<Staged> {
    let [disk, template, extra @ ..] = &spec.drives[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let served = doing(
        "serve the disk",
        disk_server::serve(&spec.kernel, &Folder::open(&spec.folder)?, &disk.file),
    )?;
    let writable = Loop::writable(&served)?;
    let too_many = || io::Error::other(format!("the host has over {RANGES} loop devices in use"));
    let first_id = FIRST_ID
        + IDS
            * Some(writable.number)
                .filter(|&number| number < RANGES)
                .ok_or_else(too_many)?;
    let users = user_namespace(first_id)?;

    // SAFETY: only unsharing the descriptor table is unsound, and that flag is not given.
    doing("make a mount namespace", unsafe {
        rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS)
    })?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    rustix::mount::mount(
        "tmpfs",
        STAGE,
        "tmpfs",
        MountFlags::NOSUID | MountFlags::NODEV,
        c"mode=755,size=1m",
    )?;
    rustix::process::umask(Mode::from(0o022));
    for folder in ["/proc", "/sys", "/dev", ROOT] {
        fs::create_dir_all(format!("{INIT_ROOT}{folder}"))?;
    }
    let init = format!("{INIT_ROOT}/init");
    fs::write(&init, "")?;
    doing("mount init", rustix::mount::mount_bind(&spec.kernel, &init))?;
    rustix::mount::mount_remount(&init, MountFlags::BIND | MountFlags::RDONLY, "")?;

    let (upper, lower) = (format!("{INIT_ROOT}{DISK}"), format!("{STAGE}/template"));
    mount(
        &writable,
        "ext4",
        &["noinit_itable", "discard", "errors=remount-ro"],
        &users,
        &upper,
    )?;
    let places = [lower.clone()]
        .into_iter()
        .chain((0..).map(|index| format!("{INIT_ROOT}{DRIVES}/{index}")));
    for (drive, place) in [template].into_iter().chain(extra).zip(places) {
        mount(
            &Loop::shared(&spec.folder.join(&drive.file))?,
            "squashfs",
            &["ro"],
            &users,
            &place,
        )?;
    }

    // An overlay writes as whoever mounted it, who must have an id on the disk.
    make_files_as(first_id)?;
    ["upper", "work"]
        .iter()
        .try_for_each(|folder| fs::create_dir_all(format!("{upper}/{folder}")))?;
    let layers = format!("lowerdir={lower},upperdir={upper}/upper,workdir={upper}/work");
    let redirects = if spec.for_layer { "off" } else { "on" };
    let options = std::ffi::CString::new(format!(
        "{layers},redirect_dir={redirects},index=off,metacopy=off"
    ))?;
    let root = format!("{INIT_ROOT}{ROOT}");
    doing(
        "mount the overlay",
        rustix::mount::mount("overlay", root, "overlay", MountFlags::NODEV, &*options),
    )?;
    make_files_as(0)?;

    let setting = format!("/sys/fs/ext4/loop{}/reserved_clusters", writable.number);
    Ok(Staged {
        first_id,
        device: writable.device.metadata()?.rdev(),
        disk: disk.file.clone(),
        reserved_clusters: fs::File::options().read(true).write(true).open(setting)?,
    })
}

#[expect(unsafe_code)]
fn mount(
    from: &Loop,
    kind: &str,
    options: &[&str],
    users: &fs::File,
    place: &str,
) -> io::Result<()> {
    let mount = || -> io::Result<()> {
        let system = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_set_string(&system, "source", from.device.path())?;
        for option in options {
            match option.split_once('=') {
                Some((name, value)) => rustix::mount::fsconfig_set_string(&system, name, value)?,
                None => rustix::mount::fsconfig_set_flag(&system, *option)?,
            }
        }
        rustix::mount::fsconfig_create(&system)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME;
        let mounted = rustix::mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
        let userns_fd = u64::from(users.as_raw_fd().cast_unsigned());
        let shift = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_IDMAP,
            attr_clr: 0,
            propagation: 0,
            userns_fd,
        };
        let (fd, size) = (mounted.as_raw_fd(), size_of_val(&shift));
        // SAFETY: the call reads an empty path, and a `mount_attr` of the stated size.
        if unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                fd,
                c"".as_ptr(),
                libc::AT_EMPTY_PATH,
                &shift,
                size,
            )
        } < 0
        {
            return Err(io::Error::last_os_error());
        }
        fs::create_dir_all(place)?;
        Ok(rustix::mount::move_mount(
            mounted,
            "",
            CWD,
            place,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )?)
    };
    doing(&format!("mount a disk as {kind}"), mount())
}

/// For this thread alone. It keeps root's capabilities, some of which the change would take.
#[expect(unsafe_code)]
fn make_files_as(id: u32) -> io::Result<()> {
    let capabilities = rustix::thread::capabilities(None)?;
    // SAFETY: both calls take a number, and touch no memory.
    unsafe { (libc::setfsgid(id), libc::setfsuid(id)) };
    Ok(rustix::thread::set_capabilities(None, capabilities)?)
}

/// One with no process in it, that maps ids as the container's own does. Each is made once.
#[expect(unsafe_code)]
fn user_namespace(first_id: u32) -> io::Result<Arc<fs::File>> {
    static MADE: Mutex<BTreeMap<u32, Arc<fs::File>>> = Mutex::new(BTreeMap::new());
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(namespace) = made.get(&first_id) {
        return Ok(namespace.clone());
    }
    let mut command = Command::new("cat");
    // SAFETY: between fork and exec the closure makes one system call, which leaves the descriptor table alone.
    unsafe { command.pre_exec(|| Ok(rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER)?)) };
    let mut holder = doing(
        "make a user namespace",
        command.stdin(Stdio::piped()).spawn(),
    )?;
    let pid = holder.id();
    let map = |kind| {
        fs::write(
            format!("/proc/{pid}/{kind}_map"),
            format!("0 {first_id} {IDS}"),
        )
    };
    let namespace = map("uid")
        .and(map("gid"))
        .and_then(|()| fs::File::open(format!("/proc/{pid}/ns/user")));
    holder.kill().and_then(|()| holder.wait())?;
    Ok(made.entry(first_id).or_insert(Arc::new(namespace?)).clone())
}
