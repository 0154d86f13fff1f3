//! The files of a sandbox's folder. A template's snapshot, a named one and a fork's source are folders of the same
//! kind, called seeds, which no machine runs in. It all blocks.
//!
//! Invariant: while a folder has [`RAM`], that belongs to its disk exactly, and no machine there is running.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dormouse_vmm::{Drive, Image, NATIVE};
use fs_err as fs;

use crate::Spec;

pub const DISK: &str = "disk.ext4";
pub const RAM: &str = "ram";
/// An image that is being written, or has been retired. Nothing ever loads it.
pub const UNPUBLISHED: &str = "ram.tmp";

/// The read-only disks, each with its digest: the template, then the extra ones.
fn shared_disks(spec: &Spec) -> impl Iterator<Item = (String, &str)> {
    let extra = spec
        .extra_disks
        .iter()
        .enumerate()
        .map(|(index, disk)| (format!("extra-{index}.sqfs"), &*disk.digest));
    std::iter::once(("template.sqfs".to_owned(), &*spec.template_digest)).chain(extra)
}

pub fn drives(spec: &Spec) -> Vec<Drive> {
    let shared = shared_disks(spec).map(|(file, _)| Drive {
        file,
        writable: false,
    });
    std::iter::once(Drive {
        file: DISK.into(),
        writable: true,
    })
    .chain(shared)
    .collect()
}

/// `source` is given a disk's name in a folder and its digest, and says where to find it.
pub fn link_disks(
    spec: &Spec,
    to: &Path,
    source: impl Fn(&str, &str) -> PathBuf,
) -> io::Result<()> {
    shared_disks(spec).try_for_each(|(name, digest)| {
        let (from, to) = (source(&name, digest), to.join(name));
        fs::hard_link(&from, &to).or_else(|_| dormouse_image::link_or_copy(&from, &to))
    })
}

pub fn share_disks(spec: &Spec, from: &Path, to: &Path) -> io::Result<()> {
    link_disks(spec, to, |name, _| from.join(name))
}

pub fn copy_disk(from: &Path, to: &Path) -> io::Result<()> {
    dormouse_vmm::clone_file(&from.join(DISK), &to.join(DISK))?;
    if is_native(from) {
        mark_native(to)
    } else {
        Ok(())
    }
}

/// Whether no VM has ever had its disk.
pub fn is_native(folder: &Path) -> bool {
    folder.join(NATIVE).exists()
}

pub fn mark_native(folder: &Path) -> io::Result<()> {
    fs::write(folder.join(NATIVE), "")
}

pub fn share_ram(from: &Path, to: &Path) -> io::Result<()> {
    if from.join(RAM).exists() {
        Image::link(&from.join(RAM), &to.join(RAM))
    } else {
        Ok(())
    }
}

/// Fills the empty folder `to` with all that `from` has. Neither depends on the other afterwards.
pub fn copy(spec: &Spec, from: &Path, to: &Path) -> io::Result<()> {
    share_disks(spec, from, to)
        .and_then(|()| copy_disk(from, to))
        .and_then(|()| share_ram(from, to))
}

/// Also makes the folder's own name durable.
pub fn make_durable(folder: &Path) -> io::Result<()> {
    if folder.join(RAM).exists() {
        Image::sync(&folder.join(RAM))?;
    }
    unless_missing(sync(&folder.join(DISK)))?;
    folder.ancestors().take(2).try_for_each(sync)
}

pub fn sync(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

/// Gives the sealed image in [`UNPUBLISHED`] its place, durably and in one step.
pub fn publish(folder: &Path) -> io::Result<()> {
    Image::sync(&folder.join(UNPUBLISHED))?;
    fs::rename(folder.join(UNPUBLISHED), folder.join(RAM))?;
    sync(folder)
}

/// Takes the image out of its place, if there is one. That holds through a crash only once `folder` is synced.
pub fn retire(folder: &Path) -> io::Result<()> {
    discard_unpublished(folder);
    unless_missing(fs::rename(folder.join(RAM), folder.join(UNPUBLISHED)))
}

pub fn discard_unpublished(folder: &Path) {
    let _ = fs::remove_dir_all(folder.join(UNPUBLISHED)); // There is seldom one.
}

/// Leaves only the read-only disks.
pub fn uproot(folder: &Path) -> io::Result<()> {
    retire(folder).map(|()| discard_unpublished(folder))?;
    [NATIVE, DISK]
        .iter()
        .try_for_each(|name| unless_missing(fs::remove_file(folder.join(name))))
}

pub fn unless_missing(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// The bytes of the host's disk that a file takes.
pub fn allocated(file: io::Result<std::fs::Metadata>) -> u64 {
    file.map_or(0, |about| about.blocks() * 512)
}
