//! Makes disks, and keeps a home's read-only ones by digest.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Context;
use fs_err as fs;

use crate::{Built, tool};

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
/// Named in full, since the defaults change between releases of `mke2fs`: `orphan_file` alone takes megabytes.
const EXT4_FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,has_journal,\
    huge_file,large_file,metadata_csum,sparse_super,sparse_super2";
/// From this size on, the default journal has 64 MiB or more.
const LARGE_DISK: u64 = 8 << 30;
const FLUSH_EVERY: Duration = Duration::from_millis(50);

/// A home's read-only disks. A sandbox holds hard links to its own, so these may go whenever no name refers to them.
#[derive(Debug, Clone)]
pub struct Disks(PathBuf);

impl Disks {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder).map(|()| Self(folder))
    }

    pub fn path(&self, digest: &str) -> PathBuf {
        self.0.join(digest)
    }

    /// Takes a disk in, durably. Returns its size.
    pub fn import(&self, disk: &Built) -> io::Result<u64> {
        let path = self.path(&disk.digest);
        if !path.exists() {
            let staging = tempfile::tempdir_in(&self.0)?;
            let staged = staging.path().join("disk");
            link_or_copy(&disk.path, &staged)?;
            fs::rename(staged, &path)?;
            fs::File::open(&self.0)?.sync_all()?;
        }
        Ok(fs::metadata(path)?.len())
    }

    /// Takes in the disk that `build` writes to the path that it is given. Returns its digest and size.
    pub fn make(
        &self,
        build: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<(String, u64)> {
        let staging = tempfile::tempdir_in(&self.0)?;
        let path = staging.path().join("disk");
        let disk = flushing(&path, || {
            build(&path).and_then(|()| Built::measure(path.clone()))
        })?;
        Ok((disk.digest.clone(), self.import(&disk)?))
    }

    /// Removes all but these, and whatever a crash left half-made. Returns how many.
    pub fn keep_only(&self, digests: &[String]) -> io::Result<usize> {
        let mut removed = 0;
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if !digests
                .iter()
                .any(|digest| entry.file_name() == digest.as_str())
            {
                fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()))?;
                removed += 1;
            }
        }
        Ok(removed)
    }
}

/// Writes `path` out while `work` makes it, so that little is left to wait for afterwards.
fn flushing<T>(path: &Path, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    std::thread::scope(|scope| {
        let (working, ended) = mpsc::channel::<()>();
        let flusher = scope.spawn(move || {
            while ended.recv_timeout(FLUSH_EVERY) == Err(RecvTimeoutError::Timeout) {
                match fs::File::open(path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    file => file?.sync_data()?,
                }
            }
            io::Result::Ok(())
        });
        let made = work();
        drop(working);
        // The kernel reports a failed write once, so a later sync would succeed.
        flusher
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        made
    })
}

/// For files that never change. The content is durable when it returns.
pub fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop))?;
    fs::File::open(to)?.sync_all()
}

/// Makes a read-only disk of the tar stream that `produce` writes. Owners and modes are the tar's; nothing is unpacked.
pub fn squash(
    disk: &Path,
    produce: impl FnOnce(io::PipeWriter) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut command = tool::command("sqfstar", disk.parent().context("a disk needs a folder")?)?;
    command.args(SQUASH_OPTIONS).arg(disk);
    command.stdin(Stdio::from(reader));
    std::thread::scope(|scope| {
        let squashing = scope.spawn(|| tool::run(&mut command));
        let produced = produce(writer);
        let squashed = squashing
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        // Either one's failure breaks the pipe and so fails the other, and a stream cut short may still squash.
        match (produced, squashed) {
            (Err(first), Err(second)) => Err(first.context(second)),
            (produced, squashed) => produced.and(squashed),
        }
    })
}

/// An empty ext4 file system that takes well under a megabyte on the host, whatever its size.
pub fn blank_disk(path: &Path, bytes: u64) -> anyhow::Result<()> {
    fs::File::create(path)?.set_len(bytes)?;
    tool::run(&mut mke2fs(path)?)
}

fn mke2fs(path: &Path) -> anyhow::Result<Command> {
    let mut command = tool::command("mke2fs", path.parent().context("a disk needs a folder")?)?;
    command.args([
        "-q",
        "-F",
        "-t",
        "ext4",
        "-b",
        "4096",
        "-m",
        "0",
        "-O",
        EXT4_FEATURES,
        "-E",
    ]);
    command.arg("lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,packed_meta_blocks=1,root_owner=0:0");
    // A journal comes to take all of its size on the host, and by default a large disk gets one of a gigabyte.
    if fs::metadata(path)?.len() >= LARGE_DISK {
        command.args(["-J", "size=64"]);
    }
    command.arg(path);
    Ok(command)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_blank_disk_is_small_whatever_the_hosts_defaults_are() {
        let folder = tempfile::tempdir().unwrap();
        let disk = folder.path().join("disk");
        let config = folder.path().join("mke2fs.conf");
        // Every release knows this feature, which like `orphan_file` writes megabytes.
        fs::write(
            &config,
            "[fs_types]\next4 = {\nfeatures = has_journal,extent,resize_inode,quota\n}\n",
        )
        .unwrap();
        fs::File::create(&disk).unwrap().set_len(256 << 30).unwrap();
        tool::run(mke2fs(&disk).unwrap().env("MKE2FS_CONFIG", config)).unwrap();
        assert!(fs::metadata(&disk).unwrap().blocks() * 512 < 1 << 20);
    }
}
