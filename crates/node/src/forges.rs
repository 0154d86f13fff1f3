//! A user's accounts at forges, and the repositories that those can see.

use dormouse_agent::repository::setup_script;
use dormouse_base::UserId;
use dormouse_forge::{Forge, Identity, Repository};
use secrecy::SecretString;

use crate::{Node, Result};

/// A repository, with what a user needs in order to start a chat in it.
pub struct RepositoryDetail {
    pub repository: Repository,
    pub branches: Vec<String>,
    /// The script that runs once in a new clone.
    pub setup_script: String,
}

/// Tries a token and stores it, in place of any earlier one for that host. Running chats use it at
/// once.
pub async fn connect(
    node: &Node,
    owner: &UserId,
    url: &str,
    token: SecretString,
    identity: Identity,
) -> Result<Forge> {
    let forge = node.forges.connect(owner, url, token, identity).await?;
    node.sandboxes.secrets_changed(owner);
    tracing::info!(user = %owner, forge = %forge.name, "forge connected");
    Ok(forge)
}

/// Removes an account. Running chats lose its token at once.
pub async fn disconnect(node: &Node, owner: &UserId, forge: &str) -> Result<()> {
    node.forges.disconnect(owner, forge).await?;
    node.sandboxes.secrets_changed(owner);
    tracing::info!(user = %owner, forge, "forge disconnected");
    Ok(())
}

/// Asks a forge for the repositories that the user's token can see.
pub async fn repositories(node: &Node, owner: &UserId, forge: &str) -> Result<Vec<Repository>> {
    let client = node.forges.client(owner, forge).await?;
    let repositories = client.repositories().await?;
    Ok(repositories)
}

/// Asks a forge for one repository. `full_name` has the form `owner/name`.
pub async fn repository(
    node: &Node,
    owner: &UserId,
    forge: &str,
    full_name: &str,
) -> Result<Repository> {
    let client = node.forges.client(owner, forge).await?;
    let repository = client.repository(full_name).await?;
    Ok(repository)
}

/// Asks a forge for one repository and its branches. `full_name` has the form `owner/name`.
pub async fn repository_detail(
    node: &Node,
    owner: &UserId,
    forge: &str,
    full_name: &str,
) -> Result<RepositoryDetail> {
    let client = node.forges.client(owner, forge).await?;
    let repository = client.repository(full_name).await?;

    // The script is stored under the forge's spelling of the name, which may not be the caller's.
    let branches = client.branches(&repository.full_name).await?;
    let setup_script = setup_script(&node.agent, owner, forge, &repository.full_name).await?;

    Ok(RepositoryDetail {
        repository,
        branches,
        setup_script,
    })
}
