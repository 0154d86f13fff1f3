//! What a chat's log holds. This is a stored format and part of the API: add to it, and change nothing.

use dormouse_approvals::{Outcome, Question};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::File;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    UserMessage {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        files: Vec<File>,
        /// Its idempotency key, by which the sender knows it again.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<String>,
        /// What sent it, if no person did: `schedule`, `webhook`, `pull_request`, `agent` or `tool`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        from: Option<String>,
    },
    /// `turn` is the number of the message that it answers.
    TurnStarted {
        turn: i64,
    },
    /// The next piece of the answer.
    AgentText {
        text: String,
    },
    AgentThought {
        text: String,
    },
    /// The events from `first` to `last` were part of an answer that broke off and is being given again. All of them
    /// are `AgentText` or `AgentThought`, and readers should drop them.
    AnswerDiscarded {
        first: i64,
        last: i64,
    },
    /// A picture or another file that the agent or one of its tools has sent.
    AgentFile {
        file: File,
    },
    ToolCall {
        id: String,
        title: String,
        kind: Option<String>,
        input: Option<Value>,
    },
    /// A call's title or input has become known, or has changed.
    ToolUpdate {
        id: String,
        title: Option<String>,
        input: Option<Value>,
    },
    /// The next piece of a call's output, from a harness that streams it.
    ToolOutput {
        id: String,
        text: String,
    },
    /// What a call changes in files. It replaces any earlier one of that call.
    ToolDiff {
        id: String,
        diffs: Vec<Diff>,
    },
    ToolResult {
        id: String,
        failed: bool,
        output: String,
    },
    Plan {
        entries: Value,
    },
    ApprovalRequested {
        approval: String,
        #[serde(flatten)]
        question: Question,
    },
    ApprovalResolved {
        approval: String,
        #[serde(flatten)]
        outcome: Outcome,
    },
    SandboxState {
        state: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        boot_ms: Option<u64>,
        /// Whether it came up from saved RAM.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        restored: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        failure: Option<String>,
    },
    Notice {
        text: String,
    },
    /// Something has been forgotten in earlier events, so a client's copy of them is out of date.
    Forgotten,
    TurnEnded {
        turn: i64,
        #[serde(flatten)]
        ending: Ending,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Diff {
    pub path: String,
    /// The hunks of a unified diff.
    pub patch: String,
}

impl Event {
    /// Whether what the agent says after it stands apart from what it said before.
    pub(crate) fn parts_words(&self) -> bool {
        matches!(self, Self::ToolCall { .. } | Self::TurnStarted { .. })
    }

    /// Whether it is a piece of the model's streamed answer.
    pub(crate) fn is_speech(&self) -> bool {
        matches!(self, Self::AgentText { .. } | Self::AgentThought { .. })
    }

    /// Leaves up to `limit` bytes of an agent's text here, and returns the rest, if there is any, as the next event.
    pub(crate) fn split_text(&mut self, limit: usize) -> Option<Self> {
        let rest = |text: &mut String| {
            let rest =
                (text.len() > limit).then(|| text.split_off(text.floor_char_boundary(limit)))?;
            text.shrink_to_fit();
            Some(rest)
        };
        match self {
            Self::AgentText { text } => rest(text).map(|text| Self::AgentText { text }),
            Self::AgentThought { text } => rest(text).map(|text| Self::AgentThought { text }),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// `end_turn`, `cancelled`, `error`, or another of ACP's stop reasons.
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Of the `shell` harness's command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Of the loop on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<dormouse_model::Usage>,
}

impl Ending {
    pub(crate) fn new(reason: &str) -> Self {
        Self {
            reason: reason.into(),
            message: None,
            exit_code: None,
            usage: None,
        }
    }

    pub(crate) fn cancelled() -> Self {
        Self::new("cancelled")
    }

    pub(crate) fn error(message: impl Into<String>) -> Self {
        Self {
            message: Some(message.into()),
            ..Self::new("error")
        }
    }
}
