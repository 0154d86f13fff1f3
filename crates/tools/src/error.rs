//! Why a request to this crate was refused or failed. A call that fails is no such error: it ends
//! with a status of its own.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is malformed. The text says how to write it.
    #[error("{0}")]
    Invalid(String),
    /// The tool, call or connection does not exist.
    #[error("{0}")]
    Missing(String),
    /// A limit has been reached.
    #[error("{0}")]
    TooMany(String),
    /// Another server has failed or refused.
    #[error("{0}")]
    Outside(String),
    #[error(transparent)]
    Chat(#[from] dormouse_chat::Error),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Secrets(#[from] dormouse_secrets::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Error {
    pub(crate) fn invalid(reason: impl ToString) -> Self {
        Self::Invalid(reason.to_string())
    }
}
