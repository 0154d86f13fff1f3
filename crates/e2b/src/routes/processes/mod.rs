//! The routes for a sandbox's processes.
//!
//! They translate E2B's in-sandbox protocol into messages on the link.

mod output;
mod start;

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use dormouse_api::process::{
    self as api, Config, Control, Envelope, Input, Processes, Start, Streamed, StreamedInput,
};
use dormouse_api::sandbox::Map;
use dormouse_http_common::auth::OpenedByToken;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{Body, Enveloped};
use dormouse_http_common::routes;
use dormouse_link::message::{Process, Selector, TerminalSize};
use dormouse_node::Node;
use dormouse_sandbox::{Lease, Sandbox, State};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;

use crate::connect::{Call, Unary, empty_response, end_of_stream, failed_stream, stream_response};

/// The largest message in a stream of input.
const MAX_MESSAGE_BYTES: usize = 8 << 20;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(start_process))
        .routes(routes!(connect_process))
        .routes(routes!(list_processes))
        .routes(routes!(send_input))
        .routes(routes!(stream_input))
        .routes(routes!(close_stdin))
        .routes(routes!(send_signal))
        .routes(routes!(update_process))
        .routes(routes!(acknowledge))
        .routes(routes!(get_variables))
}

fn to_selector(selector: api::Selector) -> Selector {
    match selector {
        api::Selector::Pid(pid) => Selector::Pid(pid),
        api::Selector::Tag(tag) => Selector::Tag(tag),
        api::Selector::Id(id) => Selector::Id(id),
    }
}

fn terminal_size(pty: api::Pty) -> TerminalSize {
    TerminalSize {
        cols: pty.size.cols,
        rows: pty.size.rows,
    }
}

fn input_bytes(input: Input) -> Vec<u8> {
    let (Input::Stdin(bytes) | Input::Pty(bytes)) = input;
    bytes.0
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Error::invalid(format!("this needs `{name}`")))
}

/// Takes a lease in order to reach a process. It wakes a sleeping sandbox, but boots none.
async fn lease_without_booting(sandbox: &Arc<Sandbox>) -> Result<Lease> {
    // Waking would queue behind a sleep that is under way, which may be waiting for this process.
    if let Some(lease) = sandbox.hold() {
        return Ok(lease);
    }
    if matches!(sandbox.status().state, State::Cold | State::Failed) {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            "the sandbox is not running, so its processes have ended",
        ));
    }
    Ok(sandbox.wake().await?)
}

/// Wakes the sandbox and starts a process, as the user in `Authorization: Basic`.
///
/// The process keeps running if the client leaves, but `Connect-Timeout-Ms` ends it.
#[utoipa::path(
    post,
    path = "/process.Process/Start",
    security(("sandbox" = [], "token" = [])),
    request_body(content = Start, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed))
)]
async fn start_process(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Enveloped(request): Enveloped<Start>,
) -> Response {
    let started = start::start(&sandbox, call, request).await;
    started.unwrap_or_else(failed_stream)
}

/// Streams a process's output, from `dormouse.offset` or else from now.
///
/// A client can still attach to a process that has recently ended.
#[utoipa::path(
    post,
    path = "/process.Process/Connect",
    security(("sandbox" = [], "token" = [])),
    request_body(content = Control, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed))
)]
async fn connect_process(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Enveloped(control): Enveloped<Control>,
) -> Response {
    let attached = attach(&sandbox, call, control).await;
    attached.unwrap_or_else(failed_stream)
}

async fn attach(sandbox: &Arc<Sandbox>, call: Call, control: Control) -> Result<Response> {
    let process = to_selector(control.process);
    let extras = control.dormouse;

    let lease = lease_without_booting(sandbox).await?;
    let attachment = lease.guest.attach(process, extras.offset).await?;
    Ok(output::follow(attachment, lease, call, extras.acknowledge))
}

/// Lists the running processes that were started through the API.
///
/// Listing wakes a sleeping sandbox, but boots none.
#[utoipa::path(
    post,
    path = "/process.Process/List",
    security(("sandbox" = [], "token" = [])),
    responses((status = 200, body = Processes))
)]
async fn list_processes(OpenedByToken(sandbox): OpenedByToken) -> Unary<Processes> {
    let processes = known_processes(&sandbox)
        .await?
        .into_iter()
        .filter(|process| process.running)
        .map(describe_process)
        .collect();
    Ok(Json(Processes { processes }))
}

async fn known_processes(sandbox: &Sandbox) -> Result<Vec<Process>> {
    let status = sandbox.status();
    // An awake sandbox is asked without a lease, so that polling does not keep it awake.
    if let Some(guest) = status.guest {
        return Ok(guest.processes().await?);
    }
    if matches!(status.state, State::Cold | State::Failed) {
        return Ok(Vec::new());
    }
    let lease = sandbox.wake().await?;
    Ok(lease.guest.processes().await?)
}

fn describe_process(process: Process) -> api::Process {
    let noted = start::config_in_note(process.note.as_deref());
    let mut argv = process.argv.into_iter();
    let config = Config {
        cmd: argv.next().unwrap_or_default(),
        args: argv.collect(),
        ..noted
    };
    api::Process {
        pid: process.pid,
        tag: process.tag,
        config,
    }
}

/// Writes to a process's stdin or terminal, and answers once the process has taken the bytes.
#[utoipa::path(
    post,
    path = "/process.Process/SendInput",
    security(("sandbox" = [], "token" = [])),
    request_body = Control,
    responses((status = 200, description = "Done"))
)]
async fn send_input(
    OpenedByToken(sandbox): OpenedByToken,
    Body(control): Body<Control>,
) -> Unary<Value> {
    let bytes = input_bytes(required(control.input, "input")?);
    let process = to_selector(control.process);

    let lease = lease_without_booting(&sandbox).await?;
    write_input(&lease, process, control.dormouse.offset, &bytes).await?;
    Ok(empty_response())
}

async fn write_input(
    lease: &Lease,
    process: Selector,
    offset: Option<u64>,
    bytes: &[u8],
) -> Result<()> {
    let close = false;
    Ok(lease.guest.input(process, offset, bytes, close).await?)
}

/// Writes a stream of input to a process. Each message is passed on as it arrives, in order.
#[utoipa::path(
    post,
    path = "/process.Process/StreamInput",
    security(("sandbox" = [], "token" = [])),
    request_body(content = StreamedInput, content_type = "application/connect+json"),
    responses((
        status = 200,
        content_type = "application/connect+json",
        description = "One empty message"
    ))
)]
async fn stream_input(OpenedByToken(sandbox): OpenedByToken, body: axum::body::Body) -> Response {
    if let Err(error) = forward_input(&sandbox, body).await {
        return failed_stream(error);
    }
    let envelopes = [Envelope::Message(json!({})), end_of_stream()];
    stream_response(stream::iter(envelopes))
}

async fn forward_input(sandbox: &Arc<Sandbox>, body: axum::body::Body) -> Result<()> {
    let mut chunks = body.into_data_stream();
    let mut buffer = Vec::new();
    let mut target: Option<Selector> = None;

    while let Some(chunk) = chunks.next().await {
        buffer.extend_from_slice(&chunk.map_err(Error::invalid)?);

        while let Some(envelope) = Envelope::<StreamedInput>::take(&mut buffer) {
            let Envelope::Message(message) = envelope.map_err(Error::invalid)? else {
                continue;
            };
            match message {
                StreamedInput::Start { process } => target = Some(to_selector(process)),
                StreamedInput::Data { input } => {
                    let lease = lease_without_booting(sandbox).await?;
                    let process = required(target.clone(), "start")?;
                    write_input(&lease, process, None, &input_bytes(input)).await?;
                }
                StreamedInput::Keepalive {} => {}
            }
        }

        if buffer.len() > MAX_MESSAGE_BYTES {
            let mebibytes = MAX_MESSAGE_BYTES >> 20;
            return Err(Error::invalid(format!(
                "a message may be {mebibytes} MiB at most"
            )));
        }
    }

    if !buffer.is_empty() {
        return Err(Error::invalid("the last message is cut short"));
    }
    Ok(())
}

/// Closes a process's stdin.
#[utoipa::path(
    post,
    path = "/process.Process/CloseStdin",
    security(("sandbox" = [], "token" = [])),
    request_body = Control,
    responses((status = 200, description = "Done"))
)]
async fn close_stdin(
    OpenedByToken(sandbox): OpenedByToken,
    Body(control): Body<Control>,
) -> Unary<Value> {
    let process = to_selector(control.process);

    let lease = lease_without_booting(&sandbox).await?;
    let close = true;
    lease.guest.input(process, None, &[], close).await?;
    Ok(empty_response())
}

/// Sends a signal to a process's group.
#[utoipa::path(
    post,
    path = "/process.Process/SendSignal",
    security(("sandbox" = [], "token" = [])),
    request_body = Control,
    responses((status = 200, description = "Done"))
)]
async fn send_signal(
    OpenedByToken(sandbox): OpenedByToken,
    Body(control): Body<Control>,
) -> Unary<Value> {
    let signal = parse_signal(&required(control.signal, "signal")?)?;
    let process = to_selector(control.process);

    let lease = lease_without_booting(&sandbox).await?;
    lease.guest.signal(process, signal).await?;
    Ok(empty_response())
}

/// Returns the number of a signal that is named as in `SIGNAL_SIGTERM`.
fn parse_signal(name: &str) -> Result<i32> {
    let short_name = name.strip_prefix("SIGNAL_SIG");
    for (known, number) in api::SIGNALS {
        if short_name == Some(known) {
            return Ok(number);
        }
    }
    Err(Error::invalid(format!(
        "`{name}` is not a signal that can be sent"
    )))
}

/// Resizes a process's terminal.
#[utoipa::path(
    post,
    path = "/process.Process/Update",
    security(("sandbox" = [], "token" = [])),
    request_body = Control,
    responses((status = 200, description = "Done"))
)]
async fn update_process(
    OpenedByToken(sandbox): OpenedByToken,
    Body(control): Body<Control>,
) -> Unary<Value> {
    let size = terminal_size(required(control.pty, "pty")?);
    let process = to_selector(control.process);

    let lease = lease_without_booting(&sandbox).await?;
    lease.guest.resize(process, size).await?;
    Ok(empty_response())
}

/// Confirms that the client has received a process's output before `dormouse.offset`.
///
/// E2B does not have this route.
#[utoipa::path(
    post,
    path = "/process.Process/Acknowledge",
    security(("sandbox" = [], "token" = [])),
    request_body = Control,
    responses((status = 200, description = "Done"))
)]
async fn acknowledge(
    OpenedByToken(sandbox): OpenedByToken,
    Body(control): Body<Control>,
) -> Unary<Value> {
    let offset = required(control.dormouse.offset, "dormouse.offset")?;
    let process = to_selector(control.process);

    // This is not worth a wake: it only frees room, as attaching again from an offset does too.
    if sandbox.status().state == State::Asleep {
        return Ok(empty_response());
    }
    let lease = lease_without_booting(&sandbox).await?;
    lease.guest.acknowledge(process, offset).await?;
    Ok(empty_response())
}

/// Returns the environment variables that the sandbox gives every process.
#[utoipa::path(
    get,
    path = "/envs",
    security(("sandbox" = [], "token" = [])),
    responses((status = 200, description = "The variables, by name"))
)]
async fn get_variables(OpenedByToken(sandbox): OpenedByToken) -> Result<Json<Map>> {
    Ok(Json(sandbox.environment().await?))
}
