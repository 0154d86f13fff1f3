//! Joins a process in a sandbox to this program's stdin, stdout, stderr and signals.
//!
//! Input and output go by offset, so a dropped connection or a restarted server loses nothing and
//! repeats nothing.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, bail};
use dormouse_api::process::{
    ACKNOWLEDGE_EVERY, Base64, Control, Data, Input, ProcessEvent, Selector,
};
use tokio::signal::unix::{SignalKind, signal};

use super::process::{self, Events, Next, Process};
use crate::client::SandboxClient;
use crate::exit::{self, Exit};
use crate::output::note;
use crate::terminal;

/// Input that is already waiting is gathered into one request until it reaches this size.
const INPUT_BATCH_BYTES: usize = 512 * 1024;
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);
/// After this many signals that have not ended the process, this program exits without it.
const MAX_SIGNALS: u32 = 3;

#[derive(Clone)]
pub struct Session {
    sandbox: SandboxClient,
    process_id: String,
    pid: u32,
}

impl Session {
    pub fn new(sandbox: &SandboxClient, process: &Process) -> Self {
        Self {
            sandbox: sandbox.clone(),
            process_id: process.id.clone(),
            pid: process.pid,
        }
    }

    /// Copies the process's output to ours until the process ends, and returns its exit status.
    /// `offset` is how many bytes of output came before the first of `events`.
    ///
    /// Writes block on purpose: a slow reader slows the process down, and nothing piles up between.
    pub async fn follow_output(&self, mut events: Events, mut offset: u64) -> Exit {
        // A `File` has none of the line buffering of `Stdout`.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut acknowledged = offset;
        loop {
            let event = match events.next().await? {
                Next::Event(event) => event,
                Next::Failed { message, .. } => bail!(message),
                Next::Closed => {
                    events = self.reconnect(offset).await?;
                    continue;
                }
            };

            match event {
                ProcessEvent::Data(data) => match write_output(&mut stdout, &data) {
                    Ok(count) => offset += count as u64,
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        // The process may have ended already.
                        let _ = self.send_signal("HUP").await;
                        return Ok(exit::BROKEN_PIPE);
                    }
                    Err(error) => return Err(error).context("cannot write the command's output"),
                },
                ProcessEvent::Gap { bytes } => {
                    note(format_args!(
                        "dormouse: {bytes} bytes of output are no longer kept"
                    ));
                    offset += bytes;
                }
                ProcessEvent::Notice { text } => note(format_args!("dormouse: {text}")),
                ProcessEvent::End {
                    exit_code, signal, ..
                } => return Ok(signal.map_or(exit_code, exit::killed_by)),
                ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
            }

            if offset - acknowledged >= ACKNOWLEDGE_EVERY {
                acknowledged = offset;
                // If the acknowledgement fails then so does the stream, which reports it.
                tokio::spawn(self.clone().acknowledge(offset));
            }
        }
    }

    async fn reconnect(&self, offset: u64) -> anyhow::Result<Events> {
        let connected = process::connect(&self.sandbox, self.selector(), offset).await;
        let process = connected.with_context(|| {
            format!(
                "lost the command; if it lives, `dormouse attach {} {} --from {offset}` goes on",
                self.sandbox.id, self.pid
            )
        })?;
        Ok(process.events)
    }

    /// Tells the sandbox that it need not keep the output before `offset`.
    async fn acknowledge(self, offset: u64) -> anyhow::Result<()> {
        let mut control = Control::new(self.selector());
        control.dormouse.offset = Some(offset);
        self.call("Acknowledge", &control).await
    }

    /// Copies our stdin to the process's. This fails if the process stops reading, as it may.
    pub async fn forward_input(self) -> anyhow::Result<()> {
        let mut chunks = terminal::chunks();
        let mut offset = 0;
        while let Some(mut batch) = chunks.recv().await {
            while batch.len() < INPUT_BATCH_BYTES
                && let Ok(more) = chunks.try_recv()
            {
                batch.extend(more);
            }

            let mut control = Control::new(self.selector());
            control.dormouse.offset = Some(offset);
            offset += batch.len() as u64;
            control.input = Some(Input::Stdin(Base64(batch)));
            self.call("SendInput", &control).await?;
        }
        let control = Control::new(self.selector());
        self.call("CloseStdin", &control).await
    }

    /// Passes our signals on to the process, and our window's size if the process has a terminal.
    ///
    /// Returns the status to exit with when it is time to stop waiting for the process: after a
    /// hang-up, after a signal that could not be sent, or after [`MAX_SIGNALS`].
    pub async fn forward_signals(self, has_tty: bool) -> Exit {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let mut resize = signal(SignalKind::window_change())?;

        let mut sent = 0;
        loop {
            let (name, number) = tokio::select! {
                _ = interrupt.recv() => ("INT", 2),
                _ = terminate.recv() => ("TERM", 15),
                _ = hangup.recv() => ("HUP", 1),
                _ = resize.recv(), if has_tty => {
                    // The process may have ended already.
                    let _ = self.send_window_size().await;
                    continue;
                }
            };
            // An interactive shell heeds only a hang-up.
            let name = if has_tty { "HUP" } else { name };

            let result = tokio::time::timeout(SIGNAL_TIMEOUT, self.send_signal(name)).await;
            let was_delivered = matches!(result, Ok(Ok(())));
            sent += 1;
            if !was_delivered || sent == MAX_SIGNALS || name == "HUP" {
                return Ok(exit::killed_by(number));
            }
        }
    }

    async fn send_window_size(&self) -> anyhow::Result<()> {
        let mut control = Control::new(self.selector());
        control.pty = Some(terminal::size());
        self.call("Update", &control).await
    }

    async fn send_signal(&self, name: &str) -> anyhow::Result<()> {
        process::send_signal(&self.sandbox, self.selector(), name).await
    }

    /// Calls a method that is safe to repeat, and waits out a restart of the server.
    async fn call(&self, method: &str, control: &Control) -> anyhow::Result<()> {
        let request = || process::rpc(&self.sandbox, method).json(control);
        self.sandbox.client.send_with_retry(request).await?;
        Ok(())
    }

    fn selector(&self) -> Selector {
        Selector::Id(self.process_id.clone())
    }
}

/// Writes a piece of output to the stream that it came from, and returns its length.
fn write_output(stdout: &mut File, data: &Data) -> io::Result<usize> {
    match data {
        Data::Stdout(Base64(bytes)) | Data::Pty(Base64(bytes)) => {
            stdout.write_all(bytes)?;
            Ok(bytes.len())
        }
        Data::Stderr(Base64(bytes)) => {
            io::stderr().write_all(bytes)?;
            Ok(bytes.len())
        }
    }
}
