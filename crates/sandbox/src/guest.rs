//! The host's side of each request on the link: processes and files in one running guest.

use std::io;
use std::sync::{Arc, OnceLock};

use dormouse_link::message::{
    self, ByteBuf, Failure, FailureKind, Identity, Output, Process, Reply, Request, Selector, Spawn, TerminalSize,
    Transfer,
};
use dormouse_link::{Link, Stream};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::Error;

/// Holding one does not keep the sandbox awake; a [`crate::Lease`] does.
#[derive(Clone)]
pub struct Guest {
    pub(crate) link: Link,
    boot_id: Arc<OnceLock<String>>,
    ended: Arc<OnceLock<String>>,
}

impl Guest {
    pub(crate) fn new(link: Link) -> Self {
        Self { link, boot_id: Arc::default(), ended: Arc::default() }
    }

    /// The first reason given is the one that stands.
    pub(crate) fn begin_to_stop(&self, reason: &str) {
        self.ended.get_or_init(|| reason.to_owned());
    }

    /// Why this boot has ended or is ending, if it is.
    pub fn why_stopping(&self) -> Option<&str> {
        self.ended.get().map(String::as_str)
    }

    pub(crate) fn end(&self, reason: &str) {
        self.begin_to_stop(reason);
        self.link.end();
    }

    fn lost(&self, error: &io::Error) -> Error {
        match self.ended.get() {
            Some(reason) => Error::Lost(format!("the sandbox stopped: {reason}")),
            None if error.kind() == io::ErrorKind::InvalidInput => {
                Error::Invalid(format!("the request is too large: {error}"))
            }
            None => Error::Lost(format!("the guest's answer broke off: {error}")),
        }
    }

    async fn open(&self, request: &Request) -> Result<Stream, Error> {
        let mut stream = self.link.open();
        message::send(&mut stream, request).await.map_err(|error| self.lost(&error))?;
        Ok(stream)
    }

    async fn reply<T: DeserializeOwned>(&self, stream: &mut (impl AsyncRead + Unpin)) -> Result<T, Error> {
        let reply: Reply<T> = message::receive(stream).await.map_err(|error| self.lost(&error))?;
        // The text is the guest's, and goes into logs and onto terminals.
        let tame = |text: String| {
            text.chars().take(2000).map(|letter| if letter.is_control() { '?' } else { letter }).collect()
        };
        reply.map_err(|failure| Error::Guest(Failure { message: tame(failure.message), ..failure }))
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        self.reply(&mut self.open(&request).await?).await
    }

    /// Sends `body` after the request. If reading it fails the stream is dropped unfinished, so the guest keeps nothing.
    async fn call_with<T: DeserializeOwned>(&self, request: Request, body: impl AsyncRead + Unpin) -> Result<T, Error> {
        let mut stream = self.open(&request).await?;
        let (mut body, mut buffer) = (body, Vec::with_capacity(62 * 1024));
        let cut =
            |error| Error::Guest(Failure::new(FailureKind::Invalid, format!("the upload was cut short: {error}")));
        // A write fails when the guest has given up, and then its reply says why.
        while body.read_buf(&mut buffer).await.map_err(cut)? > 0 && stream.write_all(&buffer).await.is_ok() {
            buffer.clear();
        }
        let _ = stream.shutdown().await;
        self.reply(&mut stream).await
    }

    pub(crate) async fn ping(&self) -> Result<(), Error> {
        let id: String = self.call(Request::Ping).await?;
        self.boot_id.get_or_init(|| id.chars().take(64).collect());
        Ok(())
    }

    /// Differs from boot to boot. Processes do not outlive it.
    pub fn boot_id(&self) -> &str {
        self.boot_id.get().map_or("", String::as_str)
    }

    pub(crate) async fn mount(&self, extra: Vec<String>) -> Result<(), Error> {
        self.call(Request::Mount { extra }).await
    }

    pub(crate) async fn configure(&self, identity: Identity) -> Result<(), Error> {
        self.call(Request::Configure(identity)).await
    }

    pub(crate) async fn halt(&self) -> Result<(), Error> {
        self.call(Request::Halt).await
    }

    pub(crate) async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        self.call(Request::Spawn(spawn)).await
    }

    /// Everything that the guest has written is durable on the host when this returns.
    pub async fn sync(&self) -> Result<(), Error> {
        self.call(Request::Sync).await
    }

    pub async fn processes(&self) -> Result<Vec<Process>, Error> {
        self.call(Request::List).await
    }

    /// With no offset, it starts at what the process writes next.
    pub async fn attach(&self, process: Selector, offset: Option<u64>) -> Result<Attachment, Error> {
        let mut stream = self.open(&Request::Attach { process, offset }).await?;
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

    pub async fn input(&self, process: Selector, offset: Option<u64>, bytes: &[u8], close: bool) -> Result<(), Error> {
        self.call_with(Request::Input { process, offset, close }, bytes).await
    }

    pub async fn signal(&self, process: Selector, signal: i32) -> Result<(), Error> {
        self.call(Request::Signal { process, signal }).await
    }

    pub async fn resize(&self, process: Selector, size: TerminalSize) -> Result<(), Error> {
        self.call(Request::Resize { process, size }).await
    }

    pub async fn download(&self, transfer: Transfer) -> Result<Download, Error> {
        Ok(Download { stream: self.open(&Request::Download(transfer)).await?, guest: self.clone() })
    }

    /// Returns the absolute path that was written.
    pub async fn upload(&self, transfer: Transfer, content: impl AsyncRead + Unpin) -> Result<Vec<u8>, Error> {
        self.call_with(Request::Upload(transfer), content).await.map(ByteBuf::into_vec)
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
