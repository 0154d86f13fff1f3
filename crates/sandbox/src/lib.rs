//! The life cycle of sandboxes, and the processes and files inside them.
//!
//! One task owns each sandbox and everyone else asks it. Whoever needs the guest takes a [`Lease`], which boots it if
//! need be and keeps it awake. This crate knows nothing of HTTP or chats.

mod egress;
mod guest;
mod owner;
mod plan;
mod platform;
mod registry;
mod sandbox;
mod spec;
mod vm;

use async_trait::async_trait;
use dormouse_link::message::Failure;

pub use dormouse_gateway::{HostPattern, Policy};
pub use guest::{Attachment, Download, Guest};
pub use platform::{Candidate, Platform};
pub use registry::{Sandboxes, Settings};
pub use sandbox::{Lease, Sandbox, State, Status};
pub use spec::{ExtraDisk, SecretSpec, Sizes, Spec, check_name, check_variable};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("sandbox `{0}` was not found")]
    NotFound(String),
    #[error("a sandbox named `{0}` exists already")]
    NameTaken(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the sandbox has work in progress, which sleeping would cut short; wait for it, or use `--force`")]
    Busy,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the host's disk is full; the sandbox is paused with nothing lost, and goes on once there is room")]
    Stalled,
    #[error("the host's disk is full; free some space and try again")]
    DiskFull,
    #[error("the sandbox did not boot: {0}")]
    Boot(String),
    /// The VM ended, or stopped making sense, in the middle of something.
    #[error("{0}")]
    Lost(String),
    /// The guest could not do what it was asked.
    #[error(transparent)]
    Guest(Failure),
    #[error("{0}")]
    Host(String),
}

impl Error {
    /// A failure of the host's own files or programs.
    fn host(error: impl Into<anyhow::Error>) -> Self {
        let text = format!("{:#}", error.into());
        if text.contains("No space left on device") { Self::DiskFull } else { Self::Host(text) }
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

/// Hears what happens to sandboxes. A sandbox's task waits for it, so changes arrive in order and before their effects.
#[async_trait]
pub trait Observer: Send + Sync {
    async fn changed(&self, spec: &Spec, status: &Status);

    /// Something that the sandbox's owner should know.
    async fn notice(&self, spec: &Spec, text: String);
}
