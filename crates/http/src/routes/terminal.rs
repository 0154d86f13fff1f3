//! The app's terminal: a sandbox's one shell, over a WebSocket.
//!
//! The shell outlives the socket, and sleeps with the sandbox.

use std::sync::Arc;

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Extension, Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use dormouse_http_common::auth::{Authenticated, OwnSandbox};
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::Result;
use dormouse_http_common::routes;
use dormouse_link::message::{ByteBuf, Mode, Output, Selector, Spawn, TerminalSize};
use dormouse_node::credentials::Credential;
use dormouse_sandbox::{Attachment, Lease, Sandbox};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::devices::refuse_other_origins;
use crate::state::App;
use crate::websocket::{self, MaybeUpgrade, PING_INTERVAL};

/// The tag by which the shell is found among a guest's processes.
const SHELL_TAG: &str = "dormouse-app-terminal";
/// How much past output a client is shown when it joins a shell that is running.
const REPLAY_BYTES: u64 = 128 * 1024;
const MAX_MESSAGE_BYTES: usize = 256 * 1024;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(open_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Resume {
    /// The id of the shell that an earlier socket was attached to.
    process: Option<String>,
    /// How many bytes of that shell's output the client has received.
    offset: Option<u64>,
}

/// Opens a WebSocket to the sandbox's shell.
///
/// Binary messages are the terminal's bytes, and text messages are JSON. The client sends
/// `{cols, rows}`. The server sends `{process, offset}` first, `{}` as a sign of life, and
/// `{ended}` last. The socket wakes the sandbox, and keeps it awake.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/terminal",
    params(("id" = String, Path), Resume),
    responses((status = 101, description = "The WebSocket is open")),
)]
async fn open_terminal(
    OwnSandbox(sandbox): OwnSandbox,
    Authenticated(credential): Authenticated,
    State(app): State<App>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    Query(resume): Query<Resume>,
    upgrade: MaybeUpgrade,
) -> Result<Response> {
    refuse_other_origins(&app, &headers, "open a terminal")?;
    let upgrade = websocket::accept(upgrade, MAX_MESSAGE_BYTES)?;
    let terminal = Terminal {
        sandbox,
        credential,
        resume,
    };
    Ok(upgrade.on_upgrade(move |socket| terminal.serve(socket, cutoff)))
}

/// One client's session with a sandbox's shell.
struct Terminal {
    sandbox: Arc<Sandbox>,
    credential: Credential,
    resume: Resume,
}

/// Which side ended a session.
enum Ending {
    ClientLeft,
    ShellExited { status: String },
}

impl Terminal {
    /// Runs the session, and then tells the client why it ended.
    async fn serve(self, mut socket: WebSocket, cutoff: Cutoff) {
        let outcome = cutoff.run(self.relay(&mut socket)).await;
        let reason = match outcome {
            None | Some(Ok(Ending::ClientLeft)) => return,
            Some(Ok(Ending::ShellExited { status })) => format!("the shell ended with {status}"),
            Some(Err(error)) => error.to_string(),
        };
        let last_message = Message::text(json!({"ended": reason}).to_string());
        // The client may have gone.
        let _ = socket.send(last_message).await;
    }

    async fn relay(&self, socket: &mut WebSocket) -> Result<Ending, dormouse_sandbox::Error> {
        self.sandbox.admit_traffic().await?;
        let lease = self.sandbox.wake().await?;
        let shell = attach_to_shell(&lease, &self.resume).await?;
        let shell_id = shell.process.id.clone();

        let (to_client, from_client) = socket.split();
        tokio::select! {
            ending = relay_output(shell, to_client) => ending,
            () = self.relay_input(&lease, &shell_id, from_client) => Ok(Ending::ClientLeft),
        }
    }

    /// Passes keystrokes and sizes to the shell, until the client leaves or sends nonsense.
    async fn relay_input(
        &self,
        lease: &Lease,
        shell_id: &str,
        mut from_client: SplitStream<&mut WebSocket>,
    ) {
        while let Some(message) = websocket::next_message(&mut from_client).await {
            let shell = Selector::Id(shell_id.to_owned());
            // Passing it on fails only when the shell or the sandbox has ended, and the shell's
            // output then says so.
            let _ = match message {
                Message::Binary(bytes) => {
                    self.sandbox.set_last_visitor(Some(&self.credential.id));
                    let close_stdin = false;
                    lease.guest.input(shell, None, &bytes, close_stdin).await
                }
                Message::Text(text) => {
                    let Ok(size) = serde_json::from_str::<TerminalSize>(&text) else {
                        return;
                    };
                    lease.guest.resize(shell, size).await
                }
                _ => continue,
            };
        }
    }
}

/// Sends the shell's output and signs of life, until the shell exits or the client leaves.
async fn relay_output(
    mut shell: Attachment,
    mut to_client: SplitSink<&mut WebSocket, Message>,
) -> Result<Ending, dormouse_sandbox::Error> {
    let mut pings = tokio::time::interval(PING_INTERVAL);
    let mut message = position_message(&shell);

    while to_client.send(message).await.is_ok() {
        // The guest keeps what has not been acknowledged, for the next client to be shown.
        let replay_start = shell.offset.saturating_sub(REPLAY_BYTES);
        shell.acknowledge(replay_start).await;

        message = tokio::select! {
            _ = pings.tick() => {
                // If the client has gone, the next send finds out.
                let _ = to_client.feed(Message::Ping(Bytes::new())).await;
                Message::text("{}")
            }
            output = shell.next() => match output? {
                Output::Data { bytes, .. } => Message::binary(bytes.into_vec()),
                Output::Gap(_) => position_message(&shell),
                Output::End(exit) => {
                    let status = exit.status.to_string();
                    return Ok(Ending::ShellExited { status });
                }
            },
        };
    }
    Ok(Ending::ClientLeft)
}

/// Tells the client which shell it has, and at which offset the next output starts.
fn position_message(shell: &Attachment) -> Message {
    let position = json!({"process": shell.process.id, "offset": shell.offset});
    Message::text(position.to_string())
}

/// Attaches to the sandbox's shell, and starts one if none is running.
async fn attach_to_shell(
    lease: &Lease,
    resume: &Resume,
) -> Result<Attachment, dormouse_sandbox::Error> {
    let processes = lease.guest.processes().await?;
    let running = processes
        .into_iter()
        .find(|process| process.running && process.tag.as_deref() == Some(SHELL_TAG));
    let Some(shell) = running else {
        let shell = lease.spawn(login_shell()).await?;
        return lease.guest.attach(Selector::Id(shell.id), Some(0)).await;
    };

    let is_same_shell = resume.process.as_ref() == Some(&shell.id);
    let offset = match resume.offset {
        Some(offset) if is_same_shell && offset <= shell.written => offset,
        _ => shell.written.saturating_sub(REPLAY_BYTES),
    };
    let shell = Selector::Id(shell.id);
    lease.guest.attach(shell, Some(offset)).await
}

fn login_shell() -> Spawn {
    let argv = ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" -l"#];
    Spawn {
        id: dormouse_base::new_id('p'),
        tag: Some(SHELL_TAG.into()),
        argv: argv.map(ByteBuf::from).into(),
        env: [("TERM".into(), "xterm-256color".into())].into(),
        terminal: Some(TerminalSize { cols: 80, rows: 24 }),
        stdin: true,
        mode: Mode::Detached,
        ..Spawn::default()
    }
}
