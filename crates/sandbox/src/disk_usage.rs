//! Measures how much of the host's disk the folders of sandboxes, snapshots and shapes take.

use std::collections::HashMap;
use std::fs::{DirEntry, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::layout::{DISK, RAM};

/// What a disk may take on the host beyond its files, for its journal above all.
pub const DISK_OVERHEAD: u64 = 128 << 20;
/// A file in a sandbox's folder. It holds the size of the guest's files while that is more than
/// the disk takes on the host: a guest can promise blocks to a file, and may be holding data that
/// it has yet to write.
pub const PROMISED: &str = "disk.promised";

/// The bytes of the host's disk that a file takes.
pub fn allocated(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// The bytes of the host's disk that the writable disk in `folder` takes.
pub fn of_disk(folder: &Path) -> u64 {
    std::fs::metadata(folder.join(DISK)).map_or(0, |metadata| allocated(&metadata))
}

/// What the writable disk in `folder` counts for in its owner's quota.
pub fn charged_for_disk(folder: &Path) -> u64 {
    let promised = read_number(&folder.join(PROMISED)).unwrap_or_default();
    of_disk(folder).max(promised)
}

/// Reads a file that holds one number, such as [`PROMISED`].
pub fn read_number(path: &Path) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.parse().ok()
}

/// What the saved RAM in `folder` takes, without the files that a shape or a fork shares.
pub fn of_unshared_ram(folder: &Path) -> u64 {
    entries(&folder.join(RAM))
        .flat_map(|entry| entry.metadata())
        .filter(|metadata| metadata.nlink() == 1)
        .map(|metadata| allocated(&metadata))
        .sum()
}

/// What the files directly in `folder` take.
pub fn of_files_in(folder: &Path) -> u64 {
    entries(folder)
        .flat_map(|entry| entry.metadata())
        .map(|metadata| allocated(&metadata))
        .sum()
}

/// What the disks and saved RAM in these folders take.
///
/// A file that several of the folders share counts once, and only if no other folder has it. So a
/// template's disk counts here once the template is gone.
pub fn of_folders(folders: &[PathBuf]) -> u64 {
    let mut total = 0;
    let mut links_by_inode = HashMap::<u64, u64>::new();
    for folder in folders {
        // The writable disk's links are not counted, since the jailer has one too.
        total += charged_for_disk(folder);

        let ram = folder.join(RAM);
        let shareable = entries(folder).filter(is_squashfs).chain(entries(&ram));
        for metadata in shareable.flat_map(|entry| entry.metadata()) {
            let links = links_by_inode.entry(metadata.ino()).or_default();
            *links += 1;
            if *links == metadata.nlink() {
                total += allocated(&metadata);
            }
        }
    }
    total
}

fn is_squashfs(entry: &DirEntry) -> bool {
    entry.path().extension().is_some_and(|kind| kind == "sqfs")
}

/// The entries of `folder` that can be read.
fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a template's disk in `root`, and two folders that each have a link to it.
    fn link_template(root: &Path) -> (PathBuf, [PathBuf; 2]) {
        let template = root.join("template");
        std::fs::write(&template, vec![1; 1 << 20]).unwrap();
        let folders = ["first", "second"].map(|name| root.join(name));
        for folder in &folders {
            std::fs::create_dir(folder).unwrap();
            std::fs::hard_link(&template, folder.join("template.sqfs")).unwrap();
        }
        (template, folders)
    }

    #[test]
    fn a_file_with_a_link_elsewhere_does_not_count() {
        let root = tempfile::tempdir().unwrap();
        let (_, folders) = link_template(root.path());
        assert_eq!(of_folders(&folders), 0);
    }

    #[test]
    fn a_file_that_only_these_folders_share_counts_once() {
        let root = tempfile::tempdir().unwrap();
        let (template, folders) = link_template(root.path());
        let size = allocated(&template.metadata().unwrap());
        std::fs::remove_file(template).unwrap();
        assert_eq!(of_folders(&folders), size);
    }
}
