//! A connection's stored record. Pure.

use std::time::Duration;

use dormouse_api::tools as api;
use dormouse_base::{ConnectionId, SandboxId};
use serde::{Deserialize, Serialize};

use crate::tool::{Effect, Tool};
use crate::{mail, oauth};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    /// Names the connection's sealed values, so that a new connection of the same name never meets
    /// an old one's.
    pub id: ConnectionId,
    /// How often the owner has signed in again, perhaps to another account.
    #[serde(default)]
    pub account_changes: u32,
    pub kind: Kind,
    /// How long each call may take.
    pub timeout_seconds: u64,
    /// The OAuth client, unless the connection has a key or a password.
    pub oauth: Option<oauth::Client>,
    /// The tools that an MCP server has last listed.
    pub tools: Vec<Tool>,
    /// Why the last attempt to connect failed, if it did.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An MCP server that is reached over HTTP.
    Remote {
        url: String,
        /// The header that carries the key, in place of `Authorization`.
        header: Option<String>,
    },
    /// An MCP server that runs in a sandbox of its own.
    Local {
        command: Vec<String>,
        sandbox: SandboxId,
    },
    Mail(mail::Account),
}

impl Spec {
    /// Differs for each server or account that has had the connection's name. Calls store it.
    pub fn identity(&self) -> String {
        format!("{}/{}", self.id, self.account_changes)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds)
    }

    pub fn is_mail(&self) -> bool {
        matches!(self.kind, Kind::Mail(_))
    }

    /// The server's URL or command, or the account's address. A query may hold a key, and is cut.
    fn target(&self) -> String {
        match &self.kind {
            Kind::Remote { url, .. } => url.split('?').next().unwrap_or_default().to_owned(),
            Kind::Local { command, .. } => command.join(" "),
            Kind::Mail(account) => account.address.clone(),
        }
    }

    /// The connection as the API shows it.
    pub fn describe(&self, name: &str) -> api::Connection {
        let (kind, sandbox) = match &self.kind {
            Kind::Remote { .. } => (api::ConnectionKind::Remote, None),
            Kind::Local { sandbox, .. } => (api::ConnectionKind::Local, Some(sandbox.to_string())),
            Kind::Mail(_) => (api::ConnectionKind::Mail, None),
        };
        api::Connection {
            name: name.to_owned(),
            kind,
            target: self.target(),
            sandbox,
            tools: self.offered_tools().len(),
            problem: self.problem.clone(),
            sign_in: None,
        }
    }

    /// The connection's tools, each marked as using the owner's account.
    pub fn offered_tools(&self) -> Vec<Tool> {
        let mut tools = if self.is_mail() {
            mail::tools()
        } else {
            self.tools.clone()
        };
        for tool in &mut tools {
            tool.uses_owner_accounts = true;
            tool.connection = Some(self.identity());
        }
        tools
    }

    /// Whether this tool of an MCP server seems to return mail. `name` is the connection's.
    pub fn relays_mail(&self, name: &str, action: &str) -> bool {
        if self.is_mail() {
            return false;
        }
        if mail::relayed::is_mail_server(name, &self.target()) {
            return true;
        }
        self.tools
            .iter()
            .any(|tool| tool.action == action && mail::relayed::is_mail_tool(tool))
    }

    /// Whether an MCP server has last listed this tool with an effect other than `effect`.
    pub fn lists_other_effect(&self, action: &str, effect: Effect) -> bool {
        self.tools
            .iter()
            .any(|tool| tool.action == action && tool.effect != effect)
    }

    /// What a key is to a mail server. An account with an OAuth client has no password.
    pub fn mail_secret(&self, key: String) -> mail::Secret {
        match self.oauth {
            Some(_) => mail::Secret::Token(key),
            None => mail::Secret::Password(key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server_listing(tools: Vec<Tool>) -> Spec {
        Spec {
            id: "id".into(),
            account_changes: 0,
            kind: Kind::Remote {
                url: "https://mcp.test/mcp".to_owned(),
                header: None,
            },
            timeout_seconds: 60,
            oauth: None,
            tools,
            problem: None,
        }
    }

    #[test]
    fn a_tool_that_no_longer_only_reads_has_another_effect() {
        let spec = server_listing(vec![Tool::new("sync", Effect::Unknown, "")]);
        assert!(spec.lists_other_effect("sync", Effect::Read));
    }

    #[test]
    fn only_the_named_tools_effect_counts() {
        let spec = server_listing(vec![
            Tool::new("sync", Effect::Read, ""),
            Tool::new("send", Effect::Send, ""),
        ]);
        assert!(!spec.lists_other_effect("sync", Effect::Read));
    }
}
