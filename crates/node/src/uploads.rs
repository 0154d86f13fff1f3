//! Stores the files that users upload for builds of templates, within their disk quotas.

use std::io;

use dormouse_base::UserId;

use crate::{Error, Node, Result};

const MAX_HASH_LENGTH: usize = 128;

/// Checks that the user has a build of `template` to upload for, and that `hash` can name a file.
pub async fn check_target(node: &Node, owner: &UserId, template: &str, hash: &str) -> Result<()> {
    let builds = node.builds.list(owner).await?;
    if !builds.iter().any(|build| build.spec.template == template) {
        return Err(dormouse_templates::Error::NoTemplate(template.into()).into());
    }
    if hash.len() > MAX_HASH_LENGTH || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::invalid(format!(
            "a hash is up to {MAX_HASH_LENGTH} letters and digits"
        )));
    }
    Ok(())
}

/// Whether the user has already uploaded the files with this hash.
pub async fn is_present(node: &Node, owner: &UserId, hash: String) -> Result<bool> {
    let builds = node.builds.clone();
    let owner = owner.clone();
    let check = move || anyhow::Ok(builds.has_upload(&owner, &hash));
    Ok(dormouse_base::blocking(check).await?)
}

/// Stores a tar of files under `hash`.
///
/// An upload holds a thread, so each user has one at a time. `open_tar` is called only when this
/// upload can begin, so that a read timeout does not run while it waits for another.
pub async fn store<R: io::Read + Send + 'static>(
    node: &Node,
    owner: UserId,
    hash: String,
    open_tar: impl FnOnce() -> R,
) -> Result<()> {
    node.sandboxes.check_room(&owner, 0).await?;
    let _guard = node.create_locks.lock(owner.to_string()).await;
    let room = node.sandboxes.disk_room(&owner).await?;

    let builds = node.builds.clone();
    let tar = open_tar();
    let keep = move || anyhow::Ok(builds.keep_upload(&owner, &hash, tar, room));
    let kept = dormouse_base::blocking(keep).await?;
    Ok(kept?)
}
