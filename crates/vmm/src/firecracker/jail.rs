//! Firecracker's jailer, for a server that runs as root: a root folder and a user id for each machine.

use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use fs_err as fs;

use crate::MachineSpec;
use crate::launch::{JAIL, OUT};

/// Far above the ids of accounts and of their subordinate ranges.
const FIRST_USER: u32 = 1 << 30;
const ID: &str = "vm";

pub struct Jail {
    /// Relative to the machine's folder.
    pub root: PathBuf,
    pub user: u32,
    full_root: PathBuf,
}

impl Jail {
    /// Makes the jail's root, with the machine's drives in it.
    pub fn build(spec: &MachineSpec, firecracker: &Path) -> io::Result<Self> {
        let root = Path::new(JAIL)
            .join(firecracker.file_name().unwrap_or_default())
            .join(ID)
            .join("root");
        // No two folders of a home have the same inode.
        let inode = u32::try_from(fs::metadata(&spec.folder)?.ino() % u64::from(FIRST_USER))
            .unwrap_or_default();
        let jail = Self {
            full_root: spec.folder.join(&root),
            root,
            user: FIRST_USER + inode,
        };
        fs::create_dir_all(jail.full_root.join(OUT))?;
        chown(jail.full_root.join(OUT), Some(jail.user), Some(jail.user))?;
        for drive in &spec.drives {
            let file = spec.folder.join(&drive.file);
            match drive.writable {
                true => jail.give(&file, &drive.file)?,
                false => jail.lend(&file, &drive.file)?,
            }
        }
        Ok(jail)
    }

    /// Lets the machine read a file, which stays ours. The home's own mode keeps everyone else from it.
    pub fn lend(&self, file: &Path, name: &str) -> io::Result<()> {
        let inside = self.full_root.join(name);
        fs::hard_link(file, &inside).or_else(|_| fs::copy(file, &inside).map(drop))?;
        fs::set_permissions(&inside, PermissionsExt::from_mode(0o644))
    }

    /// Lets the machine write to a file of its own folder.
    pub fn give(&self, file: &Path, name: &str) -> io::Result<()> {
        let inside = self.full_root.join(name);
        fs::hard_link(file, &inside)?;
        chown(inside, Some(self.user), Some(self.user))
    }

    /// Firecracker's own arguments follow. The jailer becomes Firecracker, so the process stays our child.
    pub fn command(&self, jailer: &Path, firecracker: &Path, folder: &Path) -> Command {
        let (mut command, user) = (Command::new(jailer), self.user.to_string());
        command.args([
            "--id",
            ID,
            "--uid",
            &user,
            "--gid",
            &user,
            "--cgroup-version",
            "2",
        ]);
        command
            .arg("--exec-file")
            .arg(firecracker)
            .arg("--chroot-base-dir")
            .arg(folder.join(JAIL))
            .arg("--");
        command
    }
}
