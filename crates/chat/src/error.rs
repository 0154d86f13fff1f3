//! What can go wrong with a chat's records.

use dormouse_base::{ApprovalId, ChatId};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no agent named `{0}`; `dormouse agent ls` lists them")]
    NoAgent(String),
    #[error("there is no chat `{0}`")]
    NoChat(ChatId),
    #[error("this chat has no file `{0}`")]
    NoFile(String),
    #[error("there is no approval `{0}`")]
    NoApproval(ApprovalId),
    /// A schedule, a webhook or a task agent does not exist.
    #[error("{0}")]
    Missing(String),
    #[error("`{given}` is not an option of this approval; it offers {offered}")]
    NoSuchOption { given: String, offered: String },
    #[error("this approval has already {0}")]
    AlreadyResolved(&'static str),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0} messages are waiting in this chat, which is the limit")]
    QueueFull(i64),
    #[error(
        "the signature is missing, wrong or too old; \
         sign as Standard Webhooks do, or with `X-Hub-Signature-256`"
    )]
    Unsigned,
    #[error("cannot use the chat's files")]
    Files(#[from] std::io::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}
