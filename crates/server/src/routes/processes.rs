//! A sandbox's processes: E2B's in-sandbox protocol, translated to the link.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::process::{
    self as api, Base64, Config, Control, Data, EndOfStream, Envelope, Input, ProcessEvent, Processes, Start, Streamed,
};
use dormouse_link::message::{ByteBuf, Channel, Mode, Output, Process, Selector, Spawn, Status, TerminalSize};
use dormouse_sandbox::{Attachment, Lease, Sandbox, State, Status as Known};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Inside;
use crate::error::{Error, Result, RpcError};
use crate::extract::{Body, Enveloped, header};

const KEEPALIVE: Duration = Duration::from_secs(30);
const MAX_TAG: usize = 256;

type Done = Result<Json<Value>, RpcError>;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(start_process))
        .routes(routes!(connect_process))
        .routes(routes!(list_processes))
        .routes(routes!(send_input))
        .routes(routes!(close_stdin))
        .routes(routes!(send_signal))
        .routes(routes!(update_process))
        .routes(routes!(acknowledge))
}

fn selector(selector: api::Selector) -> Selector {
    match selector {
        api::Selector::Pid(pid) => Selector::Pid(pid),
        api::Selector::Tag(tag) => Selector::Tag(tag),
        api::Selector::Id(id) => Selector::Id(id),
    }
}

fn size(pty: api::Pty) -> TerminalSize {
    TerminalSize { cols: pty.size.cols, rows: pty.size.rows }
}

fn no_processes() -> Error {
    Error::new(StatusCode::NOT_FOUND, "the sandbox is not running, so its processes have ended")
}

/// Wakes a sandbox whose processes are asleep, and boots none. If it is running this does not queue behind a sleep,
/// which may be waiting for this very process.
async fn running(sandbox: &Arc<Sandbox>) -> Result<Lease> {
    match (sandbox.hold(), sandbox.status().state) {
        (Some(lease), _) => Ok(lease),
        (None, State::Cold | State::Failed) => Err(no_processes()),
        (None, _) => Ok(sandbox.wake().await?),
    }
}

/// Wakes the sandbox and starts a process, as the user in `Authorization: Basic`. A client that leaves does not end it.
#[utoipa::path(post, path = "/process.Process/Start", security(("sandbox" = [], "token" = [])),
    request_body(content = Start, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed)))]
async fn start_process(Inside(sandbox): Inside, headers: HeaderMap, Enveloped(start): Enveloped<Start>) -> Response {
    let started = async {
        let (config, ours) = (start.process, start.dormouse);
        if start.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
            return Err(Error::invalid(format!("a tag may be {MAX_TAG} bytes at most")));
        }
        let words = std::iter::once(config.cmd).chain(config.args).map(ByteBuf::from);
        let spawn = Spawn {
            id: dormouse_store::new_id('p'),
            tag: start.tag,
            argv: ours
                .argv
                .map_or_else(|| words.collect(), |argv| argv.into_iter().map(|word| word.0.into()).collect()),
            env: config.envs,
            user: header(&headers, AUTHORIZATION.as_str()).and_then(api::user_from_basic).unwrap_or_default(),
            cwd: config.cwd.filter(|cwd| !cwd.is_empty()),
            stdin: start.stdin.unwrap_or(true),
            terminal: start.pty.map(size),
            mode: if ours.detached { Mode::Detached } else { Mode::Attached },
            ..Spawn::default()
        };
        let lease = sandbox.wake().await?;
        if ours.detached {
            let process = lease.spawn(spawn).await?;
            return Ok(respond(stream::iter([opening(&process), Envelope::End(EndOfStream::default())])));
        }
        Ok(follow(lease.spawn_attached(spawn).await?, lease, ours.acknowledge))
    };
    started.await.unwrap_or_else(|error| respond(stream::iter([failure(error)])))
}

/// Attaches to a process, from `dormouse.offset` or else from now. One that has ended lately can still be attached to.
#[utoipa::path(post, path = "/process.Process/Connect", security(("sandbox" = [], "token" = [])),
    request_body(content = Control, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed)))]
async fn connect_process(Inside(sandbox): Inside, Enveloped(control): Enveloped<Control>) -> Response {
    let attached = async {
        let lease = running(&sandbox).await?;
        let output = lease.guest.attach(selector(control.process), control.dormouse.offset).await?;
        Ok(follow(output, lease, control.dormouse.acknowledge))
    };
    attached.await.unwrap_or_else(|error| respond(stream::iter([failure(error)])))
}

fn event(event: ProcessEvent) -> Envelope<Streamed> {
    Envelope::Message(Streamed { event })
}

fn opening(process: &Process) -> Envelope<Streamed> {
    event(ProcessEvent::Start { pid: process.pid, id: process.id.clone() })
}

fn failure(error: Error) -> Envelope<Streamed> {
    Envelope::End(EndOfStream { error: Some(error.into_connect()) })
}

fn respond(envelopes: impl Stream<Item = Envelope<Streamed>> + Send + 'static) -> Response {
    let body = axum::body::Body::from_stream(envelopes.map(|envelope| envelope.encode()));
    ([(CONTENT_TYPE, api::STREAM_TYPE)], body).into_response()
}

/// Reads from the guest only as fast as the client reads from us. The lease lasts as long as the stream.
fn follow(output: Attachment, lease: Lease, client_acknowledges: bool) -> Response {
    // Only our own clients acknowledge, and only they know the event.
    let notice = lease.notice.clone().filter(|_| client_acknowledges).map(|text| event(ProcessEvent::Notice { text }));
    let first = std::iter::once(opening(&output.process)).chain(notice);
    let rest = stream::unfold(Some((output, lease, false)), move |state| async move {
        let (mut output, lease, warned) = state?;
        let next = tokio::select! {
            biased;
            next = output.next() => next.map(translate),
            () = lease.sandbox.stalled(), if !warned => Ok(ProcessEvent::Notice { text: dormouse_sandbox::Error::Stalled.to_string() }),
            () = tokio::time::sleep(KEEPALIVE) => Ok(ProcessEvent::Keepalive {}),
        };
        Some(match next {
            Err(error) => (vec![failure(error.into())], None),
            Ok(end @ ProcessEvent::End { .. }) => (vec![event(end), Envelope::End(EndOfStream::default())], None),
            Ok(next) => {
                if !client_acknowledges {
                    output.acknowledge(output.offset).await;
                }
                let warned = warned || matches!(next, ProcessEvent::Notice { .. });
                (vec![event(next)], Some((output, lease, warned)))
            }
        })
    });
    respond(stream::iter(first).chain(rest.flat_map(stream::iter)))
}

fn translate(output: Output) -> ProcessEvent {
    match output {
        Output::Data { channel, bytes } => ProcessEvent::Data(match channel {
            Channel::Stdout => Data::Stdout(Base64(bytes.into_vec())),
            Channel::Stderr => Data::Stderr(Base64(bytes.into_vec())),
            Channel::Terminal => Data::Pty(Base64(bytes.into_vec())),
        }),
        Output::Gap(bytes) => ProcessEvent::Gap { bytes },
        Output::End(exit) => {
            let (exit_code, signal) = match exit.status {
                Status::Code(code) => (code, None),
                Status::Signal(signal) => (-1, Some(signal)),
            };
            ProcessEvent::End { exit_code, exited: signal.is_none(), status: exit.status.to_string(), signal }
        }
    }
}

/// The running processes that were started through the API. It wakes a sleeping sandbox, and boots none.
#[utoipa::path(post, path = "/process.Process/List", security(("sandbox" = [], "token" = [])), responses((status = 200, body = Processes)))]
async fn list_processes(Inside(sandbox): Inside) -> Result<Json<Processes>, RpcError> {
    // Asking one that is awake does not keep it so.
    let all = match sandbox.status() {
        Known { guest: Some(guest), .. } => guest.processes().await?,
        Known { state: State::Cold | State::Failed, .. } => Vec::new(),
        _ => sandbox.wake().await?.guest.processes().await?,
    };
    let describe = |process: Process| {
        let mut words = process.argv.into_iter();
        let config = Config { cmd: words.next().unwrap_or_default(), args: words.collect(), ..Config::default() };
        api::Process { pid: process.pid, tag: process.tag, config }
    };
    Ok(Json(Processes { processes: all.into_iter().filter(|process| process.running).map(describe).collect() }))
}

fn done((): ()) -> Json<Value> {
    Json(json!({}))
}

fn needed<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Error::invalid(format!("this needs `{name}`")))
}

/// Answers once the process has taken the bytes.
#[utoipa::path(post, path = "/process.Process/SendInput", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn send_input(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let (Input::Stdin(bytes) | Input::Pty(bytes)) = needed(control.input, "input")?;
    Ok(running(&sandbox)
        .await?
        .guest
        .input(selector(control.process), control.dormouse.offset, &bytes.0, false)
        .await
        .map(done)?)
}

#[utoipa::path(post, path = "/process.Process/CloseStdin", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn close_stdin(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    Ok(running(&sandbox).await?.guest.input(selector(control.process), None, &[], true).await.map(done)?)
}

/// Signals the process's group.
#[utoipa::path(post, path = "/process.Process/SendSignal", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn send_signal(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let name = needed(control.signal, "signal")?;
    let known = api::SIGNALS.iter().find(|(known, _)| name.strip_prefix("SIGNAL_SIG") == Some(known));
    let (_, signal) = known.ok_or_else(|| Error::invalid(format!("`{name}` is not a signal that can be sent")))?;
    Ok(running(&sandbox).await?.guest.signal(selector(control.process), *signal).await.map(done)?)
}

/// Resizes the process's terminal.
#[utoipa::path(post, path = "/process.Process/Update", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn update_process(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let size = size(needed(control.pty, "pty")?);
    Ok(running(&sandbox).await?.guest.resize(selector(control.process), size).await.map(done)?)
}

/// Ours: the client has the output before `dormouse.offset`.
#[utoipa::path(post, path = "/process.Process/Acknowledge", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn acknowledge(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let offset = needed(control.dormouse.offset, "dormouse.offset")?;
    // It only frees room, and attaching again from an offset does the same.
    if sandbox.status().state == State::Asleep {
        return Ok(done(()));
    }
    Ok(running(&sandbox).await?.guest.acknowledge(selector(control.process), offset).await.map(done)?)
}
