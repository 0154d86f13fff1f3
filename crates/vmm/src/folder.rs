//! A machine's folder, and the files that a running machine has in it.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;

use crate::ram;

/// An empty file beside a writable disk, which says that no VM has ever had that disk.
pub const NATIVE: &str = "disk.native";
pub const PID_FILE: &str = "vmm.pid";
/// runc writes this and renames it, and refuses to start if one is left from a crash or a full
/// disk.
const RUNCS_PID_FILE: &str = ".vmm.pid";
/// The machine's `Record`.
pub const RECORD: &str = "vmm.json";
/// Where Firecracker has mapped its guest's RAM.
pub const MAPPING: &str = "mapping.json";
/// The one folder that a VMM may make files in.
pub const OUT: &str = "out";
/// The folder in which Firecracker's jailer makes its root.
pub const JAIL: &str = "jail";

/// An open folder. Its paths stay good when it is moved, and are short enough for sockets however
/// deep it lies.
pub struct Folder(fs::File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::File::open(path).map(Self)
    }

    /// Opens a folder, and refuses a symbolic link to one.
    pub fn open_no_follow(path: &Path) -> io::Result<Self> {
        let file = fs::File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY)
            .open(path)?;
        Ok(Self(file))
    }

    /// The path of something in the folder. It is good only in this process, and while the folder
    /// is open.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }

    /// The path of the folder itself, on the terms of [`Folder::path`].
    pub fn own_path(&self) -> PathBuf {
        self.path("")
    }

    /// Removes what a machine that has ended needs no more. Not every machine has all of these.
    pub fn remove_runtime_files(&self) {
        for name in [
            PID_FILE,
            RUNCS_PID_FILE,
            RECORD,
            MAPPING,
            ram::BASE,
            ram::STATE,
        ] {
            let _ = fs::remove_file(self.path(name));
        }
        for name in [OUT, JAIL] {
            let _ = fs::remove_dir_all(self.path(name));
        }
    }
}
