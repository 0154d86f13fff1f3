//! The `run` tool.
//!
//! A command's output goes to a file in the sandbox, so all of it is kept whatever becomes of the
//! server.

use std::time::Duration;

use dormouse_chat::Event;
use dormouse_link::files::{Entry, Operation};
use dormouse_link::message::{
    ByteBuf, CALLER_VARIABLE, Exit, FailureKind, Mode, Output, Spawn, Status, Stderr, Transfer,
};
use dormouse_sandbox::{self as sandbox, Attachment, Guest, KILL_GRACE, SIGKILL, SIGTERM};
use tokio::time::{Instant, sleep_until};

use super::AgentLoop;
use super::error::CallError;
use super::workspace::download;
use crate::harness::process::spawn_in_checkout;
use crate::turn::ProcessCursor;
use crate::utf8::take_text;

/// Runs the command `$1` with its output in the file `$2`, using bash if the sandbox has it.
const WRAPPER_SCRIPT: &str = concat!(
    r#"exec >"$2" 2>&1 || exit; "#,
    r#"if command -v bash >/dev/null; then exec bash -c "$1"; fi; "#,
    r#"exec sh -c "$1""#,
);
const DEFAULT_TIMEOUT_SECONDS: u64 = 600;
const MAX_TIMEOUT_SECONDS: u64 = 24 * 3600;
/// How often a running command's new output is put in the log.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The most bytes of a running command's output that are put in the log.
const MAX_PROGRESS: u64 = 32 * 1024;
/// The most bytes in a character of UTF-8.
const MAX_CHARACTER: usize = 4;

/// How a command ended.
struct Finished {
    exit: Exit,
    was_cancelled: bool,
}

impl AgentLoop<'_, '_> {
    /// Runs a command, or follows the one that has begun. Returns its output if it succeeds.
    pub(super) async fn run_command(
        &mut self,
        guest: &Guest,
        call_id: &str,
        command: &str,
        timeout_seconds: Option<u64>,
    ) -> Result<String, CallError> {
        let timeout_seconds = timeout_seconds
            .unwrap_or(DEFAULT_TIMEOUT_SECONDS)
            .clamp(1, MAX_TIMEOUT_SECONDS);
        let mut process = if self.progress().begun {
            self.running_command(guest)?
        } else {
            self.start_command(guest, command, timeout_seconds).await?
        };
        let mut attachment = attach(guest, &process).await?;
        let finished = self
            .wait_for_exit(guest, call_id, &mut process, &mut attachment)
            .await?;

        let output = match self.read_output(guest, &output_file(&process)).await {
            Ok(output) => output,
            Err(sandbox::Error::Guest(failure)) => {
                let stderr = &finished.exit.stderr_tail;
                format!("{stderr}[Its output cannot be read: {failure}]")
            }
            Err(error) => return Err(error.into()),
        };
        // What the model is told has been done must survive a VM that is killed the next moment.
        guest.sync().await?;
        report(output.trim_end(), &finished, timeout_seconds)
    }

    /// The process of the command that has begun, if the guest has not been restarted since.
    fn running_command(&self, guest: &Guest) -> Result<ProcessCursor, CallError> {
        match &self.turn.cursor.process {
            Some(process) if process.boot_id == guest.boot_id() => Ok(process.clone()),
            _ => Err(CallError::outcome_unknown(
                "the sandbox stopped while the command ran",
            )),
        }
    }

    async fn start_command(
        &mut self,
        guest: &Guest,
        command: &str,
        timeout_seconds: u64,
    ) -> Result<ProcessCursor, CallError> {
        let process = ProcessCursor::new(&guest.boot_id());
        self.turn.cursor.process = Some(process.clone());
        self.progress_mut().begun = true;
        self.turn.commit().await?;

        let file = output_file(&process);
        let argv = [
            "/bin/sh",
            "-c",
            WRAPPER_SCRIPT,
            "run",
            command,
            file.as_str(),
        ];
        let spawn = Spawn {
            id: process.id.clone(),
            argv: argv.map(ByteBuf::from).into(),
            env: [(CALLER_VARIABLE.to_owned(), self.turn.chat.id.to_string())].into(),
            stderr: Stderr::Tail,
            // The command may wait for an approval, and the sandbox may sleep meanwhile.
            mode: Mode::Resident,
            timeout_ms: Some(timeout_seconds * 1000),
            ..Spawn::default()
        };
        if let Some(lease) = self.lease.as_ref() {
            spawn_in_checkout(lease, &self.turn.chat, spawn).await?;
        }
        Ok(process)
    }

    /// Logs the command's output until it ends, and stops it if the turn is cancelled.
    async fn wait_for_exit(
        &mut self,
        guest: &Guest,
        call_id: &str,
        process: &mut ProcessCursor,
        attachment: &mut Attachment,
    ) -> Result<Finished, CallError> {
        let mut next_progress = Instant::now() + PROGRESS_INTERVAL;
        let mut kill_at: Option<Instant> = None;
        loop {
            if kill_at.is_none() && self.turn.is_cancelled().await? {
                // The command may have just ended.
                let _ = guest.signal(process.selector(), SIGTERM).await;
                kill_at = Some(Instant::now() + KILL_GRACE);
            }
            tokio::select! {
                biased;
                output = attachment.next() => {
                    if let Output::End(exit) = output? {
                        let was_cancelled = kill_at.is_some();
                        return Ok(Finished { exit, was_cancelled });
                    }
                }
                () = self.turn.signalled() => {}
                () = sleep_until(next_progress) => {
                    if kill_at.is_some_and(|time| time <= Instant::now()) {
                        let _ = guest.signal(process.selector(), SIGKILL).await;
                    }
                    self.log_progress(guest, call_id, process).await?;
                    next_progress = Instant::now() + PROGRESS_INTERVAL;
                }
            }
        }
    }

    /// Puts in the log what the command has printed since the last time.
    async fn log_progress(
        &mut self,
        guest: &Guest,
        call_id: &str,
        process: &mut ProcessCursor,
    ) -> Result<(), CallError> {
        let room = usize::try_from(MAX_PROGRESS.saturating_sub(process.read)).unwrap_or_default();
        if room <= MAX_CHARACTER {
            return Ok(());
        }
        // The file may not exist yet. A lasting failure is reported when the command has ended.
        let file = output_file(process);
        let Ok(mut bytes) = self.read_range(guest, &file, process.read, room).await else {
            return Ok(());
        };

        let downloaded = bytes.len();
        let text = take_text(&mut bytes);
        if text.is_empty() {
            return Ok(());
        }
        process.read += (downloaded - bytes.len()) as u64;
        self.turn.cursor.process = Some(process.clone());
        let id = call_id.to_owned();
        self.turn.emit(Event::ToolOutput { id, text });
        Ok(self.turn.commit().await?)
    }

    /// Reads the whole output if it fits in a result, and otherwise its start and its end.
    async fn read_output(&mut self, guest: &Guest, file: &str) -> Result<String, sandbox::Error> {
        let limit = self.max_result_bytes();
        let start = self.read_range(guest, file, 0, limit + 1).await?;
        if start.len() <= limit {
            self.replace_spent_output(guest, file).await;
            return Ok(String::from_utf8_lossy(&start).into_owned());
        }

        let stat = Operation::Stat { path: file.into() };
        let entry: Entry = guest.operate(&self.sandbox.spec.user, stat).await?;
        let size = entry.size;
        let half = limit / 2;
        let end = self
            .read_range(guest, file, size.saturating_sub(half as u64), half)
            .await?;
        Ok(format!(
            "{}\n[The middle of the output is cut. All {size} bytes of it are in {file}]\n{}",
            String::from_utf8_lossy(&start[..half]),
            String::from_utf8_lossy(&end),
        ))
    }

    /// Notes that the model gets all of `file`, and removes the previous such file.
    ///
    /// The previous file's result has been stored by now. This one's has not, so it must stay.
    async fn replace_spent_output(&mut self, guest: &Guest, file: &str) {
        let previous = self.progress_mut().spent_output.replace(file.to_owned());
        if let Some(path) = previous
            && path != file
        {
            // The file may be gone already.
            let remove = Operation::Remove { path };
            let _ = guest.operate::<()>(&self.sandbox.spec.user, remove).await;
        }
    }

    async fn read_range(
        &self,
        guest: &Guest,
        file: &str,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<u8>, sandbox::Error> {
        let transfer = Transfer {
            offset,
            ..self.transfer(file)
        };
        let mut bytes = download(guest, transfer, limit).await?;
        bytes.truncate(limit);
        Ok(bytes)
    }
}

fn output_file(process: &ProcessCursor) -> String {
    format!("/tmp/output-{}.txt", process.id)
}

async fn attach(guest: &Guest, process: &ProcessCursor) -> Result<Attachment, CallError> {
    match guest.attach(process.selector(), Some(0)).await {
        Ok(attachment) => Ok(attachment),
        Err(sandbox::Error::Guest(failure)) if failure.kind == FailureKind::NotFound => Err(
            CallError::outcome_unknown("the server stopped as the command began"),
        ),
        Err(error) => Err(error.into()),
    }
}

/// The call's result: the command's output, and how it ended if it did not succeed.
fn report(output: &str, finished: &Finished, timeout_seconds: u64) -> Result<String, CallError> {
    let note = match finished.exit.status {
        Status::Code(0) if output.is_empty() => return Ok("[No output.]".to_owned()),
        Status::Code(0) => return Ok(output.to_owned()),
        _ if finished.was_cancelled => "The user stopped it.".to_owned(),
        Status::Signal(SIGKILL) => {
            format!("It was killed: at its limit of {timeout_seconds} s, or for want of RAM.")
        }
        status => format!("It ended with {status}."),
    };
    let text = format!("{output}\n[{note}]");
    Err(CallError::failed(text.trim_start()))
}
