//! Memories: a git repository of Markdown for each user, with its index, its timeline and its mirror.
//!
//! A repository is hostile input. Nothing of one is ever checked out on the host, and git runs with no hooks and no
//! configuration but ours. This crate knows nothing of HTTP routes, sandboxes or chats.

mod allowance;
mod browse;
mod check;
mod credentials;
mod eraser;
mod forget;
mod git;
mod held;
mod history;
mod import;
mod index;
mod journal;
mod links;
mod matcher;
mod memories;
mod mirror;
mod note;
mod observations;
mod recall;
mod repository;
mod rewrite;
mod search;
mod stem;
mod storage;
mod survey;
mod text;
mod timeline;
mod transfer;
mod unsaved;

pub use allowance::{Allowance, Room};
pub use browse::{Entry, Page};
pub use check::{Problem, Report};
pub use credentials::Credentials;
pub use eraser::{Eraser, MARK};
pub use forget::Forget;
pub use held::Held;
pub use history::{Commit, FileChange};
pub use import::Imported;
pub use journal::Turn;
pub use memories::{Memories, Memory, Settings, Status, Whose};
pub use observations::OUTPUT_OMITTED;
pub use repository::{Author, MAX_FILE};
pub use search::Hit;
pub use storage::{Bucket, Storage};
pub use survey::{Found, Pass, Survey};
pub use timeline::Summariser;
pub use transfer::Service;
pub use unsaved::{Unsaved, UnsavedFile};

/// What an agent, and whoever opens the repository, is told of its layout.
const CONVENTIONS: &str = include_str!("../../../recipes/memory/conventions.md");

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
    /// The object store's, or the model's.
    #[error("{0}")]
    Outside(String),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the memory's index failed: {0}")]
    Index(#[from] sqlx::Error),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Outside(format!(
            "the storage failed: {}",
            text::clip(&error.to_string(), 400)
        ))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Other(error.into())
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(anyhow::Error::from)?
}
