//! The ways in which syncing a sandbox's clone of its memory can fail.

use dormouse_link::message::Status;

/// Why a clone could not be synced, or its work rescued. The text follows a colon in a notice for
/// the sandbox's owner or its agent.
#[derive(Debug, Clone, thiserror::Error)]
pub enum MemorySyncError {
    /// The sandbox did not wake, or did not carry a request out.
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    /// The sandbox is paused, and must not be woken for a sync.
    #[error("it is paused")]
    Paused,
    /// What git printed as it failed, on one line. It may quote the names of notes.
    #[error("{0}")]
    Git(String),
    /// Git failed without printing anything.
    #[error("git ended with {0}")]
    GitStatus(Status),
    #[error("git took over {seconds} s")]
    GitTimeout { seconds: u64 },
    /// The clone has work that no save takes.
    #[error("it was on another branch or in a stash")]
    WorkSetAside,
    /// Copying the clone's files to the host failed. The text is the error with its causes.
    #[error("{0}")]
    CopyOut(String),
    #[error("copying it out took over {seconds} s")]
    CopyOutTimeout { seconds: u64 },
    #[error("emptying /memory ended with {status}: {output}")]
    Emptying { status: Status, output: String },
}
