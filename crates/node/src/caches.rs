//! Keeps each user's caches within the part of their disk quota that they have not used.
//!
//! Invariant: no cache counts as used, so none is ever the reason for a refusal. It is removed instead.

use std::time::{Duration, Instant};

use crate::App;
use crate::error::Result;

const EVERY: Duration = Duration::from_secs(1);
/// The pause after a pass is at least this many times as long as the pass, which bounds its share of a CPU.
const PAUSE_PER_COST: u32 = 20;

/// Each cache gets the room that the ones before it have left. Uploads are first, since a build fails without its own.
async fn trim(app: &App, owner: &str) -> Result<()> {
    let Some(room) = app.sandboxes.disk_room(owner).await? else {
        return Ok(());
    };

    let (builds, user) = (app.builds.clone(), owner.to_owned());
    let room = tokio::task::spawn_blocking(move || builds.trim_uploads(&user, room))
        .await
        .unwrap_or(room);
    let room = app.sandboxes.trim_seeds(owner, room).await?;

    let (app, user) = (app.clone(), owner.to_owned());
    let trim_the_rest = move || {
        let room = app.sandboxes.trim_spares(&user, room);
        app.builds.trim_layers(&user, room);
    };
    let _ = tokio::task::spawn_blocking(trim_the_rest).await; // The next pass tries again.
    Ok(())
}

/// Runs for as long as the server does.
pub async fn keep_within_quotas(app: App) {
    loop {
        let started = Instant::now();
        for owner in app.sandboxes.owners_with_disk_quota() {
            if let Err(error) = trim(&app, &owner).await {
                tracing::warn!(%owner, error = %error.message, "cannot trim a user's caches");
            }
        }
        tokio::time::sleep(EVERY.max(started.elapsed() * PAUSE_PER_COST)).await;
    }
}
