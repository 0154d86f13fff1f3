//! QMP. Besides passing commands on, it rides out a full disk: QEMU pauses the guest and keeps the write, and this
//! resumes it.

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

const RETRY: Duration = Duration::from_millis(500);
const MAX_LINE: u64 = 1 << 20;

struct Call {
    command: Value,
    /// Goes to QEMU along with the command.
    descriptor: Option<OwnedFd>,
    reply: oneshot::Sender<io::Result<Value>>,
}

#[derive(Clone)]
pub struct Monitor(mpsc::Sender<Call>);

impl Monitor {
    /// With no socket, QEMU has ended and every command fails.
    pub fn new(socket: Option<UnixStream>, stalled: watch::Sender<bool>) -> Self {
        let (calls, inbox) = mpsc::channel(8);
        if let Some(socket) = socket {
            tokio::spawn(converse(socket, inbox, stalled));
        }
        Self(calls)
    }

    pub async fn call(&self, command: &str, arguments: Value) -> io::Result<Value> {
        self.call_with(command, arguments, None).await
    }

    /// Hands QEMU a descriptor, which later commands know as `fd:NAME`.
    pub async fn give(&self, name: &str, descriptor: OwnedFd) -> io::Result<()> {
        self.call_with("getfd", json!({"fdname": name}), Some(descriptor))
            .await
            .map(drop)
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
        let _ = self.0.send(call).await;
        let answer = answer
            .await
            .unwrap_or_else(|_| Err(io::Error::other("QEMU has ended")));
        answer.map_err(|error| io::Error::other(format!("`{command}` failed: {error}")))
    }

    pub async fn run(&self, command: &str) -> io::Result<Value> {
        self.call(command, json!({})).await
    }

    /// Asks again and again, until `done` has a result.
    pub async fn until<T>(&self, query: &str, done: impl Fn(&Value) -> Option<T>) -> io::Result<T> {
        loop {
            if let Some(result) = done(&self.run(query).await?) {
                return Ok(result);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Runs until QEMU ends or the machine is dropped. Our own queries have no id.
async fn converse(
    socket: UnixStream,
    mut calls: mpsc::Receiver<Call>,
    stalled: watch::Sender<bool>,
) -> io::Result<()> {
    let (reader, mut writer) = socket.into_split();
    let (mut reader, mut line) = (BufReader::new(reader).take(MAX_LINE), Vec::new());
    let query = || json!({"execute": "query-status"});
    send(&mut writer, json!({"execute": "qmp_capabilities"})).await?;
    send(&mut writer, query()).await?; // An adopted machine may have paused itself already.
    let set = |value| stalled.send_if_modified(|now| std::mem::replace(now, value) != value);
    let (mut waiting, mut last_id, mut next_look) = (HashMap::new(), 0u64, Instant::now());
    loop {
        tokio::select! {
            call = calls.recv() => {
                let Some(Call { mut command, descriptor, reply }) = call else { return Ok(()) };
                last_id += 1;
                command["id"] = last_id.into();
                waiting.insert(last_id, reply);
                if let Some(descriptor) = descriptor {
                    // QEMU keeps it for the next `getfd`.
                    let socket = writer.as_ref();
                    socket.async_io(Interest::WRITABLE, || descriptors::send(socket, &descriptor)).await?;
                }
                send(&mut writer, command).await?;
                continue;
            }
            // Resuming proves nothing; staying up for a while afterwards does.
            () = sleep_until(next_look), if *stalled.borrow() => {
                next_look = Instant::now() + RETRY;
                send(&mut writer, query()).await?;
                continue;
            }
            read = reader.read_until(b'\n', &mut line) => if read? == 0 { return Ok(()) },
        }
        let mut message: Value = serde_json::from_slice(&std::mem::take(&mut line))?;
        reader.set_limit(MAX_LINE);
        if let Some(reply) = message["id"].as_u64().and_then(|id| waiting.remove(&id)) {
            let refusal = message["error"]["desc"]
                .as_str()
                .map(|text| io::Error::other(text.to_owned()));
            let _ = reply.send(refusal.map_or_else(|| Ok(message["return"].take()), Err));
            continue;
        }
        match (
            message["event"].as_str(),
            message["return"]["status"].as_str(),
        ) {
            (Some("STOP"), _) if !*stalled.borrow() => send(&mut writer, query()).await?,
            (_, Some("io-error")) => {
                set(true);
                next_look = Instant::now() + RETRY;
                send(&mut writer, json!({"execute": "cont"})).await?;
            }
            (_, Some(_)) => drop(set(false)),
            _ => {}
        }
    }
}

async fn send(writer: &mut OwnedWriteHalf, message: Value) -> io::Result<()> {
    writer.write_all(format!("{message}\n").as_bytes()).await
}
