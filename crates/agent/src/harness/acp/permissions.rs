//! Turns a harness's requests for permission into approvals, and their outcomes into responses.

use agent_client_protocol_schema::v1::{
    PermissionOptionId, RequestPermissionOutcome, RequestPermissionResponse,
    SelectedPermissionOutcome,
};
use dormouse_base::ApprovalId;
use dormouse_chat::{ApprovalTopic, Approve, Event, Outcome, Question};
use serde_json::Value;

use super::error::{AcpError, Fault};
use super::incoming::PermissionRequest;
use super::requester::Requester;
use super::{rpc, translate};
use crate::error::Error;
use crate::turn::Turn;

const MAX_OPEN_APPROVALS: usize = 32;

/// Logs a request as an approval, and responds at once if it needs no person's answer.
///
/// While the turn `is_cancelling`, every request is cancelled.
pub fn ask(
    turn: &mut Turn<'_>,
    request_id: Value,
    request: &PermissionRequest,
    is_cancelling: bool,
) -> Result<(), AcpError> {
    if turn.process().permission_requests.len() == MAX_OPEN_APPROVALS {
        let limit = MAX_OPEN_APPROVALS;
        return Err(AcpError::Broken(Fault::TooManyApprovals { limit }));
    }

    let approval = ApprovalId::generate();
    let question = translate::question(request);
    let outcome = if is_cancelling {
        Some(Outcome::Cancelled)
    } else {
        automatic_outcome(&question, turn.chat.spec.agent.approve)
    };
    tracing::debug!(%approval, is_automatic = outcome.is_some(), "harness asks for permission");
    turn.emit(Event::ApprovalRequested {
        approval: approval.to_string(),
        question,
    });

    match outcome {
        Some(outcome) => {
            respond(turn, request_id, &outcome);
            let approval = approval.into();
            turn.emit(Event::ApprovalResolved { approval, outcome });
        }
        None => turn
            .process()
            .permission_requests
            .push((approval, request_id)),
    }
    Ok(())
}

/// Responds to each request whose approval now has an outcome.
pub async fn respond_to_resolved(turn: &mut Turn<'_>) -> Result<(), Error> {
    let approvals = &turn.context.approvals;
    for (approval, request_id) in std::mem::take(&mut turn.process().permission_requests) {
        match approvals
            .outcome(&turn.chat.id, ApprovalTopic::Turn, &approval)
            .await?
        {
            Some(outcome) => respond(turn, request_id, &outcome),
            None => turn
                .process()
                .permission_requests
                .push((approval, request_id)),
        }
    }
    Ok(())
}

/// Responds to the requests whose approvals expired when an earlier turn ended.
pub fn respond_to_expired(turn: &mut Turn<'_>) {
    for (_, request_id) in std::mem::take(&mut turn.process().permission_requests) {
        respond(turn, request_id, &Outcome::Expired);
    }
}

/// The outcome of a question that no person needs to see.
fn automatic_outcome(question: &Question, approve: Approve) -> Option<Outcome> {
    if question.options.is_empty() {
        return Some(Outcome::Cancelled);
    }
    if approve != Approve::Auto {
        return None;
    }
    let allow = question
        .choose("allow_once")
        .or_else(|| question.choose("allow_always"))?;
    let option = allow.id.clone();
    Some(Outcome::Selected { option })
}

fn respond(turn: &mut Turn<'_>, request_id: Value, outcome: &Outcome) {
    let outcome = match outcome {
        Outcome::Selected { option } => {
            let option = PermissionOptionId::new(option.as_str());
            RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option))
        }
        Outcome::Cancelled | Outcome::Expired => RequestPermissionOutcome::Cancelled,
    };
    rpc::respond(
        turn.process(),
        request_id,
        RequestPermissionResponse::new(outcome),
    );
}
