//! Pauses, saves and loads a running QEMU.

use std::io;
use std::path::Path;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::board::Board;
use super::monitor::Monitor;
use super::{LINK, SPARE};
use crate::launch::{Launched, OUT};
use crate::machine::{Afterwards, Control};
use crate::ram::{self, BASE, Mapping, PAGES, STATE, STREAM};
use crate::{Image, Pipe, Port, SaveRam, blocking};

#[derive(Clone)]
pub struct Running(pub Monitor);

#[async_trait]
impl Control for Running {
    async fn connect(&self, vmm: &Launched, port: Port) -> io::Result<Box<dyn Pipe>> {
        let (name, _) = if port == Port::Link { LINK } else { SPARE };
        Ok(Box::new(UnixStream::connect(vmm.folder.path(name)).await?))
    }

    async fn pause(&self) -> io::Result<()> {
        self.0.run("stop").await.map(drop)
    }

    async fn resume(&self) -> io::Result<()> {
        // It refuses while it is finishing a migration, which an earlier server may have begun.
        if self.0.run("cont").await.is_err() {
            self.0.run("migrate_cancel").await?;
            self.0
                .until("query-status", |now| {
                    (now["status"] != "finish-migrate").then_some(())
                })
                .await?;
            self.0.run("cont").await?;
        }
        Ok(())
    }

    async fn save(&self, vmm: &Launched, into: &Path, _: Afterwards) -> io::Result<()> {
        // QEMU goes on reading the link into guest RAM while it is paused, until it has seen the link's end.
        let closed = |all: &Value| {
            let link = all
                .as_array()?
                .iter()
                .find(|chardev| chardev["label"] == "link")?;
            link["filename"]
                .as_str()?
                .starts_with("disconnected:")
                .then_some(())
        };
        self.0.until("query-chardev", closed).await?;
        self.pause().await?;
        let ram = match vmm.record.save {
            SaveRam::Changed => self.ram(vmm).await.ok().filter(|ram| ram.is_reachable()),
            SaveRam::Full => None,
        };
        match ram {
            Some(ram) if self.save_devices(vmm, into).await.is_ok() => {
                let (base, into) = (vmm.folder.path(BASE), into.to_owned());
                blocking(move || ram::save(&ram, base.exists().then_some(&base), &into)).await
            }
            _ => self.migrate(into).await,
        }
    }
}

impl Running {
    async fn ram(&self, vmm: &Launched) -> io::Result<Mapping> {
        let (landmark, offset) = Board::of_guest().landmark;
        let said = self
            .0
            .call(
                "human-monitor-command",
                json!({"command-line": format!("gpa2hva {landmark:#x}")}),
            )
            .await?;
        let address = said
            .as_str()
            .and_then(|said| usize::from_str_radix(said.trim().rsplit_once("0x")?.1, 16).ok());
        let address = address.and_then(|address| address.checked_sub(offset));
        let address = address
            .ok_or_else(|| io::Error::other(format!("QEMU does not say where RAM is: {said}")))?;
        Mapping::at(vmm.process.pid, address, vmm.record.ram_mib)
    }

    /// Despite its name the command needs no Xen. It saves everything but RAM.
    async fn save_devices(&self, vmm: &Launched, into: &Path) -> io::Result<()> {
        let file = format!("{OUT}/{STATE}");
        self.0
            .call(
                "xen-save-devices-state",
                json!({"filename": file, "live": false}),
            )
            .await?;
        fs_err::rename(vmm.folder.path(file), into.join(STATE))
    }

    async fn migrate(&self, into: &Path) -> io::Result<()> {
        let mut file = fs_err::File::create(into.join(STREAM))?;
        // A confined QEMU may not connect to a socket, so it is handed one.
        let (stream, qemus_end) = std::os::unix::net::UnixStream::pair()?;
        self.0.give("migration", qemus_end.into()).await?;
        self.0
            .call(
                "migrate-set-parameters",
                json!({"max-bandwidth": 1u64 << 40}),
            )
            .await?;
        self.0
            .call("migrate", json!({"uri": "fd:migration"}))
            .await?;
        let receive = blocking(move || {
            io::copy(
                &mut io::BufReader::with_capacity(1 << 20, stream),
                &mut file,
            )
        });
        let finish = self
            .0
            .until("query-migrate", |now| match now["status"].as_str()? {
                "completed" => Some(Ok(())),
                "failed" | "cancelled" => Some(Err(io::Error::other(format!(
                    "QEMU could not save: {}",
                    now["error-desc"]
                )))),
                _ => None,
            });
        let (mut receive, mut finish) = (std::pin::pin!(receive), std::pin::pin!(finish));
        tokio::select! {
            biased;
            // QEMU must have seen the failure before it can be resumed, and ours is the one with the cause.
            received = &mut receive => received.and(finish.await?),
            finished = &mut finish => match finished? {
                Ok(()) => receive.await.map(drop),
                Err(error) => tokio::time::timeout(std::time::Duration::from_secs(1), receive)
                    .await
                    .unwrap_or(Ok(0))
                    .and(Err(error)),
            },
        }
    }

    /// `incoming` is the other end of the socket that QEMU is waiting on.
    pub async fn load(
        &self,
        vmm: &Launched,
        image: &Image,
        mut incoming: UnixStream,
    ) -> io::Result<()> {
        // Devices look at their queues in RAM as they load, so that comes first.
        if image.has(PAGES) {
            let (ram, pages) = (self.ram(vmm).await?, image.path(PAGES));
            blocking(move || ram::load(&ram, &pages)).await?;
        }
        if image.has(STREAM) {
            let (stream, mut incoming) = (
                fs_err::File::open(image.path(STREAM))?,
                incoming.into_std()?,
            );
            incoming.set_nonblocking(false)?;
            blocking(move || {
                io::copy(
                    &mut io::BufReader::with_capacity(1 << 20, stream),
                    &mut incoming,
                )
            })
            .await?;
        } else {
            incoming
                .write_all(&fs_err::read(image.path(STATE))?)
                .await?;
            drop(incoming);
        }
        self.0
            .until("query-status", |now| {
                (now["status"] != "inmigrate").then_some(())
            })
            .await
    }
}
