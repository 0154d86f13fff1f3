//! The container driver: the same init and disks under runc, on the host's own kernel. It needs
//! root, and saves no RAM.
//!
//! Invariant: the host mounts a writable disk only while its folder has [`NATIVE`], which every VM
//! removes before it starts. A guest's kernel can write a file system that attacks whoever mounts
//! it; a container can only write files.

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
use rustix::process::Signal;

use self::mounts::{STAGE, on_own_thread};
pub(crate) use self::running::adopt;
use crate::cgroup::{self, ContainerCgroup};
use crate::fingerprint::Fingerprint;
use crate::folder::{Folder, NATIVE, PID_FILE};
use crate::machine::Machine;
use crate::program::{kernel_release, locate, major_minor, version_of};
use crate::ram::{Image, UnusableRam};
use crate::record::{ContainerRecord, Record};
use crate::spec::{MachineSpec, SaveRam};
use crate::{Driver, Error, console};

const NAME: &str = "container";
const LINK_SOCKET: &str = "link.sock";
/// The first version of Linux that can shift the owners of a squashfs as it mounts it.
const OLDEST_KERNEL: (u32, u32) = (6, 2);

#[derive(Clone)]
pub struct Container {
    program: PathBuf,
    version: String,
}

impl Container {
    pub const PROGRAM: &str = "runc";

    /// Checks all that the driver needs of this host.
    pub fn find(program: &Path) -> Result<Self, Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(needs("root, to mount disks; start the server as root"));
        }
        let Some(program) = locate(program) else {
            return Err(needs("runc; install it with `sudo apt-get install runc`"));
        };
        if major_minor(&kernel_release()).is_none_or(|version| version < OLDEST_KERNEL) {
            return Err(needs(
                "Linux 6.2 or newer; on Debian 12, install the kernel of bookworm-backports",
            ));
        }
        if !Path::new(loop_device::CONTROL).exists() {
            return Err(needs(
                "loop devices, which a server that is itself a container seldom has",
            ));
        }
        if !Path::new(disk_server::FUSE).exists() {
            return Err(needs("FUSE; load it with `sudo modprobe fuse`"));
        }
        ContainerCgroup::named("").map_err(|error| needs(&error.to_string()))?;

        let version = version_of(&program)?;
        Ok(Self { program, version })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// For a benchmark: how long runc alone takes to run `argv` to its end, on disks that are
    /// mounted already.
    pub async fn time_bare(&self, spec: &MachineSpec, argv: &[&str]) -> Result<Duration, Error> {
        let driver = self.clone();
        let spec = spec.clone();
        let config = bundle::bare_config(argv);
        on_own_thread(move || {
            let _staged = mounts::stage(&spec)?;
            write_config(&config)?;
            let mut command = driver.runc_run(&format!("bare-{}", std::process::id()));

            let started = Instant::now();
            let status = command.stdout(Stdio::null()).status()?;
            if !status.success() {
                return Err(io::Error::other(format!("runc: {status}")).into());
            }
            Ok(started.elapsed())
        })
        .await
    }

    /// The command that runs the staged container. runc keeps its own state on the stage too, so
    /// that goes with it.
    fn runc_run(&self, name: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().stdin(Stdio::null());
        if let Some(path) = std::env::var_os("PATH") {
            command.env("PATH", path);
        }
        command.arg("--root").arg(format!("{STAGE}/state"));
        command.args(["run", "--bundle", STAGE, name]);
        command
    }

    /// Mounts the disks and starts the container. It blocks, and leaves the thread in a mount
    /// namespace of its own.
    fn launch(&self, spec: &MachineSpec) -> Result<(), Error> {
        let folder = Folder::open(&spec.folder)?;
        folder.remove_runtime_files();
        console::rotate(&spec.folder);

        let staged = mounts::stage(spec)?;
        let name = new_name(&spec.folder)?;
        let cgroup = ContainerCgroup::named(&name)?;
        write_config(&bundle::config(spec, staged.first_id, &name))?;

        let container = ContainerRecord {
            cgroup,
            disk: staged.disk,
            device: staged.device,
        };
        let record = Record {
            fingerprint: None,
            container: Some(container),
            ..Record::new(self, spec)
        };
        record.store(&folder)?;

        // An earlier container may have left one.
        let _ = std::fs::remove_file(folder.path(LINK_SOCKET));
        let link = FdMapping {
            parent_fd: UnixListener::bind(folder.path(LINK_SOCKET))?.into(),
            child_fd: LINK_FD,
        };
        let reserved_clusters = FdMapping {
            parent_fd: std::fs::File::from(staged.reserved_clusters).into(),
            child_fd: RESERVED_CLUSTERS_FD,
        };
        self.run_detached(&name, &spec.folder, vec![link, reserved_clusters])
    }

    /// Runs runc, which returns once it has started init with the descriptors in `passed`.
    #[expect(unsafe_code)]
    fn run_detached(&self, name: &str, folder: &Path, passed: Vec<FdMapping>) -> Result<(), Error> {
        let mut command = self.runc_run(name);
        command.arg("--detach");
        command.arg("--preserve-fds").arg(passed.len().to_string());
        command.arg("--pid-file").arg(folder.join(PID_FILE));
        command.stdout(Stdio::null());
        command.stderr(console::new_vmm_log(folder)?);
        command.fd_mappings(passed).map_err(io::Error::other)?;
        // SAFETY: between fork and exec the function makes one system call.
        unsafe { command.pre_exec(die_with_parent) };

        let failed = |source| Error::Start {
            program: self.program.clone(),
            source,
        };
        let status = command.status().map_err(failed)?;
        if !status.success() {
            let summary = console::failure_summary(folder);
            let message = format!("it ended with {status}: {summary}");
            return Err(failed(io::Error::other(message)));
        }
        Ok(())
    }
}

fn needs(requirement: &str) -> Error {
    Error::NoContainers(requirement.into())
}

/// A name for a container and its cgroup that no other has had.
fn new_name(folder: &Path) -> io::Result<String> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let inode = fs::metadata(folder)?.ino();
    Ok(format!("{}{inode}-{}", cgroup::PREFIX, now.as_micros()))
}

fn write_config(config: &serde_json::Value) -> io::Result<()> {
    fs::write(Path::new(STAGE).join("config.json"), config.to_string())
}

/// Has runc end with the server, so that a new server never meets a runc that has yet to make its
/// container.
fn die_with_parent() -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(())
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

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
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

        let driver = self.clone();
        let owned_spec = spec.clone();
        let launched = on_own_thread(move || driver.launch(&owned_spec)).await;
        // After a failure this finds nothing, and removes what runc has left.
        let adopted = crate::adopt(&spec.folder).await;
        launched?;

        let Some(machine) = adopted? else {
            let summary = console::failure_summary(&spec.folder);
            let message = format!("the container ended at once ({summary})");
            return Err(io::Error::other(message).into());
        };
        tracing::debug!(pid = machine.pid(), "container started");
        Ok(machine)
    }

    async fn restore(&self, _: &MachineSpec, _: &Image) -> Result<Machine, Error> {
        Err(Error::Unusable(UnusableRam::ContainerDriver))
    }
}
