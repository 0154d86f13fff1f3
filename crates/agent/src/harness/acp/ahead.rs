//! Starts a harness in a spare sandbox, and opens a session in it before there is a chat.

use dormouse_chat::{AcpHarness, AgentSpec, HOME};
use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;

use super::error::AcpError;
use super::requester::Requester;
use super::{launch, session};
use crate::error::Error;
use crate::turn::ProcessCursor;

/// A requester that nobody can cancel, and that has no user to warn.
struct Unattended {
    process: ProcessCursor,
}

impl Requester for Unattended {
    fn process(&mut self) -> &mut ProcessCursor {
        &mut self.process
    }

    async fn signalled(&mut self) {
        std::future::pending().await
    }

    async fn is_cancelled(&self) -> Result<bool, Error> {
        Ok(false)
    }

    async fn warn_user(&mut self, _warning: String) -> Result<(), Error> {
        Ok(())
    }
}

/// Starts the harness with a new session, and returns the cursor of its process.
///
/// The cursor is not `ready`, so a chat that does not take up the session replaces the process.
pub async fn start_ahead(
    lease: Lease,
    agent: &AgentSpec,
    harness: &AcpHarness,
) -> Result<ProcessCursor, Error> {
    let message = match start_with_session(&lease, agent, &harness.spec).await {
        Ok(process) => return Ok(process),
        Err(AcpError::Host(error)) => return Err(error),
        Err(AcpError::Refused(refusal)) => format!("{} {refusal}", agent.harness),
        Err(AcpError::Broken(fault)) => format!("{} {fault}", agent.harness),
        Err(AcpError::Cancelled) => "it was cancelled".to_owned(),
    };
    Err(Error::Invalid(message))
}

async fn start_with_session(
    lease: &Lease,
    agent: &AgentSpec,
    harness: &HarnessSpec,
) -> Result<ProcessCursor, AcpError> {
    let process = launch::new_cursor(lease).await?;
    let mut connection = launch::spawn(&process, lease, agent, harness).await?;
    let mut requester = Unattended { process };

    session::initialize(&mut requester, &mut connection, harness).await?;
    let session = session::create(&mut requester, &mut connection, harness, HOME).await?;
    session::set_mode(
        &mut requester,
        &mut connection,
        harness,
        agent.approve,
        &session,
    )
    .await?;
    Ok(ProcessCursor {
        read: connection.offset(),
        unused_session: Some(session),
        ..requester.process
    })
}
