//! JSON-RPC, a message a line, on a harness's stdin and stdout. Both directions go by the offsets in the turn's cursor.

use std::time::Duration;

use dormouse_link::message::{ByteBuf, CALLER_VARIABLE, FailureKind, Mode, Output, Spawn, Stderr};
use dormouse_sandbox::{Attachment, Guest, Lease, SIGKILL};
use dormouse_templates::HarnessSpec;
use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::Trouble;
use crate::error::Error;
use crate::turn::{ProcessCursor, Turn};
use dormouse_base::clip;
use dormouse_chat::{AgentSpec, Approve};

/// Half of what the guest keeps, so that a line can always be whole before any of it is acknowledged.
const MAX_LINE: usize = Mode::Resident.buffer() / 2;
/// Input that a harness has not taken: room for the largest prompt, every byte of it escaped.
const MAX_OUTBOX: usize = 2 * 1024 * 1024;
const MAX_WRITES: usize = 40;

pub enum Message {
    Request {
        id: Value,
        method: String,
        params: Value,
    },
    Notification {
        method: String,
        params: Value,
    },
    Response {
        id: Value,
        result: Result<Value, Trouble>,
    },
}

impl Message {
    /// Whether this is something said or done, rather than a harness's bookkeeping.
    pub fn is_conversation(&self) -> bool {
        let Self::Notification { params, .. } = self else {
            return false;
        };
        matches!(
            params["update"]["sessionUpdate"].as_str(),
            Some("user_message_chunk" | "agent_message_chunk" | "tool_call")
        )
    }
}

/// A line that is no message is an `Err`, with a complaint if one is due.
pub type Line = Result<Message, Option<String>>;

pub struct Wire {
    guest: Guest,
    output: Attachment,
    /// Output that is not yet a whole line, from `start`; it has no line end before `scanned`.
    buffer: Vec<u8>,
    start: usize,
    scanned: usize,
    /// Whether the buffer begins in the middle of a line that was too long.
    skipping: bool,
    complained: bool,
    /// The end of the input that has been handed to a write.
    sent: u64,
    /// Writes under way, each giving the offset that it reached.
    writing: JoinSet<Option<u64>>,
}

/// Whoever makes requests of a harness, and keeps the cursor of its process.
pub trait Caller {
    fn process(&mut self) -> &mut ProcessCursor;

    /// Returns when it may have been cancelled. Cancelling the future loses nothing.
    async fn signalled(&mut self);

    async fn is_cancelled(&self) -> Result<bool, Error>;

    /// Tells the user of something that the harness has done wrong.
    async fn complain(&mut self, complaint: String) -> Result<(), Error>;
}

impl Caller for Turn<'_> {
    fn process(&mut self) -> &mut ProcessCursor {
        process(self)
    }

    async fn signalled(&mut self) {
        Turn::signalled(self).await
    }

    async fn is_cancelled(&self) -> Result<bool, Error> {
        Turn::is_cancelled(self).await
    }

    async fn complain(&mut self, complaint: String) -> Result<(), Error> {
        self.notice(complaint);
        self.commit().await
    }
}

pub fn process<'t>(turn: &'t mut Turn<'_>) -> &'t mut ProcessCursor {
    turn.cursor.process.get_or_insert_default()
}

/// The cursor of a process that is about to be started.
pub async fn new_process(lease: &Lease) -> Result<ProcessCursor, Trouble> {
    Ok(ProcessCursor {
        placeholders: placeholders(lease).await?,
        ..ProcessCursor::new(&lease.guest.boot_id())
    })
}

/// Ends the harness's process, if there is one. The session stays on the disk, for the next.
pub async fn discard(turn: &mut Turn<'_>, lease: &Lease) {
    if let Some(process) = turn.cursor.process.take() {
        let _ = lease.guest.signal(process.selector(), SIGKILL).await; // It may have ended already.
    }
}

async fn placeholders(lease: &Lease) -> Result<Vec<String>, Trouble> {
    Ok(lease
        .sandbox
        .secrets()
        .await?
        .into_iter()
        .map(|secret| secret.placeholder)
        .collect())
}

impl Wire {
    fn new(lease: &Lease, output: Attachment) -> Self {
        let (guest, writing) = (lease.guest.clone(), JoinSet::new());
        Self {
            guest,
            output,
            buffer: Vec::new(),
            start: 0,
            scanned: 0,
            skipping: false,
            complained: false,
            sent: 0,
            writing,
        }
    }

    /// The process from an earlier turn or an earlier server, if it can be used.
    pub async fn resident(turn: &mut Turn<'_>, lease: &Lease) -> Result<Option<Self>, Trouble> {
        let Some(process) = turn.cursor.process.as_ref().filter(|process| process.ready) else {
            return Ok(None);
        };
        if !turn.is_delivered() && process.placeholders != placeholders(lease).await? {
            return Ok(None);
        }
        match lease
            .guest
            .attach(process.selector(), Some(process.read))
            .await
        {
            // One that has ended in mid-turn still has output to read.
            Ok(output) if output.process.running || turn.is_delivered() => {
                return Ok(Some(Self::new(lease, output)));
            }
            Ok(_) => {}
            Err(dormouse_sandbox::Error::Guest(failure))
                if failure.kind == FailureKind::NotFound =>
            {
                if turn.is_delivered() {
                    return Err(Trouble::Broken("ended while the server was down".into()));
                }
            }
            Err(error) => return Err(error.into()),
        }
        turn.notice("the harness had ended since the last turn, and is started again");
        Ok(None)
    }

    pub async fn spawn(
        process: &ProcessCursor,
        lease: &Lease,
        agent: &AgentSpec,
        harness: &HarnessSpec,
    ) -> Result<Self, Trouble> {
        let approve = (
            "DORMOUSE_APPROVE".into(),
            if agent.approve == Approve::Auto {
                "auto"
            } else {
                "ask"
            }
            .into(),
        );
        // A harness may be started before its chat exists, so it is known by its own id.
        let caller = (CALLER_VARIABLE.to_owned(), process.id.clone());
        let env = agent
            .model
            .iter()
            .map(|model| ("DORMOUSE_MODEL".into(), model.clone()))
            .chain([approve, caller])
            .collect();
        let (id, argv) = (
            process.id.clone(),
            harness
                .command
                .iter()
                .map(|word| ByteBuf::from(word.as_str()))
                .collect(),
        );
        lease
            .spawn(Spawn {
                id,
                argv,
                env,
                stdin: true,
                stderr: Stderr::Tail,
                mode: Mode::Resident,
                ..Spawn::default()
            })
            .await?;
        Ok(Self::new(
            lease,
            lease.guest.attach(process.selector(), Some(0)).await?,
        ))
    }

    /// Just past the last line that was returned.
    pub fn offset(&self) -> u64 {
        self.output.offset - (self.buffer.len() - self.start) as u64
    }

    /// Lets the guest drop what the cursor accounts for, and sends what is in the outbox. In a turn, commit first.
    pub async fn settle(&mut self, caller: &mut impl Caller) -> Result<(), Trouble> {
        let process = caller.process();
        self.output.acknowledge(process.read).await;
        while let Some(done) = self.writing.try_join_next() {
            let reached = done.ok().flatten().unwrap_or_default().max(process.written);
            process
                .outbox
                .drain(..usize::try_from(reached - process.written).unwrap_or_default());
            process.written = reached;
        }
        // Writes are tasks, so that a harness that is not reading cannot keep us from reading it. Each is the whole
        // outbox, of which the guest skips what it has had, so their order does not matter.
        let end = process.written + process.outbox.len() as u64;
        if std::mem::replace(&mut self.sent, end) < end && !process.outbox.is_empty() {
            let (guest, selector, from, text) = (
                self.guest.clone(),
                process.selector(),
                process.written,
                process.outbox.clone(),
            );
            // A failure shows as the process's end.
            self.writing.spawn(async move {
                guest
                    .input(selector, Some(from), text.as_bytes(), false)
                    .await
                    .ok()
                    .map(|()| end)
            });
        }
        if self.writing.len() > MAX_WRITES || process.outbox.len() > MAX_OUTBOX {
            return Err(Trouble::Broken("does not read its input".into()));
        }
        Ok(())
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Line, Trouble> {
        loop {
            if let Some(at) = self.buffer[self.scanned..]
                .iter()
                .position(|&byte| byte == b'\n')
            {
                let line = &self.buffer[self.start..self.scanned + at];
                (self.start, self.scanned) = (self.scanned + at + 1, self.scanned + at + 1);
                if std::mem::take(&mut self.skipping) || line.trim_ascii().is_empty() {
                    return Ok(Err(None));
                }
                return Ok(parse(line).ok_or_else(|| {
                    let complaint = format!(
                        "the harness printed something that is not ACP: {}",
                        printable(line, 200)
                    );
                    (!std::mem::replace(&mut self.complained, true)).then_some(complaint)
                }));
            }
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.scanned = self.buffer.len();
            if self.buffer.len() > MAX_LINE {
                (self.buffer, self.scanned) = (Vec::new(), 0);
                let complaint = format!(
                    "the harness printed a line of over {} MiB, which is left out",
                    MAX_LINE >> 20
                );
                return Ok(Err(
                    (!std::mem::replace(&mut self.skipping, true)).then_some(complaint)
                ));
            }
            match self.output.next().await? {
                Output::Data { bytes, .. } => self.buffer.extend_from_slice(&bytes),
                Output::Gap(_) => {
                    return Err(Trouble::Broken(
                        "has output that was dropped before it was read".into(),
                    ));
                }
                Output::End(exit) => {
                    let tail = exit.stderr_tail.trim();
                    let tail = &tail[tail.ceil_char_boundary(tail.len().saturating_sub(1000))..];
                    let said = if tail.is_empty() {
                        String::new()
                    } else {
                        format!(": {}", printable(tail.as_bytes(), 1000))
                    };
                    return Err(Trouble::Broken(format!("ended with {}{said}", exit.status)));
                }
            }
        }
    }

    /// Like [`Wire::next`], if that need not wait.
    pub fn waiting(&mut self) -> Option<Result<Line, Trouble>> {
        self.next().now_or_never()
    }

    /// Makes a request outside any prompt. Updates that come meanwhile are not events: they are counted, and dropped.
    pub async fn call(
        &mut self,
        caller: &mut impl Caller,
        method: &str,
        params: Value,
        patience: Duration,
    ) -> Result<(Value, usize), Trouble> {
        let request = request(caller, method, params);
        let mut replayed = 0;
        let deadline = tokio::time::Instant::now() + patience;
        loop {
            match self.overhear(caller, deadline).await? {
                None => {
                    return Err(Trouble::Broken(format!(
                        "did not answer `{method}` within {} s",
                        patience.as_secs()
                    )));
                }
                Some(Message::Response { id, result }) if id == request => {
                    return Ok((result?, replayed));
                }
                Some(message) => replayed += usize::from(message.is_conversation()),
            }
        }
    }

    /// The next message outside any prompt, unless `deadline` comes first.
    pub async fn overhear(
        &mut self,
        caller: &mut impl Caller,
        deadline: tokio::time::Instant,
    ) -> Result<Option<Message>, Trouble> {
        loop {
            caller.process().read = self.offset();
            self.settle(caller).await?;
            let next = tokio::select! {
                biased;
                () = caller.signalled() => if caller.is_cancelled().await? { return Err(Trouble::Cancelled) } else { continue },
                () = tokio::time::sleep_until(deadline) => return Ok(None),
                next = self.next() => next?,
            };
            match next {
                Ok(Message::Request { id, method, .. }) => refuse(caller, id, &method),
                Ok(message) => return Ok(Some(message)),
                Err(Some(complaint)) => {
                    caller.complain(complaint).await?;
                }
                Err(None) => {}
            }
        }
    }
}

/// Puts a message in the outbox.
pub fn send(caller: &mut impl Caller, mut message: Value) {
    message["jsonrpc"] = "2.0".into();
    caller.process().outbox += &format!("{message}\n");
}

/// Returns the request's id.
pub fn request(caller: &mut impl Caller, method: &str, params: Value) -> u64 {
    caller.process().last_request += 1;
    let id = caller.process().last_request;
    send(
        caller,
        json!({"id": id, "method": method, "params": params}),
    );
    id
}

pub fn refuse(caller: &mut impl Caller, id: Value, method: &str) {
    send(
        caller,
        json!({"id": id, "error": {"code": -32601, "message": format!("{} is not offered", clip(method, 100))}}),
    );
}

fn parse(line: &[u8]) -> Option<Message> {
    let mut message: serde_json::Map<_, _> =
        serde_json::from_slice(line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(line)).ok()?;
    let params = message.remove("params").unwrap_or_default();
    // An id is stored while its approval is open.
    let id = message
        .remove("id")
        .filter(|id| id.is_number() || id.as_str().is_some_and(|id| id.len() <= 256));
    Some(
        match (
            id,
            message.remove("method"),
            message.remove("error").filter(|error| !error.is_null()),
        ) {
            (Some(id), Some(Value::String(method)), _) => Message::Request { id, method, params },
            (None, Some(Value::String(method)), _) => Message::Notification { method, params },
            (Some(id), None, Some(error)) => Message::Response {
                id,
                result: Err(refusal(&error)),
            },
            (Some(id), None, None) => Message::Response {
                id,
                result: Ok(message.remove("result")?),
            },
            _ => return None,
        },
    )
}

fn refusal(error: &Value) -> Trouble {
    const RESOURCE_NOT_FOUND: i64 = -32002;
    let mut message = error["message"]
        .as_str()
        .unwrap_or("an error with no message")
        .to_owned();
    let data = &error["data"];
    if let Some(detail) = [data, &data["message"], &data["details"]]
        .iter()
        .find_map(|detail| detail.as_str())
        && !message.contains(detail)
    {
        message += &format!(": {detail}");
    }
    let lower = message.to_lowercase();
    let unknown = ["session not found", "unknown session", "no such session"]
        .iter()
        .any(|words| lower.contains(words));
    Trouble::Refused {
        message: printable(message.as_bytes(), 2000),
        no_such_session: unknown || error["code"] == RESOURCE_NOT_FOUND,
    }
}

fn printable(bytes: &[u8], limit: usize) -> String {
    clip(&String::from_utf8_lossy(bytes), limit)
        .replace(|letter: char| letter.is_control() && letter != '\n', "?")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_messages_or_garbage() {
        assert!(matches!(
            parse(b"\xEF\xBB\xBF{\"id\":1,\"result\":null}\r"),
            Some(Message::Response { result: Ok(_), .. })
        ));
        assert!(matches!(
            parse(br#"{"id":"a","method":"m"}"#),
            Some(Message::Request { .. })
        ));
        assert!(matches!(
            parse(br#"{"method":"m"}"#),
            Some(Message::Notification { .. })
        ));
        let deep = "[".repeat(100_000);
        for garbage in [
            "hello",
            "[]",
            "{}",
            "7",
            r#"{"id":1}"#,
            r#"{"method":5}"#,
            &format!(r#"{{"method":"m","params":{deep}"#),
        ] {
            assert!(parse(garbage.as_bytes()).is_none(), "{garbage:.40}");
        }
    }
}
