//! A sandbox's one shell for the app, over a WebSocket. The shell outlives the socket, and sleeps with the sandbox.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Extension, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_link::message::{ByteBuf, Mode, Output, Selector, Spawn, TerminalSize};
use dormouse_sandbox::{Attachment, Lease, Sandbox};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnSandbox;
use crate::credentials::Credential;
use crate::cutoff::Cutoff;
use crate::devices::is_own_origin;
use crate::error::{Error, Result};

const TAG: &str = "dormouse-app-terminal";
/// How much of the past a client is shown when it joins.
const REPLAY: u64 = 128 * 1024;
const MAX_MESSAGE: usize = 256 * 1024;
const BEAT: Duration = Duration::from_secs(15);
/// A client that has not answered a ping for this long no longer keeps the sandbox awake.
const SILENCE: Duration = Duration::from_secs(50);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(open_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Joining {
    /// The shell that an earlier socket had, and how much of its output came.
    process: Option<String>,
    offset: Option<u64>,
}

/// A WebSocket. Binary messages are the terminal's bytes. The client sends `{cols, rows}` as text, and the server
/// `{process, offset}` first, `{}` as a sign of life, and `{ended}` last. It wakes the sandbox and keeps it awake.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/terminal", params(("id" = String, Path), Joining),
    responses((status = 101, description = "Connected")))]
async fn open_terminal(
    OwnSandbox(sandbox): OwnSandbox,
    credential: Credential,
    State(app): State<App>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    Query(joining): Query<Joining>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    if is_own_origin(&app, &headers) == Some(false) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "only the app's own pages can open a terminal",
        ));
    }
    let upgrade =
        upgrade.map_err(|refused| Error::new(StatusCode::UPGRADE_REQUIRED, refused.body_text()))?;
    Ok(upgrade
        .max_message_size(MAX_MESSAGE)
        .max_frame_size(MAX_MESSAGE)
        .on_upgrade(async move |mut socket| {
            let ended = match cutoff
                .run(carry(&mut socket, &sandbox, &credential, joining))
                .await
            {
                Some(Ok(None)) | None => return,
                Some(Ok(Some(status))) => format!("the shell ended with {status}"),
                Some(Err(error)) => error.to_string(),
            };
            let _ = socket
                .send(Message::text(json!({"ended": ended}).to_string()))
                .await; // The client may have gone.
        }))
}

async fn join(lease: &Lease, joining: Joining) -> Result<Attachment, dormouse_sandbox::Error> {
    let running = lease
        .guest
        .processes()
        .await?
        .into_iter()
        .find(|process| process.running && process.tag.as_deref() == Some(TAG));
    if let Some(shell) = running {
        let known = joining.offset.filter(|&offset| {
            joining.process.as_ref() == Some(&shell.id) && offset <= shell.written
        });
        return lease
            .guest
            .attach(
                Selector::Id(shell.id),
                known.or(Some(shell.written.saturating_sub(REPLAY))),
            )
            .await;
    }
    let spawn = Spawn {
        id: dormouse_base::new_id('p'),
        tag: Some(TAG.into()),
        argv: ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" -l"#]
            .map(ByteBuf::from)
            .into(),
        env: [("TERM".into(), "xterm-256color".into())].into(),
        terminal: Some(TerminalSize { cols: 80, rows: 24 }),
        stdin: true,
        mode: Mode::Detached,
        ..Spawn::default()
    };
    lease
        .guest
        .attach(Selector::Id(lease.spawn(spawn).await?.id), Some(0))
        .await
}

/// Returns how the shell ended, unless the client went first.
async fn carry(
    socket: &mut WebSocket,
    sandbox: &Sandbox,
    credential: &Credential,
    joining: Joining,
) -> Result<Option<String>, dormouse_sandbox::Error> {
    sandbox.admit_traffic().await?;
    let lease = sandbox.wake().await?;
    let mut output = join(&lease, joining).await?;
    let ((mut to_client, mut from_client), id) = (socket.split(), output.process.id.clone());
    let place = |offset: u64| Message::text(json!({"process": id, "offset": offset}).to_string());
    let outward = async {
        let (mut next, mut beats) = (place(output.offset), tokio::time::interval(BEAT));
        while to_client.send(next).await.is_ok() {
            output
                .acknowledge(output.offset.saturating_sub(REPLAY))
                .await;
            next = tokio::select! {
                _ = beats.tick() => {
                    let _ = to_client.feed(Message::Ping(Default::default())).await; // The send that follows will tell.
                    Message::text("{}")
                }
                piece = output.next() => match piece? {
                    Output::Data { bytes, .. } => Message::binary(bytes.into_vec()),
                    Output::Gap(_) => place(output.offset),
                    Output::End(exit) => return Ok(Some(exit.status.to_string())),
                },
            };
        }
        Ok(None)
    };
    let inward = async {
        while let Ok(Some(Ok(message))) = tokio::time::timeout(SILENCE, from_client.next()).await {
            // These fail only when the shell or the sandbox has ended, and its output then says so.
            let _ = match message {
                Message::Binary(bytes) => {
                    sandbox.set_last_visitor(Some(&credential.id));
                    lease
                        .guest
                        .input(Selector::Id(id.clone()), None, &bytes, false)
                        .await
                }
                Message::Text(text) => match serde_json::from_str(&text) {
                    Ok(size) => lease.guest.resize(Selector::Id(id.clone()), size).await,
                    Err(_) => break,
                },
                _ => Ok(()),
            };
        }
    };
    tokio::select! {
        ended = outward => ended,
        () = inward => Ok(None),
    }
}
