//! Changes a user's secrets, and passes each change on to the sandboxes that use them.

use dormouse_api::sandbox::NewSecret;
use dormouse_base::UserId;
use dormouse_secrets::Secret;

use crate::{Node, Result};

/// Stores a new secret.
pub async fn create(node: &Node, owner: &UserId, new: NewSecret) -> Result<Secret> {
    let secret = node.secrets.create(owner, new).await?;
    apply_new_value(node, owner);
    Ok(secret)
}

/// Gives a secret a new value, which running sandboxes use from their next request.
pub async fn update(node: &Node, old: Secret, new: NewSecret) -> Result<Secret> {
    let secret = node.secrets.update(old, new).await?;
    apply_new_value(node, &secret.owner);
    Ok(secret)
}

/// Deletes a secret, and takes it away from running sandboxes.
pub async fn remove(node: &Node, owner: &UserId, id_or_name: &str) -> Result<()> {
    let secret = node.secrets.find(owner, id_or_name).await?;
    node.secrets.remove(&secret).await?;
    node.sandboxes.secrets_changed(owner);
    Ok(())
}

fn apply_new_value(node: &Node, owner: &UserId) {
    node.sandboxes.secrets_changed(owner);
    dormouse_agent::spares::renew(&node.agent, Some(owner));
}
