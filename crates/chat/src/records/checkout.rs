//! The repository that a chat works in.

use dormouse_forge::Kind;
use dormouse_gateway::Fence;
use serde::{Deserialize, Serialize};

/// A clone of a repository in a chat's sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkout {
    /// The name of the forge, which is its host.
    pub forge: String,
    /// Limits the forge's token to this repository.
    pub fence: Fence,
    /// The branch that the chat started from.
    pub base: String,
    /// The branch that the chat was given.
    pub branch: String,
    /// The path of the clone in the sandbox.
    pub folder: String,
    /// The commit that `base` was at when the sandbox was made, as the forge told the host.
    #[serde(default)]
    pub start: Option<String>,
    pub kind: Kind,
    /// The URL to clone.
    pub url: String,
    /// The URL of the repository in the forge's API.
    pub api_url: String,
    /// What the sandbox holds in place of the forge's token.
    pub placeholder: String,
}

impl Checkout {
    /// The repository's name, as `owner/name`.
    pub fn name(&self) -> &str {
        &self.fence.repository
    }
}
