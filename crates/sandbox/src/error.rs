//! The ways in which a request about a sandbox can fail.

use std::io;

use dormouse_link::message::Failure;

/// How many connections to a sandbox's ports may be open before [`Error::Crowded`] is returned.
/// Each may have a window of the link buffered on the host.
pub const MAX_VISITS: usize = 128;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("sandbox `{0}` was not found")]
    NotFound(String),
    #[error("a sandbox named `{0}` exists already")]
    NameTaken(String),
    /// E2B's clients know by the message's first words that the sandbox is not running.
    #[error(
        "a running sandbox `{0}` was not found: it is paused; \
         resume it with `connect`, or `dormouse wake {0}`"
    )]
    Paused(String),
    /// A snapshot or a hold does not exist.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the host is short of RAM, and every awake sandbox has work or a hold; \
         try again when one has finished"
    )]
    NoRoom,
    #[error("{0}")]
    Quota(String),
    #[error("the sandbox stays awake, since its RAM could not be saved: {0}")]
    StaysAwake(Box<Error>),
    #[error(
        "the sandbox has work in progress, which sleeping would cut short; \
         wait for it, or use `--force`"
    )]
    Busy,
    #[error(
        "the sandbox has {} connections to its ports open, which is the limit",
        MAX_VISITS
    )]
    Crowded,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error(
        "the host's disk is full; the sandbox is paused with nothing lost, \
         and goes on once there is room"
    )]
    Stalled,
    #[error("the host's disk is full, or down to its reserve; free some space and try again")]
    DiskFull,
    #[error("the sandbox did not boot: {0}")]
    Boot(String),
    /// The VM ended, or stopped making sense, in the middle of a request.
    #[error("{0}")]
    Lost(String),
    /// The guest could not do what it was asked.
    #[error(transparent)]
    Guest(Failure),
    /// One of the host's own files or programs has failed.
    #[error("{0}")]
    Host(String),
}

impl Error {
    /// Wraps a failure of the host's own files or programs, and recognises a full disk.
    pub(crate) fn host(error: impl Into<anyhow::Error>) -> Self {
        let text = format!("{:#}", error.into());
        if text.contains("No space left on device") {
            Self::DiskFull
        } else {
            Self::Host(text)
        }
    }
}

impl From<dormouse_store::Error> for Error {
    fn from(error: dormouse_store::Error) -> Self {
        match error {
            dormouse_store::Error::DiskFull => Self::DiskFull,
            error => Self::host(error),
        }
    }
}

impl From<dormouse_base::InvalidName> for Error {
    fn from(error: dormouse_base::InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<dormouse_secrets::Error> for Error {
    fn from(error: dormouse_secrets::Error) -> Self {
        match error {
            dormouse_secrets::Error::Store(error) => error.into(),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<dormouse_vmm::Error> for Error {
    fn from(error: dormouse_vmm::Error) -> Self {
        Self::host(error)
    }
}

/// Runs file operations off the async threads, and reports their failure as the host's.
pub async fn host_io<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    dormouse_base::blocking(work).await.map_err(Error::host)
}
