//! Starts the process that stands between a container's loop device and its disk file, and that
//! holds writes back while the host's disk is full. It is init's program in another role;
//! `guest/src/disk_server.rs` has the details.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;

use dormouse_link::container::DISK_SERVER_ROLE;
use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;
use rustix::fs::{CWD, Mode};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::loop_device;
use crate::folder::Folder;

pub const FUSE: &str = "/dev/fuse";
/// The FIFO that the disk server logs to. Removing it tells the disk server to wait for room no
/// longer.
pub const LOG: &str = "disk.fifo";

/// Returns a file with the disk's content, on which no write fails for want of room. It is mounted
/// nowhere, and the disk server exits when it is closed.
pub fn serve(program: &Path, folder: &Folder, disk: &str) -> io::Result<fs::File> {
    let disk = loop_device::lock_disk(&folder.path(disk))?;
    let device = fs::File::options().read(true).write(true).open(FUSE)?;
    let mount = mount_fuse(&device)?;

    // The command is dropped before the file is opened. If we kept the device open and the disk
    // server failed to start, the open would wait for ever.
    let status = Command::new(program)
        .arg(DISK_SERVER_ROLE)
        .env_clear()
        .stdin(std::fs::File::from(disk))
        .stdout(std::fs::File::from(device))
        .stderr(std::fs::File::from(new_log(folder)?))
        .status()?;
    if !status.success() {
        return Err(io::Error::other(format!(
            "the disk server ended with {status}"
        )));
    }

    let served = fs::File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/self/fd/{}", mount.as_raw_fd()))?;
    // The kernel learns the file's size only by asking for its attributes.
    served.metadata()?;
    Ok(served)
}

/// A detached mount of a FUSE file system whose requests go to `device`.
fn mount_fuse(device: &fs::File) -> io::Result<OwnedFd> {
    let system = rustix::mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&system, "fd", device.as_raw_fd().to_string())?;
    // The root of this file system is a plain file.
    rustix::mount::fsconfig_set_string(&system, "rootmode", "100000")?;
    rustix::mount::fsconfig_set_string(&system, "user_id", "0")?;
    rustix::mount::fsconfig_set_string(&system, "group_id", "0")?;
    rustix::mount::fsconfig_set_flag(&system, "allow_other")?;
    rustix::mount::fsconfig_create(&system)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NOATIME;
    let mount = rustix::mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    Ok(mount)
}

/// Makes the FIFO afresh. It is opened for reading too, so that a write never fails for want of a
/// reader.
fn new_log(folder: &Folder) -> io::Result<fs::File> {
    abandon(folder);
    rustix::fs::mkfifoat(CWD, folder.path(LOG), Mode::RUSR | Mode::WUSR)?;
    fs::File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(folder.path(LOG))
}

/// Tells the disk server to wait for room no longer.
pub fn abandon(folder: &Folder) {
    let _ = std::fs::remove_file(folder.path(LOG)); // It may have been removed already.
}
