//! A chat, and its place in a tree of task agents.

use dormouse_base::{ChatId, EndUserId, MemoryId};
use dormouse_store::ChatRow;
use dormouse_store::specs::{HarnessSpec, Skill};
use serde::{Deserialize, Serialize};

use super::agent::AgentSpec;
use super::checkout::Checkout;
use super::harness::{Harness, HarnessName};

/// The home folder in a chat's sandbox.
pub const HOME: &str = "/home/user";

/// What task agents call the agent at the top of their tree.
const MAIN: &str = "main";

pub type Chat = ChatRow<ChatSpec>;

/// A chat's own copy of its agent and harness, as they were when its sandbox was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "StoredSpec", into = "StoredSpec")]
pub struct ChatSpec {
    pub agent: AgentSpec,
    pub harness: Harness,
    pub checkout: Option<Checkout>,
    /// The owner's end user that the chat is with, if it is not with the owner.
    pub end_user: Option<EndUserId>,
    /// The memory that the chat is recorded in.
    pub memory: Option<MemoryId>,
    /// The skills on the sandbox's disk of skills.
    pub skills: Vec<Skill>,
    /// Set if another agent started this chat.
    pub task: Option<Task>,
    /// Identifies the request that created the chat, so that a retry finds it after a crash.
    pub request_id: Option<String>,
}

impl ChatSpec {
    pub fn new(agent: AgentSpec, harness: Harness, end_user: Option<EndUserId>) -> Self {
        Self {
            agent,
            harness,
            checkout: None,
            end_user,
            memory: None,
            skills: Vec::new(),
            task: None,
            request_id: None,
        }
    }

    /// The folder that the agent works in. It never changes, since harnesses file their sessions
    /// under it.
    pub fn working_folder(&self) -> &str {
        match &self.checkout {
            Some(checkout) => &checkout.folder,
            None => HOME,
        }
    }

    /// What the other agents in the chat's tree call it.
    pub fn name(&self) -> &str {
        match &self.task {
            Some(task) => &task.name,
            None => MAIN,
        }
    }

    /// The chat that started this one, if this is a task agent's.
    pub fn parent(&self) -> Option<&ChatId> {
        self.task.as_ref().map(|task| &task.parent)
    }
}

/// A task agent's place in its tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// The task agent's name, which is unique in its tree.
    pub name: String,
    pub parent: ChatId,
    /// The main agent's chat, at the top of the tree.
    pub root: ChatId,
    /// When the main agent's chat was created.
    pub rooted_at: i64,
    /// 1 for a task agent that the main agent started.
    pub depth: u32,
}

/// The main agent's chat in the tree that `chat` belongs to. That may be `chat` itself.
pub fn root_of(chat: &Chat) -> &ChatId {
    match &chat.spec.task {
        Some(task) => &task.root,
        None => &chat.id,
    }
}

/// A [`ChatSpec`] in the database, where the kind of harness follows from the agent's.
#[derive(Serialize, Deserialize)]
struct StoredSpec {
    agent: AgentSpec,
    harness: Option<HarnessSpec>,
    checkout: Option<Checkout>,
    end_user: Option<EndUserId>,
    memory: Option<MemoryId>,
    #[serde(default)]
    skills: Vec<Skill>,
    task: Option<Task>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the chat's record lacks its harness `{0}`")]
pub struct MissingHarness(String);

impl TryFrom<StoredSpec> for ChatSpec {
    type Error = MissingHarness;

    fn try_from(stored: StoredSpec) -> Result<Self, MissingHarness> {
        let harness = match (&stored.agent.harness, stored.harness) {
            (HarnessName::Shell, _) => Harness::Shell,
            (HarnessName::Builtin, _) => Harness::Builtin,
            (HarnessName::Acp(name), Some(spec)) => Harness::acp(name.clone(), spec),
            (HarnessName::Acp(name), None) => return Err(MissingHarness(name.clone())),
        };
        Ok(Self {
            agent: stored.agent,
            harness,
            checkout: stored.checkout,
            end_user: stored.end_user,
            memory: stored.memory,
            skills: stored.skills,
            task: stored.task,
            request_id: stored.request_id,
        })
    }
}

impl From<ChatSpec> for StoredSpec {
    fn from(spec: ChatSpec) -> Self {
        let harness = match spec.harness {
            Harness::Acp(harness) => Some(harness.spec),
            Harness::Shell | Harness::Builtin => None,
        };
        Self {
            agent: spec.agent,
            harness,
            checkout: spec.checkout,
            end_user: spec.end_user,
            memory: spec.memory,
            skills: spec.skills,
            task: spec.task,
            request_id: spec.request_id,
        }
    }
}
