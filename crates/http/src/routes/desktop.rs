//! A sandbox's desktop, as VNC over a WebSocket.

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Extension, State};
use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use dormouse_http_common::auth::{Authenticated, OwnSandbox};
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::Result;
use dormouse_http_common::routes;
use dormouse_link::Stream;
use dormouse_templates::desktop;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;

use crate::devices::refuse_other_origins;
use crate::state::App;
use crate::websocket::{self, MaybeUpgrade, PING_INTERVAL};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 64 * 1024;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(watch_desktop))
}

/// Opens a WebSocket to the sandbox's desktop.
///
/// Binary messages are VNC's bytes, as noVNC expects them. The socket wakes the sandbox, and keeps
/// it awake.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/desktop",
    params(("id" = String, Path)),
    responses((status = 101, description = "The WebSocket is open")),
)]
async fn watch_desktop(
    sandbox: OwnSandbox,
    Authenticated(credential): Authenticated,
    State(app): State<App>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    upgrade: MaybeUpgrade,
) -> Result<Response> {
    refuse_other_origins(&app, &headers, "watch a desktop")?;
    let sandbox = sandbox.serving(desktop::NAME)?;
    let upgrade = websocket::accept(upgrade, MAX_MESSAGE_BYTES)?;

    sandbox.admit_traffic().await?;
    sandbox.set_last_visitor(Some(&credential.id));
    let (vnc, visit) = sandbox.visit(desktop::VNC_PORT).await?;
    Ok(upgrade.on_upgrade(move |socket| async move {
        cutoff.run(relay(socket, vnc)).await;
        // The visit has kept the sandbox awake until now.
        drop(visit);
    }))
}

/// Relays between the client and the VNC server until either has gone.
async fn relay(socket: WebSocket, vnc: Stream) {
    let (to_client, from_client) = socket.split();
    let (from_vnc, to_vnc) = tokio::io::split(vnc);
    tokio::select! {
        () = relay_screen(from_vnc, to_client) => {}
        () = relay_input(from_client, to_vnc) => {}
    }
}

async fn relay_screen(from_vnc: ReadHalf<Stream>, mut to_client: SplitSink<WebSocket, Message>) {
    let mut chunks = ReaderStream::with_capacity(from_vnc, CHUNK_BYTES);
    let mut pings = tokio::time::interval(PING_INTERVAL);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Bytes::new()),
            chunk = chunks.next() => match chunk {
                Some(Ok(bytes)) => Message::Binary(bytes),
                Some(Err(_)) | None => return,
            },
        };
        if to_client.send(message).await.is_err() {
            return;
        }
    }
}

async fn relay_input(mut from_client: SplitStream<WebSocket>, mut to_vnc: WriteHalf<Stream>) {
    while let Some(message) = websocket::next_message(&mut from_client).await {
        let Message::Binary(bytes) = message else {
            continue;
        };
        if to_vnc.write_all(&bytes).await.is_err() {
            return;
        }
    }
}
