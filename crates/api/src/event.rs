//! The events in a chat's log.
//!
//! [`Event`] is stored as well as sent: add variants and fields with defaults, and change none.
//! Forgetting finds free text by the field's name, so list a new name in `EVENT_FIELDS`, in the
//! `agent` crate's `forgetting/fields.rs`.
//!
//! The OpenAPI document, and through it the app's types, are generated from these types.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::approval::{Outcome, Question};

/// An event, with its place in the log. Clients should ignore types that they do not know.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Event)]
pub struct LoggedEvent {
    /// The event's number. A chat's events count from 1, with no gaps.
    pub seq: i64,
    pub time: String,
    #[serde(flatten)]
    pub event: Event,
}

/// Something that happened in a chat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = EventBody)]
pub enum Event {
    /// A message for the agent. Its number also names the turn that answers it.
    UserMessage {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        files: Vec<File>,
        /// The message's idempotency key, by which its sender can recognise it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<String>,
        /// What sent the message, if no person did.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        from: Option<Sender>,
    },
    /// The agent has started on the message with the number `turn`.
    TurnStarted { turn: i64 },
    /// The next piece of the agent's answer.
    AgentText { text: String },
    /// The next piece of the agent's reasoning.
    AgentThought { text: String },
    /// The text and thoughts from event `first` to event `last` belong to an answer that broke
    /// off and is being given again. Readers should drop them.
    AnswerDiscarded { first: i64, last: i64 },
    /// A picture or another file that the agent or one of its tools has sent.
    AgentFile { file: File },
    /// The agent has started to use a tool.
    ToolCall {
        id: String,
        title: String,
        /// One of ACP's kinds of tool, such as `execute`, `read` or `edit`.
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
    ToolOutput { id: String, text: String },
    /// What a call changes in files. This replaces any earlier diff of the same call.
    ToolDiff { id: String, diffs: Vec<Diff> },
    /// A call has ended.
    ToolResult {
        id: String,
        failed: bool,
        output: String,
    },
    /// The agent's plan, as ACP's plan entries. This replaces any earlier plan.
    Plan { entries: Value },
    /// Something waits for a person's approval.
    ApprovalRequested {
        approval: String,
        #[serde(flatten)]
        question: Question,
    },
    /// An approval has been answered, cancelled or has expired.
    ApprovalResolved {
        approval: String,
        #[serde(flatten)]
        outcome: Outcome,
    },
    /// The chat's sandbox has changed its state.
    SandboxState {
        state: String,
        /// How long the boot or the wake took.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        boot_ms: Option<u64>,
        /// Whether the sandbox came up from saved RAM.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        restored: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        failure: Option<String>,
    },
    /// Something that dormouse tells the reader. The agent did not say it, and does not see it.
    Notice { text: String },
    /// Earlier events were rewritten to forget something, so a client's copy is out of date.
    Forgotten,
    /// The turn for the message with the number `turn` is over.
    TurnEnded {
        turn: i64,
        #[serde(flatten)]
        ending: Ending,
    },
    /// How a client reads an event of a type that a newer server has added.
    #[serde(other, skip_serializing)]
    Unknown,
}

impl Event {
    /// Whether the agent's text after this event is separate from its text before.
    pub fn starts_new_answer(&self) -> bool {
        matches!(self, Self::ToolCall { .. } | Self::TurnStarted { .. })
    }

    /// Whether this is a piece of the model's streamed text or reasoning.
    pub fn is_model_text(&self) -> bool {
        matches!(self, Self::AgentText { .. } | Self::AgentThought { .. })
    }
}

/// What sent a message, when no person did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sender {
    Schedule,
    Webhook,
    /// The watch on the chat's pull request.
    PullRequest,
    /// A task agent, or the agent that started this one.
    Agent,
    /// A call of a tool that ended after its caller had stopped waiting.
    Tool,
}

/// A file that was sent in a chat, by the user or by the agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct File {
    /// A hash of the content, so storing the same file again changes nothing.
    pub id: String,
    pub name: String,
    #[serde(default)]
    pub size: u64,
    /// Whether the file is a PNG, JPEG, GIF or WebP, and so safe to show.
    #[serde(default)]
    pub image: bool,
}

/// The changes to one file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ToolDiff)]
pub struct Diff {
    pub path: String,
    /// The hunks of a unified diff.
    pub patch: String,
}

/// How a turn ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    /// `end_turn`, `cancelled`, `error`, or another of ACP's stop reasons.
    #[schema(value_type = String)]
    pub reason: StopReason,
    /// What went wrong, or which limit was reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The exit status of the command, with the `shell` harness.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The tokens that the turn used, with the `builtin` harness.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

impl Ending {
    pub fn new(reason: StopReason) -> Self {
        Self {
            reason,
            message: None,
            exit_code: None,
            usage: None,
        }
    }

    pub fn cancelled() -> Self {
        Self::new(StopReason::Cancelled)
    }

    pub fn error(message: impl Into<String>) -> Self {
        Self {
            message: Some(message.into()),
            ..Self::new(StopReason::Error)
        }
    }

    /// The message if there is one, and otherwise the reason.
    pub fn explanation(&self) -> &str {
        self.message.as_deref().unwrap_or(self.reason.as_str())
    }
}

/// Why a turn ended. A harness may give a reason of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum StopReason {
    /// The agent finished its answer.
    EndTurn,
    Cancelled,
    Error,
    MaxTokens,
    MaxTurnRequests,
    Refusal,
    Other(String),
}

impl StopReason {
    const KNOWN: [Self; 6] = [
        Self::EndTurn,
        Self::Cancelled,
        Self::Error,
        Self::MaxTokens,
        Self::MaxTurnRequests,
        Self::Refusal,
    ];

    pub fn as_str(&self) -> &str {
        match self {
            Self::EndTurn => "end_turn",
            Self::Cancelled => "cancelled",
            Self::Error => "error",
            Self::MaxTokens => "max_tokens",
            Self::MaxTurnRequests => "max_turn_requests",
            Self::Refusal => "refusal",
            Self::Other(reason) => reason,
        }
    }
}

impl From<String> for StopReason {
    fn from(text: String) -> Self {
        let known = Self::KNOWN.into_iter().find(|known| known.as_str() == text);
        known.unwrap_or(Self::Other(text))
    }
}

impl From<StopReason> for String {
    fn from(reason: StopReason) -> Self {
        reason.as_str().to_owned()
    }
}

/// Counts of tokens. No token is in two of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = TokenUsage)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl Usage {
    /// All tokens but those that were read from the cache.
    pub fn fresh(self) -> u64 {
        self.input_tokens
            .saturating_add(self.output_tokens)
            .saturating_add(self.cache_write_tokens)
    }

    pub fn total(self) -> u64 {
        self.fresh().saturating_add(self.cache_read_tokens)
    }

    pub fn add(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cache_read_tokens = self
            .cache_read_tokens
            .saturating_add(more.cache_read_tokens);
        self.cache_write_tokens = self
            .cache_write_tokens
            .saturating_add(more.cache_write_tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_of_an_unknown_type_still_gives_its_number() {
        let json = r#"{"seq": 7, "time": "now", "type": "something_new", "detail": [1]}"#;
        let logged: LoggedEvent = serde_json::from_str(json).unwrap();
        assert_eq!(logged.seq, 7);
        assert_eq!(logged.event, Event::Unknown);
    }

    #[test]
    fn a_harnesss_own_stop_reason_is_kept() {
        let json = r#"{"type":"turn_ended","turn":1,"reason":"tired"}"#;
        let event: Event = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&event).unwrap(), json);
    }
}
