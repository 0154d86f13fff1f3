//! One prompt, from sending it to its answer: updates become events, and requests for permission become approvals.
//!
//! All that matters is in the turn's cursor, and nothing is acknowledged or sent before it is stored. So a new server
//! can enter this loop at any point.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_chat::{Outcome, Topic};
use dormouse_sandbox::Lease;
use percent_encoding::{AsciiSet, CONTROLS};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::signals::{self, Signal};
use super::wire::{self, Message, Wire, process};
use super::{Trouble, translate};
use crate::error::Error;
use crate::history;
use crate::turn::Turn;
use crate::turn::blocks::Chunk;
use dormouse_base::{ApprovalId, clip};
use dormouse_chat::{Approve, Ending, Event, File};

/// How long a harness has to honour a cancel before it is killed.
const CANCEL_GRACE: Duration = Duration::from_secs(10);
const MAX_BATCH: u64 = 256 * 1024;
const MAX_TURN_OUTPUT: u64 = 256 << 20;
const MAX_OPEN_APPROVALS: usize = 32;
const MAX_FAILURE: usize = 2000;
const MAX_MESSAGE_ID: usize = 256;
const IN_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'?');

pub enum Answered {
    Ended(Ending),
    NoSuchSession,
}

#[derive(Default)]
struct Prompt {
    /// Whether the harness has shown any sign of working on it.
    begun: bool,
    kill_at: Option<Instant>,
    /// The rest of an old answer that the harness has started to repeat.
    echo: String,
    /// The earlier turns that it has yet to repeat, once it has repeated one.
    earlier: Option<std::vec::IntoIter<history::Exchange>>,
}

pub async fn run(turn: &mut Turn<'_>, lease: &Lease, wire: &mut Wire) -> Result<Answered, Trouble> {
    let mut prompt = Prompt {
        begun: turn.is_delivered(),
        ..Prompt::default()
    };
    if !turn.is_delivered() {
        deliver(turn).await?;
    }
    let (first, mut poked) = (wire.offset(), true);
    let mut stored = first;
    loop {
        if std::mem::take(&mut poked) {
            prompt.heed_clients(turn).await?;
            lease.set_waiting(!process(turn).permission_requests.is_empty());
            wire.settle(turn).await?;
        }
        let waiting = (wire.offset() - stored < MAX_BATCH)
            .then(|| wire.waiting())
            .flatten();
        let line = match waiting {
            Some(line) => line?,
            None => {
                if std::mem::replace(&mut stored, wire.offset()) != wire.offset() {
                    turn.commit().await?;
                    wire.settle(turn).await?;
                }
                // A person may take hours to answer, and the sandbox can sleep meanwhile.
                lease.set_waiting(!process(turn).permission_requests.is_empty());
                tokio::select! {
                    biased;
                    () = turn.signalled() => { poked = true; continue }
                    () = sleep_until(prompt.kill_at.unwrap_or_else(Instant::now)), if prompt.kill_at.is_some() => {
                        turn.notice("the harness did not stop when it was asked to, so it was ended");
                        return Err(Trouble::Cancelled);
                    }
                    line = wire.next() => line?,
                }
            }
        };
        match line {
            Ok(Message::Response { id, result }) if id == process(turn).last_request => {
                // The answer's own line is stored only with the turn's end, so that a crash before that reads it again.
                if turn.has_unstored_events() {
                    turn.commit().await?;
                }
                process(turn).read = wire.offset();
                return prompt.conclude(result, turn.cursor.failure.as_deref());
            }
            Ok(Message::Notification { method, params }) => {
                prompt.hear(turn, &method, &params).await?
            }
            Ok(Message::Request { id, method, params })
                if method == "session/request_permission" =>
            {
                prompt.ask(turn, id, &params)?;
            }
            Ok(Message::Request { id, method, .. }) => wire::refuse(turn, id, &method),
            Err(Some(complaint)) => turn.notice(complaint),
            Ok(_) | Err(None) => {}
        }
        process(turn).read = wire.offset();
        if wire.offset() - first > MAX_TURN_OUTPUT {
            return Err(Trouble::Broken(format!(
                "printed over {} MiB in one turn, and was ended",
                MAX_TURN_OUTPUT >> 20
            )));
        }
    }
}

async fn deliver(turn: &mut Turn<'_>) -> Result<(), Trouble> {
    // These expired with an earlier turn.
    for (_, id) in std::mem::take(&mut process(turn).permission_requests) {
        reply(turn, id, &Outcome::Expired);
    }
    let history = if turn.cursor.needs_history {
        history::summary(&history::before(turn).await?)
    } else {
        None
    };
    // The files are in the sandbox by now. Every harness takes a link to one, and has a tool that shows it pictures.
    let link = |file: &File| {
        let path =
            percent_encoding::utf8_percent_encode(&crate::files::path_in_sandbox(file), IN_URL)
                .to_string();
        json!({"type": "resource_link", "uri": format!("file://{path}"), "name": file.name, "size": file.size})
    };
    let briefing = if turn.cursor.needs_history {
        crate::briefing::for_chat(turn.context, &turn.chat).await?
    } else {
        String::new()
    };
    let recalled = turn
        .context
        .memory
        .briefing(&turn.chat, &turn.text, turn.cursor.needs_history)
        .await;
    let texts = [&briefing, &recalled]
        .into_iter()
        .chain(&history)
        .chain([&turn.text])
        .filter(|text| !text.trim().is_empty());
    let blocks: Vec<_> = texts
        .map(|text| json!({"type": "text", "text": text}))
        .chain(turn.files.iter().map(link))
        .collect();
    wire::request(
        turn,
        "session/prompt",
        json!({"sessionId": turn.cursor.session, "prompt": blocks}),
    );
    (turn.cursor.delivered, turn.cursor.needs_history) = (true, false);
    Ok(turn.commit().await?)
}

fn reply(turn: &mut Turn<'_>, id: Value, outcome: &Outcome) {
    let outcome = match outcome {
        Outcome::Selected { option } => json!({"outcome": "selected", "optionId": option}),
        Outcome::Cancelled | Outcome::Expired => json!({"outcome": "cancelled"}),
    };
    wire::send(turn, json!({"id": id, "result": {"outcome": outcome}}));
}

impl Prompt {
    /// Passes on what clients have stored: a cancel, and answers to approvals.
    async fn heed_clients(&mut self, turn: &mut Turn<'_>) -> Result<(), Trouble> {
        let before = process(turn).outbox.len();
        if self.kill_at.is_none() && turn.is_cancelled().await? {
            self.kill_at = Some(Instant::now() + CANCEL_GRACE);
            wire::send(
                turn,
                json!({"method": "session/cancel", "params": {"sessionId": turn.cursor.session}}),
            );
            turn.cancel_approvals().await?;
        }
        for (approval, id) in std::mem::take(&mut process(turn).permission_requests) {
            match turn
                .context
                .approvals
                .outcome(&turn.chat.id, Topic::Turn, &approval)
                .await?
            {
                Some(outcome) => reply(turn, id, &outcome),
                None => process(turn).permission_requests.push((approval, id)),
            }
        }
        if process(turn).outbox.len() != before {
            turn.commit().await?;
        }
        Ok(())
    }

    fn ask(&mut self, turn: &mut Turn<'_>, id: Value, params: &Value) -> Result<(), Trouble> {
        self.begun = true;
        if process(turn).permission_requests.len() == MAX_OPEN_APPROVALS {
            return Err(Trouble::Broken(format!(
                "asked for over {MAX_OPEN_APPROVALS} approvals at once, and was ended"
            )));
        }
        let (approval, question) = (ApprovalId::generate(), translate::question(params));
        let allowed = question
            .choose("allow_once")
            .or_else(|| question.choose("allow_always"));
        let settled = match allowed {
            _ if self.kill_at.is_some() || question.options.is_empty() => Some(Outcome::Cancelled),
            Some(choice) if turn.chat.spec.agent.approve == Approve::Auto => {
                Some(Outcome::Selected {
                    option: choice.id.clone(),
                })
            }
            _ => None,
        };
        turn.emit(Event::ApprovalRequested {
            approval: approval.to_string(),
            question,
        });
        match settled {
            None => process(turn).permission_requests.push((approval, id)),
            Some(outcome) => {
                reply(turn, id, &outcome);
                turn.emit(Event::ApprovalResolved {
                    approval: approval.into(),
                    outcome,
                });
            }
        }
        Ok(())
    }

    async fn hear(
        &mut self,
        turn: &mut Turn<'_>,
        method: &str,
        params: &Value,
    ) -> Result<(), Trouble> {
        if params["sessionId"]
            .as_str()
            .is_some_and(|session| Some(session) != turn.cursor.session.as_deref())
        {
            return Ok(());
        }
        match signals::read(method, params) {
            Some(Signal::Retrying) => turn.discard_draft(),
            Some(Signal::BlockFinished) => self.finish_block(turn, &params["message"]["message"]),
            Some(Signal::MessageFinished) => {
                turn.cursor.finished_message = params["messageId"]
                    .as_str()
                    .map(|id| clip(id, MAX_MESSAGE_ID));
            }
            Some(Signal::Failed) => turn.cursor.failure = Some(String::new()),
            Some(Signal::Working) => turn.cursor.failure = None,
            None => {}
        }
        if method == "session/update" {
            self.update(turn, &params["update"]).await?;
        }
        Ok(())
    }

    fn finish_block(&mut self, turn: &mut Turn<'_>, message: &Value) {
        let finished = turn.cursor.blocks.finish(message);
        if finished.replaces_draft {
            turn.discard_draft();
        }
        for event in finished.words {
            self.begin(turn, event);
        }
        turn.keep_draft();
    }

    async fn update(&mut self, turn: &mut Turn<'_>, update: &Value) -> Result<(), Trouble> {
        let is_text = update["sessionUpdate"] == "agent_message_chunk";
        // Codex sends the cause of a failure as if the model had said it.
        if is_text && let Some(cause) = &mut turn.cursor.failure {
            cause.push_str(update["content"]["text"].as_str().unwrap_or_default());
            *cause = clip(cause, MAX_FAILURE);
            return Ok(());
        }
        match turn.cursor.blocks.stream(update) {
            Chunk::Take => {}
            Chunk::TakeInstead => turn.discard_draft(),
            Chunk::Skip => return Ok(()),
        }
        if let Some(id) = update["messageId"].as_str() {
            turn.enter_message(&clip(id, MAX_MESSAGE_ID), is_text);
        }
        // An earlier message of ours opens a replay of that turn, whose events the log has already.
        if update["sessionUpdate"] == "user_message_chunk"
            && let Some(text) = update["content"]["text"]
                .as_str()
                .filter(|&text| !self.begun && (text != turn.text || self.earlier.is_some()))
        {
            let mut earlier = match self.earlier.take() {
                Some(rest) => rest,
                None => history::before(turn).await?.into_iter(),
            };
            self.echo = earlier
                .find(|exchange| exchange.began_with(text))
                .map(|exchange| exchange.answer.text())
                .unwrap_or_default();
            self.earlier = Some(earlier);
        }
        for event in translate::events(update) {
            match &event {
                Event::AgentText { text } if self.echo.starts_with(text) => {
                    drop(self.echo.drain(..text.len()))
                }
                Event::Notice { .. } => turn.emit(event),
                Event::AgentText { .. } | Event::Plan { .. } => self.begin(turn, event),
                _ if self.echo.is_empty() => self.begin(turn, event),
                _ => {}
            }
        }
        for (name, data) in if self.echo.is_empty() {
            translate::blobs(update)
        } else {
            Vec::new()
        } {
            let content = BASE64_STANDARD
                .decode(data)
                .map_err(|_| Error::Invalid("it is not base64".into()));
            match async { crate::files::add(turn.context, &turn.chat.id, &name, content?).await }
                .await
            {
                Ok(file) => self.begin(turn, Event::AgentFile { file }),
                Err(error) => turn.notice(format!(
                    "a file from the agent is left out: {}",
                    error.chain()
                )),
            }
        }
        Ok(())
    }

    fn begin(&mut self, turn: &mut Turn<'_>, event: Event) {
        self.begun = true;
        self.echo.clear();
        turn.emit(event);
    }

    /// `failure` is what the harness has said of a failure before its answer to the prompt.
    fn conclude(
        &self,
        result: Result<Value, Trouble>,
        failure: Option<&str>,
    ) -> Result<Answered, Trouble> {
        let answer = match result {
            Err(_) if self.kill_at.is_some() => return Ok(Answered::Ended(Ending::cancelled())),
            Err(Trouble::Refused {
                no_such_session: true,
                ..
            }) if !self.begun => return Ok(Answered::NoSuchSession),
            result => result?,
        };
        let reason = answer["stopReason"].as_str().unwrap_or("end_turn");
        match failure.map(str::trim) {
            Some(cause) if reason == "end_turn" => {
                let message = if cause.is_empty() {
                    "the turn failed"
                } else {
                    cause
                };
                Err(Trouble::Refused {
                    message: message.into(),
                    no_such_session: false,
                })
            }
            _ => Ok(Answered::Ended(Ending::new(clip(reason, 40).into()))),
        }
    }
}
