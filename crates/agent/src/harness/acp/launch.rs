//! Starts a harness's process in the sandbox, attaches to one that is resident, and ends it.

use std::collections::BTreeMap;

use dormouse_chat::{AgentSpec, Approve};
use dormouse_link::message::{ByteBuf, CALLER_VARIABLE, FailureKind, Mode, Spawn, Stderr};
use dormouse_sandbox::{self as sandbox, Lease, SIGKILL};
use dormouse_templates::HarnessSpec;

use super::connection::Connection;
use super::error::{AcpError, Fault};
use crate::turn::{ProcessCursor, Turn};

/// Makes the cursor of a process that is about to be started.
pub async fn new_cursor(lease: &Lease) -> Result<ProcessCursor, AcpError> {
    Ok(ProcessCursor {
        placeholders: placeholders(lease).await?,
        ..ProcessCursor::new(&lease.guest.boot_id())
    })
}

pub async fn spawn(
    process: &ProcessCursor,
    lease: &Lease,
    agent: &AgentSpec,
    harness: &HarnessSpec,
) -> Result<Connection, AcpError> {
    let spawn = Spawn {
        id: process.id.clone(),
        argv: arguments(harness),
        env: environment(process, agent),
        stdin: true,
        stderr: Stderr::Tail,
        mode: Mode::Resident,
        ..Spawn::default()
    };
    lease.spawn(spawn).await?;
    tracing::info!(harness = %agent.harness, process = %process.id, "harness started");

    let output = lease.guest.attach(process.selector(), Some(0)).await?;
    Ok(Connection::new(lease, output))
}

/// Attaches to the process that an earlier turn or server started, if that can still be used.
pub async fn reattach(turn: &mut Turn<'_>, lease: &Lease) -> Result<Option<Connection>, AcpError> {
    let process = match &turn.cursor.process {
        Some(process) if process.ready => process,
        _ => return Ok(None),
    };
    let is_mid_turn = turn.is_delivered();
    if !is_mid_turn && process.placeholders != placeholders(lease).await? {
        tracing::info!("the sandbox's secrets have changed; replacing the harness");
        return Ok(None);
    }

    match lease
        .guest
        .attach(process.selector(), Some(process.read))
        .await
    {
        // A process that has ended in the middle of a turn still has output to read.
        Ok(output) if output.process.running || is_mid_turn => {
            return Ok(Some(Connection::new(lease, output)));
        }
        Ok(_) => {}
        Err(sandbox::Error::Guest(failure)) if failure.kind == FailureKind::NotFound => {
            if is_mid_turn {
                return Err(AcpError::Broken(Fault::ExitedUnobserved));
            }
        }
        Err(error) => return Err(error.into()),
    }
    turn.notice("the harness had ended since the last turn, and is started again");
    Ok(None)
}

/// Ends the harness's process, if there is one. Its session stays on the disk for the next one.
pub async fn kill(turn: &mut Turn<'_>, lease: &Lease) {
    if let Some(process) = turn.cursor.process.take() {
        // The process may have ended already.
        let _ = lease.guest.signal(process.selector(), SIGKILL).await;
    }
}

fn arguments(harness: &HarnessSpec) -> Vec<ByteBuf> {
    let words = harness.command.iter();
    words.map(|word| ByteBuf::from(word.as_str())).collect()
}

fn environment(process: &ProcessCursor, agent: &AgentSpec) -> BTreeMap<String, String> {
    let approve = match agent.approve {
        Approve::Auto => "auto",
        Approve::Ask => "ask",
    };
    let mut env = BTreeMap::new();
    env.insert("DORMOUSE_APPROVE".to_owned(), approve.to_owned());
    // A harness may be started before its chat exists, so it is known by its process's id.
    env.insert(CALLER_VARIABLE.to_owned(), process.id.clone());
    if let Some(model) = &agent.model {
        env.insert("DORMOUSE_MODEL".to_owned(), model.clone());
    }
    env
}

/// The placeholders that stand for the sandbox's secrets in a new process's environment.
async fn placeholders(lease: &Lease) -> Result<Vec<String>, AcpError> {
    let secrets = lease.sandbox.secrets().await?;
    Ok(secrets
        .into_iter()
        .map(|secret| secret.placeholder)
        .collect())
}
