//! Starts a process from E2B's request.

use axum::response::Response;
use dormouse_api::process::{Config, Start};
use dormouse_http_common::error::{Error, Result};
use dormouse_link::message::{ByteBuf, FailureKind, Mode, Process, Spawn};
use dormouse_sandbox::{Attachment, Lease, Sandbox};
use futures_util::stream;
use serde_json::json;

use super::output::{follow, start_envelope};
use super::terminal_size;
use crate::connect::{Call, end_of_stream, stream_response};

/// A process's variables and folder are left out of lists if they take more than this.
const MAX_NOTE_BYTES: usize = 2048;
const MAX_TAG_BYTES: usize = 256;

enum Started {
    Detached(Process),
    Attached(Box<Attachment>),
}

/// Wakes the sandbox, starts a process, and returns the stream of its events.
pub async fn start(sandbox: &Sandbox, call: Call, request: Start) -> Result<Response> {
    let detached = request.dormouse.detached;
    let client_acknowledges = request.dormouse.acknowledge;
    // E2B's SDKs run everything through bash, and Alpine has none.
    let any_shell_will_do = request.process.cmd == "/bin/bash";
    let spawn = to_spawn(sandbox, &call, request)?;

    let lease = sandbox.wake().await?;
    let started = match spawn_process(&lease, spawn.clone(), detached).await {
        Err(error) if any_shell_will_do && is_missing_program(&error) => {
            tracing::debug!(sandbox = %sandbox.id, "no /bin/bash, so trying /bin/sh");
            spawn_process(&lease, with_plain_shell(spawn), detached).await?
        }
        result => result?,
    };

    Ok(match started {
        Started::Detached(process) => {
            stream_response(stream::iter([start_envelope(&process), end_of_stream()]))
        }
        Started::Attached(attachment) => follow(*attachment, lease, call, client_acknowledges),
    })
}

fn to_spawn(sandbox: &Sandbox, call: &Call, request: Start) -> Result<Spawn> {
    let tag = request.tag;
    if tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG_BYTES) {
        return Err(Error::invalid(format!(
            "a tag may be {MAX_TAG_BYTES} bytes at most"
        )));
    }

    let config = request.process;
    let extras = request.dormouse;
    let note = note_for(&config);
    let argv: Vec<ByteBuf> = match extras.argv {
        Some(argv) => argv.into_iter().map(|word| word.0.into()).collect(),
        None => {
            let words = std::iter::once(config.cmd).chain(config.args);
            words.map(ByteBuf::from).collect()
        }
    };

    // E2B's clients leave processes in the background, and those must not stop when their output
    // goes unread.
    let may_be_left_running = sandbox.lifetime().is_some() && !extras.acknowledge;
    let mode = if extras.detached || may_be_left_running {
        Mode::Detached
    } else {
        Mode::Attached
    };

    Ok(Spawn {
        id: dormouse_base::new_id('p'),
        tag,
        argv,
        env: config.envs,
        user: call.user.clone().unwrap_or_default(),
        cwd: config.cwd.filter(|cwd| !cwd.is_empty()),
        stdin: request.stdin.unwrap_or(true),
        terminal: request.pty.map(terminal_size),
        mode,
        timeout_ms: call.timeout_ms,
        note,
        ..Spawn::default()
    })
}

/// The note that the guest keeps with a process, so that lists can show its variables and folder.
fn note_for(config: &Config) -> Option<String> {
    let noted = Config {
        envs: config.envs.clone(),
        cwd: config.cwd.clone(),
        ..Config::default()
    };
    let note = json!(noted).to_string();
    (note.len() <= MAX_NOTE_BYTES).then_some(note)
}

/// Reads what [`note_for`] has written. A process without such a note has an empty config.
pub fn config_in_note(note: Option<&str>) -> Config {
    match note {
        Some(note) => serde_json::from_str(note).unwrap_or_default(),
        None => Config::default(),
    }
}

async fn spawn_process(
    lease: &Lease,
    spawn: Spawn,
    detached: bool,
) -> Result<Started, dormouse_sandbox::Error> {
    if detached {
        return Ok(Started::Detached(lease.spawn(spawn).await?));
    }
    let attachment = lease.spawn_attached(spawn).await?;
    Ok(Started::Attached(Box::new(attachment)))
}

fn is_missing_program(error: &dormouse_sandbox::Error) -> bool {
    let dormouse_sandbox::Error::Guest(failure) = error else {
        return false;
    };
    matches!(failure.kind, FailureKind::NoProgram)
}

/// Returns the same command as a new process that `/bin/sh` runs.
fn with_plain_shell(spawn: Spawn) -> Spawn {
    let mut argv = vec![ByteBuf::from("/bin/sh")];
    argv.extend(spawn.argv.into_iter().skip(1));
    Spawn {
        id: dormouse_base::new_id('p'),
        argv,
        ..spawn
    }
}
