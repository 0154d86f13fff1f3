//! A chat's cursor: all that a new server needs in order to go on with a turn.
//!
//! These are stored formats: add fields with defaults, and change none.

use dormouse_api::event::Usage;
use dormouse_base::{ApprovalId, SandboxId, new_id};
use dormouse_chat::{Ending, File};
use dormouse_link::message::Selector;
use dormouse_model::Api;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::draft::Draft;
use crate::turn::blocks::MessageProgress;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    /// The number of the message whose turn has started.
    pub(super) turn: Option<i64>,
    /// Whether the harness has that message, or will get it from the outbox. It is never resent.
    pub delivered: bool,
    /// The harness's process, or the command that is running.
    pub process: Option<ProcessCursor>,
    /// The harness's own id for the conversation. It outlives processes and boots.
    pub session: Option<String>,
    /// Whether the session is new, so that its first prompt must bring the conversation so far.
    pub needs_history: bool,
    /// Whether the session knows something since forgotten, so that the next turn starts a new one.
    pub is_session_stale: bool,
    /// In a repository chat: how far the sandbox has been set up.
    pub preparation: Option<Preparation>,
    /// With the `builtin` harness: how far the model's loop has got.
    pub progress: LoopProgress,
    /// The start of the agent's latest answer in this turn, for the list of chats.
    #[serde(rename = "said")]
    pub(super) last_answer: String,
    /// Whether a call of a tool has followed that answer, so that more text starts a new one.
    #[serde(rename = "paused")]
    pub(super) is_answer_over: bool,
    pub(super) draft: Draft,
    /// The harness's id for the last message that it declared complete, which no retry repeats.
    pub finished_message: Option<String>,
    /// How far the model's current message has got, which shows when Claude Code drops an answer.
    pub blocks: MessageProgress,
    /// What the harness has said about a failure of this turn, which it may yet end normally.
    pub failure: Option<String>,
    /// How many bytes of events and steps this turn has stored.
    #[serde(rename = "stored")]
    pub(super) bytes_stored: u64,
}

impl Cursor {
    /// Clears what belongs to the turn that is ending.
    pub(super) fn end_turn(&mut self) {
        self.turn = None;
        self.delivered = false;
        self.failure = None;
        self.finished_message = None;
        self.blocks = MessageProgress::default();
        self.progress.end_turn();
    }
}

/// A process in the sandbox, and how much of its input and output has been dealt with.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessCursor {
    pub id: String,
    /// The boot of the guest in which the process started. It is gone after any other.
    pub boot_id: String,
    /// The output before this offset has become events.
    pub read: u64,
    /// The process has had its input before this offset.
    pub written: u64,
    /// The input that follows `written`. It may be sent again: the guest skips what it has had.
    pub outbox: String,
    /// Whether the harness has a session open. One that has none is replaced.
    pub ready: bool,
    /// The placeholders in the process's environment. If the sandbox's change, it is replaced.
    pub placeholders: Vec<String>,
    /// The id of the last request that was sent to the harness.
    pub last_request: u64,
    /// The approvals that the harness waits for, each with the id of its request.
    #[serde(rename = "asks")]
    pub permission_requests: Vec<(ApprovalId, Value)>,
    /// The session that a spare's harness opened, until the chat's first turn takes it up.
    pub unused_session: Option<String>,
}

impl ProcessCursor {
    pub fn new(boot_id: &str) -> Self {
        Self {
            id: new_id('p'),
            boot_id: boot_id.to_owned(),
            ..Self::default()
        }
    }

    pub fn selector(&self) -> Selector {
        Selector::Id(self.id.clone())
    }
}

/// The state of the `builtin` harness's loop.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoopProgress {
    /// The API that the chat has used so far, so that a new key never moves it to another vendor.
    pub api: Option<Api>,
    #[serde(rename = "context")]
    pub context_size: ContextSize,
    /// Files of messages that have yet to be copied into the sandbox.
    pub undelivered: Vec<File>,
    /// The file with the last command's output, if the model has seen all of that output.
    pub spent_output: Option<String>,

    /// Whether the current call, which is the first without a result, is in the log.
    pub shown: bool,
    /// The approval that the current call has asked for.
    pub approval: Option<ApprovalId>,
    /// Whether the current call may have had an effect, so that it must not be made again.
    pub begun: bool,

    /// The tokens that this turn has used.
    pub usage: Usage,
    /// How many requests this turn has made to the model.
    pub requests: u32,
    /// Whether part of an unfinished answer is in the log.
    pub is_answering: bool,
    /// Whether this turn has woken the sandbox.
    pub has_woken: bool,
    /// Whether a summary has failed in this turn, so that later steps do not pay for another try.
    pub has_failed_to_summarise: bool,
    /// How this turn ends, once that is known.
    pub ending: Option<Ending>,
}

impl LoopProgress {
    fn end_turn(&mut self) {
        let ended = std::mem::take(self);
        self.api = ended.api;
        self.context_size = ended.context_size;
        self.undelivered = ended.undelivered;
        self.spent_output = ended.spent_output;
        self.begun = ended.begun;
    }
}

/// The size of the conversation, as the model last counted it. It is stored as a pair.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "(u64, usize)", into = "(u64, usize)")]
pub struct ContextSize {
    /// The tokens in the last request and its answer.
    pub tokens: u64,
    /// How many of the conversation's messages those tokens cover.
    pub messages: usize,
}

impl From<(u64, usize)> for ContextSize {
    fn from((tokens, messages): (u64, usize)) -> Self {
        Self { tokens, messages }
    }
}

impl From<ContextSize> for (u64, usize) {
    fn from(size: ContextSize) -> Self {
        (size.tokens, size.messages)
    }
}

/// How far a repository chat's sandbox has been set up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Preparation {
    /// The sandbox that is being set up. If that is deleted, the chat starts again in a new one.
    pub sandbox: SandboxId,
    pub stage: Stage,
    /// The version of the set-up script that has run, or is running.
    pub script: String,
    /// The command that is running.
    pub step: Option<ProcessCursor>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Clone,
    Setup,
    Snapshot,
    Branch,
    Done,
}

impl Stage {
    /// Where the next try starts if this stage fails. It fetches again, since the cure may
    /// be a commit.
    pub fn retry_from(self) -> Self {
        match self {
            Self::Branch => Self::Branch,
            _ => Self::Clone,
        }
    }
}

impl Preparation {
    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// Gives up the step that is running, and returns its process.
    pub fn abandon_step(&mut self) -> Option<ProcessCursor> {
        let process = self.step.take()?;
        self.stage = self.stage.retry_from();
        Some(process)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_size_of_the_context_is_stored_as_a_pair() {
        let progress: LoopProgress = serde_json::from_value(json!({"context": [900, 4]})).unwrap();
        assert_eq!(progress.context_size.tokens, 900);
        assert_eq!(json!(progress)["context"], json!([900, 4]));
    }
}
