//! Makes disks, and keeps a home's read-only ones by digest.

use std::io::{self, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::Context;
use fs_err as fs;

use crate::cache::BuiltFile;
use crate::tool;

/// The options of `sqfstar` for every read-only disk.
pub const SQUASH_OPTIONS: [&str; 8] = [
    "-quiet",
    "-no-progress",
    "-comp",
    "lz4",
    "-root-mode",
    "755",
    "-mem",
    "256M",
];
/// The features are named in full, since the defaults change between releases of `mke2fs`:
/// `orphan_file` alone takes megabytes.
const EXT4_FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,\
    flex_bg,has_journal,huge_file,large_file,metadata_csum,sparse_super,sparse_super2";
const EXT4_EXTENDED_OPTIONS: &str = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,\
    num_backup_sb=0,packed_meta_blocks=1,root_owner=0:0";
/// From this size on, the default journal has 64 MiB or more.
const LARGE_DISK: u64 = 8 << 30;
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// A home's read-only disks. A sandbox holds hard links to its own, so these may go whenever no
/// name refers to them.
#[derive(Debug, Clone)]
pub struct Disks {
    folder: PathBuf,
}

impl Disks {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        Ok(Self { folder })
    }

    pub fn path(&self, digest: &str) -> PathBuf {
        self.folder.join(digest)
    }

    /// Takes a disk in, durably. Returns its size.
    pub fn import(&self, disk: &BuiltFile) -> io::Result<u64> {
        let path = self.path(&disk.digest);
        if !path.exists() {
            let staging = tempfile::tempdir_in(&self.folder)?;
            let staged = staging.path().join("disk");
            link_or_copy(&disk.path, &staged)?;
            fs::rename(staged, &path)?;
            fs::File::open(&self.folder)?.sync_all()?;
        }
        Ok(fs::metadata(path)?.len())
    }

    /// Takes in the disk that `build` writes to the path that it is given. Returns its digest and
    /// its size.
    pub fn make(
        &self,
        build: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<(String, u64)> {
        let staging = tempfile::tempdir_in(&self.folder)?;
        let path = staging.path().join("disk");
        let disk = while_flushing(&path, || {
            build(&path)?;
            BuiltFile::measure(path.clone())
        })?;
        let size = self.import(&disk)?;
        Ok((disk.digest, size))
    }

    /// Removes every other disk, and whatever a crash left half-made. Returns how many.
    pub fn keep_only(&self, digests: &[String]) -> io::Result<usize> {
        let mut removed = 0;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if digests.iter().any(|digest| name == digest.as_str()) {
                continue;
            }
            if fs::remove_file(entry.path()).is_err() {
                fs::remove_dir_all(entry.path())?;
            }
            removed += 1;
        }
        Ok(removed)
    }
}

/// Runs `work`, and writes `path` out while that makes it, so that little is left to wait for
/// afterwards.
fn while_flushing<T>(path: &Path, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    thread::scope(|scope| {
        let (keep_flushing, stop) = mpsc::channel();
        let flusher = scope.spawn(move || flush_until_closed(path, &stop));
        let result = work();
        drop(keep_flushing);
        // The kernel reports a failed write only once, so a later sync would succeed.
        join(flusher)?;
        result
    })
}

fn flush_until_closed(path: &Path, stop: &Receiver<()>) -> io::Result<()> {
    while stop.recv_timeout(FLUSH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        match fs::File::open(path) {
            Ok(file) => file.sync_data()?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Waits for a thread, and passes on its panic.
fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Gives a file that never changes a second name, or copies it. The content is durable when this
/// returns.
pub fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    if fs::hard_link(from, to).is_err() {
        fs::copy(from, to)?;
    }
    fs::File::open(to)?.sync_all()
}

/// Makes a read-only disk of the tar stream that `produce` writes. Owners and modes are the tar's,
/// and nothing is unpacked.
pub fn squash(
    disk: &Path,
    produce: impl FnOnce(PipeWriter) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut command = tool::command("sqfstar", folder_of(disk)?)?;
    command.args(SQUASH_OPTIONS).arg(disk).stdin(reader);

    thread::scope(|scope| {
        let squasher = scope.spawn(|| tool::run(&mut command));
        let produced = produce(writer);
        let squashed = join(squasher);
        // Either one's failure breaks the pipe and so fails the other, and a stream that is cut
        // short may still squash.
        match (produced, squashed) {
            (Ok(()), Ok(())) => Ok(()),
            (Err(error), Ok(())) | (Ok(()), Err(error)) => Err(error),
            (Err(in_producer), Err(in_squasher)) => Err(in_producer.context(in_squasher)),
        }
    })
}

/// Makes an empty ext4 file system, which takes well under a megabyte on the host whatever its
/// size.
pub fn blank_disk(path: &Path, bytes: u64) -> anyhow::Result<()> {
    fs::File::create(path)?.set_len(bytes)?;
    tool::run(&mut mke2fs(path)?)
}

fn mke2fs(path: &Path) -> anyhow::Result<Command> {
    let mut command = tool::command("mke2fs", folder_of(path)?)?;
    command
        .args(["-q", "-F"])
        .args(["-t", "ext4"])
        .args(["-b", "4096"])
        .args(["-m", "0"])
        .args(["-O", EXT4_FEATURES])
        .args(["-E", EXT4_EXTENDED_OPTIONS]);
    // A journal comes to take all of its size on the host, and by default a large disk gets one of
    // a gigabyte.
    if fs::metadata(path)?.len() >= LARGE_DISK {
        command.args(["-J", "size=64"]);
    }
    command.arg(path);
    Ok(command)
}

fn folder_of(disk: &Path) -> anyhow::Result<&Path> {
    disk.parent().context("a disk needs a folder")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// Every release knows these features, which like `orphan_file` write megabytes.
    const WASTEFUL_DEFAULTS: &str =
        "[fs_types]\next4 = {\nfeatures = has_journal,extent,resize_inode,quota\n}\n";

    #[test]
    fn a_blank_disk_is_small_whatever_the_hosts_defaults_are() {
        let folder = tempfile::tempdir().unwrap();
        let disk = folder.path().join("disk");
        let config = folder.path().join("mke2fs.conf");
        fs::write(&config, WASTEFUL_DEFAULTS).unwrap();
        fs::File::create(&disk).unwrap().set_len(256 << 30).unwrap();

        tool::run(mke2fs(&disk).unwrap().env("MKE2FS_CONFIG", config)).unwrap();
        assert!(fs::metadata(&disk).unwrap().blocks() * 512 < 1 << 20);
    }
}
