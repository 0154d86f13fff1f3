//! What an MCP server or a mail account answers to a call, and who is to read that.

use crate::tool::{Output, Role, ToolCaller};

/// Who will see what a connection returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// The owner, or the vault on their behalf.
    Owner,
    /// Anyone else. Mail that holds a sign-in secret is withheld from them.
    Agent,
}

impl Audience {
    pub fn of(caller: &ToolCaller) -> Self {
        if caller.role == Role::Owner && caller.end_user.is_none() {
            Self::Owner
        } else {
            Self::Agent
        }
    }
}

/// A call's output, before it is released to the caller.
pub struct Reply {
    pub output: Output,
    /// If the output holds a sign-in secret: a text by which the owner can identify the message.
    pub secret_message: Option<String>,
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        Self {
            output,
            secret_message: None,
        }
    }
}

/// Why a connection's server gave no reply. The text may repeat a credential, and must be redacted.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ConnectionError {
    /// The server did nothing. `challenge` is its `WWW-Authenticate` header, or empty.
    #[error("it refuses the key, password or sign-in")]
    Unauthorized { challenge: String },
    /// The server no longer knows the session, and did nothing.
    #[error("it keeps forgetting its session")]
    SessionExpired,
    /// The request was not carried out.
    #[error("{0}")]
    Failed(String),
    /// The request may have been carried out.
    #[error("{0}")]
    Unknown(String),
}

impl ConnectionError {
    pub fn failed(reason: impl ToString) -> Self {
        Self::Failed(reason.to_string())
    }

    /// A refusal of the credentials that comes with no challenge.
    pub fn unauthorized() -> Self {
        Self::Unauthorized {
            challenge: String::new(),
        }
    }
}
