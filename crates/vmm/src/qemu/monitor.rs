//! A client for QEMU's monitor, which speaks QMP. Besides passing commands on, it rides out a full
//! disk: QEMU pauses the guest and keeps the write, and this resumes it.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::descriptors;
use crate::disk_errors::set_stalled;

/// How often a stalled machine is looked at, and resumed if it has paused again.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_LINE: u64 = 1 << 20;

type ReplySender = oneshot::Sender<io::Result<Value>>;

struct Call {
    command: Value,
    /// A descriptor that goes to QEMU along with the command.
    descriptor: Option<OwnedFd>,
    reply: ReplySender,
}

#[derive(Clone)]
pub struct Monitor {
    calls: mpsc::Sender<Call>,
}

impl Monitor {
    /// Starts the task that talks to QEMU. With no socket, QEMU has ended and every command fails.
    pub fn new(socket: Option<UnixStream>, stalled: watch::Sender<bool>) -> Self {
        let (calls, inbox) = mpsc::channel(8);
        if let Some(socket) = socket {
            tokio::spawn(async move {
                if let Err(error) = serve(socket, inbox, stalled).await {
                    tracing::debug!(%error, "the connection to QEMU's monitor has ended");
                }
            });
        }
        Self { calls }
    }

    /// Runs a command that has no arguments.
    pub async fn run(&self, command: &str) -> io::Result<Value> {
        self.call(command, json!({})).await
    }

    pub async fn call(&self, command: &str, arguments: Value) -> io::Result<Value> {
        self.call_with(command, arguments, None).await
    }

    /// Hands QEMU a descriptor, which later commands know as `fd:NAME`.
    pub async fn pass_descriptor(&self, name: &str, descriptor: OwnedFd) -> io::Result<()> {
        let arguments = json!({"fdname": name});
        self.call_with("getfd", arguments, Some(descriptor)).await?;
        Ok(())
    }

    /// Runs `query` again and again until `is_done` accepts the answer, and returns that answer.
    pub async fn poll(&self, query: &str, is_done: fn(&Value) -> bool) -> io::Result<Value> {
        loop {
            let answer = self.run(query).await?;
            if is_done(&answer) {
                return Ok(answer);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn call_with(
        &self,
        command: &str,
        arguments: Value,
        descriptor: Option<OwnedFd>,
    ) -> io::Result<Value> {
        let (reply, answer) = oneshot::channel();
        let call = Call {
            command: json!({"execute": command, "arguments": arguments}),
            descriptor,
            reply,
        };
        // If the task has gone, the call is dropped and `answer` says so.
        let _ = self.calls.send(call).await;
        let answer = answer
            .await
            .unwrap_or_else(|_| Err(io::Error::other("QEMU has ended")));
        answer.map_err(|error| io::Error::other(format!("`{command}` failed: {error}")))
    }
}

/// Runs until QEMU ends or the machine is dropped.
async fn serve(
    socket: UnixStream,
    mut calls: mpsc::Receiver<Call>,
    stalled: watch::Sender<bool>,
) -> io::Result<()> {
    let (reader, writer) = socket.into_split();
    let mut reader = BufReader::new(reader).take(MAX_LINE);
    let mut line = Vec::new();
    let mut connection = Connection {
        writer,
        unanswered: HashMap::new(),
        last_id: 0,
        stalled,
        next_stall_check: Instant::now(),
    };

    connection.execute("qmp_capabilities").await?;
    // An adopted machine may have paused itself already.
    connection.execute("query-status").await?;
    loop {
        tokio::select! {
            call = calls.recv() => match call {
                Some(call) => connection.send_call(call).await?,
                None => return Ok(()),
            },
            // Resuming proves nothing; staying up for a while afterwards does.
            () = sleep_until(connection.next_stall_check), if connection.is_stalled() => {
                connection.next_stall_check = Instant::now() + STALL_CHECK_INTERVAL;
                connection.execute("query-status").await?;
            }
            length = reader.read_until(b'\n', &mut line) => {
                if length? == 0 {
                    return Ok(());
                }
                let message: Value = serde_json::from_slice(&line)?;
                line.clear();
                reader.set_limit(MAX_LINE);
                connection.receive(message).await?;
            }
        }
    }
}

struct Connection {
    writer: OwnedWriteHalf,
    /// The callers that wait for an answer, by their commands' ids.
    unanswered: HashMap<u64, ReplySender>,
    last_id: u64,
    stalled: watch::Sender<bool>,
    next_stall_check: Instant,
}

impl Connection {
    fn is_stalled(&self) -> bool {
        *self.stalled.borrow()
    }

    async fn send(&mut self, message: Value) -> io::Result<()> {
        let line = format!("{message}\n");
        self.writer.write_all(line.as_bytes()).await
    }

    /// Sends a command of our own. It has no id, which tells its answer from a caller's.
    async fn execute(&mut self, command: &str) -> io::Result<()> {
        self.send(json!({"execute": command})).await
    }

    async fn send_call(&mut self, call: Call) -> io::Result<()> {
        let Call {
            mut command,
            descriptor,
            reply,
        } = call;
        self.last_id += 1;
        command["id"] = self.last_id.into();
        self.unanswered.insert(self.last_id, reply);

        if let Some(descriptor) = descriptor {
            // QEMU keeps it for the next `getfd`.
            let socket: &UnixStream = self.writer.as_ref();
            let send = || descriptors::send(socket, &descriptor);
            socket.async_io(Interest::WRITABLE, send).await?;
        }
        self.send(command).await
    }

    /// Handles an answer to a caller, an event, or an answer to a query of our own.
    async fn receive(&mut self, message: Value) -> io::Result<()> {
        if let Some(id) = message["id"].as_u64()
            && let Some(reply) = self.unanswered.remove(&id)
        {
            let _ = reply.send(outcome_of(message)); // The caller may have stopped waiting.
            return Ok(());
        }
        if message["event"] == "STOP" && !self.is_stalled() {
            // The event does not say why the machine has paused.
            return self.execute("query-status").await;
        }

        match message["return"]["status"].as_str() {
            Some("io-error") => {
                set_stalled(&self.stalled, true);
                self.next_stall_check = Instant::now() + STALL_CHECK_INTERVAL;
                self.execute("cont").await?;
            }
            Some(_) => set_stalled(&self.stalled, false),
            None => {}
        }
        Ok(())
    }
}

fn outcome_of(mut answer: Value) -> io::Result<Value> {
    if let Some(reason) = answer["error"]["desc"].as_str() {
        return Err(io::Error::other(reason.to_owned()));
    }
    Ok(answer["return"].take())
}
