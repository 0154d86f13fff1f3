//! Pauses, saves and loads a running QEMU.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::blocking;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::board::Board;
use super::monitor::Monitor;
use super::sockets::{LINK, SPARE};
use crate::Pipe;
use crate::folder::OUT;
use crate::launch::LaunchedProcess;
use crate::machine::{AfterSave, Control};
use crate::ram::{self, BASE, Image, Mapping, PAGES, STATE, STREAM};
use crate::spec::{Port, SaveRam};

const COPY_BUFFER: usize = 1 << 20;
/// A limit on a migration's bytes per second that is too high to ever apply.
const UNLIMITED_BANDWIDTH: u64 = 1 << 40;
/// How long to wait for our own end of a migration to fail, once QEMU's has.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Running {
    monitor: Monitor,
}

#[async_trait]
impl Control for Running {
    async fn connect(&self, vmm: &LaunchedProcess, port: Port) -> io::Result<Box<dyn Pipe>> {
        let socket = match port {
            Port::Link => LINK,
            Port::Spare => SPARE,
        };
        Ok(Box::new(socket.connect(&vmm.folder).await?))
    }

    async fn pause(&self) -> io::Result<()> {
        self.monitor.run("stop").await?;
        Ok(())
    }

    async fn resume(&self) -> io::Result<()> {
        // QEMU refuses while it is finishing a migration, which an earlier server may have begun.
        if let Err(error) = self.monitor.run("cont").await {
            tracing::info!(%error, "QEMU does not resume; cancelling its migration");
            self.monitor.run("migrate_cancel").await?;
            self.monitor.poll("query-status", is_done_sending).await?;
            self.monitor.run("cont").await?;
        }
        Ok(())
    }

    async fn save(&self, vmm: &LaunchedProcess, into: &Path, _: AfterSave) -> io::Result<()> {
        // QEMU goes on reading the link into guest RAM while it is paused, until it has seen the
        // link's end.
        self.monitor.poll("query-chardev", is_link_closed).await?;
        self.pause().await?;

        let Some(ram) = self.accessible_ram(vmm).await else {
            return self.migrate(into).await;
        };
        if let Err(error) = self.save_devices(vmm, into).await {
            tracing::warn!(%error, "cannot save the devices alone; saving RAM in full");
            return self.migrate(into).await;
        }

        let base = vmm.folder.path(BASE);
        let into = into.to_owned();
        blocking(move || {
            // A machine that has booted, or has loaded a full migration, maps no base.
            let base = if base.exists() {
                Some(base.as_path())
            } else {
                None
            };
            ram::save(&ram, base, &into)
        })
        .await
    }
}

impl Running {
    pub fn new(monitor: Monitor) -> Self {
        Self { monitor }
    }

    /// The guest's RAM, if its changed pages are to be copied straight out of QEMU, and can be.
    async fn accessible_ram(&self, vmm: &LaunchedProcess) -> Option<Mapping> {
        if vmm.record.save == SaveRam::Full {
            return None;
        }
        match self.find_ram(vmm).await {
            Ok(ram) if ram.is_accessible() => return Some(ram),
            Ok(_) => tracing::debug!("the VMM's memory cannot be read; saving RAM in full"),
            Err(error) => tracing::warn!(%error, "cannot find the guest's RAM; saving it in full"),
        }
        None
    }

    /// Asks QEMU where in its own memory the guest's RAM is.
    async fn find_ram(&self, vmm: &LaunchedProcess) -> io::Result<Mapping> {
        let board = Board::of_guest();
        let command = json!({"command-line": format!("gpa2hva {:#x}", board.probe_address)});
        let answer = self.monitor.call("human-monitor-command", command).await?;

        let start =
            last_address_in(&answer).and_then(|probe| probe.checked_sub(board.probe_offset));
        let Some(start) = start else {
            let message = format!("QEMU does not say where RAM is: {answer}");
            return Err(io::Error::other(message));
        };
        Mapping::at(vmm.process.pid, start, vmm.record.ram_mib)
    }

    /// Saves everything but RAM. Despite its name, the command needs no Xen.
    async fn save_devices(&self, vmm: &LaunchedProcess, into: &Path) -> io::Result<()> {
        let file = format!("{OUT}/{STATE}");
        let arguments = json!({"filename": file, "live": false});
        self.monitor
            .call("xen-save-devices-state", arguments)
            .await?;
        fs_err::rename(vmm.folder.path(file), into.join(STATE))
    }

    /// Saves the whole machine as QEMU's migration stream.
    async fn migrate(&self, into: &Path) -> io::Result<()> {
        let file = fs_err::File::create(into.join(STREAM))?;
        let stream = self.start_migration().await?;
        let mut receive = pin!(blocking(move || copy(stream, file)));
        let mut finish = pin!(self.monitor.poll("query-migrate", has_migration_ended));

        // If both ends fail, ours has the cause, such as a full disk.
        tokio::select! {
            biased;
            received = &mut receive => {
                // QEMU must have seen a failure before it can be resumed.
                let migration = finish.await?;
                received?;
                check_completed(&migration)
            }
            migration = &mut finish => {
                let completed = check_completed(&migration?);
                if completed.is_ok() {
                    return receive.await;
                }
                if let Ok(received) = timeout(CAUSE_TIMEOUT, receive).await {
                    received?;
                }
                completed
            }
        }
    }

    /// Returns the socket that QEMU writes the stream to.
    async fn start_migration(&self) -> io::Result<std::os::unix::net::UnixStream> {
        // A confined QEMU may not connect to a socket, so it is handed one.
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        self.monitor
            .pass_descriptor("migration", theirs.into())
            .await?;
        let parameters = json!({"max-bandwidth": UNLIMITED_BANDWIDTH});
        self.monitor
            .call("migrate-set-parameters", parameters)
            .await?;
        let destination = json!({"uri": "fd:migration"});
        self.monitor.call("migrate", destination).await?;
        Ok(ours)
    }

    /// Loads `image`, and leaves the machine paused. `incoming` is the other end of the socket that
    /// QEMU is waiting on.
    pub async fn load(
        &self,
        vmm: &LaunchedProcess,
        image: &Image,
        incoming: UnixStream,
    ) -> io::Result<()> {
        // Devices look at their queues in RAM as they load, so that comes first.
        if image.has(PAGES) {
            let ram = self.find_ram(vmm).await?;
            let pages = image.path(PAGES);
            blocking(move || ram::load(&ram, &pages)).await?;
        }
        send_state(image, incoming).await?;
        self.monitor.poll("query-status", is_done_loading).await?;
        Ok(())
    }
}

/// Writes the image's full migration, or else its devices' state, and closes the socket.
async fn send_state(image: &Image, mut incoming: UnixStream) -> io::Result<()> {
    if !image.has(STREAM) {
        let state = fs_err::read(image.path(STATE))?;
        return incoming.write_all(&state).await;
    }
    let stream = fs_err::File::open(image.path(STREAM))?;
    let incoming = incoming.into_std()?;
    incoming.set_nonblocking(false)?;
    blocking(move || copy(stream, incoming)).await
}

fn copy(from: impl Read, mut to: impl Write) -> io::Result<()> {
    io::copy(&mut BufReader::with_capacity(COPY_BUFFER, from), &mut to)?;
    Ok(())
}

/// The hexadecimal address at the end of an answer of the human monitor.
fn last_address_in(answer: &Value) -> Option<usize> {
    let (_, digits) = answer.as_str()?.trim().rsplit_once("0x")?;
    usize::from_str_radix(digits, 16).ok()
}

fn is_link_closed(chardevs: &Value) -> bool {
    let mut chardevs = chardevs.as_array().into_iter().flatten();
    let Some(link) = chardevs.find(|chardev| chardev["label"] == LINK.id) else {
        return false;
    };
    let description = link["filename"].as_str().unwrap_or_default();
    description.starts_with("disconnected:")
}

fn is_done_sending(machine: &Value) -> bool {
    machine["status"] != "finish-migrate"
}

fn is_done_loading(machine: &Value) -> bool {
    machine["status"] != "inmigrate"
}

fn has_migration_ended(migration: &Value) -> bool {
    matches!(
        migration["status"].as_str(),
        Some("completed" | "failed" | "cancelled")
    )
}

fn check_completed(migration: &Value) -> io::Result<()> {
    if migration["status"] == "completed" {
        return Ok(());
    }
    let message = format!("QEMU could not save: {}", migration["error-desc"]);
    Err(io::Error::other(message))
}
