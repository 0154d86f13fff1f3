//! The host's side of each request on the link to one running guest.
//!
//! This file has the requests about the guest as a whole. It knows nothing of the machine that
//! the guest runs in, or of whose sandbox that is.

mod files;
mod processes;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_link::message::{self, Extent, Failure, FailureKind, Identity, Kill, Reply, Request};
use dormouse_link::{Link, Stream};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

pub use self::files::Download;
pub use self::processes::{Attachment, KILL_GRACE, SIGKILL, SIGTERM};
use crate::error::Error;
use crate::spec::Spec;

/// If the guest takes longer than this to be told the time, it is told again.
const MAX_CLOCK_ERROR: Duration = Duration::from_millis(400);
const CLOCK_TRIES: usize = 4;
const UPLOAD_CHUNK_BYTES: usize = 62 * 1024;
const MAX_FAILURE_CHARS: usize = 2000;
const MAX_BOOT_ID_CHARS: usize = 64;

/// A handle on a running guest. It does not keep the sandbox awake, as a [`crate::Lease`] does.
#[derive(Clone)]
pub struct Guest {
    pub(crate) link: Link,
    /// Whether the guest's processes outlive a sleep.
    pub(crate) keeps_ram: bool,
    state: Arc<Mutex<GuestState>>,
}

#[derive(Default)]
struct GuestState {
    boot_id: String,
    stop: Option<Stop>,
}

/// Why a guest's machine has ended or is ending.
struct Stop {
    reason: String,
    /// Whether the guest's work goes on at the next wake.
    is_suspended: bool,
}

impl Guest {
    pub(crate) fn new(link: Link, keeps_ram: bool) -> Self {
        Self {
            link,
            keeps_ram,
            state: Arc::default(),
        }
    }

    /// An id that differs from boot to boot and from sandbox to sandbox, and lasts through sleep.
    /// Processes do not outlive it.
    pub fn boot_id(&self) -> String {
        self.state.lock().boot_id.clone()
    }

    /// Why the guest's machine has ended or is ending, if it is.
    pub fn why_stopping(&self) -> Option<String> {
        let state = self.state.lock();
        state.stop.as_ref().map(|stop| stop.reason.clone())
    }

    /// Whether the guest has gone to sleep with its work intact. The work goes on under the next
    /// lease, with the same boot id.
    pub fn is_suspended(&self) -> bool {
        let state = self.state.lock();
        state.stop.as_ref().is_some_and(|stop| stop.is_suspended)
    }

    /// Records that the guest's work is being ended. The first reason given is the one that stands.
    pub(crate) fn mark_stopping(&self, reason: &str) {
        self.state.lock().stop.get_or_insert_with(|| Stop {
            reason: reason.to_owned(),
            is_suspended: false,
        });
    }

    /// Records that the guest's work is in saved RAM, unless it has been marked as stopping.
    pub(crate) fn mark_suspended(&self, reason: &str) {
        self.state.lock().stop.get_or_insert_with(|| Stop {
            reason: reason.to_owned(),
            is_suspended: true,
        });
    }

    /// Takes back [`Self::mark_stopping`], after a sleep that failed.
    pub(crate) fn mark_running(&self) {
        self.state.lock().stop = None;
    }

    /// Ends the link, so that every request fails with `reason`.
    pub(crate) fn disconnect(&self, reason: &str) {
        self.mark_stopping(reason);
        self.link.end();
    }

    /// Explains an error of the link.
    fn link_error(&self, error: &io::Error) -> Error {
        if let Some(reason) = self.why_stopping() {
            return Error::Lost(format!("the sandbox stopped: {reason}"));
        }
        if error.kind() == io::ErrorKind::InvalidInput {
            return Error::Invalid(format!("the request is too large: {error}"));
        }
        Error::Lost(format!("the guest's answer broke off: {error}"))
    }

    /// Opens a stream, and sends `request` on it.
    async fn open(&self, request: &Request) -> Result<Stream, Error> {
        let mut stream = self.link.open();
        message::send(&mut stream, request)
            .await
            .map_err(|error| self.link_error(&error))?;
        Ok(stream)
    }

    async fn read_reply<T: DeserializeOwned>(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Result<T, Error> {
        let reply: Reply<T> = message::receive(stream)
            .await
            .map_err(|error| self.link_error(&error))?;
        reply.map_err(|failure| Error::Guest(sanitize(failure)))
    }

    /// Makes a request that has one reply.
    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let mut stream = self.open(&request).await?;
        self.read_reply(&mut stream).await
    }

    /// Sends `body` after the request. If reading the body fails, the stream is dropped
    /// unfinished, so the guest keeps nothing.
    async fn call_with_body<T: DeserializeOwned>(
        &self,
        request: Request,
        mut body: impl AsyncRead + Unpin,
    ) -> Result<T, Error> {
        let mut stream = self.open(&request).await?;
        let mut buffer = Vec::with_capacity(UPLOAD_CHUNK_BYTES);
        while body.read_buf(&mut buffer).await.map_err(upload_cut_short)? > 0 {
            // A write fails when the guest has given up, and then its reply says why.
            if stream.write_all(&buffer).await.is_err() {
                break;
            }
            buffer.clear();
        }
        let _ = stream.shutdown().await;
        self.read_reply(&mut stream).await
    }

    /// Checks that init answers.
    pub(crate) async fn ping(&self) -> Result<(), Error> {
        let _boot_id: String = self.call(Request::Ping).await?;
        Ok(())
    }

    /// Mounts the disks of a guest that has just booted.
    pub(crate) async fn mount(&self, spec: &Spec) -> Result<(), Error> {
        let request = Request::Mount {
            extra: spec
                .extra_disks
                .iter()
                .map(|disk| disk.mount.clone())
                .collect(),
            for_layer: spec.for_layer,
        };
        self.call(request).await
    }

    /// Gives the guest its identity, which also thaws it. `identity` is called for each try,
    /// since an identity includes the time.
    pub(crate) async fn configure(&self, identity: impl Fn() -> Identity) -> Result<(), Error> {
        let mut boot_id: Option<String> = None;
        for _ in 0..CLOCK_TRIES {
            let sent_at = Instant::now();
            boot_id = self.call(Request::Configure(identity())).await?;
            if sent_at.elapsed() < MAX_CLOCK_ERROR {
                break;
            }
        }

        let Some(boot_id) = boot_id else {
            return Err(Error::Lost("the guest gave no boot id".into()));
        };
        self.state.lock().boot_id = boot_id.chars().take(MAX_BOOT_ID_CHARS).collect();
        Ok(())
    }

    /// Stops the guest's processes until it is thawed.
    pub(crate) async fn freeze_workload(&self) -> Result<(), Error> {
        self.call(Request::Freeze { disk: false }).await
    }

    /// Stops the guest's processes, and syncs and freezes its disk, until it is thawed.
    pub(crate) async fn freeze_with_disk(&self) -> Result<(), Error> {
        self.call(Request::Freeze { disk: true }).await
    }

    pub(crate) async fn thaw(&self) -> Result<(), Error> {
        self.call(Request::Thaw).await
    }

    /// Ends the guest's processes, and flushes its disk.
    pub(crate) async fn halt(&self) -> Result<(), Error> {
        self.call(Request::Halt).await
    }

    /// Everything that the guest has written is durable on the host when this returns.
    pub async fn sync(&self) -> Result<(), Error> {
        self.call(Request::Sync).await
    }

    /// Sets the most that the guest's files may take. `None` lifts the limit.
    pub(crate) async fn limit_disk(&self, bytes: Option<u64>) -> Result<(), Error> {
        self.call(Request::LimitDisk(bytes)).await
    }

    /// The bytes that the files on the guest's writable disk take.
    pub(crate) async fn disk_used(&self) -> Result<u64, Error> {
        self.call(Request::DiskUsed).await
    }

    /// The unused parts of the writable disk, which must be frozen.
    pub(crate) async fn free_extents(&self) -> Result<Vec<Extent>, Error> {
        self.call(Request::FreeExtents).await
    }

    /// Starts to follow the processes that are killed for want of RAM.
    pub(crate) async fn watch_oom_kills(&self) -> Result<OomKills, Error> {
        Ok(OomKills {
            stream: self.open(&Request::WatchKills).await?,
            guest: self.clone(),
        })
    }

    /// For a driver's trial: mixes `number` into test data that the guest keeps, and returns
    /// the data's checksum. Zero changes nothing.
    pub(crate) async fn mix_test_data(&self, number: u64) -> Result<u64, Error> {
        self.call(Request::Stir(number)).await
    }

    /// Connects to a TCP port that the workload listens on.
    pub async fn connect(&self, port: u16) -> Result<Stream, Error> {
        let mut stream = self.open(&Request::Connect { port }).await?;
        self.read_reply::<()>(&mut stream).await?;
        Ok(stream)
    }
}

/// The processes that a guest's kernel kills for want of RAM, as that happens.
pub struct OomKills {
    stream: Stream,
    guest: Guest,
}

impl OomKills {
    pub async fn next(&mut self) -> Result<Kill, Error> {
        self.guest.read_reply(&mut self.stream).await
    }
}

/// Makes a failure's text fit for logs and terminals. The guest wrote it, so it may be hostile.
fn sanitize(failure: Failure) -> Failure {
    let message = failure
        .message
        .chars()
        .take(MAX_FAILURE_CHARS)
        .map(|letter| if letter.is_control() { '?' } else { letter })
        .collect();
    Failure { message, ..failure }
}

fn upload_cut_short(error: io::Error) -> Error {
    let message = format!("the upload was cut short: {error}");
    Error::Guest(Failure::new(FailureKind::Invalid, message))
}
