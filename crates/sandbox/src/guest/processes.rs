//! Requests that start a guest's processes, follow their output and signal them.

use std::collections::BTreeMap;
use std::time::Duration;

use dormouse_link::Stream;
use dormouse_link::message::{
    self, ByteBuf, Failure, FailureKind, Output, Process, Request, Selector, Spawn, Status,
    TerminalSize,
};

use super::Guest;
use crate::environment;
use crate::error::Error;

/// The number of `SIGKILL` in the guest.
pub const SIGKILL: i32 = 9;
/// The number of `SIGTERM` in the guest.
pub const SIGTERM: i32 = 15;
/// How long a process has between SIGTERM and SIGKILL.
pub const KILL_GRACE: Duration = Duration::from_secs(2);

impl Guest {
    pub(crate) async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        self.call(Request::Spawn(spawn)).await
    }

    /// Starts a process, and follows its output from the start.
    pub(crate) async fn spawn_attached(&self, mut spawn: Spawn) -> Result<Attachment, Error> {
        spawn.attach = true;
        self.follow(Request::Spawn(spawn), Some(0)).await
    }

    /// Starts a process that init starts again whenever it fails.
    pub(crate) async fn supervise(&self, spawn: Spawn) -> Result<Process, Error> {
        self.call(Request::Supervise(spawn)).await
    }

    pub(crate) async fn start_systemd(&self, env: BTreeMap<String, String>) -> Result<(), Error> {
        self.call(Request::StartSystemd { env }).await
    }

    /// Runs a command, which must succeed, and throws its output away.
    pub(crate) async fn run(&self, user: &str, argv: &[&str]) -> Result<(), Error> {
        self.run_with_env(user, argv, BTreeMap::new()).await
    }

    /// Runs a command only for the caches that it fills, among them Java's trust store. It is no
    /// error if the template lacks the command.
    pub(crate) async fn warm_caches(&self, user: &str, argv: &[&str]) -> Result<(), Error> {
        let mut env = BTreeMap::new();
        environment::add_java_trust(&mut env);
        match self.run_with_env(user, argv, env).await {
            Err(Error::Guest(_)) => Ok(()),
            result => result,
        }
    }

    async fn run_with_env(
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
        let status = loop {
            if let Output::End(exit) = output.next().await? {
                break exit.status;
            }
            output.acknowledge(output.offset).await;
        };

        if status != Status::Code(0) {
            let message = format!("{} ended with {status}", argv[0]);
            return Err(Error::Guest(Failure::new(FailureKind::Other, message)));
        }
        Ok(())
    }

    pub async fn processes(&self) -> Result<Vec<Process>, Error> {
        self.call(Request::List).await
    }

    /// Follows a process's output from `offset`, or with none from what it writes next.
    pub async fn attach(
        &self,
        process: Selector,
        offset: Option<u64>,
    ) -> Result<Attachment, Error> {
        let request = Request::Attach { process, offset };
        self.follow(request, offset).await
    }

    async fn follow(&self, request: Request, offset: Option<u64>) -> Result<Attachment, Error> {
        let mut stream = self.open(&request).await?;
        let process: Process = self.read_reply(&mut stream).await?;
        Ok(Attachment {
            offset: offset.unwrap_or(process.written),
            process,
            stream,
            buffer: Vec::new(),
            guest: self.clone(),
        })
    }

    /// Lets the guest drop a process's output before `offset`.
    pub async fn acknowledge(&self, process: Selector, offset: u64) -> Result<(), Error> {
        self.call(Request::Acknowledge { process, offset }).await
    }

    /// Writes to a process's input, and with `close` then closes it.
    pub async fn input(
        &self,
        process: Selector,
        offset: Option<u64>,
        bytes: &[u8],
        close: bool,
    ) -> Result<(), Error> {
        let request = Request::Input {
            process,
            offset,
            close,
        };
        self.call_with_body(request, bytes).await
    }

    pub async fn signal(&self, process: Selector, signal: i32) -> Result<(), Error> {
        self.call(Request::Signal { process, signal }).await
    }

    pub async fn resize(&self, process: Selector, size: TerminalSize) -> Result<(), Error> {
        self.call(Request::Resize { process, size }).await
    }
}

/// A process's output from some offset on.
pub struct Attachment {
    pub process: Process,
    /// The offset just past the last output that was returned.
    pub offset: u64,
    stream: Stream,
    buffer: Vec<u8>,
    guest: Guest,
}

impl Attachment {
    /// Returns the next piece of output. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Result<Output, Error> {
        let received = message::receive_buffered(&mut self.stream, &mut self.buffer).await;
        let output: Output = received.map_err(|error| self.guest.link_error(&error))?;
        let length = match &output {
            Output::Data { bytes, .. } => bytes.len() as u64,
            Output::Gap(length) => *length,
            Output::End(_) => 0,
        };
        self.offset = self.offset.saturating_add(length);
        Ok(output)
    }

    /// Lets the guest drop the output before `offset`. Until then the guest keeps it, and blocks
    /// the process if it must.
    pub async fn acknowledge(&mut self, offset: u64) {
        // A lost guest shows at the next read.
        let _ = message::send(&mut self.stream, &offset).await;
    }
}
