//! Starts a harness and opens a session in it before there is a chat.

use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;

use super::wire::{self, Caller, Wire};
use super::{Trouble, session};
use crate::error::Error;
use crate::turn::ProcessCursor;
use dormouse_chat::AgentSpec;
use dormouse_chat::HOME;

/// A caller that nobody can cancel, and that has no log.
struct Unattended(ProcessCursor);

impl Caller for Unattended {
    fn process(&mut self) -> &mut ProcessCursor {
        &mut self.0
    }

    async fn signalled(&mut self) {
        std::future::pending().await
    }

    async fn is_cancelled(&self) -> Result<bool, Error> {
        Ok(false)
    }

    async fn complain(&mut self, _: String) -> Result<(), Error> {
        Ok(())
    }
}

/// The cursor is not `ready`, so a chat that does not take up the session replaces the process.
pub async fn start_ahead(
    lease: Lease,
    agent: &AgentSpec,
    harness: &dormouse_chat::AcpHarness,
) -> Result<ProcessCursor, Error> {
    match open(&lease, agent, &harness.spec).await {
        Ok(process) => Ok(process),
        Err(Trouble::Ours(error)) => Err(error),
        Err(Trouble::Refused { message, .. }) => Err(Error::Invalid(format!(
            "{} reports: {message}",
            agent.harness
        ))),
        Err(Trouble::Broken(what)) => Err(Error::Invalid(format!("{} {what}", agent.harness))),
        Err(Trouble::Cancelled) => Err(Error::Invalid("it was cancelled".into())),
    }
}

async fn open(
    lease: &Lease,
    agent: &AgentSpec,
    harness: &HarnessSpec,
) -> Result<ProcessCursor, Trouble> {
    let mut caller = Unattended(wire::new_process(lease).await?);
    let mut wire = Wire::spawn(&caller.0, lease, agent, harness).await?;
    session::initialize(&mut caller, &mut wire, harness).await?;
    let session = session::create(&mut caller, &mut wire, harness, HOME).await?;
    session::set_mode(&mut caller, &mut wire, harness, agent.approve, &session).await?;
    Ok(ProcessCursor {
        read: wire.offset(),
        unused_session: Some(session),
        ..caller.0
    })
}
