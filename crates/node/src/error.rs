//! The error of a node's operations. The HTTP layer gives each variant its status.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller asked for something that is not allowed or makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// Something that the caller named does not exist.
    #[error("{0}")]
    Missing(String),
    /// The operation cannot be done in the present state.
    #[error("{0}")]
    Conflict(String),
    /// Something that the operation needs does not answer, so nothing was done.
    #[error("{0}")]
    Unavailable(String),
    /// The operation took effect, but a part of it failed.
    #[error("{0}")]
    Incomplete(String),
    /// The host failed, through no fault of the caller.
    #[error(transparent)]
    Other(#[from] anyhow::Error),

    #[error(transparent)]
    Agent(#[from] dormouse_agent::Error),
    #[error(transparent)]
    Browser(#[from] dormouse_browser::Error),
    #[error(transparent)]
    Chat(#[from] dormouse_chat::Error),
    #[error(transparent)]
    Forge(#[from] dormouse_forge::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Memory(#[from] dormouse_memory::Error),
    #[error(transparent)]
    Name(#[from] dormouse_base::InvalidName),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Secrets(#[from] dormouse_secrets::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
    #[error(transparent)]
    Tools(#[from] dormouse_tools::Error),
}

impl Error {
    pub fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string())
    }
}
