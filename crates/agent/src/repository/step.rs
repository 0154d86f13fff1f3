//! Runs one of the commands that set up a repository, and shows it in the turn as a tool call.
//!
//! After a restart, the new server takes the command up where its stored output ends.

use dormouse_base::tail;
use dormouse_chat::Event;
use dormouse_link::message::{Output, Spawn, Status, Stderr};
use dormouse_sandbox::{Lease, SIGKILL};

use crate::error::Error;
use crate::turn::{ProcessCursor, Turn};
use crate::utf8::take_text;

/// How much of a command's output is streamed to the chat. Of the rest, only the end is shown.
const MAX_STREAMED_BYTES: u64 = 256 * 1024;
const MAX_TAIL_BYTES: usize = 16 * 1024;
/// How much of the output's last line is quoted in the summary of a failure.
const MAX_QUOTED_BYTES: usize = 300;

pub enum Outcome {
    Done,
    Cancelled,
    Failed {
        status: Status,
        /// Words that complete the sentence "the command …".
        summary: String,
    },
}

/// How a command ended.
struct Finished {
    status: Status,
    was_cancelled: bool,
    /// The end of what the command printed.
    output_tail: String,
}

/// Runs a command, or resumes it. Its last events are left for the caller to commit.
pub async fn run(
    turn: &mut Turn<'_>,
    lease: &Lease,
    title: &str,
    command: Spawn,
) -> Result<Outcome, Error> {
    let mut process = resume_or_announce(turn, &lease.guest.boot_id(), title);
    commit_progress(turn, &process).await?;
    // The guest starts each id only once, so this does nothing for a command that is resumed.
    let command = Spawn {
        id: process.id.clone(),
        stderr: Stderr::Merged,
        ..command
    };
    lease.spawn(command).await?;

    let finished = stream_output(turn, lease, &mut process).await?;
    let output = if process.read > MAX_STREAMED_BYTES {
        format!("…{}", finished.output_tail)
    } else {
        String::new()
    };
    turn.emit(Event::ToolResult {
        id: process.id,
        failed: finished.status != Status::Code(0),
        output,
    });
    Ok(finished.outcome())
}

/// Returns the stored process if it is of this boot. Otherwise emits the call of a new one.
fn resume_or_announce(turn: &mut Turn<'_>, boot_id: &str, title: &str) -> ProcessCursor {
    if let Some(preparation) = &mut turn.cursor.preparation
        && let Some(process) = preparation.step.take()
        && process.boot_id == boot_id
    {
        return process;
    }
    let process = ProcessCursor::new(boot_id);
    turn.emit(Event::ToolCall {
        id: process.id.clone(),
        title: title.into(),
        kind: Some("execute".into()),
        input: None,
    });
    process
}

/// Stores the turn's events together with how much of the process's output they cover.
async fn commit_progress(turn: &mut Turn<'_>, process: &ProcessCursor) -> Result<(), Error> {
    if let Some(preparation) = &mut turn.cursor.preparation {
        preparation.step = Some(process.clone());
    }
    turn.commit().await
}

/// Turns the process's output into events until it ends. Kills it if the turn is cancelled.
async fn stream_output(
    turn: &mut Turn<'_>,
    lease: &Lease,
    process: &mut ProcessCursor,
) -> Result<Finished, Error> {
    let mut output = lease
        .guest
        .attach(process.selector(), Some(process.read))
        .await?;
    let mut undecoded = Vec::new();
    let mut output_tail = String::new();
    let mut is_cancelled = turn.is_cancelled().await?;
    loop {
        if is_cancelled {
            // This fails if the process has just ended, which does no harm.
            let _ = lease.guest.signal(process.selector(), SIGKILL).await;
        }
        let next = tokio::select! {
            next = output.next() => next?,
            () = turn.signalled() => {
                is_cancelled = turn.is_cancelled().await?;
                continue;
            }
        };
        match next {
            Output::End(exit) => {
                return Ok(Finished {
                    status: exit.status,
                    was_cancelled: is_cancelled,
                    output_tail,
                });
            }
            Output::Data { bytes, .. } => undecoded.extend_from_slice(&bytes),
            Output::Gap(_) => {}
        }

        let text = take_text(&mut undecoded);
        output_tail += &text;
        output_tail = tail(&output_tail, MAX_TAIL_BYTES).to_owned();

        let is_streamed = process.read < MAX_STREAMED_BYTES;
        process.read = output.offset - undecoded.len() as u64;
        if is_streamed {
            let id = process.id.clone();
            turn.emit(Event::ToolOutput { id, text });
            commit_progress(turn, process).await?;
        }
        output.acknowledge(process.read).await;
    }
}

impl Finished {
    fn outcome(&self) -> Outcome {
        if self.was_cancelled {
            return Outcome::Cancelled;
        }
        let status = self.status;
        if status == Status::Code(0) {
            return Outcome::Done;
        }

        let mut lines = self.output_tail.lines().map(str::trim);
        let summary = match lines.rfind(|line| !line.is_empty()) {
            Some(line) => format!("ended with {status} ({})", tail(line, MAX_QUOTED_BYTES)),
            None => format!("ended with {status}"),
        };
        Outcome::Failed { status, summary }
    }
}
