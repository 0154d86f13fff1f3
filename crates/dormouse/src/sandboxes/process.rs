//! Runs commands in a sandbox as if they were local: stdin, output, signals and the exit status all pass through.
//!
//! Input and output go by offset, so a dropped connection or a restarted server loses and repeats nothing.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use anyhow::{Context, bail};
use dormouse_api::process::{
    self as api, Base64, Config, Control, Data, Envelope, Input, ProcessEvent, Processes, Selector,
    Start, StartExtras, Streamed,
};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, Response};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::{Format, Process};
use crate::client::Inside;
use crate::output::{self, BROKEN_PIPE, note};
use crate::{Exit, terminal};

/// What a shell reports for a command that does not exist.
pub const NOT_FOUND: i32 = 127;
const KILLED_BY: i32 = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    WithInput,
    WithoutInput,
    Detached,
}

pub async fn shell(inside: &Inside, user: Option<String>) -> Exit {
    let command = ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" -l"#]
        .map(Into::into)
        .into();
    exec(
        inside,
        Process {
            user,
            command,
            tty: terminal::is_interactive(),
            ..Process::default()
        },
    )
    .await
}

/// The events that follow its start, and its pid and id. `None`, with the error shown, if there is no such program.
async fn start(
    inside: &Inside,
    process: Process,
    mode: Mode,
) -> anyhow::Result<Option<(Events, u32, String)>> {
    let term = process
        .tty
        .then(|| ("TERM".to_owned(), "xterm-256color".to_owned()));
    let start = Start {
        process: Config {
            envs: term.into_iter().chain(process.env).collect(),
            cwd: process.cwd,
            ..Config::default()
        },
        pty: process.tty.then(terminal::size),
        stdin: Some(mode == Mode::WithInput),
        tag: None,
        dormouse: StartExtras {
            argv: Some(
                process
                    .command
                    .into_iter()
                    .map(|word| Base64(word.into_encoded_bytes()))
                    .collect(),
            ),
            detached: mode == Mode::Detached,
            acknowledge: true,
        },
    };
    let mut request = streaming(inside, "Start", Envelope::Message(start).encode()?);
    if let Some(user) = &process.user {
        request = request.header(AUTHORIZATION, api::basic_user(user));
    }
    let mut events = Events::new(inside.client.send(request).await?);
    match events.opening().await? {
        Ok((pid, id)) => Ok(Some((events, pid, id))),
        Err(error) if error.code == "not_found" => {
            note(format_args!("error: {}", error.message));
            Ok(None)
        }
        Err(error) => bail!(error.message),
    }
}

pub async fn detach(inside: &Inside, process: Process) -> anyhow::Result<Option<u32>> {
    Ok(start(inside, process, Mode::Detached)
        .await?
        .map(|(_, pid, _)| pid))
}

pub async fn exec(inside: &Inside, process: Process) -> Exit {
    let tty = process.tty;
    // That saves a connection and a request, which would only close it.
    let mode = if terminal::is_input_null() && !tty {
        Mode::WithoutInput
    } else {
        Mode::WithInput
    };
    let Some((events, pid, id)) = start(inside, process, mode).await? else {
        return Ok(NOT_FOUND);
    };
    let remote = Remote {
        inside: inside.clone(),
        id,
        pid,
    };
    let _raw = tty.then(terminal::raw);
    // These are tasks, since writing the output blocks this thread.
    if mode == Mode::WithInput {
        tokio::spawn(remote.clone().feed());
    }
    let signals = tokio::spawn(remote.clone().forward_signals(tty));
    tokio::select! {
        status = remote.follow(events, 0) => status,
        status = signals => status?,
    }
}

pub async fn attach(inside: &Inside, pid: u32, from: u64) -> Exit {
    let (events, id) = connect(inside, Selector::Pid(pid), from).await?;
    Remote {
        inside: inside.clone(),
        id,
        pid,
    }
    .follow(events, from)
    .await
}

pub async fn list(inside: &Inside, format: Format) -> anyhow::Result<()> {
    let Processes { processes } = inside
        .client
        .send(call(inside, "List").body("{}"))
        .await?
        .json()
        .await?;
    output::list(format, &processes, ["PID", "COMMAND"], |process| {
        [
            process.pid.to_string(),
            format!("{} {}", process.config.cmd, process.config.args.join(" ")),
        ]
    });
    Ok(())
}

pub async fn kill(inside: &Inside, pid: u32, signal: &str) -> anyhow::Result<()> {
    let wanted = signal.to_uppercase();
    let known = api::SIGNALS.iter().find(|(name, number)| {
        *name == wanted.trim_start_matches("SIG") || number.to_string() == wanted
    });
    let (name, _) = known.with_context(|| {
        format!(
            "`{signal}` is not one of {}",
            api::SIGNALS.map(|(name, _)| name).join(", ")
        )
    })?;
    send_signal(inside, Selector::Pid(pid), name).await
}

pub async fn send_signal(inside: &Inside, process: Selector, name: &str) -> anyhow::Result<()> {
    let control = Control {
        signal: Some(format!("SIGNAL_SIG{name}")),
        ..Control::new(process)
    };
    inside
        .client
        .send(call(inside, "SendSignal").json(&control))
        .await
        .map(drop)
}

fn call(inside: &Inside, method: &str) -> RequestBuilder {
    inside.request(Method::POST, &format!("/process.Process/{method}"))
}

pub fn streaming(inside: &Inside, method: &str, envelope: Vec<u8>) -> RequestBuilder {
    call(inside, method)
        .header(CONTENT_TYPE, api::STREAM_TYPE)
        .body(envelope)
}

/// Returns the stream and the process's id.
async fn connect(
    inside: &Inside,
    process: Selector,
    offset: u64,
) -> anyhow::Result<(Events, String)> {
    let mut control = Control::new(process);
    (control.dormouse.offset, control.dormouse.acknowledge) = (Some(offset), true);
    let body = Envelope::Message(control).encode()?;
    let mut events = Events::new(
        inside
            .client
            .persist(|| streaming(inside, "Connect", body.clone()))
            .await?,
    );
    let (_, id) = events
        .opening()
        .await?
        .map_err(|error| anyhow::Error::msg(error.message))?;
    Ok((events, id))
}

pub struct Events {
    response: Response,
    buffer: Vec<u8>,
}

impl Events {
    pub fn new(response: Response) -> Self {
        Self {
            response,
            buffer: Vec::new(),
        }
    }

    /// `None` if the connection has broken.
    pub async fn next(&mut self) -> anyhow::Result<Option<Envelope<Streamed>>> {
        loop {
            if let Some(envelope) = Envelope::take(&mut self.buffer) {
                return Ok(Some(envelope?));
            }
            let Ok(Some(chunk)) = self.response.chunk().await else {
                return Ok(None);
            };
            self.buffer.extend_from_slice(&chunk);
        }
    }

    /// The process's pid and id, or why there is none.
    pub async fn opening(&mut self) -> anyhow::Result<Result<(u32, String), api::ConnectError>> {
        match self.next().await? {
            Some(Envelope::Message(Streamed {
                event: ProcessEvent::Start { pid, id },
            })) => Ok(Ok((pid, id))),
            Some(Envelope::End(api::EndOfStream { error: Some(error) })) => Ok(Err(error)),
            _ => {
                bail!("the connection broke before the server had said whether the command started")
            }
        }
    }
}

#[derive(Clone)]
struct Remote {
    inside: Inside,
    id: String,
    pid: u32,
}

impl Remote {
    fn selector(&self) -> Selector {
        Selector::Id(self.id.clone())
    }

    /// For calls that may be repeated.
    async fn control(&self, method: &str, fill: impl FnOnce(&mut Control)) -> anyhow::Result<()> {
        let mut control = Control::new(self.selector());
        fill(&mut control);
        self.inside
            .client
            .persist(|| call(&self.inside, method).json(&control))
            .await
            .map(drop)
    }

    /// Writes block, on purpose: a slow reader slows the process down, and nothing piles up on the way.
    async fn follow(&self, mut events: Events, mut offset: u64) -> Exit {
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut acknowledged = offset;
        loop {
            let event = match events.next().await? {
                Some(Envelope::Message(Streamed { event })) => event,
                Some(Envelope::End(api::EndOfStream { error: Some(error) })) => {
                    bail!(error.message)
                }
                Some(Envelope::End(_)) | None => {
                    let again = connect(&self.inside, self.selector(), offset).await;
                    let hint = || {
                        format!(
                            "lost the command; if it lives, `dormouse attach {} {} --from {offset}` goes on",
                            self.inside.id, self.pid
                        )
                    };
                    events = again.with_context(hint)?.0;
                    continue;
                }
            };
            match event {
                ProcessEvent::Data(data) => {
                    let (written, Base64(bytes)) = match &data {
                        Data::Stdout(bytes) | Data::Pty(bytes) => {
                            (stdout.write_all(&bytes.0), bytes)
                        }
                        Data::Stderr(bytes) => (io::stderr().write_all(&bytes.0), bytes),
                    };
                    if written
                        .as_ref()
                        .is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
                    {
                        let _ = send_signal(&self.inside, self.selector(), "HUP").await; // It may have ended.
                        return Ok(BROKEN_PIPE);
                    }
                    written.context("cannot write the command's output")?;
                    offset += bytes.len() as u64;
                }
                ProcessEvent::Gap { bytes } => {
                    note(format_args!(
                        "dormouse: {bytes} bytes of output are no longer kept"
                    ));
                    offset += bytes;
                }
                ProcessEvent::Notice { text } => note(format_args!("dormouse: {text}")),
                ProcessEvent::End {
                    exit_code, signal, ..
                } => {
                    return Ok(signal.map_or(exit_code, |signal| signal.saturating_add(KILLED_BY)));
                }
                ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
            }
            if offset - acknowledged >= api::ACKNOWLEDGE_EVERY {
                acknowledged = offset;
                let remote = self.clone();
                // If this fails, so does the stream.
                tokio::spawn(async move {
                    remote
                        .control("Acknowledge", |control| {
                            control.dormouse.offset = Some(offset)
                        })
                        .await
                });
            }
        }
    }

    /// It fails when the process has stopped reading, which is the process's right.
    async fn feed(self) -> anyhow::Result<()> {
        let (mut chunks, mut offset) = (terminal::chunks(), 0);
        while let Some(mut bytes) = chunks.recv().await {
            while bytes.len() < 512 * 1024
                && let Ok(more) = chunks.try_recv()
            {
                bytes.extend(more);
            }
            let from = offset;
            offset += bytes.len() as u64;
            self.control("SendInput", |control| {
                (control.input, control.dormouse.offset) =
                    (Some(Input::Stdin(Base64(bytes))), Some(from))
            })
            .await?;
        }
        self.control("CloseStdin", |_| {}).await
    }

    /// Returns at the third signal that has not ended the process, or when our terminal has gone.
    async fn forward_signals(self, tty: bool) -> Exit {
        let (mut interrupt, mut terminate) = (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        );
        let (mut hangup, mut resized) = (
            signal(SignalKind::hangup())?,
            signal(SignalKind::window_change())?,
        );
        let mut sent = 0;
        loop {
            let (name, number) = tokio::select! {
                _ = interrupt.recv() => ("INT", 2),
                _ = terminate.recv() => ("TERM", 15),
                _ = hangup.recv() => ("HUP", 1),
                _ = resized.recv(), if tty => {
                    let _ = self.control("Update", |control| control.pty = Some(terminal::size())).await; // It may have ended.
                    continue;
                }
            };
            // An interactive shell heeds only a hang-up.
            let name = if tty { "HUP" } else { name };
            let sending = tokio::time::timeout(
                std::time::Duration::from_secs(5),
                send_signal(&self.inside, self.selector(), name),
            );
            sent += 1;
            if !matches!(sending.await, Ok(Ok(()))) || sent == 3 || name == "HUP" {
                return Ok(KILLED_BY + number);
            }
        }
    }
}
