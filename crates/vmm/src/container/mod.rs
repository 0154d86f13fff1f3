//! The container driver: the same init and disks under runc, on the host's own kernel. It needs root, and saves no RAM.
//!
//! Invariant: the host mounts a writable disk only while its folder has [`NATIVE`], which every VM removes before it
//! starts. A guest's kernel can write a file system that attacks whoever mounts it; a container can only write files.

mod bundle;
mod disk_server;
mod loop_device;
mod mounts;
mod running;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use command_fds::{CommandFdExt, FdMapping};
use dormouse_link::container::{LINK_FD, RESERVED_CLUSTERS_FD};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use self::mounts::{STAGE, Staged};
pub(crate) use self::running::adopt;
use crate::cgroup::container::Cgroup;
use crate::launch::{self, PID_FILE, Record};
use crate::process::Folder;
use crate::{Driver, Error, Image, Machine, MachineSpec, SaveRam, console};

pub const NAME: &str = "container";
/// An empty file beside a writable disk, which says that no VM has ever had that disk.
pub const NATIVE: &str = "disk.native";
const LINK: &str = "link.sock";
/// The first that can shift the owners of a squashfs as it mounts it.
const OLDEST_KERNEL: (u32, u32) = (6, 2);

#[derive(Clone)]
pub struct Container {
    program: PathBuf,
    version: String,
}

/// What a later server must know of a container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Traces {
    pub(crate) cgroup: Cgroup,
    disk: String,
    /// The number of the device that `disk` is mounted from.
    device: u64,
}

impl Container {
    pub const PROGRAM: &str = "runc";

    /// Checks all that the driver needs of this host.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let lacks = |what: &str| Error::NoContainers(what.into());
        if !rustix::process::geteuid().is_root() {
            return Err(lacks("root, to mount disks; start the server as root"));
        }
        let missing = || lacks("runc; install it with `sudo apt-get install runc`");
        let program = launch::locate(program).ok_or_else(missing)?;
        if crate::major_minor(&rustix::system::uname().release().to_string_lossy())
            < Some(OLDEST_KERNEL)
        {
            return Err(lacks(
                "Linux 6.2 or newer; on Debian 12, install the kernel of bookworm-backports",
            ));
        }
        if !Path::new(loop_device::CONTROL).exists() {
            return Err(lacks(
                "loop devices, which a server that is itself a container seldom has",
            ));
        }
        if !Path::new(disk_server::FUSE).exists() {
            return Err(lacks("FUSE; load it with `sudo modprobe fuse`"));
        }
        Cgroup::named("").map_err(|error| lacks(&error.to_string()))?;
        let version = launch::ask(&program, &["--version"], None)?
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned();
        Ok(Self { program, version })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// For a benchmark: how long runc alone takes to run `argv` to its end, on disks that are mounted already.
    pub async fn time_bare(&self, spec: &MachineSpec, argv: &[&str]) -> Result<Duration, Error> {
        let (driver, spec, config) = (self.clone(), spec.clone(), bundle::bare(argv));
        mounts::on_own_thread(move || {
            let _staged = mounts::stage(&spec)?;
            fs::write(Path::new(STAGE).join("config.json"), config.to_string())?;
            let (mut command, started) = (
                driver.command(&format!("bare-{}", std::process::id())),
                Instant::now(),
            );
            let status = command.stdout(Stdio::null()).status()?;
            status
                .success()
                .then(|| started.elapsed())
                .ok_or_else(|| io::Error::other(format!("runc: {status}")).into())
        })
        .await
    }

    /// Its own records are on the stage, and go with it.
    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(Stdio::null());
        command.args([
            "--root",
            &format!("{STAGE}/state"),
            "run",
            "--bundle",
            STAGE,
            name,
        ]);
        command
    }

    /// Blocks, and leaves the thread in a mount namespace of its own.
    #[expect(unsafe_code)]
    fn launch(&self, spec: &MachineSpec) -> Result<(), Error> {
        let folder = Folder::open(&spec.folder)?;
        launch::tidy(&folder);
        console::begin(&spec.folder);
        let Staged {
            first_id,
            device,
            disk,
            reserved_clusters,
        } = mounts::stage(spec)?;
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_micros();
        let cgroup = Cgroup::named(&format!(
            "{}{}-{now}",
            crate::cgroup::PREFIX,
            fs::metadata(&spec.folder)?.ino()
        ))?;
        fs::write(
            Path::new(STAGE).join("config.json"),
            bundle::config(spec, first_id, &cgroup.name).to_string(),
        )?;

        let mut command = self.command(&cgroup.name);
        let container = Some(Traces {
            cgroup,
            disk,
            device,
        });
        Record {
            fingerprint: None,
            container,
            ..Record::new(self, spec)
        }
        .store(&folder)?;
        let _ = std::fs::remove_file(folder.path(LINK));
        let link = FdMapping {
            parent_fd: UnixListener::bind(folder.path(LINK))?.into(),
            child_fd: LINK_FD,
        };
        let setting = FdMapping {
            parent_fd: reserved_clusters.into_parts().0.into(),
            child_fd: RESERVED_CLUSTERS_FD,
        };
        let log = console::new_vmm_log(&spec.folder)?;
        command
            .args(["--detach", "--preserve-fds", "2", "--pid-file"])
            .arg(spec.folder.join(PID_FILE));
        command
            .stdout(Stdio::null())
            .stderr(log)
            .fd_mappings(vec![link, setting])
            .map_err(io::Error::other)?;
        // A new server then never meets a runc that has yet to make its container.
        let end_with_us = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                rustix::process::Signal::KILL,
            ))?)
        };
        // SAFETY: between fork and exec the closure makes one system call.
        unsafe { command.pre_exec(end_with_us) };
        let failed = |source| Error::Start {
            program: self.program.clone(),
            source,
        };
        let status = command.status().map_err(failed)?;
        if status.success() {
            return Ok(());
        }
        Err(failed(io::Error::other(format!(
            "it ended with {status}: {}",
            console::last_words(&spec.folder)
        ))))
    }
}

#[async_trait]
impl Driver for Container {
    fn name(&self) -> &'static str {
        NAME
    }

    fn is_vm(&self) -> bool {
        false
    }

    fn accelerated(&self) -> bool {
        true
    }

    fn uses_vsock(&self) -> bool {
        false
    }

    fn fingerprint(&self) -> crate::Fingerprint {
        crate::Fingerprint {
            name: "a container".into(),
            ..Default::default()
        }
    }

    fn saves(&self) -> SaveRam {
        SaveRam::default()
    }

    fn saving(&self, _: SaveRam) -> Arc<dyn Driver> {
        Arc::new(self.clone())
    }

    fn unconfined(&self) -> Option<String> {
        None
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        if !spec.folder.join(NATIVE).exists() {
            return Err(Error::VmDisk);
        }
        let (driver, copy) = (self.clone(), spec.clone());
        let launched = mounts::on_own_thread(move || driver.launch(&copy)).await;
        // After a failure this finds nothing, and removes what runc has left.
        let machine = crate::adopt(&spec.folder).await;
        let ended = || {
            io::Error::other(format!(
                "the container ended at once ({})",
                console::last_words(&spec.folder)
            ))
        };
        launched.and(machine)?.ok_or_else(|| ended().into())
    }

    async fn restore(&self, _: &MachineSpec, _: &Image) -> Result<Machine, Error> {
        Err(Error::Unusable(
            "is a VM's, and this is the `container` driver".into(),
        ))
    }
}
