//! Tools, the connections that they come from, and skills.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// By pattern: `NAMESPACE.ACTION`, `NAMESPACE` or `*`, after an optional `main:`, `task:` or `user:`.
pub type ToolRules = BTreeMap<String, Verdict>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

/// What a tool does to the world. A stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Read,
    Write,
    Send,
    Pay,
    Delete,
    /// Its server does not say, and its name does not tell.
    Unknown,
}

/// A tool as one agent has it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AgentTool {
    /// `NAMESPACE.ACTION`.
    pub path: String,
    pub description: String,
    pub effect: Effect,
    /// For the agent itself, and for its task agents. Absent where the tool is not for that role.
    pub main: Option<Verdict>,
    pub task: Option<Verdict>,
}

/// Give one of `offer`, `url`, `command` and `mail`. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewConnection {
    /// One of `GET /api/v1/offers`.
    pub offer: Option<String>,
    /// Of a remote MCP server.
    pub url: Option<String>,
    /// Starts a local MCP server, in a sandbox of its own.
    pub command: Vec<String>,
    pub mail: Option<NewMailAccount>,
    /// A remote server's key, or an app password. With none, the owner signs in by OAuth if that is needed.
    pub key: Option<String>,
    /// The header that takes the key as it is, in place of `Authorization: Bearer`.
    pub header: Option<String>,
    pub oauth: OAuthClient,
    /// These four are for a local server's sandbox.
    pub template: Option<String>,
    pub allow: Vec<String>,
    pub secrets: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// For each call. The default is 300.
    pub timeout_seconds: Option<u64>,
}

/// What is left out is found out from the server.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OAuthClient {
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scope: Option<String>,
    pub authorization_url: Option<String>,
    pub token_url: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewMailAccount {
    pub address: String,
    /// To sign in with, if it is not the address.
    pub user: Option<String>,
    /// `HOST[:PORT]`. They are known for Gmail, iCloud, Fastmail, Outlook and Yahoo. Ports 993 and 465 speak TLS from
    /// the start, and any other must offer STARTTLS.
    pub imap: Option<String>,
    pub smtp: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Connection {
    /// Also its namespace.
    pub name: String,
    /// `remote`, `local` or `mail`.
    pub kind: String,
    /// Its URL, command or address.
    pub target: String,
    /// A local server's.
    pub sandbox: Option<String>,
    pub tools: usize,
    /// Why it did not work when it was last connected.
    pub problem: Option<String>,
    /// Only in the answer to a request to connect: where the owner is to sign in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_in: Option<String>,
}

/// A service that can be connected by name.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Offer {
    pub name: String,
    pub title: String,
    /// What the owner must give: `key`, `client` (an OAuth client's id and secret), `mail`, or `nothing`.
    pub needs: String,
    pub hint: String,
    /// Where they get it.
    pub help_url: Option<String>,
}

/// An entry of the audit log.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ToolCall {
    pub id: String,
    pub path: String,
    /// Unless it was asked about, large ones are the start of their text.
    pub arguments: Value,
    /// `asking`, `running`, `done`, `failed`, `unknown`, `invalid`, `denied` or `rejected`.
    pub status: String,
    pub error: Option<String>,
    /// `main`, `task`, `sandbox` or `owner`.
    pub role: String,
    pub agent: Option<String>,
    pub chat: Option<String>,
    pub sandbox: Option<String>,
    pub end_user: Option<String>,
    pub approval: Option<String>,
    pub created_at: String,
    pub ended_at: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Skill {
    pub name: String,
    pub description: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct GraphqlRequest {
    pub query: String,
    pub operation_name: Option<String>,
    pub variables: Value,
    /// GraphQL clients may send it. No extension is supported.
    pub extensions: Value,
}
