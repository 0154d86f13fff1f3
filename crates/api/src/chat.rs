//! Agents and chats.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::approval::{Choice, Question};
use crate::event::File;
use crate::repository::{Checkout, NewCheckout};
use crate::tools::Verdict;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub name: String,
    /// Only in a request. `assistant` is `builtin` with memory, acting in its sandbox without asking.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<String>,
    /// An installed harness, `builtin` or `shell`. With a preset it may be left out.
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
    /// Rules for what it may reach beside the hosts of its harness and secrets.
    #[serde(default)]
    pub allow: Vec<String>,
    #[serde(default)]
    pub deny: Vec<String>,
    /// For the rules that allow and name no port. None means 443.
    #[serde(default)]
    pub ports: Vec<String>,
    /// Hosts whose TLS is inspected only if a secret or a rule needs it.
    #[serde(default)]
    pub exempt: Vec<String>,
    #[serde(default)]
    pub secrets: Vec<String>,
    /// Whether its chats have `/memory`, and are recorded there.
    #[serde(default)]
    pub memory: bool,
    /// The same, with credentials for the memory's mirror and observations.
    #[serde(default)]
    pub memory_credentials: bool,
    /// What its model is told before the conversation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// Rules for its tools, which count at once in all of its chats. Left out of a change, they stay as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<BTreeMap<String, Verdict>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub builtin: Option<Builtin>,
}

/// For the `builtin` harness.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Builtin {
    /// `anthropic` or `openai`. The default follows from the model's name, the URL or the secrets that you have.
    pub api: Option<String>,
    /// Up to and with its `/v1`. The default is that of the API's maker.
    pub url: Option<String>,
    /// In place of `url`: a sandbox of the `model` template, by its name or id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// The secret that holds the key. The default is the one that is named for the API's maker.
    pub secret: Option<String>,
    /// The size of the model's context. The default is 128,000, and 8,192 in a sandbox.
    pub context_tokens: Option<u64>,
    /// For each turn, of all tokens but those read from the cache. The default is 500,000.
    pub budget_tokens: Option<u64>,
    /// Requests to the model in each turn. The default is 100.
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
    /// The start of its first message, unless it has been renamed.
    pub title: Option<String>,
    pub latest: Option<Latest>,
    /// Whether a turn has ended or asked for something since it was last marked as read.
    pub unread: bool,
    /// Empty for a repository chat before its first message.
    pub sandbox: String,
    /// Absent if it has no sandbox; the next message makes one.
    pub sandbox_state: Option<String>,
    pub repository: Option<Checkout>,
    /// Of a task agent: the chat that started it, and its name there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The number of the newest event.
    pub last_seq: i64,
    /// Messages whose turn is under way or to come.
    pub waiting: usize,
    /// Those that are open.
    pub approvals: Vec<Approval>,
    pub created_at: String,
    /// When a message was last sent, or a turn last ended or asked for something.
    pub updated_at: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Latest {
    /// `sent`, `finished`, `failed`, `stopped`, `needs_you`, or `notified` for what the agent has sent with `tools notify`.
    pub kind: String,
    pub text: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewChat {
    /// One to use in place of a new one. It must have been made with the same harness, unless that is `shell`.
    pub sandbox: Option<String>,
    /// For a new sandbox with a clone of it.
    pub repository: Option<NewCheckout>,
}

/// What it leaves out stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChatChange {
    pub title: Option<String>,
    /// The number of the last event that the owner has seen.
    pub read: Option<i64>,
    /// Whether failed checks and comments on its pull request are sent to it.
    pub watch: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Changes {
    /// Whether `chats` is all of them.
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
    /// Each must have been added to the chat, and needs only its `id` and `name`.
    #[serde(default)]
    pub files: Vec<File>,
}

/// A message's number in the log, which also names its turn.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    /// Absent from the answer to a cancel that found no turn.
    pub seq: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    /// An option's id or kind.
    pub option: String,
}
