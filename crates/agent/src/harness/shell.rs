//! The `shell` harness: a message is a command, and the command's output is the answer.

use dormouse_chat::{Ending, Event, StopReason};
use dormouse_link::message::{ByteBuf, CALLER_VARIABLE, Output, Spawn, Status, Stderr};
use dormouse_sandbox::{Attachment, KILL_GRACE, Lease, SIGKILL, SIGTERM};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::process::{sleep_until_if_set, spawn_in_checkout};
use crate::error::Error;
use crate::files;
use crate::turn::{ProcessCursor, Turn};
use crate::utf8::take_text;

/// Output past this many bytes is read and thrown away.
const MAX_OUTPUT: u64 = 1024 * 1024;
/// The most output to read between commits, when more of it is waiting.
const MAX_BATCH: u64 = 64 * 1024;

/// A command that has been started, and whose output is being read.
struct Command<'a, 'turn> {
    turn: &'a mut Turn<'turn>,
    lease: &'a Lease,
    process: ProcessCursor,
    output: Attachment,
    /// The start of a character whose remaining bytes have yet to come.
    partial_character: Vec<u8>,
    /// The offset of the output at the last commit.
    committed: u64,
    /// Whether a client may have cancelled the turn since the last check.
    is_signalled: bool,
    is_cancelled: bool,
    /// When to kill a cancelled command that has not ended.
    kill_at: Option<Instant>,
}

pub async fn run(turn: &mut Turn<'_>, lease: &Lease) -> Result<Ending, Error> {
    let process = start(turn, lease).await?;
    let output = lease
        .guest
        .attach(process.selector(), Some(process.read))
        .await?;
    let mut command = Command {
        committed: process.read,
        turn,
        lease,
        process,
        output,
        partial_character: Vec::new(),
        is_signalled: true,
        is_cancelled: false,
        kill_at: None,
    };
    loop {
        let output = command.next_output().await?;
        command.record(&output);
        if let Output::End(exit) = output {
            return Ok(command.ending(exit.status));
        }
    }
}

/// Starts the command, unless an earlier server has.
///
/// The process's id is stored first and the guest starts each id once, so the command runs once
/// whenever the server dies.
async fn start(turn: &mut Turn<'_>, lease: &Lease) -> Result<ProcessCursor, Error> {
    let process = match &turn.cursor.process {
        Some(process) if turn.is_delivered() => process.clone(),
        _ => ProcessCursor::new(&lease.guest.boot_id()),
    };
    if !turn.is_delivered() {
        turn.cursor.process = Some(process.clone());
        turn.cursor.delivered = true;
        turn.commit().await?;
    }

    let spawn = Spawn {
        id: process.id.clone(),
        argv: command_line(turn),
        env: [(CALLER_VARIABLE.to_owned(), turn.chat.id.to_string())].into(),
        stderr: Stderr::Merged,
        ..Spawn::default()
    };
    spawn_in_checkout(lease, &turn.chat, spawn).await?;
    Ok(process)
}

/// The message is bash's script, and the message's files are the script's arguments.
fn command_line(turn: &Turn<'_>) -> Vec<ByteBuf> {
    let mut argv = Vec::from(["/bin/bash", "-c", turn.text.as_str()].map(ByteBuf::from));
    if !turn.files.is_empty() {
        // The first word after the script becomes `$0`.
        argv.push(ByteBuf::from("bash"));
        for file in &turn.files {
            argv.push(ByteBuf::from(files::path_in_sandbox(file)));
        }
    }
    argv
}

impl Command<'_, '_> {
    /// Returns the next output. What has already arrived is committed as one batch.
    async fn next_output(&mut self) -> Result<Output, Error> {
        loop {
            if self.is_signalled {
                self.is_signalled = false;
                self.stop_if_cancelled().await?;
            }

            let is_batch_full = self.output.offset - self.committed >= MAX_BATCH;
            if !is_batch_full && let Some(output) = self.output.next().now_or_never() {
                return Ok(output?);
            }
            self.commit_batch().await?;

            tokio::select! {
                biased;
                () = self.turn.signalled() => self.is_signalled = true,
                () = sleep_until_if_set(self.kill_at) => {
                    self.kill_at = None;
                    let _ = self.lease.guest.signal(self.process.selector(), SIGKILL).await;
                }
                output = self.output.next() => return Ok(output?),
            }
        }
    }

    async fn stop_if_cancelled(&mut self) -> Result<(), Error> {
        if !self.is_cancelled && self.turn.is_cancelled().await? {
            // The command may have just ended.
            let _ = self
                .lease
                .guest
                .signal(self.process.selector(), SIGTERM)
                .await;
            self.is_cancelled = true;
            self.kill_at = Some(Instant::now() + KILL_GRACE);
        }
        Ok(())
    }

    async fn commit_batch(&mut self) -> Result<(), Error> {
        if self.turn.has_unstored_events() {
            self.turn.commit().await?;
        }
        self.committed = self.output.offset;
        self.output.acknowledge(self.process.read).await;
        Ok(())
    }

    /// Emits the text of `output`, and moves the cursor past it.
    fn record(&mut self, output: &Output) {
        let was_within_limit = self.process.read < MAX_OUTPUT;
        let text = match output {
            Output::Data { bytes, .. } if was_within_limit => {
                self.partial_character.extend_from_slice(bytes);
                take_text(&mut self.partial_character)
            }
            // Nothing will complete a partial character now.
            _ => {
                let rest = std::mem::take(&mut self.partial_character);
                String::from_utf8_lossy(&rest).into_owned()
            }
        };
        if !text.is_empty() {
            self.turn.emit(Event::AgentText { text });
        }

        self.process.read = self.output.offset - self.partial_character.len() as u64;
        if was_within_limit && self.process.read >= MAX_OUTPUT {
            self.turn
                .notice("output past the first MiB is left out; redirect it to a file to keep it");
        }
        self.turn.cursor.process = Some(self.process.clone());
    }

    fn ending(&self, status: Status) -> Ending {
        let mut ending = if self.is_cancelled {
            Ending::cancelled()
        } else {
            Ending::new(StopReason::EndTurn)
        };
        ending.exit_code = Some(match status {
            Status::Code(code) => code,
            Status::Signal(signal) => signal.saturating_add(128),
        });
        ending
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn text_is_the_same_however_the_reads_fall(
            text: String,
            stray: Vec<u8>,
            size in 1..5usize
        ) {
            let bytes = [text.as_bytes(), &stray, text.as_bytes()].concat();
            let mut partial = Vec::new();
            let mut seen = String::new();
            for read in bytes.chunks(size) {
                partial.extend(read);
                seen += &take_text(&mut partial);
            }
            seen += &String::from_utf8_lossy(&partial);
            prop_assert_eq!(seen, String::from_utf8_lossy(&bytes));
        }
    }
}
