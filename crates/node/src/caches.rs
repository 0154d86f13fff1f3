//! Keeps each user's caches within the part of their disk quota that they have not used.
//!
//! Invariant: a cache does not count as used, so it is never the reason for a refusal. It is
//! removed instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{UserId, error_chain};
use tokio::task::spawn_blocking;

use crate::{Node, Result};

const MIN_PAUSE: Duration = Duration::from_secs(1);
/// The pause after a pass is at least this many times as long as the pass, which bounds the share
/// of a CPU that trimming takes.
const PAUSE_PER_COST: u32 = 20;

/// Trims the caches of every user who has a disk quota, for as long as the server runs.
pub async fn keep_within_quotas(node: Arc<Node>) {
    loop {
        let started = Instant::now();
        for user in node.sandboxes.owners_with_disk_quota() {
            if let Err(error) = trim(&node, &user).await {
                let error = error_chain(&error);
                tracing::warn!(%user, %error, "cannot trim a user's caches");
            }
        }
        tokio::time::sleep(MIN_PAUSE.max(started.elapsed() * PAUSE_PER_COST)).await;
    }
}

/// Gives each cache the room that the ones before it have left. Uploads come first, since a build
/// fails without its uploads.
async fn trim(node: &Arc<Node>, owner: &UserId) -> Result<()> {
    let Some(room) = node.sandboxes.disk_room(owner).await? else {
        return Ok(());
    };

    let trim_uploads = {
        let builds = node.builds.clone();
        let owner = owner.clone();
        move || builds.trim_uploads(&owner, room)
    };
    let room = spawn_blocking(trim_uploads).await.unwrap_or(room);
    let room = node.sandboxes.trim_seeds(owner, room).await?;

    let node = node.clone();
    let owner = owner.clone();
    let trim_spares_and_layers = move || {
        let room = node.sandboxes.trim_spares(&owner, room);
        node.builds.trim_layers(&owner, room);
    };
    // If this panics, the next pass tries again.
    let _ = spawn_blocking(trim_spares_and_layers).await;
    Ok(())
}
