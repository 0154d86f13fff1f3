//! A running container, as the host controls it: through its cgroup and its init's process.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_link::container::DISK;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::{LINK, Traces, disk_server, loop_device};
use crate::console::Output;
use crate::disk_errors::DiskErrors;
use crate::launch::{self, Launched, PID_FILE, Record};
use crate::machine::{Afterwards, Control};
use crate::process::{Folder, Process};
use crate::{Error, Machine, Pipe, Port, Usage, blocking};

/// The container that runs in `path`, if there is one. What one that has ended has left is removed.
pub async fn adopt(path: &Path, record: Record, traces: Traces) -> Result<Option<Machine>, Error> {
    let folder = Arc::new(Folder::open(path)?);
    let pid = std::fs::read_to_string(path.join(PID_FILE))
        .ok()
        .and_then(|pid| pid.trim().parse().ok());
    let process = pid.and_then(|pid| Process::open(pid).ok());
    let Some(process) =
        process.filter(|process| process.usage().is_some() && traces.cgroup.holds(process.pid))
    else {
        traces.clear_away(folder.clone()).await;
        launch::tidy(&folder);
        return Ok(None);
    };
    let process = Arc::new(process);
    let log = pipe::OpenOptions::new().open_receiver(folder.path(disk_server::LOG));
    // If its disk server has ended while no server was watching, the log will not say so.
    if !loop_device::is_in_use(&folder.path(&traces.disk))? {
        process.kill();
    }
    let (disk_errors, stalled) = DiskErrors::of(process.clone());
    let outputs = Vec::from_iter(log.map(|log| Output::vmm_log(log, disk_errors.of_disk_server())));
    Ok(Some(Machine::new(
        Launched {
            process,
            folder,
            record,
        },
        Box::new(traces),
        outputs,
        stalled,
    )))
}

#[async_trait]
impl Control for Traces {
    async fn connect(&self, vmm: &Launched, port: Port) -> io::Result<Box<dyn Pipe>> {
        match port {
            Port::Link => Ok(Box::new(UnixStream::connect(vmm.folder.path(LINK)).await?)),
            Port::Spare => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    async fn pause(&self) -> io::Result<()> {
        self.cgroup.set_frozen(true).await
    }

    async fn resume(&self) -> io::Result<()> {
        self.cgroup.set_frozen(false).await
    }

    async fn save(&self, _: &Launched, _: &Path, _: Afterwards) -> io::Result<()> {
        Err(io::Error::other("the `container` driver cannot save RAM"))
    }

    /// A frozen file system would outlive a container that is killed, so it is only written out, with every writer
    /// stopped.
    async fn hold_disk(&self, vmm: &Launched) -> io::Result<()> {
        self.pause().await?;
        let (disk, device) = (
            Path::new(&format!("/proc/{}/root{DISK}", vmm.process.pid)).to_owned(),
            self.device,
        );
        blocking(move || {
            let folder = Folder::open_exactly(&disk)?;
            let disk = fs_err::File::open(folder.path(""))?;
            match disk.metadata()?.dev() == device {
                true => Ok(rustix::fs::syncfs(disk)?),
                false => Err(io::Error::other(
                    "the container's disk is not where it was mounted",
                )),
            }
        })
        .await
    }

    fn usage(&self, _: Usage) -> Usage {
        self.cgroup.usage()
    }

    fn written(&self, _: &Launched) -> u64 {
        loop_device::written(self.device)
    }

    fn abandon_disk(&self, folder: &Folder) {
        disk_server::abandon(folder);
    }

    async fn clear_away(&self, folder: Arc<Folder>) {
        self.abandon_disk(&folder);
        let traces = self.clone();
        let clear = move || {
            traces.cgroup.remove();
            // The next start waits again, and says so if the disk is still mounted.
            loop_device::open_unmounted(&folder.path(&traces.disk)).map(drop)
        };
        let _ = blocking(clear).await;
    }
}
