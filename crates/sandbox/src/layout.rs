//! The files in a sandbox's folder. Every function here blocks.
//!
//! A shape, a named snapshot and a fork's source are folders of the same kind, in which no
//! machine runs.
//!
//! Invariant: while a folder has [`RAM`], that image matches its disk exactly, and no machine
//! there is running.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dormouse_vmm::{Drive, Image, NATIVE};
use fs_err as fs;

use crate::spec::Spec;

/// The writable disk.
pub const DISK: &str = "disk.ext4";
/// The folder of the saved RAM image.
pub const RAM: &str = "ram";
/// A RAM image that is being written, or has been retired. Nothing ever loads it.
pub const UNPUBLISHED_RAM: &str = "ram.tmp";
/// A file that marks a sandbox which was made from a spare. It lies inside [`RAM`], so that it
/// goes at the first wake.
pub const UNTOUCHED: &str = "untouched";

struct ReadOnlyDisk<'a> {
    file: String,
    digest: &'a str,
}

/// The template's disk, and then the extra ones.
fn read_only_disks(spec: &Spec) -> Vec<ReadOnlyDisk<'_>> {
    let mut disks = vec![ReadOnlyDisk {
        file: "template.sqfs".into(),
        digest: &spec.template_digest,
    }];
    for (index, disk) in spec.extra_disks.iter().enumerate() {
        disks.push(ReadOnlyDisk {
            file: format!("extra-{index}.sqfs"),
            digest: &disk.digest,
        });
    }
    disks
}

/// A machine's drives, in the order in which the guest expects them.
pub fn drives(spec: &Spec) -> Vec<Drive> {
    let mut drives = vec![Drive {
        file: DISK.into(),
        writable: true,
    }];
    for disk in read_only_disks(spec) {
        drives.push(Drive {
            file: disk.file,
            writable: false,
        });
    }
    drives
}

/// Links the spec's read-only disks into `to`. `locate` finds a disk by its digest.
pub fn link_read_only_disks(
    spec: &Spec,
    to: &Path,
    locate: impl Fn(&str) -> PathBuf,
) -> io::Result<()> {
    for disk in read_only_disks(spec) {
        link_unsynced_or_copy(&locate(disk.digest), &to.join(&disk.file))?;
    }
    Ok(())
}

/// Links the read-only disks in the folder `from` into `to`.
pub fn share_read_only_disks(spec: &Spec, from: &Path, to: &Path) -> io::Result<()> {
    for disk in read_only_disks(spec) {
        link_unsynced_or_copy(&from.join(&disk.file), &to.join(&disk.file))?;
    }
    Ok(())
}

/// Links a file without syncing it, since its content is durable already. A copy is synced.
fn link_unsynced_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| dormouse_image::link_or_copy(from, to))
}

/// Copies the writable disk, by reflink where the file system can.
pub fn copy_disk(from: &Path, to: &Path) -> io::Result<()> {
    dormouse_vmm::clone_file(&from.join(DISK), &to.join(DISK))?;
    copy_native_mark(from, to)
}

/// Links every disk into `to`, even the writable one. That takes no room, but a machine that
/// later runs in `from` changes both.
pub fn link_all_disks(spec: &Spec, from: &Path, to: &Path) -> io::Result<()> {
    share_read_only_disks(spec, from, to)?;
    fs::hard_link(from.join(DISK), to.join(DISK))?;
    copy_native_mark(from, to)
}

/// Whether no VM has ever had the folder's disk, so that the host's kernel may mount it.
pub fn is_native(folder: &Path) -> bool {
    folder.join(NATIVE).exists()
}

pub fn mark_native(folder: &Path) -> io::Result<()> {
    fs::write(folder.join(NATIVE), "")
}

fn copy_native_mark(from: &Path, to: &Path) -> io::Result<()> {
    if is_native(from) {
        mark_native(to)?;
    }
    Ok(())
}

pub fn has_disk(folder: &Path) -> bool {
    folder.join(DISK).exists()
}

pub fn has_ram(folder: &Path) -> bool {
    folder.join(RAM).exists()
}

/// Links the saved RAM into `to`, if there is any.
pub fn share_ram(from: &Path, to: &Path) -> io::Result<()> {
    if has_ram(from) {
        Image::link(&from.join(RAM), &to.join(RAM))?;
    }
    Ok(())
}

/// Fills the empty folder `to` with all that `from` has. Neither depends on the other afterwards.
pub fn copy_all(spec: &Spec, from: &Path, to: &Path) -> io::Result<()> {
    share_read_only_disks(spec, from, to)?;
    copy_disk(from, to)?;
    share_ram(from, to)
}

/// Syncs the folder's RAM, its disk, its entries and its own name.
pub fn make_durable(folder: &Path) -> io::Result<()> {
    if has_ram(folder) {
        Image::sync(&folder.join(RAM))?;
    }
    ignore_missing(sync(&folder.join(DISK)))?;
    sync(folder)?;
    sync_parent(folder)
}

pub fn sync(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    sync(path.parent().unwrap_or(path))
}

/// Renames a folder, and makes its new name durable.
pub fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_parent(to)
}

/// Turns the sealed image in [`UNPUBLISHED_RAM`] into [`RAM`], durably and in one step.
pub fn publish_ram(folder: &Path) -> io::Result<()> {
    let unpublished = folder.join(UNPUBLISHED_RAM);
    Image::sync(&unpublished)?;
    fs::rename(unpublished, folder.join(RAM))?;
    sync(folder)
}

/// Renames the RAM image away, if there is one. That survives a crash only once `folder` has been
/// synced.
pub fn retire_ram(folder: &Path) -> io::Result<()> {
    discard_unpublished_ram(folder);
    ignore_missing(fs::rename(folder.join(RAM), folder.join(UNPUBLISHED_RAM)))
}

pub fn discard_unpublished_ram(folder: &Path) {
    // There is seldom one, so a failure is the usual case.
    let _ = fs::remove_dir_all(folder.join(UNPUBLISHED_RAM));
}

/// Removes the RAM and the writable disk, which leaves the folder as it was before its first run.
pub fn reset(folder: &Path) -> io::Result<()> {
    retire_ram(folder)?;
    discard_unpublished_ram(folder);
    ignore_missing(fs::remove_file(folder.join(NATIVE)))?;
    ignore_missing(fs::remove_file(folder.join(DISK)))
}

/// When a file or folder was last modified, if it exists.
pub fn modified_at(path: &Path) -> Option<SystemTime> {
    std::fs::metadata(path).ok()?.modified().ok()
}

/// Sets a folder's modification time to now. Caches use that as the time of their last use.
pub fn touch(folder: &Path) -> io::Result<()> {
    fs::File::open(folder)?
        .file()
        .set_modified(SystemTime::now())
}

/// Treats "not found" as success.
pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
