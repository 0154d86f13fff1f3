//! Runs one prompt, from sending it to reading its response.
//!
//! Meanwhile updates become events, and requests for permission become approvals. All that matters
//! is in the turn's cursor, and nothing is acknowledged or sent before it is stored. So a new
//! server can enter this loop at any point.

use std::time::Duration;

use agent_client_protocol_schema::v1::{
    AGENT_METHOD_NAMES, CLIENT_METHOD_NAMES, CancelNotification, ContentBlock, PromptRequest,
    ResourceLink, SessionId, TextContent,
};
use dormouse_base::clip;
use dormouse_chat::{Ending, File, StopReason};
use dormouse_sandbox::Lease;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;
use tokio::time::Instant;

use super::connection::{Connection, Line};
use super::error::{AcpError, Fault, Refusal};
use super::incoming::{Notification, PermissionRequest, PromptResponse};
use super::recorder::Recorder;
use super::requester::Requester;
use super::rpc::{self, Message};
use super::{lenient, permissions};
use crate::error::Error;
use crate::harness::process::sleep_until_if_set;
use crate::turn::Turn;
use crate::{briefing, files, history};

/// How long a harness has to honour a cancel before it is killed.
const CANCEL_GRACE: Duration = Duration::from_secs(10);
/// The most output to read between commits, when more of it is waiting.
const MAX_BATCH: u64 = 256 * 1024;
const MAX_TURN_OUTPUT: u64 = 256 << 20;
const MAX_STOP_REASON: usize = 40;
const ESCAPED_IN_URI: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'?');

pub enum PromptOutcome {
    Ended(Ending),
    /// The harness does not know the session, and has done nothing with the prompt.
    UnknownSession,
}

/// A prompt that has been sent, and whose response is awaited.
struct Prompt<'a, 'turn> {
    turn: &'a mut Turn<'turn>,
    lease: &'a Lease,
    connection: &'a mut Connection,
    recorder: Recorder,
    /// The offset of the output at the last commit of a batch.
    committed: u64,
    /// Whether a client may have cancelled the turn or answered an approval since the last check.
    is_signalled: bool,
    /// When to kill the harness, once it has been asked to stop.
    kill_at: Option<Instant>,
}

/// Sends the turn's message, unless an earlier server has, and follows it to its response.
pub async fn run(
    turn: &mut Turn<'_>,
    lease: &Lease,
    connection: &mut Connection,
) -> Result<PromptOutcome, AcpError> {
    let recorder = Recorder::new(turn);
    if !turn.is_delivered() {
        deliver(turn).await?;
    }
    let mut prompt = Prompt {
        committed: connection.offset(),
        turn,
        lease,
        connection,
        recorder,
        is_signalled: true,
        kill_at: None,
    };
    prompt.follow().await
}

/// Stores the prompt in the outbox, from which it is sent exactly once.
async fn deliver(turn: &mut Turn<'_>) -> Result<(), Error> {
    permissions::respond_to_expired(turn);
    let blocks = compose(turn).await?;
    let request = PromptRequest::new(session_id(turn), blocks);
    rpc::request(turn.process(), AGENT_METHOD_NAMES.session_prompt, request);

    turn.cursor.delivered = true;
    turn.cursor.needs_history = false;
    turn.commit().await
}

/// The prompt's content: what the agent should know first, the message, and the message's files.
async fn compose(turn: &Turn<'_>) -> Result<Vec<ContentBlock>, Error> {
    let is_new_session = turn.cursor.needs_history;
    let mut summary = String::new();
    let mut instructions = String::new();
    if is_new_session {
        summary = history::summary(&history::before(turn).await?).unwrap_or_default();
        instructions = briefing::for_chat(turn.context, &turn.chat).await?;
    }
    let memory = &turn.context.memory;
    let recalled = memory
        .briefing(&turn.chat, &turn.text, is_new_session)
        .await;

    let mut blocks = Vec::new();
    for text in [instructions, recalled, summary, turn.text.clone()] {
        if !text.trim().is_empty() {
            blocks.push(ContentBlock::Text(TextContent::new(text)));
        }
    }
    blocks.extend(turn.files.iter().map(link_to));
    Ok(blocks)
}

/// Links to a file, which is in the sandbox by now.
///
/// Every harness takes a link, and has a tool with which to look at a picture.
fn link_to(file: &File) -> ContentBlock {
    let path = files::path_in_sandbox(file);
    let uri = format!("file://{}", utf8_percent_encode(&path, ESCAPED_IN_URI));
    let mut link = ResourceLink::new(file.name.as_str(), uri);
    link.size = i64::try_from(file.size).ok();
    ContentBlock::ResourceLink(link)
}

/// The chat's session. A process that is ready for prompts always has one.
fn session_id(turn: &Turn<'_>) -> SessionId {
    SessionId::new(turn.cursor.session.as_deref().unwrap_or_default())
}

impl Prompt<'_, '_> {
    async fn follow(&mut self) -> Result<PromptOutcome, AcpError> {
        let start = self.connection.offset();
        loop {
            let prompt_id = self.turn.process().last_request;
            match self.next_line().await? {
                Line::Message(Message::Response { id, result }) if id == prompt_id => {
                    return self.finish(result).await;
                }
                Line::Message(Message::Notification { method, params }) => {
                    let notification = Notification::read(&method, params);
                    self.recorder.record(self.turn, notification).await?;
                }
                Line::Message(Message::Request { id, method, params }) => {
                    self.handle_request(id, &method, params)?;
                }
                Line::Invalid(warning) => self.turn.notice(warning),
                Line::Message(Message::Response { .. }) | Line::Ignored => {}
            }

            let offset = self.connection.offset();
            self.turn.process().read = offset;
            if offset - start > MAX_TURN_OUTPUT {
                let limit_mib = MAX_TURN_OUTPUT >> 20;
                return Err(AcpError::Broken(Fault::TooMuchOutput { limit_mib }));
            }
        }
    }

    /// Returns the next line. Lines that have already arrived are committed as one batch.
    async fn next_line(&mut self) -> Result<Line, AcpError> {
        loop {
            if self.is_signalled {
                self.is_signalled = false;
                self.forward_client_actions().await?;
                self.update_lease();
                self.connection.flush(self.turn.process()).await?;
            }

            let is_batch_full = self.connection.offset() - self.committed >= MAX_BATCH;
            if !is_batch_full && let Some(line) = self.connection.try_next_line()? {
                return Ok(line);
            }
            self.commit_batch().await?;
            self.update_lease();

            tokio::select! {
                biased;
                () = self.turn.signalled() => self.is_signalled = true,
                () = sleep_until_if_set(self.kill_at) => {
                    tracing::warn!("harness ignored a cancel; ending its process");
                    self.turn
                        .notice("the harness did not stop when it was asked to, so it was ended");
                    return Err(AcpError::Cancelled);
                }
                line = self.connection.next_line() => return line,
            }
        }
    }

    async fn commit_batch(&mut self) -> Result<(), AcpError> {
        let offset = self.connection.offset();
        if offset == self.committed {
            return Ok(());
        }
        self.committed = offset;
        self.turn.commit().await?;
        self.connection.flush(self.turn.process()).await
    }

    /// Lets the sandbox sleep while an approval is open, since a person may take hours to answer.
    fn update_lease(&mut self) {
        let is_waiting = !self.turn.process().permission_requests.is_empty();
        self.lease.set_waiting(is_waiting);
    }

    /// Passes on what clients have stored: a cancel, and answers to approvals.
    async fn forward_client_actions(&mut self) -> Result<(), Error> {
        let queued_before = self.turn.process().outbox.len();
        if !self.is_cancelling() && self.turn.is_cancelled().await? {
            self.kill_at = Some(Instant::now() + CANCEL_GRACE);
            let cancel = CancelNotification::new(session_id(self.turn));
            rpc::notify(
                self.turn.process(),
                AGENT_METHOD_NAMES.session_cancel,
                cancel,
            );
            self.turn.cancel_approvals().await?;
        }
        permissions::respond_to_resolved(self.turn).await?;

        if self.turn.process().outbox.len() != queued_before {
            self.turn.commit().await?;
        }
        Ok(())
    }

    fn is_cancelling(&self) -> bool {
        self.kill_at.is_some()
    }

    fn handle_request(&mut self, id: Value, method: &str, params: Value) -> Result<(), AcpError> {
        if method != CLIENT_METHOD_NAMES.session_request_permission {
            rpc::reject_method(self.turn.process(), id, method);
            return Ok(());
        }
        self.recorder.has_begun = true;
        let request: PermissionRequest = lenient::read(params);
        let is_cancelling = self.is_cancelling();
        permissions::ask(self.turn, id, &request, is_cancelling)
    }

    async fn finish(&mut self, result: Result<Value, Refusal>) -> Result<PromptOutcome, AcpError> {
        // The offset past the response is stored only with the turn's end, so that a server which
        // follows a crash before then reads the response again.
        if self.turn.has_unstored_events() {
            self.turn.commit().await?;
        }
        self.turn.process().read = self.connection.offset();

        match result {
            Ok(response) => {
                let failure = self.turn.cursor.failure.as_deref();
                let ending = ending_of(lenient::read(response), failure);
                Ok(PromptOutcome::Ended(ending.map_err(AcpError::Refused)?))
            }
            Err(_) if self.is_cancelling() => Ok(PromptOutcome::Ended(Ending::cancelled())),
            Err(refusal) if refusal.is_unknown_session && !self.recorder.has_begun => {
                Ok(PromptOutcome::UnknownSession)
            }
            Err(refusal) => Err(AcpError::Refused(refusal)),
        }
    }
}

/// How the turn ends. A `failure` that the harness signalled earlier overrides a normal end.
fn ending_of(response: PromptResponse, failure: Option<&str>) -> Result<Ending, Refusal> {
    let reason = match &response.stop_reason {
        Some(reason) => StopReason::from(clip(reason, MAX_STOP_REASON)),
        None => StopReason::EndTurn,
    };
    let message = match failure.map(str::trim) {
        Some("") if reason == StopReason::EndTurn => "the turn failed",
        Some(cause) if reason == StopReason::EndTurn => cause,
        _ => return Ok(Ending::new(reason)),
    };
    Err(Refusal {
        message: message.to_owned(),
        is_unknown_session: false,
    })
}
