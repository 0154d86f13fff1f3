//! The connection to a harness: lines from its stdout, and the cursor's outbox to its stdin.
//!
//! Both directions go by the offsets in the process's cursor, so a new server can take the
//! connection over with nothing lost or repeated.

use std::time::Duration;

use dormouse_link::message::{Mode, Output};
use dormouse_sandbox::{Attachment, Guest, Lease};
use futures_util::FutureExt;
use serde::Serialize;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::error::{AcpError, Fault};
use super::requester::Requester;
use super::rpc::{self, Message, printable};
use crate::turn::ProcessCursor;

/// Half of what the guest keeps, so that a line can be whole before any of it is acknowledged.
const MAX_LINE: usize = Mode::Resident.buffer() / 2;
/// The most input that a harness may leave unread: the largest prompt, with every byte escaped.
const MAX_OUTBOX: usize = 2 * 1024 * 1024;
const MAX_PENDING_WRITES: usize = 40;
/// How many bytes the user is shown of a line that is not ACP, and of a dead harness's stderr.
const MAX_GARBAGE_SHOWN: usize = 200;
const MAX_STDERR_SHOWN: usize = 1000;

/// A line of the harness's output.
pub enum Line {
    Message(Message),
    /// The line is not a message, and the user should be given this warning.
    Invalid(String),
    /// The line is blank, or the user has already been warned of its kind.
    Ignored,
}

/// The response to a request that was made outside any prompt.
pub struct Reply {
    pub result: Value,
    /// Whether the harness replayed any of the conversation before it responded.
    pub has_replayed: bool,
}

pub struct Connection {
    guest: Guest,
    output: Attachment,
    /// Output that has been received. What precedes `line_start` has been returned as lines.
    buffer: Vec<u8>,
    line_start: usize,
    /// The buffer has no line end between `line_start` and this index.
    scanned: usize,
    /// Whether the buffer begins in the middle of a line that was too long.
    is_skipping_line: bool,
    has_warned_of_garbage: bool,
    /// The offset up to which input has been handed to a write.
    sent: u64,
    /// The writes under way. Each returns the offset that it reached, or `None` if it failed.
    writes: JoinSet<Option<u64>>,
}

impl Connection {
    pub fn new(lease: &Lease, output: Attachment) -> Self {
        Self {
            guest: lease.guest.clone(),
            output,
            buffer: Vec::new(),
            line_start: 0,
            scanned: 0,
            is_skipping_line: false,
            has_warned_of_garbage: false,
            sent: 0,
            writes: JoinSet::new(),
        }
    }

    /// The offset in the output just past the last line that was returned.
    pub fn offset(&self) -> u64 {
        self.output.offset - (self.buffer.len() - self.line_start) as u64
    }

    /// Lets the guest drop the output that the cursor accounts for, and sends the outbox.
    ///
    /// During a prompt, the cursor must have been committed first.
    pub async fn flush(&mut self, process: &mut ProcessCursor) -> Result<(), AcpError> {
        self.output.acknowledge(process.read).await;
        self.collect_finished_writes(process);
        self.start_write(process);
        if self.writes.len() > MAX_PENDING_WRITES || process.outbox.len() > MAX_OUTBOX {
            return Err(AcpError::Broken(Fault::NotReading));
        }
        Ok(())
    }

    /// Takes out of the outbox what the harness has received.
    fn collect_finished_writes(&mut self, process: &mut ProcessCursor) {
        while let Some(write) = self.writes.try_join_next() {
            if let Ok(Some(reached)) = write
                && reached > process.written
            {
                let received = usize::try_from(reached - process.written).unwrap_or_default();
                process.outbox.drain(..received);
                process.written = reached;
            }
        }
    }

    /// Starts to write the outbox, if it holds anything new.
    ///
    /// Writes are tasks, so that a harness that is not reading cannot keep us from reading it.
    /// Each sends the whole outbox and the guest skips what it has had, so any order will do.
    fn start_write(&mut self, process: &ProcessCursor) {
        let start = process.written;
        let end = start + process.outbox.len() as u64;
        let has_new_input = self.sent < end && !process.outbox.is_empty();
        self.sent = end;
        if !has_new_input {
            return;
        }

        let guest = self.guest.clone();
        let selector = process.selector();
        let input = process.outbox.clone();
        self.writes.spawn(async move {
            match guest
                .input(selector, Some(start), input.as_bytes(), false)
                .await
            {
                Ok(()) => Some(end),
                // The reader learns of this too, as the end of the process.
                Err(error) => {
                    tracing::debug!(%error, "cannot write to the harness");
                    None
                }
            }
        });
    }

    /// Waits for the next line. Cancel-safe.
    pub async fn next_line(&mut self) -> Result<Line, AcpError> {
        loop {
            if let Some(line) = self.take_buffered_line() {
                return Ok(line);
            }
            self.buffer.drain(..self.line_start);
            self.line_start = 0;
            self.scanned = self.buffer.len();
            if self.buffer.len() > MAX_LINE {
                return Ok(self.skip_long_line());
            }
            self.receive().await?;
        }
    }

    /// Returns the next line only if it has already arrived.
    pub fn try_next_line(&mut self) -> Result<Option<Line>, AcpError> {
        self.next_line().now_or_never().transpose()
    }

    fn take_buffered_line(&mut self) -> Option<Line> {
        let unscanned = &self.buffer[self.scanned..];
        let end = self.scanned + unscanned.iter().position(|&byte| byte == b'\n')?;
        let line = &self.buffer[self.line_start..end];
        self.line_start = end + 1;
        self.scanned = end + 1;

        let is_end_of_long_line = std::mem::take(&mut self.is_skipping_line);
        if is_end_of_long_line || line.trim_ascii().is_empty() {
            return Some(Line::Ignored);
        }
        if let Some(message) = Message::parse(line) {
            return Some(Line::Message(message));
        }
        if self.has_warned_of_garbage {
            return Some(Line::Ignored);
        }
        self.has_warned_of_garbage = true;
        let sample = printable(&String::from_utf8_lossy(line), MAX_GARBAGE_SHOWN);
        let warning = format!("the harness printed something that is not ACP: {sample}");
        Some(Line::Invalid(warning))
    }

    fn skip_long_line(&mut self) -> Line {
        self.buffer = Vec::new();
        self.scanned = 0;
        if self.is_skipping_line {
            return Line::Ignored;
        }
        self.is_skipping_line = true;
        Line::Invalid(format!(
            "the harness printed a line of over {} MiB, which is left out",
            MAX_LINE >> 20
        ))
    }

    /// Adds the harness's next output to the buffer.
    async fn receive(&mut self) -> Result<(), AcpError> {
        match self.output.next().await? {
            Output::Data { bytes, .. } => {
                self.buffer.extend_from_slice(&bytes);
                Ok(())
            }
            Output::Gap(_) => Err(AcpError::Broken(Fault::OutputLost)),
            Output::End(exit) => {
                let stderr = exit.stderr_tail.trim();
                let start = stderr.len().saturating_sub(MAX_STDERR_SHOWN);
                let tail = &stderr[stderr.ceil_char_boundary(start)..];
                Err(AcpError::Broken(Fault::Exited {
                    status: exit.status,
                    stderr: printable(tail, MAX_STDERR_SHOWN),
                }))
            }
        }
    }

    /// Makes a request outside any prompt. Updates that come meanwhile do not become events.
    pub async fn call(
        &mut self,
        requester: &mut impl Requester,
        method: &'static str,
        params: impl Serialize,
        timeout: Duration,
    ) -> Result<Reply, AcpError> {
        let request_id = rpc::request(requester.process(), method, params);
        let deadline = Instant::now() + timeout;
        let mut has_replayed = false;
        while let Some(message) = self.next_message_until(requester, deadline).await? {
            match message {
                Message::Response { id, result } if id == request_id => {
                    let result = result.map_err(AcpError::Refused)?;
                    return Ok(Reply {
                        result,
                        has_replayed,
                    });
                }
                other => has_replayed |= other.is_conversation(),
            }
        }
        let seconds = timeout.as_secs();
        Err(AcpError::Broken(Fault::TimedOut { method, seconds }))
    }

    /// Waits for the next response or notification outside any prompt, and rejects requests.
    ///
    /// Returns `None` if `deadline` comes first.
    pub async fn next_message_until(
        &mut self,
        requester: &mut impl Requester,
        deadline: Instant,
    ) -> Result<Option<Message>, AcpError> {
        loop {
            requester.process().read = self.offset();
            self.flush(requester.process()).await?;
            let line = tokio::select! {
                biased;
                () = requester.signalled() => {
                    if requester.is_cancelled().await? {
                        return Err(AcpError::Cancelled);
                    }
                    continue;
                }
                () = sleep_until(deadline) => return Ok(None),
                line = self.next_line() => line?,
            };
            match line {
                Line::Message(Message::Request { id, method, .. }) => {
                    rpc::reject_method(requester.process(), id, &method)
                }
                Line::Message(message) => return Ok(Some(message)),
                Line::Invalid(warning) => requester.warn_user(warning).await?,
                Line::Ignored => {}
            }
        }
    }
}
