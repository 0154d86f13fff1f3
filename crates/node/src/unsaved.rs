//! Tells owners of work in `/memory` that could not be saved.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{MemoryId, SandboxId};

use crate::{Node, push};

/// How long a kept disk that could not be booted waits for the next try.
const RETRY_INTERVAL: Duration = Duration::from_secs(3600);
const LEFT_UNSAVED: &str =
    "work in its /memory could not be saved, and is kept among the memory's unsaved work";

/// Notifies owners' devices of kept work and recovers kept disks, for as long as the server runs.
pub async fn report_and_recover(node: Arc<Node>) {
    loop {
        for notice in node.agent.memory.take_notices() {
            tokio::spawn(push::send_notice(node.clone(), notice.owner, notice.text));
        }
        dormouse_agent::unsaved::recover_all(&node.agent).await;
        let _ = tokio::time::timeout(RETRY_INTERVAL, node.agent.memory.notice_queued()).await;
    }
}

/// What to tell whoever has deleted a sandbox, if it left work that its memory does not have.
pub async fn notice(
    node: &Node,
    sandbox: Option<&SandboxId>,
    memory: Option<&MemoryId>,
) -> Option<&'static str> {
    let left_work = dormouse_agent::unsaved::is_left_by(&node.agent, sandbox?, memory?).await;
    left_work.then_some(LEFT_UNSAVED)
}
