//! Forges, their repositories, and what a chat has changed in one.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::display::display_as_serialized;

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// A request to connect an account at a forge.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewForge {
    /// The URL of the forge's front page. The default is GitHub's.
    pub url: Option<String>,
    pub token: String,
    /// The author's name in commits. The default is the account's.
    pub git_name: Option<String>,
    /// The author's email address in commits. The default is the account's.
    pub git_email: Option<String>,
}

/// A connected account at GitHub, Gitea or Forgejo.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Forge {
    /// The forge's host, with its port unless that is 443.
    pub name: String,
    pub kind: ForgeKind,
    pub url: String,
    /// The account's user name at the forge.
    pub login: String,
    pub git_name: String,
    pub git_email: String,
}

/// The software that a forge runs. `gitea` stands for both Gitea and Forgejo.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    GitHub,
    Gitea,
}

display_as_serialized!(ForgeKind);

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Repository {
    /// The repository's name, as `owner/name`.
    pub name: String,
    pub default_branch: String,
    pub private: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RepositoryDetail {
    #[serde(flatten)]
    pub repository: Repository,
    /// The names of up to 300 branches.
    pub branches: Vec<String>,
    /// The set-up script, or an empty string if there is none.
    pub setup: String,
}

/// A script that runs once, in a repository's first clone.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub script: String,
}

/// The repository to clone for a new chat.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCheckout {
    /// The name of a connected forge.
    pub forge: String,
    /// The repository, as `owner/name` or as its URL.
    pub name: String,
    /// The branch to start from. The default is the repository's default branch.
    pub branch: Option<String>,
}

/// A chat's clone of a repository.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Checkout {
    pub forge: String,
    pub name: String,
    /// The branch that the chat started from.
    pub base: String,
    /// The chat's own branch.
    pub branch: String,
    /// The clone's folder in the sandbox.
    pub folder: String,
    pub pull: Option<Pull>,
    /// Whether failed checks and comments on the pull request are sent to the chat.
    pub watch: bool,
}

/// A request to open a pull request.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPull {
    /// The pull request's title. It is also the commit's message, if anything is uncommitted.
    pub title: String,
    #[serde(default)]
    pub body: String,
}

/// A pull request.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
}

/// The state of a pull request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PullState {
    Open,
    Closed,
    Merged,
}

/// What a chat has changed in its repository.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub branch: String,
    /// Whether the branch at the forge lacks some of the changes.
    pub unpushed: bool,
    pub files: Vec<FileDiff>,
    /// Whether more files have changed than are listed.
    pub more: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileDiff {
    pub path: String,
    pub kind: ChangeKind,
    /// The number of lines added.
    pub added: u64,
    /// The number of lines removed.
    pub removed: u64,
    /// The hunks of a unified diff. A binary file has none.
    pub patch: String,
    /// Whether `patch` was truncated.
    pub cut: bool,
}

/// How a file has changed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Deleted,
    Renamed,
    #[default]
    Modified,
}

display_as_serialized!(ChangeKind);
