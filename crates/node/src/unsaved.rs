//! Tells owners of work in `/memory` that could not be saved.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_base::{MemoryId, SandboxId};

use crate::App;

/// How long a kept disk that could not be booted waits for the next try.
const RETRY_INTERVAL: Duration = Duration::from_secs(3600);

/// Notifies owners' devices of kept work and recovers kept disks, for as long as the server runs.
pub async fn tend(app: App) {
    loop {
        for notice in app.agent.memory.take_notices() {
            tokio::spawn(crate::devices::send_notice(
                app.clone(),
                notice.owner,
                notice.text,
            ));
        }
        dormouse_agent::unsaved::recover_all(&app.agent).await;
        let _ = tokio::time::timeout(RETRY_INTERVAL, app.agent.memory.notice_queued()).await;
    }
}

/// The headers of the answer to a delete, which say so if the sandbox has left unsaved work.
pub async fn notice(
    app: &App,
    sandbox: Option<&SandboxId>,
    memory: Option<&MemoryId>,
) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let (Some(sandbox), Some(memory)) = (sandbox, memory)
        && dormouse_agent::unsaved::is_left_by(&app.agent, sandbox, memory).await
    {
        let text = "work in its /memory could not be saved, \
                    and is kept among the memory's unsaved work";
        headers.insert(NOTICE_HEADER, HeaderValue::from_static(text));
    }
    headers
}
