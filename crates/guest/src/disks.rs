//! Assembles the workload's root from the drives, and makes it durable.
//!
//! The writable disk holds `upper` and `work` for the overlay, and `plain/` for folders that cannot live on one.

use std::fs::{self, File};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use dormouse_link::RETRY_WRITES_ARGUMENT;
use dormouse_link::container::DISK;
pub use dormouse_link::container::ROOT;
use rustix::mount::MountFlags;

use crate::boot::{has_argument, mount, mount_with};
use crate::{container, disk_space, retry_writes};

const WRITABLE: &str = "/dev/vda";
const TEMPLATE: &str = "/template";

/// Container engines lay overlays of their own here, and an overlay cannot be the upper layer of another.
const PLAIN: [(&str, &str); 2] = [
    ("docker", "/var/lib/docker"),
    ("containerd", "/var/lib/containerd"),
];

fn mount_root(for_layer: bool) -> anyhow::Result<()> {
    let device = if has_argument(RETRY_WRITES_ARGUMENT)? {
        retry_writes::wrap(WRITABLE)?
    } else {
        WRITABLE
    };
    // Left to itself ext4 goes on to load the bitmaps of the whole disk, in RAM that no other sandbox shares.
    // An overlay writes as root, so any blocks that the disk keeps for root are kept for an id that nobody has.
    let options = "noinit_itable,no_prefetch_block_bitmaps,discard,resuid=4294967294";
    mount_with(device, DISK, "ext4", MountFlags::NOATIME, options)?;
    disk_space::prepare(disk_space::setting_of(device)?)?;
    mount_with("/dev/vdb", TEMPLATE, "squashfs", MountFlags::RDONLY, "")?;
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

/// Whether this sandbox runs one step of a template's build.
pub static FOR_LAYER: AtomicBool = AtomicBool::new(false);

pub fn assemble(for_layer: bool) -> anyhow::Result<()> {
    FOR_LAYER.store(for_layer, Ordering::Relaxed);
    if !container::is_one() {
        mount_root(for_layer)?;
    }
    for (name, target) in PLAIN {
        // What the workload has done to its own folders must never keep it from booting.
        if let Err(error) = bind(&format!("{DISK}/plain/{name}"), &format!("{ROOT}{target}")) {
            eprintln!("init: cannot bind {target}: {error}");
        }
    }
    Ok(())
}

fn bind(source: &str, target: &str) -> io::Result<()> {
    fs::create_dir_all(source)?;
    fs::create_dir_all(target)?;
    Ok(rustix::mount::mount_bind(source, target)?)
}

/// Mounts the further read-only drives. `join` moves this thread into the workload, so that links resolve there.
pub fn mount_extra(
    targets: &[String],
    join: impl FnOnce() -> io::Result<()>,
) -> anyhow::Result<()> {
    if container::is_one() {
        let drives = container::drives(targets.len())?;
        join()?;
        return drives
            .into_iter()
            .zip(targets)
            .try_for_each(|(drive, target)| container::attach(drive, target));
    }
    join()?;
    for (letter, target) in ('c'..='z').zip(targets) {
        mount_with(
            &format!("/dev/vd{letter}"),
            target,
            "squashfs",
            MountFlags::RDONLY,
            "",
        )?;
    }
    Ok(())
}

pub fn sync() -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(DISK)?)?)
}

/// Writes everything out, empties the journal, and lets nothing write until [`thaw`].
pub fn freeze() -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xC004_5877;
    control(FIFREEZE, libc::EBUSY)
}

pub fn thaw() -> io::Result<()> {
    const FITHAW: libc::Ioctl = 0xC004_5878;
    control(FITHAW, libc::EINVAL)
}

/// `already` is the error that says that the workload or an earlier request has done it.
#[expect(unsafe_code)]
fn control(request: libc::Ioctl, already: i32) -> io::Result<()> {
    // Only the host can hold a container's disk still.
    if container::is_one() {
        return sync();
    }
    let disk = File::open(DISK)?;
    // SAFETY: both requests take an open descriptor and ignore their argument.
    let done = unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&disk), request, 0) };
    match io::Error::last_os_error() {
        error if done < 0 && error.raw_os_error() != Some(already) => Err(error),
        _ => Ok(()),
    }
}
