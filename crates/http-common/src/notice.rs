//! Notices that accompany a successful response, in a header.

use axum::http::{HeaderMap, HeaderValue};
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_base::{MemoryId, SandboxId};
use dormouse_node::Node;

/// The headers of the response to a delete. They carry a notice if the deleted sandbox left work
/// that could not be saved to its memory.
pub async fn unsaved(
    node: &Node,
    sandbox: Option<&SandboxId>,
    memory: Option<&MemoryId>,
) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(text) = dormouse_node::unsaved::notice(node, sandbox, memory).await {
        headers.insert(NOTICE_HEADER, HeaderValue::from_static(text));
    }
    headers
}
