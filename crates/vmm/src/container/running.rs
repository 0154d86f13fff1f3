//! A running container, as the host controls it: through its cgroup and its init's process.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_base::blocking;
use dormouse_link::container::DISK;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::{LINK_SOCKET, disk_server, loop_device};
use crate::console::Output;
use crate::disk_errors::DiskErrors;
use crate::folder::{Folder, PID_FILE};
use crate::launch::LaunchedProcess;
use crate::machine::{AfterSave, Control, Machine};
use crate::process::{Process, Usage};
use crate::record::{ContainerRecord, Record};
use crate::spec::Port;
use crate::{Error, Pipe};

struct Running {
    container: ContainerRecord,
}

/// The container that runs in `path`, if there is one. If it has ended, what it has left is
/// removed.
pub async fn adopt(
    path: &Path,
    record: Record,
    container: ContainerRecord,
) -> Result<Option<Machine>, Error> {
    let folder = Arc::new(Folder::open(path)?);
    let running = Running { container };
    let Some(process) = running.find_init(path) else {
        running.clean_up(folder.clone()).await;
        folder.remove_runtime_files();
        return Ok(None);
    };
    let process = Arc::new(process);

    let log = pipe::OpenOptions::new().open_receiver(folder.path(disk_server::LOG));
    // If the disk server has ended while no server was watching, the log will not say so.
    if !loop_device::is_locked(&folder.path(&running.container.disk))? {
        tracing::warn!(
            pid = process.pid,
            "a container has lost its disk server; killing it"
        );
        process.kill();
    }

    let (disk_errors, stalled) = DiskErrors::new(process.clone());
    let mut outputs = Vec::new();
    if let Ok(log) = log {
        outputs.push(Output::vmm_log(log, disk_errors.of_disk_server()));
    }
    let init = LaunchedProcess {
        process,
        folder,
        record,
    };
    Ok(Some(Machine::new(
        init,
        Box::new(running),
        outputs,
        stalled,
    )))
}

impl Running {
    fn find_init(&self, folder: &Path) -> Option<Process> {
        let text = std::fs::read_to_string(folder.join(PID_FILE)).ok()?;
        let process = Process::open(text.trim().parse().ok()?).ok()?;
        // The pid may have become another process's.
        if !self.container.cgroup.has_running(process.pid) {
            return None;
        }
        Some(process)
    }
}

#[async_trait]
impl Control for Running {
    async fn connect(&self, vmm: &LaunchedProcess, port: Port) -> io::Result<Box<dyn Pipe>> {
        if port == Port::Spare {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let socket = UnixStream::connect(vmm.folder.path(LINK_SOCKET)).await?;
        Ok(Box::new(socket))
    }

    async fn pause(&self) -> io::Result<()> {
        self.container.cgroup.set_frozen(true).await
    }

    async fn resume(&self) -> io::Result<()> {
        self.container.cgroup.set_frozen(false).await
    }

    async fn save(&self, _: &LaunchedProcess, _: &Path, _: AfterSave) -> io::Result<()> {
        Err(io::Error::other("the `container` driver cannot save RAM"))
    }

    /// A frozen file system would outlive a container that is killed, so it is only written out,
    /// with every writer stopped.
    async fn hold_disk(&self, vmm: &LaunchedProcess) -> io::Result<()> {
        self.pause().await?;
        let init = vmm.process.pid;
        let device = self.container.device;
        blocking(move || sync_disk(init, device)).await
    }

    fn usage(&self, _: Usage) -> Usage {
        self.container.cgroup.usage()
    }

    fn written(&self, _: &LaunchedProcess) -> u64 {
        loop_device::bytes_written(self.container.device).unwrap_or_default()
    }

    fn abandon_disk(&self, folder: &Folder) {
        disk_server::abandon(folder);
    }

    async fn clean_up(&self, folder: Arc<Folder>) {
        self.abandon_disk(&folder);
        let container = self.container.clone();
        // The next start waits again, and fails if the disk is still mounted.
        if let Err(error) = blocking(move || remove(&container, &folder)).await {
            tracing::warn!(%error, "cannot wait for a container's disk to be unmounted");
        }
    }
}

/// Writes out the disk of the container whose init has this pid, if it is still mounted from
/// `device`.
fn sync_disk(init: u32, device: u64) -> io::Result<()> {
    let mount_point = format!("/proc/{init}/root{DISK}");
    let folder = Folder::open_no_follow(Path::new(&mount_point))?;
    let disk = fs_err::File::open(folder.own_path())?;
    if disk.metadata()?.dev() != device {
        return Err(io::Error::other(
            "the container's disk is not where it was mounted",
        ));
    }
    rustix::fs::syncfs(disk)?;
    Ok(())
}

/// Kills what is left of a container, and waits until its disk has been unmounted.
fn remove(container: &ContainerRecord, folder: &Folder) -> io::Result<()> {
    container.cgroup.remove();
    loop_device::lock_disk(&folder.path(&container.disk))?;
    Ok(())
}
