//! Records the notifications that come during a prompt as the turn's events.
//!
//! Two things are kept out of the log: an answer that the model gave up and started again, and a
//! replay of earlier turns, which some harnesses send before they take up the prompt.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::clip;
use dormouse_chat::{Event, File};

use super::extensions::ModelMessage;
use super::incoming::{Notification, NotificationBody, Update, UpdateBody};
use super::signals::{self, Signal};
use super::translate::{self, InlineFile};
use crate::error::Error;
use crate::files;
use crate::history::{self, Exchange};
use crate::turn::Turn;
use crate::turn::blocks::ChunkAction;

/// The most bytes that the cursor keeps of a failure's cause, and of a message's id.
const MAX_FAILURE: usize = 2000;
const MAX_MESSAGE_ID: usize = 256;

pub struct Recorder {
    /// Whether the harness has shown any sign of working on the prompt.
    pub has_begun: bool,
    /// The rest of an old answer that the harness has started to replay.
    replayed_answer: String,
    /// The earlier turns that the harness has yet to replay, once it has replayed one.
    unreplayed_turns: Option<std::vec::IntoIter<Exchange>>,
}

impl Recorder {
    pub fn new(turn: &Turn<'_>) -> Self {
        Self {
            // A prompt that an earlier server sent may have had any effect.
            has_begun: turn.is_delivered(),
            replayed_answer: String::new(),
            unreplayed_turns: None,
        }
    }

    pub async fn record(
        &mut self,
        turn: &mut Turn<'_>,
        notification: Notification,
    ) -> Result<(), Error> {
        if let Some(session) = &notification.session_id
            && turn.cursor.session.as_deref() != Some(&*session.0)
        {
            return Ok(());
        }
        if let Some(signal) = signals::read(&notification.body) {
            self.apply_signal(turn, signal);
        }
        if let NotificationBody::Update(update) = &notification.body {
            self.record_update(turn, update).await?;
        }
        Ok(())
    }

    fn apply_signal(&mut self, turn: &mut Turn<'_>, signal: Signal<'_>) {
        match signal {
            Signal::Retrying => turn.discard_draft(),
            Signal::BlockFinished(message) => self.finish_block(turn, message),
            Signal::MessageFinished(id) => {
                turn.cursor.finished_message = id.map(|id| clip(&id.0, MAX_MESSAGE_ID));
            }
            Signal::Failed => turn.cursor.failure = Some(String::new()),
            Signal::Working => turn.cursor.failure = None,
        }
    }

    fn finish_block(&mut self, turn: &mut Turn<'_>, message: &ModelMessage) {
        let reported = translate::reported_events(message);
        let action = turn
            .cursor
            .blocks
            .on_report(message.id.as_deref(), reported);
        if action.replaces_draft {
            turn.discard_draft();
        }
        for event in action.events {
            self.emit_new_work(turn, event);
        }
        turn.keep_draft();
    }

    async fn record_update(&mut self, turn: &mut Turn<'_>, update: &Update) -> Result<(), Error> {
        // Codex sends the cause of a failure as if the model had said it.
        if let UpdateBody::AgentMessageChunk(block) = &update.body
            && let Some(cause) = &mut turn.cursor.failure
        {
            cause.push_str(block.text.as_deref().unwrap_or_default());
            *cause = clip(cause, MAX_FAILURE);
            return Ok(());
        }

        let is_text = matches!(update.body, UpdateBody::AgentMessageChunk(_));
        let is_thought = matches!(update.body, UpdateBody::AgentThoughtChunk(_));
        if is_text || is_thought {
            match turn.cursor.blocks.on_chunk(update.main_agent_message_id()) {
                ChunkAction::Append => {}
                ChunkAction::ReplaceDraft => turn.discard_draft(),
                ChunkAction::Skip => return Ok(()),
            }
        }
        if let Some(id) = &update.message_id {
            turn.enter_message(&clip(&id.0, MAX_MESSAGE_ID), is_text);
        }
        if let UpdateBody::UserMessageChunk(block) = &update.body
            && let Some(message) = &block.text
        {
            self.detect_replay(turn, message).await?;
        }

        for event in translate::events(&update.body) {
            self.emit_unless_replayed(turn, event);
        }
        if !self.is_replaying() {
            self.record_files(turn, update).await;
        }
        Ok(())
    }

    fn is_replaying(&self) -> bool {
        !self.replayed_answer.is_empty()
    }

    /// An earlier message of the user's opens a replay of its turn, which the log has already.
    async fn detect_replay(&mut self, turn: &Turn<'_>, message: &str) -> Result<(), Error> {
        let is_echo_of_prompt = message == turn.text && self.unreplayed_turns.is_none();
        if self.has_begun || is_echo_of_prompt {
            return Ok(());
        }

        let mut turns = match self.unreplayed_turns.take() {
            Some(turns) => turns,
            None => history::before(turn).await?.into_iter(),
        };
        self.replayed_answer = match turns.find(|exchange| exchange.began_with(message)) {
            Some(exchange) => exchange.answer.text(),
            None => String::new(),
        };
        self.unreplayed_turns = Some(turns);
        Ok(())
    }

    fn emit_unless_replayed(&mut self, turn: &mut Turn<'_>, event: Event) {
        match &event {
            Event::AgentText { text } if self.replayed_answer.starts_with(text.as_str()) => {
                self.replayed_answer.drain(..text.len());
            }
            Event::Notice { .. } => turn.emit(event),
            Event::AgentText { .. } | Event::Plan { .. } => self.emit_new_work(turn, event),
            _ if self.is_replaying() => {}
            _ => self.emit_new_work(turn, event),
        }
    }

    async fn record_files(&mut self, turn: &mut Turn<'_>, update: &Update) {
        for inline in translate::inline_files(&update.body) {
            match store_file(turn, inline).await {
                Ok(file) => self.emit_new_work(turn, Event::AgentFile { file }),
                Err(error) => {
                    turn.notice(format!(
                        "a file from the agent is left out: {}",
                        error.chain()
                    ));
                }
            }
        }
    }

    /// Emits an event that shows the harness at work on this prompt, and so ends any replay.
    fn emit_new_work(&mut self, turn: &mut Turn<'_>, event: Event) {
        self.has_begun = true;
        self.replayed_answer.clear();
        turn.emit(event);
    }
}

async fn store_file(turn: &Turn<'_>, file: InlineFile<'_>) -> Result<File, Error> {
    let Ok(content) = BASE64_STANDARD.decode(file.base64) else {
        return Err(Error::Invalid("it is not base64".into()));
    };
    files::add(turn.context, &turn.chat.id, &file.name, content).await
}
