//! A home on a small file system of its own, which a test may fill. It lives in a mount namespace, so it is unmounted
//! however the test ends.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::host::{Ran, driver, give, is_root};
use super::{Host, skip};

const FILLER: &str = "filler";

pub struct SmallDisk {
    /// Keeps the namespace alive until its stdin closes.
    holder: Child,
}

/// Only root can mount an ext4. Anyone else gets a tmpfs.
fn has_ext4() -> bool {
    is_root() && Path::new("/dev/loop-control").exists()
}

impl SmallDisk {
    /// Runs `program` in the namespace, as this user and group.
    pub fn command(
        &self,
        ids: Option<(u32, u32)>,
        folder: &Path,
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--target", &self.holder.id().to_string()]);
        match ids {
            Some((user, group)) => command.args([
                "--setuid",
                &user.to_string(),
                "--setgid",
                &group.to_string(),
            ]),
            None => command.args(["--user", "--preserve-credentials"]),
        };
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
    /// With no server yet. `None`, after saying so, where no file system can be mounted.
    pub fn on_small_disk(self, mib: u64) -> Option<Self> {
        if !has_ext4() && driver() == "firecracker" {
            skip(
                "a test of a full disk needs an ext4 on Firecracker, which cannot touch RAM that is mapped from a full tmpfs",
            );
            return None;
        }
        let mut host = self;
        let mount = if has_ext4() {
            format!(
                "truncate -s {mib}M small && mke2fs -q -t ext4 -b 4096 -m 0 small && mount -o loop small home"
            )
        } else {
            format!("mount -t tmpfs -o size={mib}m small home")
        };
        let mut config = fs::read_to_string(host.home.join("config.toml")).unwrap();
        if !has_ext4() {
            // RAM that is mapped from a full tmpfs cannot be touched.
            config = config.replace("save_ram = 'changed'", "save_ram = 'full'");
        }

        let mut unshare = Command::new("unshare");
        if !is_root() {
            unshare.args(["--map-current-user", "--keep-caps"]);
        }
        unshare.args([
            "--mount",
            "sh",
            "-c",
            &format!("{mount} && echo mounted && exec cat"),
        ]);
        unshare
            .current_dir(&host.folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut holder = unshare.spawn().unwrap();
        if BufReader::new(holder.stdout.as_mut().unwrap())
            .lines()
            .next()
            .is_none()
        {
            let stderr = Ran::of(holder).stderr;
            assert!(
                stderr.starts_with("unshare:") || stderr.starts_with("mount:"),
                "{stderr}"
            );
            skip(&format!(
                "a test of a full disk needs root or user namespaces: {stderr}"
            ));
            return None;
        }

        host.home = PathBuf::from(format!("/proc/{}/root{}", holder.id(), host.home.display()));
        host.small_disk = Some(SmallDisk { holder });
        give(&host.home);
        host.write(host.home.join("config.toml"), config);
        Some(host)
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
        let bulk = self.free_bytes().saturating_sub(1 << 20);
        let end = filler.metadata().unwrap().len();
        // This is only quicker than writing. It fails if someone else has taken some of the room meanwhile.
        let _ = rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), end, bulk);
        let error = loop {
            if let Err(error) = filler.write_all(&[1; 4096]) {
                break error;
            }
        };
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    pub fn free_disk(&self) {
        fs::remove_file(self.home.join(FILLER)).unwrap();
    }
}
