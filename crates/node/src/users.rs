//! Lists and adds users, and replaces their keys. The caller has checked that the operator asks.

use dormouse_api::host::Revoked;
use dormouse_base::UserId;
use dormouse_chat::{Schedule, Webhook};
use dormouse_store::User;

use crate::{Error, Node, Result};

/// A user with a new key. Only a hash of the key is stored, so it cannot be shown again.
pub struct IssuedKey {
    pub user: User,
    pub key: String,
    /// What ended with the user's old key, if they had one.
    pub revoked: Option<Revoked>,
}

/// Lists all of the server's users.
pub async fn list(node: &Node) -> Result<Vec<User>> {
    Ok(node.store.users().await?)
}

/// Finds a user by name.
pub async fn find(node: &Node, name: &str) -> Result<User> {
    let users = list(node).await?;
    users
        .into_iter()
        .find(|user| user.name == name)
        .ok_or_else(|| Error::Missing(format!("there is no user named `{name}`")))
}

/// Adds a user, who has the configuration's quota.
pub async fn add(node: &Node, name: &str) -> Result<IssuedKey> {
    dormouse_base::check_name(name)?;
    let (user, key) = match node.credentials.add_user(name).await {
        Ok(added) => added,
        Err(dormouse_store::Error::Taken) => {
            let message = format!("a user named `{name}` exists already");
            return Err(Error::Conflict(message));
        }
        Err(error) => return Err(error.into()),
    };
    node.sandboxes.set_quota(&user.id, node.usual_quota);

    tracing::info!(user = %user.id, "user added");
    Ok(IssuedKey {
        user,
        key,
        revoked: None,
    })
}

/// Gives a user a new key, and revokes the old one with all that descends from it.
pub async fn replace_key(node: &Node, name: &str) -> Result<IssuedKey> {
    let user = find(node, name).await?;
    if user.operator {
        return Err(Error::invalid(
            "to replace the operator's key, delete operator.key in the home and restart the server",
        ));
    }

    let revoked = count_descendants(node, &user.id).await?;
    let key = node.credentials.replace_key(&user.id).await?;

    tracing::info!(user = %user.id, ?revoked, "key replaced");
    Ok(IssuedKey {
        user,
        key,
        revoked: Some(revoked),
    })
}

/// Counts what would end with a user's key. All of a user's devices, webhooks and schedules
/// descend from their one key.
async fn count_descendants(node: &Node, user: &UserId) -> Result<Revoked> {
    let devices = node.store.devices(user).await?;
    let webhooks = node.store.triggers::<Webhook>(user).await?;
    let schedules = node.store.triggers::<Schedule>(user).await?;
    Ok(Revoked {
        devices: devices.len(),
        webhooks: webhooks.len(),
        schedules: schedules.iter().filter(|schedule| !schedule.paused).count(),
    })
}
