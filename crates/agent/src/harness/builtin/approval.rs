//! Asks a person to approve one of the model's calls, and waits for the answer.

use dormouse_base::{ApprovalId, clip};
use dormouse_chat::{ApprovalTopic, Approve, Choice, Event, Outcome, Question};

use super::AgentLoop;
use super::tools::Action;
use crate::error::Error;

/// The id of the option that approves a call.
const ALLOW: &str = "allow";
const MAX_TITLE: usize = 1024;

impl AgentLoop<'_, '_> {
    /// Whether `action` may be carried out. This waits for a person if the action needs one.
    pub(super) async fn is_approved(&mut self, action: &Action) -> Result<bool, Error> {
        if self.turn.chat.spec.agent.approve == Approve::Auto {
            return Ok(true);
        }
        let Some(effect) = action.effect_to_approve() else {
            return Ok(true);
        };

        let approval = match self.progress().approval.clone() {
            Some(asked_earlier) => asked_earlier,
            None => self.request_approval(question(action, effect)).await?,
        };
        let outcome = self.wait_for_outcome(&approval).await?;
        let is_allowed = matches!(outcome, Outcome::Selected { option } if option == ALLOW);
        tracing::debug!(%approval, is_allowed, "approval resolved");
        Ok(is_allowed)
    }

    async fn request_approval(&mut self, question: Question) -> Result<ApprovalId, Error> {
        let approval = ApprovalId::generate();
        self.progress_mut().approval = Some(approval.clone());
        self.turn.emit(Event::ApprovalRequested {
            approval: approval.to_string(),
            question,
        });
        self.turn.commit().await?;
        Ok(approval)
    }

    async fn wait_for_outcome(&mut self, approval: &ApprovalId) -> Result<Outcome, Error> {
        let context = self.turn.context;
        loop {
            let chat = &self.turn.chat.id;
            if let Some(outcome) = context
                .approvals
                .outcome(chat, ApprovalTopic::Turn, approval)
                .await?
            {
                return Ok(outcome);
            }
            if self.turn.is_cancelled().await? {
                self.turn.cancel_approvals().await?;
                continue;
            }
            // A person may take hours, and the sandbox can sleep meanwhile.
            *self.lease = None;
            self.turn.signalled().await;
        }
    }
}

fn question(action: &Action, effect: String) -> Question {
    let allow = Choice {
        id: ALLOW.into(),
        name: "Allow".into(),
        kind: "allow_once".into(),
    };
    let reject = Choice {
        id: "reject".into(),
        name: "Reject".into(),
        kind: "reject_once".into(),
    };
    Question {
        title: clip(&action.title(), MAX_TITLE),
        detail: Some(effect),
        options: vec![allow, reject],
        rule: None,
        image: None,
    }
}
