//! Chats: the event log, the queue of turns, and the harnesses that run them.
//!
//! The log is the conversation. A message is stored before it is acknowledged, and a harness's output offset is stored
//! with the events made from it, so a server may die at any moment and the next one goes on with no gap and no repeat.
//! This crate knows no VMM and no HTTP.

mod abandon;
mod acp;
mod agents;
mod briefing;
mod builtin;
mod calls;
mod chats;
mod event;
mod files;
mod history;
mod latest;
mod log;
mod reach;
mod recall;
mod repository;
mod rewriting;
mod runner;
mod schedules;
mod shell;
mod spares;
mod tasks;
mod turn;
mod webhooks;

pub use agents::{Agent, AgentSpec, Approve, SHELL};
pub use builtin::{BUILTIN, LoopSpec};
pub use chats::{AGENT_LABEL, CHAT_LABEL, Chat, ChatSpec, Chats, MAX_MESSAGE, Start, Wiring};
pub use event::{Ending, Event};
pub use files::{File, MAX_FILE, image_type};
pub use latest::{Latest, LatestKind};
pub use log::{Entry, Log};
pub use recall::Recall;
pub use repository::{Change, Changes, Checkout, Wanted, Watch};
pub use schedules::Schedule;
pub use tasks::Task;
pub use webhooks::{Delivery, Webhook};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no agent named `{0}`; `dormouse agent ls` lists them")]
    NoAgent(String),
    #[error("there is no chat `{0}`")]
    NoChat(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    /// A schedule or a webhook.
    #[error("{0}")]
    Missing(String),
    #[error(
        "the signature is missing, wrong or too old; sign as Standard Webhooks do, or with `X-Hub-Signature-256`"
    )]
    Unsigned,
    /// Git's own words, from the sandbox.
    #[error("{0}")]
    Git(String),
    #[error(transparent)]
    Forge(#[from] dormouse_forge::Error),
    #[error("this chat has no file `{0}`")]
    NoFile(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("cannot use the chat's files")]
    Files(#[from] std::io::Error),
    #[error("{0} messages are waiting in this chat, which is the limit")]
    QueueFull(i64),
    #[error(transparent)]
    Approval(#[from] dormouse_approvals::Error),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Error {
    /// The error and its causes, on one line.
    fn chain(&self) -> String {
        let causes =
            std::iter::successors(Some(self as &dyn std::error::Error), |error| error.source());
        causes
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(": ")
    }
}

/// The end of `text`, within `limit` bytes.
fn tail(text: &str, limit: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(limit))..]
}

/// The start of `text`, within `limit` bytes and marked if there was more.
fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        text.to_owned()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(limit)])
    }
}
