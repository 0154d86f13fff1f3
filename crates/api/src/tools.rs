//! Tools, the connections that they come from, and skills.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::display::display_as_serialized;

/// Verdicts by pattern. A pattern is `NAMESPACE.ACTION`, `NAMESPACE` or `*`, after an optional
/// `main:`, `task:` or `user:`.
pub type ToolRules = BTreeMap<String, Verdict>;

/// Whether a tool may be called: at once, after asking the owner, or not at all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

// This type is also stored, so its serialized names must not change.
/// What a tool does to the world.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Read,
    Write,
    Send,
    Pay,
    Delete,
    /// The tool's server does not declare an effect, and the tool's name does not suggest one.
    Unknown,
}

/// A tool, with one agent's verdicts for it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AgentTool {
    /// The tool's name, as `NAMESPACE.ACTION`.
    pub path: String,
    pub description: String,
    pub effect: Effect,
    /// The verdict for the agent itself. Absent if the tool is not for that role.
    pub main: Option<Verdict>,
    /// The verdict for the agent's task agents. Absent if the tool is not for that role.
    pub task: Option<Verdict>,
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// A request to connect a source of tools. Give one of `offer`, `url`, `command` and `mail`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewConnection {
    /// The name of a service from `GET /api/v1/offers`.
    pub offer: Option<String>,
    /// The URL of a remote MCP server.
    pub url: Option<String>,
    /// The command that starts a local MCP server, in a sandbox of its own.
    pub command: Vec<String>,
    pub mail: Option<NewMailAccount>,
    /// A remote server's key, or a mail account's app password. Without one, the owner logs in by
    /// OAuth if that is needed.
    pub key: Option<String>,
    /// The header that carries the key unchanged, in place of `Authorization: Bearer`.
    pub header: Option<String>,
    pub oauth: OAuthClient,
    /// The template of a local server's sandbox.
    pub template: Option<String>,
    /// Rules for what a local server's sandbox may reach.
    pub allow: Vec<String>,
    /// The names of the secrets that a local server's sandbox gets.
    pub secrets: Vec<String>,
    /// The environment variables of a local server.
    pub env: BTreeMap<String, String>,
    /// How long each call may take. The default is 300.
    pub timeout_seconds: Option<u64>,
}

/// The OAuth settings for a remote MCP server. What is left out is discovered from that server.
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
    /// The user name to log in with, if it is not the address.
    pub user: Option<String>,
    /// The IMAP server, as `HOST[:PORT]`. The default is known for Gmail, iCloud, Fastmail, Outlook
    /// and Yahoo. Ports 993 and 465 use TLS from the start, and any other port must offer STARTTLS.
    pub imap: Option<String>,
    /// The SMTP server, as `HOST[:PORT]`. The defaults and the rules for TLS are those of `imap`.
    pub smtp: Option<String>,
}

/// A connected MCP server or mail account.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Connection {
    /// The connection's name, which is also the namespace of its tools.
    pub name: String,
    pub kind: ConnectionKind,
    /// The remote server's URL, the local server's command, or the mail account's address.
    pub target: String,
    /// The sandbox that a local server runs in.
    pub sandbox: Option<String>,
    /// The number of tools that the connection has.
    pub tools: usize,
    /// Why the last attempt to connect failed, if it did.
    pub problem: Option<String>,
    /// The URL at which the owner must log in. It is given only in the answer to a request to
    /// connect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_in: Option<String>,
}

/// What a connection leads to: a remote MCP server, a local one in a sandbox, or a mail account.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConnectionKind {
    Remote,
    Local,
    Mail,
}

display_as_serialized!(ConnectionKind);

/// A service that can be connected by name.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Offer {
    pub name: String,
    pub title: String,
    pub needs: Requirement,
    pub hint: String,
    /// Where the owner can get what is needed.
    pub help_url: Option<String>,
}

/// What the owner must give to connect a service. `client` is an OAuth client's id and secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Requirement {
    Nothing,
    Key,
    #[serde(rename = "client")]
    OAuthClient,
    #[serde(rename = "mail")]
    MailAccount,
}

/// An entry in the log of tool calls.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ToolCall {
    pub id: String,
    /// The tool's name, as `NAMESPACE.ACTION`.
    pub path: String,
    /// The call's arguments. Large ones are cut down to the start of their text, unless the owner
    /// was asked about the call.
    pub arguments: Value,
    /// `asking`, `running`, `done`, `failed`, `unknown`, `invalid`, `denied` or `rejected`.
    pub status: String,
    pub error: Option<String>,
    pub role: CallerRole,
    pub agent: Option<String>,
    pub chat: Option<String>,
    pub sandbox: Option<String>,
    pub end_user: Option<String>,
    pub approval: Option<String>,
    pub created_at: String,
    pub ended_at: Option<String>,
}

/// Who made a call: a chat's main agent, a task agent, a sandbox without a chat, or the owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CallerRole {
    Main,
    Task,
    Sandbox,
    Owner,
}

display_as_serialized!(CallerRole);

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
    /// GraphQL clients may send this field, but no extension is supported.
    pub extensions: Value,
}
