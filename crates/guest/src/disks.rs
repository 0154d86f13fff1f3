//! Assembles the workload's root from the drives, and makes it durable.
//!
//! The writable disk holds `upper` and `work` for the overlay, and `plain/` for folders that cannot
//! live on one.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use dormouse_link::RETRY_WRITES_ARGUMENT;
use dormouse_link::container::{DISK, DRIVES, ROOT};
use rustix::mount::MountFlags;

use crate::mounts::{self, mount, mount_with};
use crate::{disk_space, platform, retry_writes};

const WRITABLE_DEVICE: &str = "/dev/vda";
const TEMPLATE_DEVICE: &str = "/dev/vdb";
const TEMPLATE: &str = "/template";

/// Container engines lay overlays of their own here, and an overlay cannot be the upper layer of
/// another.
const PLAIN: [(&str, &str); 2] = [
    ("docker", "/var/lib/docker"),
    ("containerd", "/var/lib/containerd"),
];

static FOR_LAYER: AtomicBool = AtomicBool::new(false);

/// Whether this sandbox runs one step of a template's build.
pub fn is_for_layer() -> bool {
    FOR_LAYER.load(Ordering::Relaxed)
}

/// Mounts the workload's root, unless the host has, and binds the plain folders into it.
pub fn assemble(for_layer: bool) -> anyhow::Result<()> {
    FOR_LAYER.store(for_layer, Ordering::Relaxed);
    if !platform::is_container() {
        mount_writable_disk()?;
        mount_overlay(for_layer)?;
    }
    for (name, target) in PLAIN {
        // What the workload has done to its own folders must never keep it from booting.
        if let Err(error) = bind(&format!("{DISK}/plain/{name}"), &format!("{ROOT}{target}")) {
            eprintln!("init: cannot bind {target}: {error}");
        }
    }
    Ok(())
}

fn mount_writable_disk() -> anyhow::Result<()> {
    let device = if platform::has_kernel_argument(RETRY_WRITES_ARGUMENT)? {
        retry_writes::wrap(WRITABLE_DEVICE)?
    } else {
        WRITABLE_DEVICE
    };
    // Left to itself ext4 goes on to load the bitmaps of the whole disk, in RAM that no other
    // sandbox shares.
    //
    // An overlay writes as root, so any blocks that the disk keeps for root are kept for an id that
    // nobody has.
    let options = "noinit_itable,no_prefetch_block_bitmaps,discard,resuid=4294967294";
    mount_with(device, DISK, "ext4", MountFlags::NOATIME, options)?;
    disk_space::prepare(disk_space::open_reserved_clusters(device)?)?;
    Ok(())
}

fn mount_overlay(for_layer: bool) -> anyhow::Result<()> {
    mount_with(
        TEMPLATE_DEVICE,
        TEMPLATE,
        "squashfs",
        MountFlags::RDONLY,
        "",
    )?;
    for folder in ["upper", "work"] {
        fs::create_dir_all(format!("{DISK}/{folder}"))
            .context("cannot lay out the writable disk")?;
    }
    let redirects = if for_layer { "off" } else { "on" };
    let layers = format!(
        "lowerdir={TEMPLATE},upperdir={DISK}/upper,workdir={DISK}/work,redirect_dir={redirects}"
    );
    mount("overlay", ROOT, "overlay", &layers)
}

fn bind(source: &str, target: &str) -> io::Result<()> {
    fs::create_dir_all(source)?;
    fs::create_dir_all(target)?;
    Ok(rustix::mount::mount_bind(source, target)?)
}

/// Mounts the further read-only drives. `join_workload` moves this thread into the workload, so
/// that links resolve there.
pub fn mount_extra(
    targets: &[String],
    join_workload: impl FnOnce() -> io::Result<()>,
) -> anyhow::Result<()> {
    if platform::is_container() {
        // The host has mounted them where only init can see them.
        let mut drives = Vec::new();
        for index in 0..targets.len() {
            drives.push(mounts::clone_tree(&format!("{DRIVES}/{index}"))?);
        }
        join_workload()?;
        for (drive, target) in drives.into_iter().zip(targets) {
            mounts::attach(drive, target)?;
        }
        return Ok(());
    }

    join_workload()?;
    for (letter, target) in ('c'..='z').zip(targets) {
        let device = format!("/dev/vd{letter}");
        mount_with(&device, target, "squashfs", MountFlags::RDONLY, "")?;
    }
    Ok(())
}

/// Makes everything on the writable disk durable.
pub fn sync() -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(DISK)?)?)
}

/// Writes everything out, empties the journal, and lets nothing write until [`thaw`].
pub fn freeze() -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xC004_5877;
    freeze_ioctl(FIFREEZE, libc::EBUSY)
}

pub fn thaw() -> io::Result<()> {
    const FITHAW: libc::Ioctl = 0xC004_5878;
    freeze_ioctl(FITHAW, libc::EINVAL)
}

/// `already_done` is the error number that says that the workload or an earlier request has done
/// the same.
#[expect(unsafe_code)]
fn freeze_ioctl(request: libc::Ioctl, already_done: i32) -> io::Result<()> {
    // Only the host can hold a container's disk still.
    if platform::is_container() {
        return sync();
    }

    let disk = File::open(DISK)?;
    // SAFETY: both requests take an open descriptor and ignore their argument.
    if unsafe { libc::ioctl(disk.as_raw_fd(), request, 0) } < 0 {
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(already_done) {
            return Err(error);
        }
    }
    Ok(())
}
