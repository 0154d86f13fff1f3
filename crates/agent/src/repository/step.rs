//! One of our own commands in a turn, shown as a tool call. A new server takes it up where its stored output ends.

use dormouse_link::message::{Output, Spawn, Status, Stderr};
use dormouse_sandbox::{Lease, SIGKILL};

use crate::error::Error;
use crate::turn::{ProcessCursor, Turn};
use crate::utf8::take_text;
use dormouse_base::tail;
use dormouse_chat::Event;

/// Past this, only the end of the output is kept.
const MAX_SHOWN: u64 = 256 * 1024;
const MAX_END: usize = 16 * 1024;

pub enum Outcome {
    Done,
    Cancelled,
    Failed {
        status: Status,
        /// It completes "the command …".
        how: String,
    },
}

fn stored<'a>(turn: &'a mut Turn<'_>) -> Option<&'a mut Option<ProcessCursor>> {
    turn.cursor
        .preparation
        .as_mut()
        .map(|preparation| &mut preparation.step)
}

/// Its last events are left for the caller to commit.
pub async fn run(
    turn: &mut Turn<'_>,
    lease: &Lease,
    title: &str,
    spawn: Spawn,
) -> Result<Outcome, Error> {
    let boot_id = lease.guest.boot_id();
    let earlier = stored(turn)
        .and_then(Option::take)
        .filter(|process| process.boot_id == boot_id);
    let mut process = earlier.unwrap_or_else(|| {
        let process = ProcessCursor::new(&boot_id);
        turn.emit(Event::ToolCall {
            id: process.id.clone(),
            title: title.into(),
            kind: Some("execute".into()),
            input: None,
        });
        process
    });
    let id = process.id.clone();
    stored(turn)
        .into_iter()
        .for_each(|step| *step = Some(process.clone()));
    turn.commit().await?;
    // The guest starts each id once.
    lease
        .spawn(Spawn {
            id: id.clone(),
            stderr: Stderr::Merged,
            ..spawn
        })
        .await?;
    let mut output = lease
        .guest
        .attach(process.selector(), Some(process.read))
        .await?;

    let (mut partial, mut end, mut cancelled) =
        (Vec::new(), String::new(), turn.is_cancelled().await?);
    let status = loop {
        if cancelled {
            let _ = lease.guest.signal(process.selector(), SIGKILL).await; // It may have just ended.
        }
        let next = tokio::select! {
            next = output.next() => next?,
            () = turn.signalled() => {
                cancelled = turn.is_cancelled().await?;
                continue;
            }
        };
        match next {
            Output::End(exit) => break exit.status,
            Output::Data { bytes, .. } => partial.extend_from_slice(&bytes),
            Output::Gap(_) => {}
        }
        let text = take_text(&mut partial);
        end = tail(&(end + &text), MAX_END).to_owned();
        if std::mem::replace(&mut process.read, output.offset - partial.len() as u64) < MAX_SHOWN {
            turn.emit(Event::ToolOutput {
                id: id.clone(),
                text,
            });
            stored(turn)
                .into_iter()
                .for_each(|step| *step = Some(process.clone()));
            turn.commit().await?;
        }
        output.acknowledge(process.read).await;
    };

    let last = end
        .lines()
        .rev()
        .map(str::trim)
        .find(|line| !line.is_empty());
    let last = last
        .map(|line| format!(" ({})", tail(line, 300)))
        .unwrap_or_default();
    let output = if process.read > MAX_SHOWN {
        format!("…{end}")
    } else {
        String::new()
    };
    turn.emit(Event::ToolResult {
        id,
        failed: status != Status::Code(0),
        output,
    });
    Ok(match status {
        _ if cancelled => Outcome::Cancelled,
        Status::Code(0) => Outcome::Done,
        status => Outcome::Failed {
            status,
            how: format!("ended with {status}{last}"),
        },
    })
}
