//! Runs one command for a model, and keeps as much of its output as a model can use.

use anyhow::bail;
use dormouse_api::process::{Config, Data, ProcessEvent, Selector, Start, StartExtras};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::client::SandboxClient;
use crate::sandboxes::process::{self, Next, Process};

/// How much is kept of the start and of the end of each output stream.
const HEAD_BYTES: usize = 8 * 1024;
const TAIL_BYTES: usize = 24 * 1024;

const CONNECTION_BROKE: &str =
    "the connection to the server broke, and the command may still be running";

/// How a command has ended, as the model is told.
#[derive(Serialize)]
pub struct Outcome {
    /// The command's exit code, or `None` if it was killed or its end is not known.
    pub exit_code: Option<i32>,
    status: String,
    stdout: String,
    stderr: String,
}

/// The process that runs a script in a login shell.
pub fn bash(script: String, cwd: Option<String>) -> Config {
    Config {
        cmd: "/bin/bash".into(),
        args: vec!["-l".into(), "-c".into(), script],
        cwd,
        ..Config::default()
    }
}

/// Starts a command that is left running with no time limit, and returns its pid.
pub async fn start_detached(sandbox: &SandboxClient, config: Config) -> anyhow::Result<u32> {
    Ok(start(sandbox, config, None).await?.pid)
}

/// Runs a command to its end. If the call is cancelled first, the command is killed.
pub async fn run(
    sandbox: &SandboxClient,
    config: Config,
    timeout_seconds: u64,
    cancelled: &CancellationToken,
) -> anyhow::Result<Outcome> {
    let Process { id, mut events, .. } = start(sandbox, config, Some(timeout_seconds)).await?;

    let mut stdout = ClippedOutput::default();
    let mut stderr = ClippedOutput::default();
    let (exit_code, status) = loop {
        let Some(next) = cancelled.run_until_cancelled(events.next()).await else {
            process::send_signal(sandbox, Selector::Id(id), "KILL").await?;
            bail!("the call was cancelled");
        };
        match next? {
            Next::Event(ProcessEvent::Data(Data::Stdout(bytes))) => stdout.push(&bytes.0),
            Next::Event(ProcessEvent::Data(Data::Stderr(bytes))) => stderr.push(&bytes.0),
            Next::Event(ProcessEvent::End {
                exit_code,
                exited,
                status,
                ..
            }) => break (exited.then_some(exit_code), status),
            Next::Event(_) => {}
            Next::Failed { message, .. } => break (None, message),
            Next::Closed => break (None, CONNECTION_BROKE.to_owned()),
        }
    };
    Ok(Outcome {
        exit_code,
        status,
        stdout: stdout.text(),
        stderr: stderr.text(),
    })
}

/// Starts a command with no input. With no timeout, it is detached.
async fn start(
    sandbox: &SandboxClient,
    config: Config,
    timeout_seconds: Option<u64>,
) -> anyhow::Result<Process> {
    let start = Start {
        process: config,
        stdin: Some(false),
        dormouse: StartExtras {
            detached: timeout_seconds.is_none(),
            ..StartExtras::default()
        },
        ..Start::default()
    };
    // The server takes a timeout of 0 as none.
    let timeout_millis = timeout_seconds.unwrap_or(0).saturating_mul(1000);
    let request = process::start_request(sandbox, start)?;
    let request = request.header("connect-timeout-ms", timeout_millis);
    process::start(sandbox, request).await
}

/// The start and the end of a stream of output, with a count of the bytes dropped between them.
#[derive(Default)]
struct ClippedOutput {
    kept: Vec<u8>,
    dropped: usize,
}

impl ClippedOutput {
    fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        let excess = self.kept.len().saturating_sub(HEAD_BYTES + TAIL_BYTES);
        if excess > 0 {
            self.kept.drain(HEAD_BYTES..HEAD_BYTES + excess);
            self.dropped += excess;
        }
    }

    fn text(&self) -> String {
        if self.dropped == 0 {
            return String::from_utf8_lossy(&self.kept).into_owned();
        }
        let (head, tail) = self.kept.split_at(HEAD_BYTES);
        format!(
            "{}\n[{} bytes are left out here]\n{}",
            String::from_utf8_lossy(head),
            self.dropped,
            String::from_utf8_lossy(tail)
        )
    }
}
