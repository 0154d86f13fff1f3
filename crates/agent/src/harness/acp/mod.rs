//! Harnesses that run in the sandbox and speak the Agent Client Protocol (ACP), version 1.
//!
//! The harness stays resident between turns. It is offered no file or terminal methods, since it
//! has the whole sandbox.
//!
//! | Step | Modules |
//! |---|---|
//! | Start the process, or find it again | [`launch`], [`ahead`] |
//! | Exchange JSON-RPC messages | [`connection`], [`rpc`], [`requester`] |
//! | Read what a message holds | [`incoming`], [`extensions`], [`lenient`] |
//! | Open a session | [`session`] |
//! | Run a prompt | [`prompt`], [`permissions`], [`recorder`] |
//! | Turn updates into events | [`translate`], [`signals`] |

mod ahead;
mod connection;
mod error;
mod extensions;
mod incoming;
mod launch;
mod lenient;
mod permissions;
mod prompt;
mod recorder;
mod requester;
mod rpc;
mod session;
mod signals;
mod translate;

use dormouse_chat::{AcpHarness, Ending};
use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;

pub use self::ahead::start_ahead;
use self::error::{AcpError, Fault};
use self::prompt::PromptOutcome;
use self::requester::Requester;
use crate::error::Error;
use crate::turn::Turn;

/// Runs a turn. A harness that fails gives the turn's ending; an `Err` is a failure on the host.
pub async fn run(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &AcpHarness,
) -> Result<Ending, Error> {
    let name = &harness.name;
    match prompt_in_session(turn, lease, &harness.spec).await {
        Ok(ending) => Ok(ending),
        Err(AcpError::Host(error)) => Err(error),
        Err(AcpError::Refused(refusal)) => Ok(Ending::error(format!("{name} {refusal}"))),
        Err(AcpError::Cancelled) => {
            launch::kill(turn, lease).await;
            Ok(Ending::cancelled())
        }
        Err(AcpError::Broken(fault)) => {
            tracing::warn!(harness = %name, "harness is broken; ending its process");
            launch::kill(turn, lease).await;
            Ok(Ending::error(format!("{name} {fault}")))
        }
    }
}

/// Finds or opens the chat's session, and runs the turn's prompt in it.
async fn prompt_in_session(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<Ending, AcpError> {
    if !turn.is_delivered() && turn.cursor.is_session_stale {
        turn.cursor.is_session_stale = false;
        launch::kill(turn, lease).await;
        turn.cursor.session = None;
    }

    let mut connection = match launch::reattach(turn, lease).await? {
        Some(connection) => connection,
        None => session::open(turn, lease, harness).await?,
    };
    if let Some(session) = turn.process().unused_session.take() {
        turn.cursor.session = Some(session);
        turn.cursor.needs_history = true;
    }
    if let PromptOutcome::Ended(ending) = prompt::run(turn, lease, &mut connection).await? {
        return Ok(ending);
    }

    // The harness knew the session when that was opened, and no longer does. It has done nothing
    // with the message, which can therefore be sent again.
    turn.cursor.delivered = false;
    let reason = "it had forgotten the conversation";
    session::start_over(turn, &mut connection, harness, reason).await?;
    match prompt::run(turn, lease, &mut connection).await? {
        PromptOutcome::Ended(ending) => Ok(ending),
        PromptOutcome::UnknownSession => Err(AcpError::Broken(Fault::ForgotNewSession)),
    }
}
