//! The limits that the terminal's and the desktop's WebSockets share.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::http::StatusCode;
use dormouse_http_common::error::{Error, Result};
use futures_util::{Stream, StreamExt};

pub const PING_INTERVAL: Duration = Duration::from_secs(15);
/// A client that has sent nothing for this long, not even a pong, is taken to have gone. A phone
/// that has lost its network must not keep a sandbox awake.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

/// An extractor that leaves it to the handler when to refuse a request that is no WebSocket's.
pub type MaybeUpgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;

/// Refuses a request that is not a WebSocket's handshake, and bounds the client's messages.
pub fn accept(upgrade: MaybeUpgrade, max_message_bytes: usize) -> Result<WebSocketUpgrade> {
    let upgrade = upgrade
        .map_err(|rejection| Error::new(StatusCode::UPGRADE_REQUIRED, rejection.body_text()))?;
    Ok(upgrade
        .max_message_size(max_message_bytes)
        .max_frame_size(max_message_bytes))
}

/// Returns the client's next message, or `None` once the client has closed, failed or gone silent.
pub async fn next_message<S>(from_client: &mut S) -> Option<Message>
where
    S: Stream<Item = Result<Message, axum::Error>> + Unpin,
{
    match tokio::time::timeout(IDLE_TIMEOUT, from_client.next()).await {
        Ok(Some(Ok(message))) => Some(message),
        _ => None,
    }
}
