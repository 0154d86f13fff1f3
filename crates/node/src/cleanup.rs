//! Removes what nothing uses.
//!
//! Invariant: apart from the records of old tool calls and requests, all that is removed can be
//! made again. No user's sandbox or snapshot is ever taken.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dormouse_api::host::Cleaned;
use dormouse_base::{blocking, error_chain};
use dormouse_image::Cache;

use crate::{Node, Result};

const INTERVAL: Duration = Duration::from_secs(3600);

/// Removes what nothing refers to, and the cached things that nobody has used for `unused_for`.
pub async fn clean(node: &Node, unused_for: Duration) -> Result<Cleaned> {
    let repository_snapshots = node.sandboxes.sweep_seeds(unused_for).await?;
    node.tools.sweep().await?;
    node.store.remove_expired_idempotency_records().await?;

    // Disks go first, since a template's snapshot is removed once its disk has gone.
    let disks = node.library.sweep().await?;
    let template_snapshots = node.sandboxes.sweep().await;

    let cache = Cache::new(&node.home.cache);
    let builds = node.builds.clone();
    let sweep_caches = move || io::Result::Ok(cache.sweep(unused_for) + builds.sweep(unused_for));
    let swept = blocking(sweep_caches).await;

    Ok(Cleaned {
        template_snapshots,
        repository_snapshots,
        disks,
        cache_entries: swept.unwrap_or_default(),
    })
}

/// Cleans up at the start and then every hour, for as long as the server runs.
pub async fn keep_clean(node: Arc<Node>) {
    loop {
        if let Err(error) = clean(&node, node.keep_unused).await {
            tracing::warn!(error = %error_chain(&error), "cannot clean up");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
