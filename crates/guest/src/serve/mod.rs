//! Answers the host's requests, each on its own stream and task.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dormouse_link::message::{
    self, ByteBuf, Extent, Failure, FailureKind, Identity, Reply, Request, Spawn, Status,
};
use dormouse_link::{Link, Stream};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};

use crate::process::{Process, Table};
use crate::workload::Workload;
use crate::{disk_space, disks, export, files, identity, net, out_of_memory, trial};

/// The wait before a service that has failed is started again. It doubles up to the second, unless it ran that long.
const RESTART_AFTER: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));

#[derive(Default)]
struct Guest {
    /// The workload, and where its further disks go.
    mounted: Mutex<Option<(Arc<Workload>, Vec<String>)>>,
    processes: Table,
    /// Its arguments, once it has been asked for.
    systemd: OnceLock<Vec<String>>,
    /// Told whenever the workload has been started afresh.
    reboots: watch::Sender<()>,
    /// For a workload that is started afresh, which has an empty /run.
    latest_identity: watch::Sender<Option<Arc<Identity>>>,
    /// Locked for the whole of a freeze or a thaw, since a new host may ask while an earlier one's request is under way.
    condition: Mutex<Condition>,
}

#[derive(Default)]
struct Condition {
    identity: Option<Arc<Identity>>,
    disk_frozen: bool,
}

pub async fn serve(link: Link) {
    let guest = Arc::new(Guest::default());
    while let Some(stream) = link.accept().await {
        // A request fails here only when the host has gone, and then there is nobody to tell.
        tokio::spawn(guest.clone().answer(stream));
    }
}

impl Guest {
    async fn answer(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        let request = match message::receive(&mut stream).await {
            Ok(request) => request,
            Err(error) => {
                return message::send(
                    &mut stream,
                    &Reply::<()>::Err(Failure::io("read the request", &error)),
                )
                .await;
            }
        };
        let processes = &self.processes;
        let done = match request {
            Request::Ping => {
                return message::send(&mut stream, &Reply::Ok(identity::boot_id())).await;
            }
            Request::Configure(identity) => {
                return message::send(&mut stream, &self.configure(identity).await).await;
            }
            Request::Stir(number) => {
                return message::send(
                    &mut stream,
                    &blocking(move || Ok(trial::stir(number)?)).await,
                )
                .await;
            }
            Request::Connect { port } => {
                if self.systemd.get().is_some() {
                    let _ = self.workload().await; // It may have been powered off.
                }
                return net::admit(port, stream).await;
            }
            Request::Supervise(spawn) => {
                let first = async {
                    processes
                        .spawn(&self.workload().await?, spawn.clone())
                        .await
                }
                .await;
                first.iter().for_each(|process| {
                    drop(tokio::spawn(
                        self.clone().supervise(process.clone(), spawn.clone()),
                    ))
                });
                return message::send(&mut stream, &first.map(|process| process.describe())).await;
            }
            Request::StartSystemd { env } => {
                let arguments = || {
                    env.iter()
                        .map(|(name, value)| format!("systemd.setenv={name}={value}"))
                        .collect()
                };
                async {
                    self.workload()
                        .await?
                        .start_systemd(self.systemd.get_or_init(arguments))
                        .await
                }
                .await
            }
            Request::Spawn(spawn) => {
                let attach = spawn.attach;
                return match async { processes.spawn(&self.workload().await?, spawn).await }.await {
                    Ok(process) if attach => process.attach(stream, Some(0)).await,
                    started => {
                        message::send(&mut stream, &started.map(|process| process.describe())).await
                    }
                };
            }
            Request::DiskUsed => {
                return message::send(&mut stream, &blocking(|| Ok(disk_space::used()?)).await)
                    .await;
            }
            Request::FreeExtents => {
                return message::send(&mut stream, &self.free_extents().await).await;
            }
            Request::WatchKills => return out_of_memory::report_kills(stream).await,
            Request::LimitDisk(bytes) => limit_disk(bytes),
            Request::List => return message::send(&mut stream, &Reply::Ok(processes.list())).await,
            Request::Download(transfer) => {
                return self
                    .transfer(stream, move |stream, runtime| {
                        files::download(&transfer, stream, runtime)
                    })
                    .await;
            }
            Request::ReadFolder(transfer) => {
                return self
                    .transfer(stream, move |stream, runtime| {
                        files::read_folder(&transfer, stream, runtime)
                    })
                    .await;
            }
            Request::Upload(transfer) => {
                return self
                    .transfer(stream, move |stream, runtime| {
                        files::upload(&transfer, stream, runtime)
                    })
                    .await;
            }
            Request::Files { user, operation } => {
                return self
                    .transfer(stream, move |stream, runtime| {
                        files::operate(&user, operation, stream, runtime)
                    })
                    .await;
            }
            Request::Export { whole } => return self.export(stream, whole).await,
            Request::Attach { process, offset } => match processes.find(&process) {
                Ok(process) => return process.attach(stream, offset).await,
                Err(failure) => Err(failure),
            },
            Request::Acknowledge { process, offset } => processes
                .find(&process)
                .map(|process| process.acknowledge(offset)),
            Request::Input {
                process,
                offset,
                close,
            } => {
                async {
                    processes
                        .find(&process)?
                        .input(&mut stream, offset, close)
                        .await
                }
                .await
            }
            Request::Signal { process, signal } => processes
                .find(&process)
                .and_then(|process| process.signal(signal)),
            Request::Resize { process, size } => processes
                .find(&process)
                .and_then(|process| process.resize(size)),
            Request::Mount { extra, for_layer } => self.mount(extra, for_layer).await,
            Request::Freeze { disk } => self.freeze(disk).await,
            Request::Thaw => self.condition.lock().await.thaw().await,
            Request::Sync => blocking(|| Ok(disks::sync()?)).await,
            Request::Halt => self.halt().await,
        };
        message::send(&mut stream, &done).await
    }

    async fn mount(&self, extra: Vec<String>, for_layer: bool) -> Reply<()> {
        let mut mounted = self.mounted.lock().await;
        if mounted.is_none() {
            let targets = extra.clone();
            *mounted = Some((
                blocking(move || {
                    disks::assemble(for_layer).and_then(|()| Workload::start(targets))
                })
                .await?,
                extra,
            ));
        }
        Ok(())
    }

    /// A service that ends well, or is asked to, stays ended until a reboot.
    async fn supervise(self: Arc<Self>, mut process: Arc<Process>, spawn: Spawn) {
        let (shortest, longest) = RESTART_AFTER;
        let (mut wait, mut runs) = (shortest, 1u64..);
        loop {
            let (started, mut reboots) = (Instant::now(), self.reboots.subscribe());
            if let Status::Code(0) | Status::Signal(libc::SIGTERM | libc::SIGINT) =
                process.ended().await
            {
                let _ = reboots.changed().await; // The sender is ours.
            }
            wait = if started.elapsed() < longest {
                wait
            } else {
                shortest
            };
            process = loop {
                tokio::time::sleep(wait).await;
                wait = longest.min(wait * 2);
                let Ok(workload) = self.workload().await else {
                    return;
                };
                let id = format!("{}-{}", spawn.id, runs.next().unwrap_or_default());
                if let Ok(process) = self
                    .processes
                    .spawn(
                        &workload,
                        Spawn {
                            id,
                            ..spawn.clone()
                        },
                    )
                    .await
                {
                    break process;
                }
            };
        }
    }

    /// Starts the workload afresh if its first process has ended, as systemd does at a reboot.
    async fn workload(&self) -> Reply<Arc<Workload>> {
        let mut mounted = self.mounted.lock().await;
        let (workload, extra) = mounted
            .as_mut()
            .ok_or_else(|| Failure::new(FailureKind::Other, "no disk is mounted"))?;
        if !workload.is_alive() {
            let targets = extra.clone();
            *workload = blocking(|| Workload::start(targets)).await?;
            let identity = self.latest_identity.borrow().clone();
            let write = move |_: &_| {
                identity
                    .iter()
                    .for_each(|identity| identity::write_files(identity));
                Ok(())
            };
            workload.visit(write).await?;
            if let Some(arguments) = self.systemd.get() {
                workload.start_systemd(arguments).await?;
            }
            self.reboots.send_replace(());
        }
        Ok(workload.clone())
    }

    async fn freeze(&self, disk: bool) -> Reply<()> {
        let mut condition = self.condition.lock().await;
        Workload::set_frozen(true).map_err(|error| Failure::io("freeze the workload", &error))?;
        self.mounted
            .lock()
            .await
            .iter()
            .for_each(|(workload, _)| workload.prepare_job());
        if disk {
            condition.disk_frozen = true;
            blocking(|| Ok(disks::freeze()?)).await?;
        }
        Ok(())
    }

    async fn free_extents(&self) -> Reply<Vec<Extent>> {
        let condition = self.condition.lock().await;
        if !condition.disk_frozen {
            return Err(Failure::new(FailureKind::Invalid, "the disk is not frozen"));
        }
        blocking(|| Ok(disk_space::free_extents()?)).await
    }

    /// The workload runs again only once all of it is in place.
    async fn configure(&self, identity: Identity) -> Reply<Option<String>> {
        let mut condition = self.condition.lock().await;
        identity::set_up_kernel(&identity)
            .map_err(|error| Failure::io("set the clock, entropy and name", &error))?;
        limit_disk(identity.disk_limit)?;
        if !condition
            .identity
            .as_ref()
            .is_some_and(|old| identity::is_same(old, &identity))
        {
            if let Err(error) = identity::renew_boot_id() {
                eprintln!("init: cannot write the boot id: {error}");
            }
            self.processes.detach_all();
            condition.thaw_disk().await?;
            let identity = Arc::new(identity);
            let lent = identity.clone();
            self.latest_identity.send_replace(Some(identity.clone()));
            let write = move |_: &_| {
                identity::write_files(&lent);
                Ok(())
            };
            // A frozen workload could not be started afresh.
            let mounted = self
                .mounted
                .lock()
                .await
                .clone()
                .filter(|(workload, _)| workload.is_alive());
            let workload = match mounted {
                Some((workload, _)) => workload,
                None => condition.thaw().await.map(|()| self.workload())?.await?,
            };
            workload.visit(write).await?;
            workload.restart_journald();
            condition.identity = Some(identity);
        }
        condition.thaw().await.map(|()| Some(identity::boot_id()))
    }

    async fn halt(&self) -> Reply<()> {
        let mut condition = self.condition.lock().await;
        let mut mounted = self.mounted.lock().await;
        let Some((workload, _)) = mounted.clone() else {
            return Ok(());
        };
        condition.thaw().await?;
        blocking(move || Ok(workload.stop().and_then(|()| disks::freeze())?)).await?;
        condition.disk_frozen = true;
        *mounted = None;
        Ok(())
    }

    async fn export(&self, mut stream: Stream, whole: bool) -> io::Result<()> {
        let ca_pem = self
            .condition
            .lock()
            .await
            .identity
            .as_ref()
            .map(|identity| identity.ca_pem.clone());
        let (workload, runtime) = (self.mounted.lock().await.take(), Handle::current());
        let write = move || {
            let out = io::BufWriter::with_capacity(
                files::CHUNK,
                files::Chunks {
                    stream: &mut stream,
                    runtime: &runtime,
                },
            );
            let stopped = workload
                .iter()
                .try_for_each(|(workload, _)| workload.stop());
            let written =
                stopped.and_then(|()| export::write(out, whole, &ca_pem.unwrap_or_default()));
            let last = written
                .map(|()| ByteBuf::new())
                .map_err(|error| Failure::io("export the files", &error));
            runtime.block_on(message::send(&mut stream, &last))
        };
        tokio::task::spawn_blocking(write).await?
    }

    async fn transfer<T: serde::Serialize + Send + Sync + 'static>(
        &self,
        stream: Stream,
        work: impl FnOnce(&mut Stream, &Handle) -> Reply<T> + Send + 'static,
    ) -> io::Result<()> {
        let (stream, runtime) = (Arc::new(Mutex::new(stream)), Handle::current());
        let lent = stream.clone();
        let done = async {
            self.workload()
                .await?
                .enter(move |_| work(&mut lent.blocking_lock(), &runtime))
                .await
        };
        let done = done.await;
        message::send(&mut *stream.lock().await, &done).await
    }
}

impl Condition {
    async fn thaw_disk(&mut self) -> Reply<()> {
        if self.disk_frozen {
            blocking(|| Ok(disks::thaw()?)).await?;
            self.disk_frozen = false;
        }
        Ok(())
    }

    async fn thaw(&mut self) -> Reply<()> {
        self.thaw_disk().await?;
        Workload::set_frozen(false).map_err(|error| Failure::io("thaw the workload", &error))
    }
}

fn limit_disk(bytes: Option<u64>) -> Reply<()> {
    disk_space::limit(bytes).map_err(|error| Failure::io("limit the disk", &error))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Reply<T> {
    let done = tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|panic| Err(panic.into()));
    done.map_err(|error| Failure::new(FailureKind::Other, format!("{error:#}")))
}
