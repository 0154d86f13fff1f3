//! Harnesses that run in the sandbox and speak the Agent Client Protocol, version 1.
//!
//! The harness stays resident between turns. We offer it no file or terminal methods: it has the sandbox.

mod ahead;

mod prompt;
mod session;
mod signals;
mod translate;
#[path = "connection.rs"]
mod wire;

use dormouse_chat::AcpHarness;
use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;

pub use self::ahead::start_ahead;
use self::prompt::Answered;
use self::wire::Wire;
use crate::error::Error;
use crate::turn::Turn;
use dormouse_chat::Ending;

/// Why talking to the harness went no further.
enum Trouble {
    /// It answered with an error, and may be asked something else.
    Refused {
        message: String,
        no_such_session: bool,
    },
    /// It ended, hung or ran wild, and must be replaced.
    Broken(String),
    Cancelled,
    Ours(Error),
}

impl<E: Into<Error>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self::Ours(error.into())
    }
}

pub async fn run(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &AcpHarness,
) -> Result<Ending, Error> {
    let AcpHarness {
        name,
        spec: harness,
    } = harness;
    match converse(turn, lease, harness).await {
        Ok(ending) => Ok(ending),
        Err(Trouble::Ours(error)) => Err(error),
        Err(Trouble::Refused { message, .. }) => {
            Ok(Ending::error(format!("{name} reports: {message}")))
        }
        Err(Trouble::Cancelled) => {
            wire::discard(turn, lease).await;
            Ok(Ending::cancelled())
        }
        Err(Trouble::Broken(what)) => {
            wire::discard(turn, lease).await;
            Ok(Ending::error(format!("{name} {what}")))
        }
    }
}

async fn converse(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<Ending, Trouble> {
    if !turn.is_delivered() && std::mem::take(&mut turn.cursor.is_session_stale) {
        wire::discard(turn, lease).await;
        turn.cursor.session = None;
    }
    let mut wire = match Wire::resident(turn, lease).await? {
        Some(wire) => wire,
        None => session::open(turn, lease, harness).await?,
    };
    if let Some(session) = wire::process(turn).unused_session.take() {
        turn.cursor.session = Some(session);
        turn.cursor.needs_history = true;
    }
    if let Answered::Ended(ending) = prompt::run(turn, lease, &mut wire).await? {
        return Ok(ending);
    }
    // The harness knew the session when it was asked, and no longer does. It has done nothing with the message.
    turn.cursor.delivered = false;
    session::start_over(
        turn,
        &mut wire,
        harness,
        "it had forgotten the conversation",
    )
    .await?;
    match prompt::run(turn, lease, &mut wire).await? {
        Answered::Ended(ending) => Ok(ending),
        Answered::NoSuchSession => Err(Trouble::Broken(
            "does not know the session that it has just made".into(),
        )),
    }
}
