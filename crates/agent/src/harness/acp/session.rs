//! Starts a harness and gets it back into the chat's conversation: by `session/resume`, else by `session/load` with the
//! replay thrown away, else in a new session that is told the history. Each step has a time limit.

use std::time::Duration;

use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::wire::{self, Caller, Wire, process};
use super::{Trouble, signals};
use crate::turn::Turn;
use dormouse_chat::Approve;

/// A replay may trail its answer. It is taken to be over after this much silence.
const QUIET: Duration = Duration::from_millis(250);
const MAX_LIST_PAGES: usize = 10;

#[derive(Clone, Copy)]
pub struct Abilities {
    resume: bool,
    load: bool,
    list: bool,
}

pub async fn open(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<Wire, Trouble> {
    if let Some(api) = &harness.api
        && lease.sandbox.secrets().await?.is_empty()
    {
        let (name, host) = (&api.secret, &api.host);
        turn.notice(format!(
            "this agent has no API key; give it one with `dormouse secret set {name} --host {host}`"
        ));
    }
    let (mut wire, can) = start(turn, lease, harness).await?;
    let Some(session) = turn.cursor.session.clone() else {
        return new_session(turn, &mut wire, harness).await.map(|()| wire);
    };

    let mut failures = Vec::new();
    let mut unchecked = false;
    for method in [
        can.resume.then_some("session/resume"),
        can.load.then_some("session/load"),
    ]
    .into_iter()
    .flatten()
    {
        let failure = match reopen(turn, &mut wire, harness, method, &session, can).await {
            // With no list to look in, only a load's replay can show that the harness remembers.
            Ok(true) if method == "session/resume" && !can.list && can.load => {
                unchecked = true;
                continue;
            }
            Ok(true) => None,
            Err(Trouble::Refused {
                no_such_session: false,
                ..
            }) if unchecked => None,
            Ok(false) => Some(format!(
                "after `{method}` it had forgotten the conversation"
            )),
            Err(Trouble::Refused { message, .. }) => Some(format!("`{method}` failed: {message}")),
            Err(Trouble::Broken(what)) => {
                wire = start(turn, lease, harness).await?.0;
                Some(format!("it {what}"))
            }
            Err(other) => return Err(other),
        };
        let Some(failure) = failure else {
            if !failures.is_empty() {
                turn.notice(format!(
                    "the harness could not resume its session ({}), so it was loaded instead",
                    failures.join("; ")
                ));
            }
            return finish(turn, &mut wire, harness, session)
                .await
                .map(|()| wire);
        };
        failures.push(failure);
    }
    let why = if failures.is_empty() {
        "it has no way to".into()
    } else {
        failures.join("; ")
    };
    start_over(turn, &mut wire, harness, &why)
        .await
        .map(|()| wire)
}

pub async fn start_over(
    turn: &mut Turn<'_>,
    wire: &mut Wire,
    harness: &HarnessSpec,
    why: &str,
) -> Result<(), Trouble> {
    turn.notice(format!(
        "the harness could not resume its session ({why}), so it starts a new one from this chat's log"
    ));
    new_session(turn, wire, harness).await
}

fn patience(harness: &HarnessSpec) -> Duration {
    Duration::from_secs(harness.timeout_seconds)
}

async fn start(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<(Wire, Abilities), Trouble> {
    wire::discard(turn, lease).await;
    let process = wire::new_process(lease).await?;
    turn.cursor.process = Some(process.clone());
    turn.commit().await?; // So that a later server can end it.

    let mut wire = Wire::spawn(&process, lease, &turn.chat.spec.agent, harness).await?;
    let abilities = initialize(turn, &mut wire, harness).await?;
    Ok((wire, abilities))
}

pub async fn initialize(
    caller: &mut impl Caller,
    wire: &mut Wire,
    harness: &HarnessSpec,
) -> Result<Abilities, Trouble> {
    let hello = json!({
        "protocolVersion": 1,
        "clientInfo": {"name": "dormouse", "version": env!("CARGO_PKG_VERSION")},
        "clientCapabilities": {"session": {"notices": {}}},
    });
    let (answer, _) = wire
        .call(caller, "initialize", hello, patience(harness))
        .await?;
    if answer["protocolVersion"]
        .as_u64()
        .is_some_and(|version| version != 1)
    {
        return Err(Trouble::Broken(format!(
            "speaks version {} of ACP, and dormouse speaks 1",
            answer["protocolVersion"]
        )));
    }
    let offered = &answer["agentCapabilities"];
    let has = |name: &str| {
        !matches!(
            offered["sessionCapabilities"][name],
            Value::Null | Value::Bool(false)
        )
    };
    Ok(Abilities {
        resume: has("resume"),
        list: has("list"),
        load: offered["loadSession"] == true,
    })
}

/// Whether the harness then seems to remember the conversation.
async fn reopen(
    turn: &mut Turn<'_>,
    wire: &mut Wire,
    harness: &HarnessSpec,
    method: &str,
    session: &str,
    can: Abilities,
) -> Result<bool, Trouble> {
    let folder = turn.chat.spec.working_folder();
    let params = json!({"sessionId": session, "cwd": folder, "mcpServers": [], "_meta": signals::subscription()});
    let (_, mut replayed) = wire.call(turn, method, params, patience(harness)).await?;
    let latest = Instant::now() + patience(harness);
    while let Some(message) = wire
        .overhear(turn, latest.min(Instant::now() + QUIET))
        .await?
    {
        replayed += usize::from(message.is_conversation());
    }
    match method {
        "session/load" => Ok(replayed > 0),
        _ if can.list => is_listed(turn, wire, harness, session).await,
        _ => Ok(true),
    }
}

async fn is_listed(
    turn: &mut Turn<'_>,
    wire: &mut Wire,
    harness: &HarnessSpec,
    session: &str,
) -> Result<bool, Trouble> {
    let mut params = json!({"cwd": turn.chat.spec.working_folder()});
    for _ in 0..MAX_LIST_PAGES {
        let page = match wire
            .call(turn, "session/list", params.clone(), patience(harness))
            .await
        {
            Err(Trouble::Refused { .. }) => break,
            page => page?.0,
        };
        if page["sessions"]
            .as_array()
            .is_some_and(|sessions| sessions.iter().any(|listed| listed["sessionId"] == session))
        {
            break;
        }
        if page["nextCursor"].is_null() {
            return Ok(false);
        }
        params["cursor"] = page["nextCursor"].clone();
    }
    Ok(true)
}

async fn new_session(
    turn: &mut Turn<'_>,
    wire: &mut Wire,
    harness: &HarnessSpec,
) -> Result<(), Trouble> {
    process(turn).ready = false;
    let folder = turn.chat.spec.working_folder().to_owned();
    let session = create(turn, wire, harness, &folder).await?;
    turn.cursor.needs_history = true;
    finish(turn, wire, harness, session).await
}

/// Returns the new session's id.
pub async fn create(
    caller: &mut impl Caller,
    wire: &mut Wire,
    harness: &HarnessSpec,
    folder: &str,
) -> Result<String, Trouble> {
    let params = json!({"cwd": folder, "mcpServers": [], "_meta": signals::subscription()});
    let (made, _) = wire
        .call(caller, "session/new", params, patience(harness))
        .await?;
    let session = match made["sessionId"].as_str() {
        Some(session) if session.len() <= 1024 => session,
        _ => return Err(Trouble::Broken("made a session and gave it no id".into())),
    };
    if harness.needs_title {
        let params = json!({"sessionId": session, "title": "chat"});
        wire.call(caller, "session/set_title", params, patience(harness))
            .await?;
    }
    Ok(session.to_owned())
}

/// Harnesses forget their mode, so it is set in every session that is opened.
pub async fn set_mode(
    caller: &mut impl Caller,
    wire: &mut Wire,
    harness: &HarnessSpec,
    approve: Approve,
    session: &str,
) -> Result<(), Trouble> {
    let mode = if approve == Approve::Auto {
        &harness.auto_mode
    } else {
        &harness.ask_mode
    };
    if let Some(mode) = mode {
        wire.call(
            caller,
            "session/set_mode",
            json!({"sessionId": session, "modeId": mode}),
            patience(harness),
        )
        .await?;
    }
    Ok(())
}

async fn finish(
    turn: &mut Turn<'_>,
    wire: &mut Wire,
    harness: &HarnessSpec,
    session: String,
) -> Result<(), Trouble> {
    let approve = turn.chat.spec.agent.approve;
    set_mode(turn, wire, harness, approve, &session).await?;
    turn.cursor.session = Some(session);
    process(turn).read = wire.offset();
    process(turn).ready = true;
    Ok(())
}
