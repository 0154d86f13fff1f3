//! Removes what nothing uses. Invariant: but for old calls of tools all of it can be made again, so no user's sandbox or snapshot is ever taken.

use std::time::Duration;

use dormouse_api::host::Cleaned;
use dormouse_image::Cache;

use crate::App;
use crate::error::Result;

const EVERY: Duration = Duration::from_secs(3600);

pub async fn clean(app: &App, unused_for: Duration) -> Result<Cleaned> {
    let repository_snapshots = app.sandboxes.sweep_seeds(unused_for).await?;
    app.tools.sweep().await?;
    app.store.remove_expired_idempotency_records().await?;
    // A template's snapshot goes once its disk has.
    let disks = app.library.sweep().await?;
    let template_snapshots = app.sandboxes.sweep().await;
    let (cache, builds) = (Cache::new(&app.home.cache), app.builds.clone());
    let cache_entries =
        tokio::task::spawn_blocking(move || cache.sweep(unused_for) + builds.sweep(unused_for))
            .await
            .unwrap_or_default();
    Ok(Cleaned {
        template_snapshots,
        repository_snapshots,
        disks,
        cache_entries,
    })
}

/// Runs for as long as the server does.
pub async fn keep_clean(app: App) {
    loop {
        if let Err(error) = clean(&app, app.keep_unused).await {
            tracing::warn!("cannot clean up: {}", error.message);
        }
        tokio::time::sleep(EVERY).await;
    }
}
