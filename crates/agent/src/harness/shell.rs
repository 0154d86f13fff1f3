//! The `shell` harness: a message is a command, and its output is the answer.

use crate::utf8::take_text;
use dormouse_chat::StopReason;
use dormouse_link::message::{ByteBuf, CALLER_VARIABLE, Output, Spawn, Status, Stderr};
use dormouse_sandbox::{KILL_GRACE, Lease, SIGKILL, SIGTERM};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};

use crate::error::Error;
use crate::turn::{ProcessCursor, Turn};
use dormouse_chat::{Ending, Event};

/// Output past this is read and thrown away.
const MAX_OUTPUT: u64 = 1024 * 1024;
const MAX_EVENT: u64 = 64 * 1024;

pub async fn run(turn: &mut Turn<'_>, lease: &Lease) -> Result<Ending, Error> {
    let mut process = turn
        .cursor
        .process
        .clone()
        .filter(|_| turn.is_delivered())
        .unwrap_or_else(|| ProcessCursor::new(&lease.guest.boot_id()));
    // The id is stored first and the guest starts each id once, so the command runs once whenever the server dies.
    if !turn.is_delivered() {
        (turn.cursor.process, turn.cursor.delivered) = (Some(process.clone()), true);
        turn.commit().await?;
    }
    let argv: Vec<_> = ["/bin/bash", "-c", &turn.text].map(ByteBuf::from).into();
    // The message's files are its arguments.
    let files = turn
        .files
        .iter()
        .map(|file| ByteBuf::from(crate::files::path_in_sandbox(file)));
    let argv = if turn.files.is_empty() {
        argv
    } else {
        [argv, vec![ByteBuf::from("bash")], files.collect()].concat()
    };
    let env = [(CALLER_VARIABLE.to_owned(), turn.chat.id.to_string())].into();
    let spawn = Spawn {
        id: process.id.clone(),
        argv,
        env,
        stderr: Stderr::Merged,
        ..Spawn::default()
    };
    let cwd = turn
        .chat
        .spec
        .checkout
        .as_ref()
        .map(|checkout| checkout.folder.clone());
    // A command may have removed the clone.
    if cwd.is_none()
        || lease
            .spawn(Spawn {
                cwd,
                ..spawn.clone()
            })
            .await
            .is_err()
    {
        lease.spawn(spawn).await?;
    }

    let mut output = lease
        .guest
        .attach(process.selector(), Some(process.read))
        .await?;
    let (mut partial, mut committed) = (Vec::new(), process.read);
    let (mut cancelled, mut kill_at, mut poked) = (false, None, true);
    loop {
        if std::mem::take(&mut poked) && !cancelled && turn.is_cancelled().await? {
            let _ = lease.guest.signal(process.selector(), SIGTERM).await; // It may have just ended.
            (cancelled, kill_at) = (true, Some(Instant::now() + KILL_GRACE));
        }
        let waiting = (output.offset - committed < MAX_EVENT)
            .then(|| output.next().now_or_never())
            .flatten();
        let next = match waiting {
            Some(next) => next?,
            None => {
                if turn.has_unstored_events() {
                    turn.commit().await?;
                }
                committed = output.offset;
                output.acknowledge(process.read).await;
                tokio::select! {
                    biased;
                    () = turn.signalled() => { poked = true; continue }
                    () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                        kill_at = None;
                        let _ = lease.guest.signal(process.selector(), SIGKILL).await;
                        continue;
                    }
                    next = output.next() => next?,
                }
            }
        };
        let text = match &next {
            Output::Data { bytes, .. } if process.read < MAX_OUTPUT => {
                partial.extend_from_slice(bytes);
                take_text(&mut partial)
            }
            _ => String::from_utf8_lossy(&std::mem::take(&mut partial)).into_owned(),
        };
        if !text.is_empty() {
            turn.emit(Event::AgentText { text });
        }
        let before = std::mem::replace(&mut process.read, output.offset - partial.len() as u64);
        if before < MAX_OUTPUT && process.read >= MAX_OUTPUT {
            turn.notice("output past the first MiB is left out; redirect it to a file to keep it");
        }
        turn.cursor.process = Some(process.clone());
        if let Output::End(exit) = next {
            let exit_code = Some(match exit.status {
                Status::Code(code) => code,
                Status::Signal(signal) => signal.saturating_add(128),
            });
            return Ok(Ending {
                exit_code,
                ..if cancelled {
                    Ending::cancelled()
                } else {
                    Ending::new(StopReason::EndTurn)
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_is_the_same_however_the_reads_fall(text: String, stray: Vec<u8>, size in 1..5usize) {
            let bytes = [text.as_bytes(), &stray, text.as_bytes()].concat();
            let (mut partial, mut seen) = (Vec::new(), String::new());
            for read in bytes.chunks(size) {
                partial.extend(read);
                seen += &take_text(&mut partial);
            }
            seen += &String::from_utf8_lossy(&partial);
            prop_assert_eq!(seen, String::from_utf8_lossy(&bytes));
        }
    }
}
