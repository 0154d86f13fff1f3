//! Firecracker's jailer, for a server that runs as root: a root folder and a user id for each
//! machine.

use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use fs_err as fs;

use crate::folder::{JAIL, OUT};
use crate::spec::MachineSpec;

/// The first of the jails' user ids. It is far above the ids of accounts and of their subordinate
/// ranges.
const FIRST_USER: u32 = 1 << 30;
/// The id that the jailer is given. Each machine has a folder of its own for jails, so one id
/// serves all.
const ID: &str = "vm";

pub struct Jail {
    /// The jail's root, relative to the machine's folder.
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
        let inode = fs::metadata(&spec.folder)?.ino();
        let offset = u32::try_from(inode % u64::from(FIRST_USER)).unwrap_or_default();
        let jail = Self {
            full_root: spec.folder.join(&root),
            root,
            user: FIRST_USER + offset,
        };
        fs::create_dir_all(jail.full_root.join(OUT))?;
        chown(jail.full_root.join(OUT), Some(jail.user), Some(jail.user))?;
        for drive in &spec.drives {
            let file = spec.folder.join(&drive.file);
            if drive.writable {
                jail.add_writable(&file, &drive.file)?;
            } else {
                jail.add_read_only(&file, &drive.file)?;
            }
        }
        Ok(jail)
    }

    /// Lets the machine read a file, which stays ours. The home's own mode keeps everyone else from
    /// it.
    pub fn add_read_only(&self, file: &Path, name: &str) -> io::Result<()> {
        let inside = self.full_root.join(name);
        if fs::hard_link(file, &inside).is_err() {
            fs::copy(file, &inside)?;
        }
        fs::set_permissions(&inside, PermissionsExt::from_mode(0o644))
    }

    /// Lets the machine write to a file of its own folder.
    pub fn add_writable(&self, file: &Path, name: &str) -> io::Result<()> {
        let inside = self.full_root.join(name);
        fs::hard_link(file, &inside)?;
        chown(inside, Some(self.user), Some(self.user))
    }

    /// The jailer's command, to which Firecracker's own arguments are to be added. The jailer
    /// becomes Firecracker, so the process stays our child.
    pub fn command(&self, jailer: &Path, firecracker: &Path, folder: &Path) -> Command {
        let user = self.user.to_string();
        let mut command = Command::new(jailer);
        command.args(["--id", ID]);
        command.args(["--uid", &user, "--gid", &user]);
        command.args(["--cgroup-version", "2"]);
        command.arg("--exec-file").arg(firecracker);
        command.arg("--chroot-base-dir").arg(folder.join(JAIL));
        command.arg("--");
        command
    }
}
