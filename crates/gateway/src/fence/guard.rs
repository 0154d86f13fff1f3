//! The decisions about a push that depend on stored records or on a person.
//!
//! The gateway has neither, so it asks a [`PushGuard`].

use async_trait::async_trait;

/// Where a sandbox's work started. CI's definition as it was there needs no approval.
#[derive(Debug, Default)]
pub struct Baseline {
    /// The base branch. With none, the repository's default branch is used.
    pub branch: Option<String>,
    /// The commit that the base branch was at when the work started.
    pub commit: Option<String>,
}

/// A file of CI's definition that a push changes.
#[derive(Debug)]
pub struct CiFile {
    pub path: String,
    /// The file's new mode and object id, or `None` if the push deletes it.
    pub version: Option<String>,
    /// The old and the new content, if both are short text. A file that does not exist is empty.
    pub texts: Option<(String, String)>,
}

/// One line that tells the guest why its push or pull request is refused, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PushRefusal(pub String);

/// Decides about the pushes and pull requests of one sandbox.
#[async_trait]
pub trait PushGuard: Send + Sync {
    async fn baseline(&self) -> Result<Baseline, PushRefusal>;

    /// Succeeds if the branch belongs to the sandbox.
    async fn check_owns(&self, branch: &str) -> Result<(), PushRefusal>;

    /// Gives the sandbox a branch that the forge does not have, unless another sandbox has
    /// reserved the name.
    async fn claim(&self, branch: &str) -> Result<(), PushRefusal>;

    /// Succeeds if the sandbox's owner has approved exactly these changes. Otherwise the owner is
    /// asked.
    async fn review(&self, branch: &str, files: &[CiFile]) -> Result<(), PushRefusal>;
}
