//! Asks the user whether a call may be made, and withdraws questions that have become pointless.

use dormouse_base::{CallId, ChatId, UserId, fault};
use dormouse_chat::{ApprovalTopic, Outcome};

use super::question::{self, ALWAYS, ONCE};
use super::record::{Call, CallError, Status, for_audit, set_status, target_of};
use super::{Calls, log_status};
use crate::connections::replaced_message;
use crate::error::Error;
use crate::permission::ToolWithPermission;

impl Calls {
    /// Waits for the user's approval, and then stores the call as `running`.
    ///
    /// Returns the tool as it stands after the answer, since the rules may have changed meanwhile.
    pub(super) async fn request_permission(
        &self,
        call: &mut Call,
    ) -> Result<ToolWithPermission, CallError> {
        self.live.publish(call.clone());
        let (Some(chat), Some(approval)) = (&call.spec.caller.chat, &call.spec.approval) else {
            return Err(CallError::failed("there is no chat to ask in"));
        };

        let question = question::to_make(call);
        let approvals = &self.conversations.approvals;
        let asked = approvals.ask_for_call(chat, approval, question).await;
        let answer = asked.map_err(CallError::failed)?;
        self.check_connection(call).await?;

        let Some(choice) = answer else {
            // A message about the call would set the agent going again.
            call.is_settled = true;
            let reason = "the user did not answer, or stopped the work, so the call was not made";
            return Err(CallError::new(Status::Rejected, reason));
        };
        if choice != ONCE && choice != ALWAYS {
            let reason = "the user has rejected this call; do not try it another way";
            return Err(CallError::new(Status::Rejected, reason));
        }
        fault::step("tool.approved").map_err(CallError::failed)?;
        tracing::info!(%choice, "call approved");

        let tool = self.check_rules_again(call).await?;
        if choice == ALWAYS {
            let allowed = self.allow_always(call, chat).await;
            allowed.map_err(CallError::failed)?;
        }
        self.store_as_running(call).await?;
        Ok(tool)
    }

    async fn check_rules_again(&self, call: &Call) -> Result<ToolWithPermission, CallError> {
        let caller = &call.spec.caller;
        let (namespace, action) = call.spec.path.split_once('.').unwrap_or_default();
        let found = self.catalog.find(caller, namespace, action).await;
        let tool = found.map_err(CallError::failed)?;
        match tool.refusal() {
            Some(reason) => Err(CallError::new(Status::Denied, reason)),
            None => Ok(tool),
        }
    }

    /// Adds a rule that lets the chat's agent call this tool in this role without asking.
    async fn allow_always(&self, call: &Call, chat: &ChatId) -> Result<(), Error> {
        let pattern = format!("{}:{}", call.spec.caller.role.name(), call.spec.path);
        let Some(target) = target_of(call) else {
            return self.grants.allow(chat, &pattern).await;
        };
        self.connections
            .allow(&self.grants, target, chat, &pattern)
            .await
    }

    async fn store_as_running(&self, call: &mut Call) -> Result<(), CallError> {
        set_status(call, Status::Running);
        let updated = self.store.update_call(&for_audit(call)).await;
        let has_row = updated.map_err(CallError::not_recorded)?;
        if !has_row {
            return Err(CallError::failed("its record has been erased"));
        }
        log_status(call);
        Ok(())
    }

    /// Fails a call whose connection has been removed or replaced while it waited.
    pub(super) async fn check_connection(&self, call: &Call) -> Result<(), CallError> {
        if self.is_orphaned(call).await {
            return Err(CallError::failed(replaced_message(call.spec.namespace())));
        }
        Ok(())
    }

    /// Whether the call's namespace now means another connection than it was admitted for, or none.
    async fn is_orphaned(&self, call: &Call) -> bool {
        let name = call.spec.namespace();
        match self.connections.identity(&call.owner, name).await {
            Ok(current) => current != call.spec.connection,
            Err(error) => {
                tracing::warn!(call = %call.id, %error, "cannot look up a call's connection");
                false
            }
        }
    }

    /// Expires the approvals of the owner's calls whose connection is gone. An answer to one would
    /// be refused anyway.
    pub async fn withdraw_orphaned_questions(&self, owner: &UserId) {
        for call in self.live.asking(owner) {
            if let Some(chat) = &call.spec.caller.chat
                && self.is_orphaned(&call).await
            {
                self.withdraw_approval(chat, &call).await;
                self.withdraw_questions(chat, &call.id).await;
            }
        }
    }

    /// Expires the question whether a call may be made.
    async fn withdraw_approval(&self, chat: &ChatId, call: &Call) {
        let Some(approval) = &call.spec.approval else {
            return;
        };
        let approvals = &self.conversations.approvals;
        let withdrawn = approvals
            .withdraw(chat, ApprovalTopic::Call, Some(approval), &Outcome::Expired)
            .await;
        if let Err(error) = withdrawn {
            tracing::warn!(call = %call.id, %error, "cannot withdraw an approval");
        }
    }

    /// Expires the questions that a call has asked while it ran. An answer to one would do nothing.
    pub(super) async fn withdraw_questions(&self, chat: &ChatId, call: &CallId) {
        let approvals = &self.conversations.approvals;
        if let Err(error) = approvals.withdraw_questions_of(chat, call).await {
            tracing::warn!(%call, %error, "cannot withdraw a call's questions");
        }
    }
}
