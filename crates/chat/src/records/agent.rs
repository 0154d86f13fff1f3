//! An agent: a named recipe from which chats are made.

use dormouse_api::tools::ToolRules;
use dormouse_gateway::{Policy, Ports, Rule};
use dormouse_model::Api;
use dormouse_store::NamedRecord;
use dormouse_store::specs::Sizes;
use serde::{Deserialize, Serialize};

pub use dormouse_api::chat::Approve;

use super::harness::HarnessName;

/// The name of the built-in agent that every user has. It runs each message as a command.
pub const SHELL_AGENT: &str = "shell";

pub type Agent = NamedRecord<AgentSpec>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AgentSpec {
    pub harness: HarnessName,
    pub model: Option<String>,
    pub approve: Approve,
    pub template: String,
    pub sizes: Sizes,
    /// What the sandbox may reach, besides the hosts of its harness and of its secrets.
    pub allow: Vec<Rule>,
    #[serde(default)]
    pub deny: Vec<Rule>,
    /// The ports for rules that name none. An empty list means 443.
    #[serde(default)]
    pub ports: Vec<Ports>,
    /// Hosts whose TLS is inspected only if a secret or a rule needs it.
    #[serde(default)]
    pub exempt: Vec<Rule>,
    /// The names of the secrets whose placeholders the sandbox gets.
    pub secrets: Vec<String>,
    /// Whether the agent's chats have `/memory`, and are recorded there.
    #[serde(default)]
    pub memory: bool,
    /// Whether its sandboxes also get credentials for the memory's mirror.
    #[serde(default)]
    pub memory_credentials: bool,
    #[serde(default)]
    pub instructions: Option<String>,
    #[serde(default)]
    pub tools: ToolRules,
    /// Settings that only the `builtin` harness has.
    #[serde(default)]
    pub builtin: LoopSpec,
}

impl AgentSpec {
    /// The network policy that a new sandbox of this agent starts with.
    pub fn policy(&self) -> Policy {
        let mut ports = self.ports.clone();
        if ports.is_empty() {
            ports.push(Ports::only(443));
        }
        Policy {
            allow: self.allow.clone(),
            deny: self.deny.clone(),
            ports,
            exempt: self.exempt.clone(),
            allow_secret_hosts: true,
            inspect: true,
            ..Policy::default()
        }
    }
}

/// The model and the limits of the `builtin` harness. `None` means the default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LoopSpec {
    pub api: Option<Api>,
    /// The API's address, up to and including `/v1`.
    pub url: Option<String>,
    /// The name or id of a sandbox that serves the model, in place of `url`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// The name of the secret that holds the API key.
    pub secret: Option<String>,
    pub context_tokens: Option<u64>,
    /// The most tokens that one turn may use, apart from those read from the cache.
    pub budget_tokens: Option<u64>,
    /// The most requests to the model in one turn.
    pub max_steps: Option<u32>,
}
