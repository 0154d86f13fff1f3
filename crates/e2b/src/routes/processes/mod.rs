//! A sandbox's processes: E2B's in-sandbox protocol, translated to the link.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use dormouse_api::process::{
    self as api, Base64, Config, Control, Data, Envelope, Input, ProcessEvent, Processes, Start,
    Streamed, StreamedInput,
};
use dormouse_link::message::{
    ByteBuf, Channel, Failure, FailureKind, Mode, Output, Process, Selector, Spawn, Status,
    TerminalSize,
};
use dormouse_sandbox::{Attachment, Lease, Sandbox, State, Status as Known};
use futures_util::future::Either;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Inside;
use crate::connect::{Call, end, failed, respond};
use crate::error::{Error, Result, RpcError};
use crate::extract::{Body, Enveloped};

/// Variables that take more than this are left out of the list of processes.
const MAX_NOTE: usize = 2048;
const MAX_STREAMED: usize = 8 << 20;
const MAX_TAG: usize = 256;

type Done = Result<Json<Value>, RpcError>;

pub fn routes() -> OpenApiRouter<App> {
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

fn selector(selector: api::Selector) -> Selector {
    match selector {
        api::Selector::Pid(pid) => Selector::Pid(pid),
        api::Selector::Tag(tag) => Selector::Tag(tag),
        api::Selector::Id(id) => Selector::Id(id),
    }
}

fn size(pty: api::Pty) -> TerminalSize {
    TerminalSize {
        cols: pty.size.cols,
        rows: pty.size.rows,
    }
}

fn no_processes() -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        "the sandbox is not running, so its processes have ended",
    )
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

/// Wakes the sandbox and starts a process, as the user in `Authorization: Basic`. A client that leaves does not end it, but
/// `Connect-Timeout-Ms` does.
#[utoipa::path(post, path = "/process.Process/Start", security(("sandbox" = [], "token" = [])),
    request_body(content = Start, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed)))]
async fn start_process(
    Inside(sandbox): Inside,
    call: Call,
    Enveloped(start): Enveloped<Start>,
) -> Response {
    let started = async {
        let (config, ours) = (start.process, start.dormouse);
        if start.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
            return Err(Error::invalid(format!(
                "a tag may be {MAX_TAG} bytes at most"
            )));
        }
        let note = json!(Config {
            envs: config.envs.clone(),
            cwd: config.cwd.clone(),
            ..Config::default()
        })
        .to_string();
        // E2B's clients leave processes in the background, which must not stop when their output goes unread.
        let may_be_left = ours.detached || (sandbox.lifetime().is_some() && !ours.acknowledge);
        let wants_any_shell = config.cmd == "/bin/bash";
        let words = std::iter::once(config.cmd)
            .chain(config.args)
            .map(ByteBuf::from);
        let spawn = Spawn {
            id: dormouse_base::new_id('p'),
            tag: start.tag,
            argv: ours.argv.map_or_else(
                || words.collect(),
                |argv| argv.into_iter().map(|word| word.0.into()).collect(),
            ),
            env: config.envs,
            user: call.user.clone().unwrap_or_default(),
            cwd: config.cwd.filter(|cwd| !cwd.is_empty()),
            stdin: start.stdin.unwrap_or(true),
            terminal: start.pty.map(size),
            mode: if may_be_left {
                Mode::Detached
            } else {
                Mode::Attached
            },
            timeout_ms: call.timeout_ms,
            note: Some(note).filter(|note| note.len() <= MAX_NOTE),
            ..Spawn::default()
        };
        let lease = sandbox.wake().await?;
        let begin = async |spawn| match ours.detached {
            true => lease.spawn(spawn).await.map(Either::Left),
            false => lease.spawn_attached(spawn).await.map(Either::Right),
        };
        let begun = match begin(spawn.clone()).await {
            // The SDKs run everything through bash, and Alpine has none.
            Err(dormouse_sandbox::Error::Guest(Failure {
                kind: FailureKind::NoProgram,
                ..
            })) if wants_any_shell => {
                let argv = [ByteBuf::from("/bin/sh")]
                    .into_iter()
                    .chain(spawn.argv.into_iter().skip(1))
                    .collect();
                begin(Spawn {
                    id: dormouse_base::new_id('p'),
                    argv,
                    ..spawn
                })
                .await?
            }
            begun => begun?,
        };
        Ok(match begun {
            Either::Left(process) => respond(stream::iter([opening(&process), end(None)])),
            Either::Right(output) => follow(output, lease, call, ours.acknowledge),
        })
    };
    started.await.unwrap_or_else(failed)
}

/// Attaches to a process, from `dormouse.offset` or else from now. One that has ended lately can still be attached to.
#[utoipa::path(post, path = "/process.Process/Connect", security(("sandbox" = [], "token" = [])),
    request_body(content = Control, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Streamed)))]
async fn connect_process(
    Inside(sandbox): Inside,
    call: Call,
    Enveloped(control): Enveloped<Control>,
) -> Response {
    let attached = async {
        let lease = running(&sandbox).await?;
        let output = lease
            .guest
            .attach(selector(control.process), control.dormouse.offset)
            .await?;
        Ok(follow(output, lease, call, control.dormouse.acknowledge))
    };
    attached.await.unwrap_or_else(failed)
}

fn event(event: ProcessEvent) -> Envelope<Streamed> {
    Envelope::Message(Streamed { event })
}

fn opening(process: &Process) -> Envelope<Streamed> {
    event(ProcessEvent::Start {
        pid: process.pid,
        id: process.id.clone(),
    })
}

/// Reads from the guest only as fast as the client reads from us. The lease lasts as long as the stream.
fn follow(output: Attachment, lease: Lease, call: Call, is_ours: bool) -> Response {
    // Only our own clients acknowledge, and only they know the events that E2B has not.
    let notice = lease
        .notice
        .clone()
        .filter(|_| is_ours)
        .map(|text| event(ProcessEvent::Notice { text }));
    let first = std::iter::once(opening(&output.process)).chain(notice);
    let rest = stream::unfold(
        Some((output, lease, call, false)),
        move |state| async move {
            let (mut output, lease, call, warned) = state?;
            let next = tokio::select! {
                biased;
                error = call.expired() => Err(error),
                next = output.next() => next.map(translate).map_err(Error::from),
                () = lease.sandbox.stalled(), if !warned => Ok(ProcessEvent::Notice { text: dormouse_sandbox::Error::Stalled.to_string() }),
                () = tokio::time::sleep(call.keepalive) => Ok(ProcessEvent::Keepalive {}),
            };
            Some(match next {
                Err(error) => (vec![end(Some(error))], None),
                Ok(last @ ProcessEvent::End { .. }) => (vec![event(last), end(None)], None),
                Ok(next) => {
                    if !is_ours {
                        output.acknowledge(output.offset).await;
                    }
                    let warned = warned || matches!(next, ProcessEvent::Notice { .. });
                    (vec![event(next)], Some((output, lease, call, warned)))
                }
            })
        },
    );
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
            ProcessEvent::End {
                exit_code,
                exited: signal.is_none(),
                status: exit.status.to_string(),
                signal,
            }
        }
    }
}

/// The running processes that were started through the API. It wakes a sleeping sandbox, and boots none.
#[utoipa::path(post, path = "/process.Process/List", security(("sandbox" = [], "token" = [])), responses((status = 200, body = Processes)))]
async fn list_processes(Inside(sandbox): Inside) -> Result<Json<Processes>, RpcError> {
    // Asking one that is awake does not keep it so.
    let all = match sandbox.status() {
        Known {
            guest: Some(guest), ..
        } => guest.processes().await?,
        Known {
            state: State::Cold | State::Failed,
            ..
        } => Vec::new(),
        _ => sandbox.wake().await?.guest.processes().await?,
    };
    let describe = |process: Process| {
        let mut words = process.argv.into_iter();
        let noted = process
            .note
            .and_then(|note| serde_json::from_str(&note).ok())
            .unwrap_or_default();
        let config = Config {
            cmd: words.next().unwrap_or_default(),
            args: words.collect(),
            ..noted
        };
        api::Process {
            pid: process.pid,
            tag: process.tag,
            config,
        }
    };
    Ok(Json(Processes {
        processes: all
            .into_iter()
            .filter(|process| process.running)
            .map(describe)
            .collect(),
    }))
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
        .input(
            selector(control.process),
            control.dormouse.offset,
            &bytes.0,
            false,
        )
        .await
        .map(done)?)
}

/// Passes each message on as it comes, in order.
#[utoipa::path(post, path = "/process.Process/StreamInput", security(("sandbox" = [], "token" = [])),
    request_body(content = StreamedInput, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", description = "One empty message")))]
async fn stream_input(Inside(sandbox): Inside, body: axum::body::Body) -> Response {
    let (mut chunks, mut buffer, mut process) = (body.into_data_stream(), Vec::new(), None);
    let pass_on = async {
        while let Some(chunk) = chunks.next().await {
            buffer.extend_from_slice(&chunk.map_err(Error::invalid)?);
            while let Some(envelope) = Envelope::take(&mut buffer) {
                match envelope.map_err(Error::invalid)? {
                    Envelope::Message(StreamedInput::Start { process: named }) => {
                        process = Some(selector(named))
                    }
                    Envelope::Message(StreamedInput::Data {
                        input: Input::Stdin(bytes) | Input::Pty(bytes),
                    }) => {
                        running(&sandbox)
                            .await?
                            .guest
                            .input(needed(process.clone(), "start")?, None, &bytes.0, false)
                            .await?;
                    }
                    _ => {}
                }
            }
            if buffer.len() > MAX_STREAMED {
                return Err(Error::invalid(format!(
                    "a message may be {} MiB at most",
                    MAX_STREAMED >> 20
                )));
            }
        }
        buffer
            .is_empty()
            .then_some(())
            .ok_or_else(|| Error::invalid("the last message is cut short"))
    };
    pass_on.await.map_or_else(failed, |()| {
        respond(stream::iter([Envelope::Message(json!({})), end(None)]))
    })
}

#[utoipa::path(post, path = "/process.Process/CloseStdin", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn close_stdin(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    Ok(running(&sandbox)
        .await?
        .guest
        .input(selector(control.process), None, &[], true)
        .await
        .map(done)?)
}

/// Signals the process's group.
#[utoipa::path(post, path = "/process.Process/SendSignal", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn send_signal(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let name = needed(control.signal, "signal")?;
    let known = api::SIGNALS
        .iter()
        .find(|(known, _)| name.strip_prefix("SIGNAL_SIG") == Some(known));
    let (_, signal) = known
        .ok_or_else(|| Error::invalid(format!("`{name}` is not a signal that can be sent")))?;
    Ok(running(&sandbox)
        .await?
        .guest
        .signal(selector(control.process), *signal)
        .await
        .map(done)?)
}

/// Resizes the process's terminal.
#[utoipa::path(post, path = "/process.Process/Update", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn update_process(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let size = size(needed(control.pty, "pty")?);
    Ok(running(&sandbox)
        .await?
        .guest
        .resize(selector(control.process), size)
        .await
        .map(done)?)
}

/// Ours: the client has the output before `dormouse.offset`.
#[utoipa::path(post, path = "/process.Process/Acknowledge", security(("sandbox" = [], "token" = [])), request_body = Control, responses((status = 200, description = "Done")))]
async fn acknowledge(Inside(sandbox): Inside, Body(control): Body<Control>) -> Done {
    let offset = needed(control.dormouse.offset, "dormouse.offset")?;
    // It only frees room, and attaching again from an offset does the same.
    if sandbox.status().state == State::Asleep {
        return Ok(done(()));
    }
    Ok(running(&sandbox)
        .await?
        .guest
        .acknowledge(selector(control.process), offset)
        .await
        .map(done)?)
}

/// The variables that the sandbox gives every process.
#[utoipa::path(get, path = "/envs", security(("sandbox" = [], "token" = [])), responses((status = 200, description = "By name")))]
async fn get_variables(Inside(sandbox): Inside) -> Result<Json<dormouse_api::sandbox::Map>> {
    Ok(Json(sandbox.environment().await?))
}
