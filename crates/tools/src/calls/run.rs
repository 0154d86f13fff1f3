//! Takes an admitted call to its end: makes it, records the outcome, and tells the agent.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use dormouse_base::{ChatId, fault};
use futures_util::FutureExt;
use serde_json::json;

use super::record::{
    Call, CallError, Status, for_audit, for_audit_with_output, set_error, set_status, target_of,
};
use super::{Calls, log_status};
use crate::connections::replaced_message;
use crate::permission::ToolWithPermission;
use crate::reply::{Audience, Reply};
use crate::tool::{Effect, FailureMessage, Output};

/// How long a caller has to come for a result before its agent is sent a message.
const COLLECTION_TIME: Duration = Duration::from_secs(10);

impl Calls {
    /// Runs a call that has just been stored as `asking` or `running`.
    pub(super) async fn run(&self, call: Call, tool: ToolWithPermission) {
        if Status::of(&call) == Status::Asking {
            self.ask_then_make(call).await;
        } else {
            self.make(call, &tool).await;
        }
    }

    /// Goes on with a call that an earlier server has left.
    pub(super) async fn resume(&self, call: Call) {
        if call.ended_at.is_some() {
            self.live.publish(call.clone());
            self.settle(call).await;
        } else if Status::of(&call) == Status::Asking {
            log_status(&call);
            self.ask_then_make(call).await;
        } else {
            let reason = "the server stopped while it was being made";
            let error = CallError::new(Status::Unknown, reason);
            self.finish(call, Err(error), None).await;
        }
    }

    async fn ask_then_make(&self, mut call: Call) {
        let permitted = self.request_permission(&mut call).await;
        match permitted {
            Ok(tool) => self.make(call, &tool).await,
            Err(error) => self.finish(call, Err(error), None).await,
        }
    }

    /// Makes a call that is stored as `running`, and finishes it.
    async fn make(&self, mut call: Call, tool: &ToolWithPermission) {
        self.live.publish(call.clone());
        let outcome = self.fetch_output(&mut call, tool).await;
        self.finish(call, outcome, Some(tool.tool.effect)).await;
    }

    async fn fetch_output(
        &self,
        call: &mut Call,
        tool: &ToolWithPermission,
    ) -> Result<Output, CallError> {
        let only_reads = tool.tool.effect == Effect::Read;
        let reply = match self.invoke_catching_panics(call, tool).await {
            Ok(reply) => reply,
            Err(FailureMessage::OutcomeUnknown(reason)) if !only_reads => {
                return Err(CallError::new(Status::Unknown, reason));
            }
            Err(FailureMessage::OutcomeUnknown(reason) | FailureMessage::Failed(reason)) => {
                return Err(CallError::new(Status::Failed, reason));
            }
        };

        match self.release(call, reply).await {
            // The call may have changed something, so it must not be reported as refused.
            Err(error) if !only_reads => {
                tracing::info!("call's result is withheld");
                let reason = error.reason;
                let text = format!("The call was made, but its result is withheld: {reason}");
                Ok(Output::new(text, json!({"withheld": true})))
            }
            released => released,
        }
    }

    async fn invoke_catching_panics(
        &self,
        call: &Call,
        tool: &ToolWithPermission,
    ) -> Result<Reply, FailureMessage> {
        let caught = AssertUnwindSafe(self.invoke(call, tool))
            .catch_unwind()
            .await;
        if call.spec.approval.is_some() {
            fault::step("tool.made")
                .map_err(|error| FailureMessage::OutcomeUnknown(error.to_string()))?;
        }
        match caught {
            Ok(result) => result,
            Err(_panic) => Err(FailureMessage::OutcomeUnknown(
                "it met a bug; see the server's log".into(),
            )),
        }
    }

    /// Hands a call to its connection or its built-in namespace.
    async fn invoke(
        &self,
        call: &Call,
        tool: &ToolWithPermission,
    ) -> Result<Reply, FailureMessage> {
        let caller = &call.spec.caller;
        let action = &tool.tool.action;
        let input = &call.spec.input;

        if let Some(target) = target_of(call) {
            let reader = Audience::of(caller);
            let effect = tool.tool.effect;
            return self
                .connections
                .call(target, action, effect, input, reader)
                .await;
        }
        let Some(namespace) = self.catalog.builtin(&tool.namespace) else {
            return Err(FailureMessage::Failed(replaced_message(&tool.namespace)));
        };
        let output = namespace.call(caller, &call.id, action, input).await?;
        Ok(Reply::from(output))
    }

    /// Ends a call. `effect` is that of its tool, if this server has made the call.
    async fn finish(
        &self,
        mut call: Call,
        outcome: Result<Output, CallError>,
        effect: Option<Effect>,
    ) {
        match outcome {
            Ok(output) => {
                set_status(&mut call, Status::Done);
                call.spec.output = Some(output);
            }
            Err(error) => set_error(&mut call, error),
        }
        log_status(&call);
        // A caller that is waiting needs no message, and one without a chat can get none.
        call.is_settled |= self.live.is_awaited(&call.id) || call.spec.caller.chat.is_none();

        let stored = if effect == Some(Effect::Read) {
            // What a tool has only read is not stored. Since nothing has changed, the end need not
            // be durable before the caller hears of it.
            let stored = for_audit(&call);
            self.publish_end(&stored, call.spec.output.take());
            self.save(&stored).await;
            stored
        } else {
            let stored = for_audit_with_output(&call);
            self.save(&stored).await;
            self.publish_end(&stored, call.spec.output.take());
            stored
        };

        if let Some(chat) = &stored.spec.caller.chat {
            let status = Status::of(&stored);
            if status != Status::Done {
                self.withdraw_questions(chat, &stored.id).await;
            }
            if status == Status::Unknown {
                self.tell_user_of_unknown_outcome(chat, &stored).await;
            }
        }
        self.settle(stored).await;
    }

    /// Shows an ended call to its followers, with its whole output.
    fn publish_end(&self, stored: &Call, output: Option<Output>) {
        let mut call = stored.clone();
        call.spec.size += output.as_ref().map_or(0, Output::size);
        call.spec.output = output;
        self.live.publish(call);
    }

    async fn save(&self, call: &Call) {
        if let Err(error) = self.store.update_call(call).await {
            tracing::warn!(%error, "cannot record the end of a call");
        }
    }

    async fn tell_user_of_unknown_outcome(&self, chat: &ChatId, call: &Call) {
        let path = &call.spec.path;
        let reason = call.spec.error.as_deref().unwrap_or_default();
        let text = format!("the outcome of {path} is unknown: {reason}. It is not repeated");
        // The chat may have been deleted.
        if let Err(error) = self.conversations.log.notice(chat, text).await {
            tracing::warn!(%error, "cannot tell the user that a call's outcome is unknown");
        }
    }

    /// Sends the agent a message about an ended call, unless it comes for the result by itself.
    async fn settle(&self, mut call: Call) {
        if call.is_settled {
            return;
        }
        let Some(chat) = &call.spec.caller.chat else {
            return;
        };

        tokio::time::sleep(COLLECTION_TIME).await;
        if !self.live.is_collected(&call.id) {
            self.tell_agent_of_end(chat, &call).await;
        }
        call.is_settled = true;
        self.save(&call).await;
    }

    async fn tell_agent_of_end(&self, chat: &ChatId, call: &Call) {
        // The chat may have been deleted.
        let Ok(chat) = self.conversations.chats.by_id(chat).await else {
            return;
        };
        let text = format!(
            "Your call of {} has ended as `{}`. `tools async wait {}` prints its result.",
            call.spec.path, call.status, call.id
        );
        let queue = &self.conversations.queue;
        if let Err(error) = queue.tell_of_call(&chat, &call.id, text).await {
            tracing::warn!(%error, "cannot tell the agent that its call has ended");
        }
    }
}
