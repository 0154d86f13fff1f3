//! Agents and chats.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::approval::{Choice, Question};
use crate::event::File;
use crate::repository::{Checkout, NewCheckout};
use crate::sandbox::SandboxState;
use crate::tools::Verdict;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub name: String,
    /// A set of defaults, only in a request. `assistant` is the `builtin` harness with memory, and
    /// acts in its sandbox without asking.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<String>,
    /// The name of an installed harness, or `builtin` or `shell`. It may be left out with a preset.
    #[serde(default)]
    pub harness: String,
    pub model: Option<String>,
    #[serde(default)]
    pub approve: Approve,
    pub template: Option<String>,
    pub cpus: Option<u32>,
    pub ram_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    pub idle_seconds: Option<u64>,
    /// Rules for what the agent may reach, besides the hosts of its harness and its secrets.
    #[serde(default)]
    pub allow: Vec<String>,
    #[serde(default)]
    pub deny: Vec<String>,
    /// The ports for allow rules that name none. An empty list means 443.
    #[serde(default)]
    pub ports: Vec<String>,
    /// Hosts whose TLS is inspected only if a secret or a rule needs it.
    #[serde(default)]
    pub exempt: Vec<String>,
    #[serde(default)]
    pub secrets: Vec<String>,
    /// Whether the agent's chats have `/memory`, and are recorded there.
    #[serde(default)]
    pub memory: bool,
    /// Whether the agent's chats have `/memory` and also credentials for its mirror and
    /// observations.
    #[serde(default)]
    pub memory_credentials: bool,
    /// What the agent's model is told before the conversation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// The rules for the agent's tools, which apply at once in all its chats. If an update leaves
    /// them out, they stay as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<BTreeMap<String, Verdict>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub builtin: Option<Builtin>,
}

/// The model and the limits of the `builtin` harness.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Builtin {
    /// The API to speak: `anthropic` or `openai`. The default follows from the model's name, the
    /// URL or the secrets that you have.
    pub api: Option<String>,
    /// The API's address, up to and including `/v1`. The default is the vendor's own.
    pub url: Option<String>,
    /// The name or id of a sandbox of the `model` template, to use in place of `url`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// The name of the secret that holds the API key. The default is the vendor's usual name.
    pub secret: Option<String>,
    /// The size of the model's context. The default is 128,000, and 8,192 in a sandbox.
    pub context_tokens: Option<u64>,
    /// The most tokens that one turn may use, apart from those read from the cache. The default is
    /// 500,000.
    pub budget_tokens: Option<u64>,
    /// The most requests to the model in one turn. The default is 100.
    pub max_steps: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Approve {
    #[default]
    Ask,
    Auto,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Chat {
    pub id: String,
    pub agent: String,
    /// The end user whose chat it is, if any.
    #[serde(default)]
    pub end_user: Option<String>,
    pub harness: String,
    /// The chat's title, which is the start of its first message until it is renamed.
    pub title: Option<String>,
    pub latest: Option<Latest>,
    /// Whether a turn has ended or asked for something since the chat was last marked as read.
    pub unread: bool,
    /// The id of the chat's sandbox. It is empty for a repository chat before its first message.
    pub sandbox: String,
    /// The sandbox's state. It is null if the chat has no sandbox; the next message makes one.
    pub sandbox_state: Option<SandboxState>,
    pub repository: Option<Checkout>,
    /// For a task agent's chat, the id of the chat that started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// For a task agent's chat, the name that other agents call it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The number of the newest event.
    pub last_seq: i64,
    /// The number of messages whose turn is running or still to come.
    pub waiting: usize,
    /// The approvals that wait for an answer.
    pub approvals: Vec<Approval>,
    pub created_at: String,
    /// When a message was last sent, or a turn last ended or asked for something.
    pub updated_at: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Latest {
    pub kind: LatestKind,
    pub text: String,
}

// This type is also stored, so its serialized names must not change.
/// What last happened in a chat. `notified` is a message that the agent sent with `tools notify`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LatestKind {
    /// The owner sent a message.
    Sent,
    /// The owner cancelled a turn.
    Stopped,
    Finished,
    Failed,
    /// An approval waits for the owner.
    NeedsYou,
    /// The agent sent the owner a message or a link. A turn may or may not be running.
    Notified,
}

impl LatestKind {
    /// Whether the owner should be notified. They are not told of what they did themselves.
    pub fn needs_notification(self) -> bool {
        !matches!(self, Self::Sent | Self::Stopped)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewChat {
    /// An existing sandbox to use. It must have been made with the agent's harness, unless that is
    /// `shell`.
    pub sandbox: Option<String>,
    /// A repository to clone into a new sandbox.
    pub repository: Option<NewCheckout>,
}

/// Changes to a chat. Fields that are left out stay as they are.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChatChange {
    pub title: Option<String>,
    /// The number of the last event that the owner has seen.
    pub read: Option<i64>,
    /// Whether failed checks and comments on the chat's pull request are sent to it as messages.
    pub watch: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Changes {
    /// Whether `chats` is the caller's whole list, rather than only those that have changed.
    pub whole: bool,
    pub chats: Vec<Chat>,
    pub deleted: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub approval: String,
    pub title: String,
    /// What exactly would be done, such as a command or a diff.
    pub detail: Option<String>,
    pub options: Vec<Choice>,
    /// For a network request, which holds up no turn: the rule that would allow it.
    pub rule: Option<String>,
    /// The id of a picture among the chat's files that shows what is being asked about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

impl Approval {
    pub fn new(id: String, question: Question) -> Self {
        Self {
            approval: id,
            title: question.title,
            detail: question.detail,
            options: question.options,
            rule: question.rule,
            image: question.image,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NewMessage {
    pub text: String,
    /// Files to attach. Each must have been added to the chat, and needs only its `id` and `name`.
    #[serde(default)]
    pub files: Vec<File>,
}

/// A message's number in the log, which also names its turn.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    /// The message's number. It is null in the answer to a cancel that found no turn.
    pub seq: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    /// The id or the kind of the chosen option.
    pub option: String,
}
