//! A home on a small file system of its own, which a test may fill.
//!
//! The file system lives in a mount namespace, so it is unmounted however the test ends.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::FallocateFlags;

use super::{Host, Ran, chown_to_product_user, driver, is_root};
use crate::support::skip;

/// The file in the home that takes up the free space.
const FILLER: &str = "filler";

pub(super) struct SmallDisk {
    /// A process that keeps the namespace alive until its stdin closes.
    holder: Child,
}

/// Whether the small disk is an ext4, which only root can mount. Otherwise it is a tmpfs.
fn has_ext4() -> bool {
    is_root() && Path::new("/dev/loop-control").exists()
}

impl SmallDisk {
    /// Mounts a file system on `home` in `folder`. Returns `None`, after saying so, if the host
    /// does not allow that.
    fn mount(folder: &Path, mib: u64) -> Option<Self> {
        let mount = if has_ext4() {
            format!(
                "truncate -s {mib}M small && mke2fs -q -t ext4 -b 4096 -m 0 small && \
                 mount -o loop small home"
            )
        } else {
            format!("mount -t tmpfs -o size={mib}m small home")
        };
        let script = format!("{mount} && echo mounted && exec cat");

        let mut unshare = Command::new("unshare");
        if !is_root() {
            unshare.args(["--map-current-user", "--keep-caps"]);
        }
        unshare
            .args(["--mount", "sh", "-c", &script])
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut holder = unshare.spawn().unwrap();

        let first_line = BufReader::new(holder.stdout.as_mut().unwrap())
            .lines()
            .next();
        if first_line.is_some() {
            return Some(Self { holder });
        }
        let stderr = Ran::of(holder).stderr;
        let is_refused = stderr.starts_with("unshare:") || stderr.starts_with("mount:");
        assert!(is_refused, "{stderr}");
        skip(&format!(
            "a test of a full disk needs root or user namespaces: {stderr}"
        ));
        None
    }

    /// A command that runs `program` in `folder` inside the namespace, as this user and group.
    pub(super) fn command(
        &self,
        ids: Option<(u32, u32)>,
        folder: &Path,
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--target", &self.holder.id().to_string()]);
        if let Some((user, group)) = ids {
            command.args(["--setuid", &user.to_string()]);
            command.args(["--setgid", &group.to_string()]);
        } else {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.args(["env", "--chdir"]).arg(folder).arg(program);
        command
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}

impl Host {
    /// Moves the home of a stopped host to a small disk. Returns `None`, after saying so, where no
    /// file system can be mounted.
    pub fn on_small_disk(mut self, mib: u64) -> Option<Self> {
        if !has_ext4() && driver() == "firecracker" {
            skip(
                "a test of a full disk needs an ext4 on Firecracker, which cannot touch RAM that \
                 is mapped from a full tmpfs",
            );
            return None;
        }
        let mut config = fs::read_to_string(self.home.join("config.toml")).unwrap();
        if !has_ext4() {
            // RAM that is mapped from a full tmpfs cannot be touched.
            config = config.replace("save_ram = 'changed'", "save_ram = 'full'");
        }

        let disk = SmallDisk::mount(&self.folder, mib)?;
        // The test is outside the namespace, and reaches the home through the holder's root.
        let holder = disk.holder.id();
        self.home = PathBuf::from(format!("/proc/{holder}/root{}", self.home.display()));
        self.small_disk = Some(disk);
        chown_to_product_user(&self.home);
        self.write(self.home.join("config.toml"), config);
        Some(self)
    }

    pub fn free_bytes(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.home).unwrap();
        disk.f_bavail * disk.f_frsize
    }

    /// Takes every free byte of the home's file system, as another program on the host might.
    pub fn fill_disk(&self) {
        assert!(self.small_disk.is_some());
        let mut filler = fs::File::options()
            .append(true)
            .create(true)
            .open(self.home.join(FILLER))
            .unwrap();

        // Allocating is only quicker than writing, and fails if others have taken room meanwhile.
        let bulk = self.free_bytes().saturating_sub(1 << 20);
        let end = filler.metadata().unwrap().len();
        let _ = rustix::fs::fallocate(&filler, FallocateFlags::empty(), end, bulk);

        let error = loop {
            if let Err(error) = filler.write_all(&[1; 4096]) {
                break error;
            }
        };
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// Gives back what [`Host::fill_disk`] took.
    pub fn free_disk(&self) {
        fs::remove_file(self.home.join(FILLER)).unwrap();
    }
}
