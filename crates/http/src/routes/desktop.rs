//! A sandbox's desktop, as VNC over a WebSocket.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Extension, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_link::Stream;
use dormouse_templates::desktop;
use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnSandbox;
use crate::credentials::Credential;
use crate::cutoff::Cutoff;
use crate::devices::is_own_origin;
use crate::error::{Error, Result};

const MAX_MESSAGE: usize = 1 << 20;
const BEAT: Duration = Duration::from_secs(15);
/// A phone that has gone must not keep the sandbox awake.
const SILENCE: Duration = Duration::from_secs(50);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(watch_desktop))
}

/// A WebSocket whose binary messages are VNC's bytes, as noVNC wants them. It wakes the sandbox, and keeps it awake.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/desktop", params(("id" = String, Path)), responses((status = 101, description = "Connected")))]
async fn watch_desktop(
    sandbox: OwnSandbox,
    credential: Credential,
    State(app): State<App>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    if is_own_origin(&app, &headers) == Some(false) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "only the app's own pages can watch a desktop",
        ));
    }
    let sandbox = sandbox.serving(desktop::NAME)?;
    let upgrade =
        upgrade.map_err(|refused| Error::new(StatusCode::UPGRADE_REQUIRED, refused.body_text()))?;
    sandbox.admit_traffic().await?;
    sandbox.set_last_visitor(Some(&credential.id));
    let (screen, visit) = sandbox.visit(desktop::VNC_PORT).await?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE)
        .max_frame_size(MAX_MESSAGE);
    Ok(upgrade
        .on_upgrade(async move |socket| drop((cutoff.run(carry(socket, screen)).await, visit))))
}

async fn carry(socket: WebSocket, screen: Stream) {
    let ((mut to_client, mut from_client), (from_screen, mut to_screen)) =
        (socket.split(), tokio::io::split(screen));
    let outward = async {
        let (mut chunks, mut beats) = (
            ReaderStream::with_capacity(from_screen, 64 * 1024),
            tokio::time::interval(BEAT),
        );
        loop {
            let next = tokio::select! {
                _ = beats.tick() => Message::Ping(Default::default()),
                chunk = chunks.next() => Message::Binary(chunk?.ok()?),
            };
            to_client.send(next).await.ok()?;
        }
    };
    let inward = async {
        loop {
            if let Message::Binary(bytes) = tokio::time::timeout(SILENCE, from_client.next())
                .await
                .ok()??
                .ok()?
            {
                to_screen.write_all(&bytes).await.ok()?;
            }
        }
    };
    let _: Option<()> = tokio::select! {
        ended = outward => ended,
        ended = inward => ended,
    };
}
