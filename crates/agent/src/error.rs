//! What can go wrong while an agent is set up or run.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    TooLarge(String),
    /// Git failed in the sandbox. The text is git's own.
    #[error("{0}")]
    Git(String),
    #[error(transparent)]
    Name(#[from] dormouse_base::InvalidName),
    #[error(transparent)]
    Browser(#[from] dormouse_browser::Error),
    #[error(transparent)]
    Chat(dormouse_chat::Error),
    #[error(transparent)]
    Forge(#[from] dormouse_forge::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Memory(#[from] dormouse_memory::Error),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Secrets(dormouse_secrets::Error),
    /// The database failed. A turn that meets this is tried again, and does not end.
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Error {
    /// The error and its causes, on one line.
    pub fn chain(&self) -> String {
        dormouse_base::error_chain(self)
    }
}

impl From<dormouse_chat::Error> for Error {
    fn from(error: dormouse_chat::Error) -> Self {
        match error {
            dormouse_chat::Error::Store(error) => Self::Store(error),
            other => Self::Chat(other),
        }
    }
}

impl From<dormouse_secrets::Error> for Error {
    fn from(error: dormouse_secrets::Error) -> Self {
        match error {
            dormouse_secrets::Error::Store(error) => Self::Store(error),
            other => Self::Secrets(other),
        }
    }
}
