//! The decisions about a push that depend on stored records or on a person. The gateway has neither.

use async_trait::async_trait;

/// Where a sandbox's work started. What CI's definition is there needs no approval.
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

/// Answers for one sandbox. Each error is a single line that tells the guest why it was refused and what to do.
#[async_trait]
pub trait PushGuard: Send + Sync {
    async fn baseline(&self) -> Result<Baseline, String>;

    /// Succeeds if the branch belongs to the sandbox.
    async fn check_owns(&self, branch: &str) -> Result<(), String>;

    /// Gives the sandbox a branch that the forge does not have, unless another has reserved the name.
    async fn claim(&self, branch: &str) -> Result<(), String>;

    /// Succeeds if the sandbox's owner has approved exactly these changes. Otherwise the owner is asked.
    async fn review(&self, branch: &str, files: &[CiFile]) -> Result<(), String>;
}
