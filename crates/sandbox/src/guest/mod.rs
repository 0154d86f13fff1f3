//! The host's side of each request on the link: processes and files in one running guest.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dormouse_link::files::{Entry, MAX_LISTED, Operation};
use dormouse_link::message::{
    self, ByteBuf, Exit, Extent, Failure, FailureKind, Identity, Kill, Output, Process, Reply,
    Request, Selector, Spawn, Status, TerminalSize, Transfer,
};
use dormouse_link::{Link, Stream};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::{Error, Spec};

/// Signals, by their numbers in the guest.
pub const SIGKILL: i32 = 9;
pub const SIGTERM: i32 = 15;
/// How long a process has between SIGTERM and SIGKILL.
pub const KILL_GRACE: Duration = Duration::from_secs(2);

/// If the guest takes longer than this to be told the time, it is told again.
const CLOCK_ERROR: Duration = Duration::from_millis(400);
const CLOCK_TRIES: usize = 4;
const MAX_LISTING: u64 = 64 << 20;

/// Holding one does not keep the sandbox awake; a [`crate::Lease`] does.
#[derive(Clone)]
pub struct Guest {
    pub(crate) link: Link,
    /// Whether its processes outlive a sleep.
    pub(crate) keeps_ram: bool,
    known: Arc<Mutex<Known>>,
}

#[derive(Default)]
struct Known {
    boot_id: String,
    /// Why its machine has ended or is ending, and whether its work goes on at the next wake.
    stopping: Option<(String, bool)>,
}

impl Guest {
    pub(crate) fn new(link: Link, keeps_ram: bool) -> Self {
        Self {
            link,
            keeps_ram,
            known: Arc::default(),
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first reason given is the one that stands.
    pub(crate) fn begin_to_stop(&self, reason: &str, suspended: bool) {
        self.known()
            .stopping
            .get_or_insert_with(|| (reason.to_owned(), suspended));
    }

    pub(crate) fn carry_on(&self) {
        self.known().stopping = None;
    }

    /// Why its machine has ended or is ending, if it is.
    pub fn why_stopping(&self) -> Option<String> {
        self.known().stopping.clone().map(|(reason, _)| reason)
    }

    /// Whether it has gone to sleep with its work intact. That goes on under the next lease, with the same boot id.
    pub fn is_suspended(&self) -> bool {
        matches!(self.known().stopping, Some((_, true)))
    }

    pub(crate) fn end(&self, reason: &str) {
        self.begin_to_stop(reason, false);
        self.link.end();
    }

    fn lost(&self, error: &io::Error) -> Error {
        match self.why_stopping() {
            Some(reason) => Error::Lost(format!("the sandbox stopped: {reason}")),
            None if error.kind() == io::ErrorKind::InvalidInput => {
                Error::Invalid(format!("the request is too large: {error}"))
            }
            None => Error::Lost(format!("the guest's answer broke off: {error}")),
        }
    }

    async fn open(&self, request: &Request) -> Result<Stream, Error> {
        let mut stream = self.link.open();
        message::send(&mut stream, request)
            .await
            .map_err(|error| self.lost(&error))?;
        Ok(stream)
    }

    async fn reply<T: DeserializeOwned>(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Result<T, Error> {
        let reply: Reply<T> = message::receive(stream)
            .await
            .map_err(|error| self.lost(&error))?;
        // The text is the guest's, and goes into logs and onto terminals.
        let tame = |text: String| {
            text.chars()
                .take(2000)
                .map(|letter| if letter.is_control() { '?' } else { letter })
                .collect()
        };
        reply.map_err(|failure| {
            Error::Guest(Failure {
                message: tame(failure.message),
                ..failure
            })
        })
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        self.reply(&mut self.open(&request).await?).await
    }

    /// Sends `body` after the request. If reading it fails the stream is dropped unfinished, so the guest keeps nothing.
    async fn call_with<T: DeserializeOwned>(
        &self,
        request: Request,
        body: impl AsyncRead + Unpin,
    ) -> Result<T, Error> {
        let mut stream = self.open(&request).await?;
        let (mut body, mut buffer) = (body, Vec::with_capacity(62 * 1024));
        let cut = |error| {
            Error::Guest(Failure::new(
                FailureKind::Invalid,
                format!("the upload was cut short: {error}"),
            ))
        };
        // A write fails when the guest has given up, and then its reply says why.
        while body.read_buf(&mut buffer).await.map_err(cut)? > 0
            && stream.write_all(&buffer).await.is_ok()
        {
            buffer.clear();
        }
        let _ = stream.shutdown().await;
        self.reply(&mut stream).await
    }

    pub(crate) async fn ping(&self) -> Result<String, Error> {
        self.call(Request::Ping).await
    }

    /// Differs from boot to boot and from sandbox to sandbox, and lasts through sleep. Processes do not outlive it.
    pub fn boot_id(&self) -> String {
        self.known().boot_id.clone()
    }

    pub(crate) async fn mount(&self, spec: &Spec) -> Result<(), Error> {
        let extra = spec
            .extra_disks
            .iter()
            .map(|disk| disk.mount.clone())
            .collect();
        self.call(Request::Mount {
            extra,
            for_layer: spec.for_layer,
        })
        .await
    }

    /// Thaws it too.
    pub(crate) async fn configure(&self, identity: impl Fn() -> Identity) -> Result<(), Error> {
        let mut boot_id: Option<String> = None;
        for _ in 0..CLOCK_TRIES {
            let asked = Instant::now();
            boot_id = self.call(Request::Configure(identity())).await?;
            if asked.elapsed() < CLOCK_ERROR {
                break;
            }
        }

        let boot_id = match boot_id {
            Some(id) => id,
            None => self.ping().await?,
        };
        self.known().boot_id = boot_id.chars().take(64).collect();
        Ok(())
    }

    pub(crate) async fn freeze(&self, disk: bool) -> Result<(), Error> {
        self.call(Request::Freeze { disk }).await
    }

    pub(crate) async fn limit_disk(&self, bytes: Option<u64>) -> Result<(), Error> {
        self.call(Request::LimitDisk(bytes)).await
    }

    /// The bytes that the files on its writable disk take.
    pub(crate) async fn disk_used(&self) -> Result<u64, Error> {
        self.call(Request::DiskUsed).await
    }

    /// Its disk must be frozen.
    pub(crate) async fn free_extents(&self) -> Result<Vec<Extent>, Error> {
        self.call(Request::FreeExtents).await
    }

    /// Calls `on_kill` whenever a process is killed for want of RAM, until the guest is lost.
    pub(crate) async fn watch_kills<F: Future>(
        &self,
        on_kill: impl Fn(Kill) -> F,
    ) -> Result<(), Error> {
        let mut stream = self.open(&Request::WatchKills).await?;
        loop {
            let kill = self.reply(&mut stream).await?;
            on_kill(kill).await;
        }
    }

    pub(crate) async fn stir(&self, number: u64) -> Result<u64, Error> {
        self.call(Request::Stir(number)).await
    }

    pub(crate) async fn thaw(&self) -> Result<(), Error> {
        self.call(Request::Thaw).await
    }

    /// Runs a command, which must succeed, and throws its output away.
    pub(crate) async fn run(&self, user: &str, argv: &[&str]) -> Result<(), Error> {
        self.run_with(user, argv, BTreeMap::new()).await
    }

    async fn run_with(
        &self,
        user: &str,
        argv: &[&str],
        env: BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let spawn = Spawn {
            id: dormouse_base::new_id('p'),
            argv: argv.iter().map(|&word| ByteBuf::from(word)).collect(),
            user: user.into(),
            env,
            ..Spawn::default()
        };
        let mut output = self.spawn_attached(spawn).await?;
        loop {
            match output.next().await? {
                Output::End(Exit {
                    status: Status::Code(0),
                    ..
                }) => return Ok(()),
                Output::End(Exit { status, .. }) => {
                    return Err(Error::Guest(Failure::new(
                        FailureKind::Other,
                        format!("{} ended with {status}", argv[0]),
                    )));
                }
                _ => output.acknowledge(output.offset).await,
            }
        }
    }

    /// Runs a command for the caches that it fills, among them Java's trust store. A template need not have it.
    pub(crate) async fn rehearse(&self, user: &str, argv: &[&str]) -> Result<(), Error> {
        match self
            .run_with(user, argv, [crate::sandbox::java_trust()].into())
            .await
        {
            Err(Error::Guest(_)) => Ok(()),
            ran => ran,
        }
    }

    /// A connection to a TCP port that the workload listens on.
    pub async fn connect(&self, port: u16) -> Result<Stream, Error> {
        let mut stream = self.open(&Request::Connect { port }).await?;
        self.reply(&mut stream).await.map(|()| stream)
    }

    pub(crate) async fn halt(&self) -> Result<(), Error> {
        self.call(Request::Halt).await
    }

    pub(crate) async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        self.call(Request::Spawn(spawn)).await
    }

    pub(crate) async fn supervise(&self, spawn: Spawn) -> Result<Process, Error> {
        self.call(Request::Supervise(spawn)).await
    }

    pub(crate) async fn start_systemd(&self, env: BTreeMap<String, String>) -> Result<(), Error> {
        self.call(Request::StartSystemd { env }).await
    }

    pub(crate) async fn spawn_attached(&self, spawn: Spawn) -> Result<Attachment, Error> {
        self.follow(
            Request::Spawn(Spawn {
                attach: true,
                ..spawn
            }),
            Some(0),
        )
        .await
    }

    /// Everything that the guest has written is durable on the host when this returns.
    pub async fn sync(&self) -> Result<(), Error> {
        self.call(Request::Sync).await
    }

    pub async fn processes(&self) -> Result<Vec<Process>, Error> {
        self.call(Request::List).await
    }

    /// With no offset, it starts at what the process writes next.
    pub async fn attach(
        &self,
        process: Selector,
        offset: Option<u64>,
    ) -> Result<Attachment, Error> {
        self.follow(Request::Attach { process, offset }, offset)
            .await
    }

    async fn follow(&self, request: Request, offset: Option<u64>) -> Result<Attachment, Error> {
        let mut stream = self.open(&request).await?;
        let process: Process = self.reply(&mut stream).await?;
        Ok(Attachment {
            offset: offset.unwrap_or(process.written),
            process,
            stream,
            buffer: Vec::new(),
            guest: self.clone(),
        })
    }

    pub async fn acknowledge(&self, process: Selector, offset: u64) -> Result<(), Error> {
        self.call(Request::Acknowledge { process, offset }).await
    }

    pub async fn input(
        &self,
        process: Selector,
        offset: Option<u64>,
        bytes: &[u8],
        close: bool,
    ) -> Result<(), Error> {
        self.call_with(
            Request::Input {
                process,
                offset,
                close,
            },
            bytes,
        )
        .await
    }

    pub async fn signal(&self, process: Selector, signal: i32) -> Result<(), Error> {
        self.call(Request::Signal { process, signal }).await
    }

    pub async fn resize(&self, process: Selector, size: TerminalSize) -> Result<(), Error> {
        self.call(Request::Resize { process, size }).await
    }

    pub async fn read_folder(&self, transfer: Transfer) -> Result<message::Folder, Error> {
        self.call(Request::ReadFolder(transfer)).await
    }

    /// For an operation that has one reply.
    pub async fn operate<T: DeserializeOwned>(
        &self,
        user: &str,
        operation: Operation,
    ) -> Result<T, Error> {
        self.call(Request::Files {
            user: user.into(),
            operation,
        })
        .await
    }

    pub async fn list(&self, user: &str, path: String, depth: u32) -> Result<Vec<Entry>, Error> {
        let mut stream = self
            .open(&Request::Files {
                user: user.into(),
                operation: Operation::List { path, depth },
            })
            .await?;
        let (mut all, mut within) = (Vec::new(), (&mut stream).take(MAX_LISTING));
        while all.len() <= MAX_LISTED {
            match self.reply::<Vec<Entry>>(&mut within).await? {
                some if some.is_empty() => return Ok(all),
                some => all.extend(some),
            }
        }
        Err(Error::Lost("the guest's listing does not end".into()))
    }

    /// Ends its workload, and gives a tar of what that has changed, or with `whole` of all its files.
    pub async fn export(&self, whole: bool) -> Result<Download, Error> {
        Ok(Download {
            stream: self.open(&Request::Export { whole }).await?,
            guest: self.clone(),
        })
    }

    pub async fn download(&self, transfer: Transfer) -> Result<Download, Error> {
        Ok(Download {
            stream: self.open(&Request::Download(transfer)).await?,
            guest: self.clone(),
        })
    }

    /// Returns the absolute path that was written.
    pub async fn upload(
        &self,
        transfer: Transfer,
        content: impl AsyncRead + Unpin,
    ) -> Result<Vec<u8>, Error> {
        self.call_with(Request::Upload(transfer), content)
            .await
            .map(ByteBuf::into_vec)
    }
}

pub struct Download {
    stream: Stream,
    guest: Guest,
}

impl Download {
    /// `None` only once all of it has come.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let chunk: ByteBuf = self.guest.reply(&mut self.stream).await?;
        Ok((!chunk.is_empty()).then(|| chunk.into_vec()))
    }
}

/// A process's output from some offset on.
pub struct Attachment {
    pub process: Process,
    /// Just past the last output that was returned.
    pub offset: u64,
    stream: Stream,
    buffer: Vec<u8>,
    guest: Guest,
}

impl Attachment {
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Output, Error> {
        let output = message::receive_buffered(&mut self.stream, &mut self.buffer).await;
        let output = output.map_err(|error| self.guest.lost(&error))?;
        self.offset = self.offset.saturating_add(match &output {
            Output::Data { bytes, .. } => bytes.len() as u64,
            Output::Gap(bytes) => *bytes,
            Output::End(_) => 0,
        });
        Ok(output)
    }

    /// Lets the guest drop the output before `offset`. Until then it keeps it, and blocks the process if it must.
    pub async fn acknowledge(&mut self, offset: u64) {
        let _ = message::send(&mut self.stream, &offset).await; // A lost guest shows at the next read.
    }
}
