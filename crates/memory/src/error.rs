//! The ways in which an operation on a memory fails.

use std::fmt::Display;

use dormouse_base::clip;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    OverQuota(String),
    #[error("{0}")]
    DiskFull(String),
    /// The object store, STS or the model has failed.
    #[error("{0}")]
    Upstream(String),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the memory's index failed: {0}")]
    Index(#[from] sqlx::Error),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

impl Error {
    /// A failure of the object store.
    pub(crate) fn storage(cause: impl Display) -> Self {
        let cause = clip(&cause.to_string(), 400);
        Self::Upstream(format!("the storage failed: {cause}"))
    }

    /// The name of the case, for a log line. The message itself may name a user's file.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "invalid",
            Self::Missing(_) => "missing",
            Self::Conflict(_) => "conflict",
            Self::TooLarge(_) => "too_large",
            Self::OverQuota(_) => "over_quota",
            Self::DiskFull(_) => "disk_full",
            Self::Upstream(_) => "upstream",
            Self::Store(_) | Self::Io(_) | Self::Index(_) | Self::Other(_) => "internal",
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::storage(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Other(error.into())
    }
}
