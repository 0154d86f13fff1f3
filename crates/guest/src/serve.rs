//! Answers the host's requests, each on its own stream and task.

use std::io;
use std::sync::Arc;

use dormouse_link::message::{self, ByteBuf, Failure, FailureKind, Reply, Request, Transfer};
use dormouse_link::{Link, Stream};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::process::Table;
use crate::workload::Workload;
use crate::{disks, files, identity};

#[derive(Default)]
struct Guest {
    /// The workload, and where its further disks go.
    mounted: Mutex<Option<(Arc<Workload>, Vec<String>)>>,
    processes: Table,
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
                return message::send(&mut stream, &Reply::<()>::Err(Failure::io("read the request", &error))).await;
            }
        };
        let processes = &self.processes;
        let done = match request {
            Request::Ping => {
                let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
                return message::send(&mut stream, &Reply::Ok(id.trim())).await;
            }
            Request::Spawn(spawn) => {
                let started = async { processes.spawn(&self.workload().await?, spawn).await };
                return message::send(&mut stream, &started.await).await;
            }
            Request::List => return message::send(&mut stream, &Reply::Ok(processes.list())).await,
            Request::Download(transfer) => return self.transfer(stream, transfer, files::download).await,
            Request::Upload(transfer) => return self.transfer(stream, transfer, files::upload).await,
            Request::Attach { process, offset } => match processes.find(&process) {
                Ok(process) => return process.attach(stream, offset).await,
                Err(failure) => Err(failure),
            },
            Request::Acknowledge { process, offset } => {
                processes.find(&process).map(|process| process.acknowledge(offset))
            }
            Request::Input { process, offset, close } => {
                async { processes.find(&process)?.input(&mut stream, offset, close).await }.await
            }
            Request::Signal { process, signal } => processes.find(&process).and_then(|process| process.signal(signal)),
            Request::Resize { process, size } => processes.find(&process).and_then(|process| process.resize(size)),
            Request::Mount { extra } => self.mount(extra).await,
            Request::Configure(identity) => {
                async { self.workload().await?.enter(move |_| identity::configure(&identity)).await }.await
            }
            Request::Sync => blocking(|| Ok(disks::sync()?)).await,
            Request::Halt => self.halt().await,
        };
        message::send(&mut stream, &done).await
    }

    async fn mount(&self, extra: Vec<String>) -> Reply<()> {
        let mut mounted = self.mounted.lock().await;
        if mounted.is_none() {
            let targets = extra.clone();
            *mounted = Some((blocking(|| disks::assemble().and_then(|()| Workload::start(targets))).await?, extra));
        }
        Ok(())
    }

    /// Starts the workload afresh if root has found a way to kill its first process.
    async fn workload(&self) -> Reply<Arc<Workload>> {
        let mut mounted = self.mounted.lock().await;
        let (workload, extra) =
            mounted.as_mut().ok_or_else(|| Failure::new(FailureKind::Other, "no disk is mounted"))?;
        if !workload.is_alive() {
            let targets = extra.clone();
            *workload = blocking(|| Workload::start(targets)).await?;
        }
        Ok(workload.clone())
    }

    async fn halt(&self) -> Reply<()> {
        let mut mounted = self.mounted.lock().await;
        let Some((workload, _)) = mounted.clone() else { return Ok(()) };
        blocking(move || Ok(workload.stop().and_then(|()| disks::freeze())?)).await?;
        *mounted = None;
        Ok(())
    }

    async fn transfer(
        &self,
        stream: Stream,
        transfer: Transfer,
        work: fn(&Transfer, &mut Stream, &Handle) -> Reply<ByteBuf>,
    ) -> io::Result<()> {
        let (stream, runtime) = (Arc::new(Mutex::new(stream)), Handle::current());
        let lent = stream.clone();
        let done =
            async { self.workload().await?.enter(move |_| work(&transfer, &mut lent.blocking_lock(), &runtime)).await };
        let done = done.await;
        message::send(&mut *stream.lock().await, &done).await
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Reply<T> {
    let done = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    done.map_err(|error| Failure::new(FailureKind::Other, format!("{error:#}")))
}
