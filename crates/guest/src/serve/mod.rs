//! Answers the host's requests, each on its own stream and task. This file only dispatches them.

mod guest;
mod supervise;

use std::io;
use std::sync::Arc;

use dormouse_link::message::{self, ByteBuf, Failure, Reply, Request, Selector, Spawn};
use dormouse_link::{Link, Stream};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use self::guest::{Guest, limit_disk};
use crate::threads::blocking;
use crate::workload::Workload;
use crate::{boot_id, disk_space, disks, export, files, net, out_of_memory, trial};

pub async fn serve(link: Link) {
    let guest = Arc::new(Guest::default());
    while let Some(stream) = link.accept().await {
        // A request fails here only when the host has gone, and then there is nobody to tell.
        tokio::spawn(answer(guest.clone(), stream));
    }
}

async fn answer(guest: Arc<Guest>, mut stream: Stream) -> io::Result<()> {
    let request = match message::receive(&mut stream).await {
        Ok(request) => request,
        Err(error) => return refuse(stream, Failure::io("read the request", &error)).await,
    };
    let processes = &guest.processes;

    match request {
        // The guest's life cycle.
        Request::Ping => reply(stream, Ok(boot_id::current())).await,
        Request::Mount { extra, for_layer } => {
            reply(stream, guest.mount(extra, for_layer).await).await
        }
        Request::Configure(identity) => reply(stream, guest.configure(identity).await).await,
        Request::StartSystemd { env } => reply(stream, guest.start_systemd(&env).await).await,
        Request::Freeze { disk } => reply(stream, guest.freeze(disk).await).await,
        Request::Thaw => reply(stream, guest.thaw().await).await,
        Request::Halt => reply(stream, guest.halt().await).await,
        Request::WatchKills => out_of_memory::report_kills(stream).await,
        Request::Stir(number) => {
            let checksum = blocking(move || Ok(trial::stir(number)?)).await;
            reply(stream, checksum).await
        }

        // The writable disk.
        Request::Sync => reply(stream, blocking(|| Ok(disks::sync()?)).await).await,
        Request::LimitDisk(bytes) => reply(stream, limit_disk(bytes)).await,
        Request::DiskUsed => reply(stream, blocking(|| Ok(disk_space::used()?)).await).await,
        Request::FreeExtents => reply(stream, guest.free_extents().await).await,

        // Processes and their ports.
        Request::Spawn(spawn) => start_process(&guest, stream, spawn).await,
        Request::Supervise(spawn) => reply(stream, supervise::start(&guest, spawn).await).await,
        Request::List => reply(stream, Ok(processes.list())).await,
        Request::Attach { process, offset } => match processes.find(&process) {
            Ok(process) => process.attach(stream, offset).await,
            Err(failure) => refuse(stream, failure).await,
        },
        Request::Acknowledge { process, offset } => {
            reply(stream, acknowledge(&guest, &process, offset)).await
        }
        Request::Input {
            process,
            offset,
            close,
        } => {
            let written = match processes.find(&process) {
                Ok(process) => process.input(&mut stream, offset, close).await,
                Err(failure) => Err(failure),
            };
            reply(stream, written).await
        }
        Request::Signal { process, signal } => {
            let found = processes.find(&process);
            reply(stream, found.and_then(|process| process.signal(signal))).await
        }
        Request::Resize { process, size } => {
            let found = processes.find(&process);
            reply(stream, found.and_then(|process| process.resize(size))).await
        }
        Request::Connect { port } => {
            guest.revive_systemd().await;
            net::connect_to_port(port, stream).await
        }

        // Files.
        Request::Download(transfer) => {
            reply_from_workload(&guest, stream, move |stream, runtime| {
                files::download(&transfer, stream, runtime)
            })
            .await
        }
        Request::Upload(transfer) => {
            reply_from_workload(&guest, stream, move |stream, runtime| {
                files::upload(&transfer, stream, runtime)
            })
            .await
        }
        Request::ReadFolder(transfer) => {
            reply_from_workload(&guest, stream, move |_, _| files::read_folder(&transfer)).await
        }
        Request::Files { user, operation } => {
            reply_from_workload(&guest, stream, move |stream, runtime| {
                files::operate(&user, operation, stream, runtime)
            })
            .await
        }
        Request::Export { whole } => export_layer(&guest, stream, whole).await,
    }
}

/// Sends a request's last reply, and closes its stream.
async fn reply<T: Serialize>(mut stream: Stream, outcome: Reply<T>) -> io::Result<()> {
    message::send(&mut stream, &outcome).await
}

async fn refuse(stream: Stream, failure: Failure) -> io::Result<()> {
    reply::<()>(stream, Err(failure)).await
}

async fn start_process(guest: &Guest, stream: Stream, spawn: Spawn) -> io::Result<()> {
    let attach = spawn.attach;
    match guest.spawn(spawn).await {
        Ok(process) if attach => process.attach(stream, Some(0)).await,
        Ok(process) => reply(stream, Ok(process.describe())).await,
        Err(failure) => refuse(stream, failure).await,
    }
}

fn acknowledge(guest: &Guest, process: &Selector, offset: u64) -> Reply<()> {
    guest.processes.find(process)?.acknowledge(offset);
    Ok(())
}

/// Lends the stream to `work`, on a new thread inside the workload, and replies with what `work`
/// returns.
async fn reply_from_workload<T: Serialize + Send + Sync + 'static>(
    guest: &Guest,
    stream: Stream,
    work: impl FnOnce(&mut Stream, &Handle) -> Reply<T> + Send + 'static,
) -> io::Result<()> {
    let workload = match guest.workload().await {
        Ok(workload) => workload,
        Err(failure) => return refuse(stream, failure).await,
    };

    // The stream is shared, so that the host is told even if the thread never runs `work`.
    let stream = Arc::new(Mutex::new(stream));
    let lent = stream.clone();
    let runtime = Handle::current();
    let outcome = workload
        .run_on_new_thread(move |_| work(&mut lent.blocking_lock(), &runtime))
        .await;

    let mut stream = stream.lock().await;
    message::send(&mut *stream, &outcome).await
}

async fn export_layer(guest: &Guest, mut stream: Stream, whole: bool) -> io::Result<()> {
    let ca_pem = guest.ca_pem().await;
    let workload = guest.take_workload().await;
    let runtime = Handle::current();

    let task = tokio::task::spawn_blocking(move || {
        let out = files::chunk_writer(&mut stream, &runtime);
        let last_reply = match write_layer(workload.as_deref(), out, whole, &ca_pem) {
            Ok(()) => Ok(ByteBuf::new()),
            Err(error) => Err(Failure::io("export the files", &error)),
        };
        runtime.block_on(message::send(&mut stream, &last_reply))
    });
    task.await?
}

/// Stops the workload, so that its files hold still, and writes them. It blocks.
fn write_layer(
    workload: Option<&Workload>,
    out: impl io::Write,
    whole: bool,
    ca_pem: &str,
) -> io::Result<()> {
    if let Some(workload) = workload {
        workload.stop()?;
    }
    export::write(out, whole, ca_pem)
}
