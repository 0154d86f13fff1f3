//! Asks the owner before an agent sees a message that holds a sign-in secret.
//!
//! Invariant: no rule answers this question, and no answer is remembered. The message has been
//! fetched before the owner is asked, so an approval releases exactly that message, to one call.

use dormouse_base::ApprovalId;

use super::Calls;
use super::question::{self, ONCE};
use super::record::{Call, CallError, Status, set_status};
use crate::reply::{Audience, Reply};
use crate::tool::Output;

impl Calls {
    /// Returns the reply's output if the caller may see it, after asking the owner if need be.
    pub(super) async fn release(&self, call: &mut Call, reply: Reply) -> Result<Output, CallError> {
        if let Some(message) = &reply.secret_message
            && Audience::of(&call.spec.caller) == Audience::Agent
        {
            self.ask_to_reveal(call, message).await?;
        }
        Ok(reply.output)
    }

    async fn ask_to_reveal(&self, call: &mut Call, message: &str) -> Result<(), CallError> {
        let caller = &call.spec.caller;
        // A question in an end user's chat would be answered by that end user.
        let (Some(chat), None) = (&caller.chat, &caller.end_user) else {
            let reason = "the message holds a sign-in secret; \
                          only the owner can release it, in a chat of their own";
            return Err(CallError::new(Status::Denied, reason));
        };

        // The stored call stays `running`. The message is only in RAM, so a new server could not
        // go on with it.
        let mut asking = call.clone();
        set_status(&mut asking, Status::Asking);
        self.live.publish(asking);
        tracing::info!("call is asking to reveal a withheld message");

        let approval = ApprovalId::from(format!("{}q0", call.id));
        let question = question::to_reveal(call.spec.namespace(), message);
        let approvals = &self.conversations.approvals;
        let asked = approvals.ask_for_call(chat, &approval, question).await;
        let answer = asked.map_err(CallError::failed)?;
        self.check_connection(call).await?;

        if answer.as_deref() == Some(ONCE) {
            tracing::info!("withheld message revealed");
            return Ok(());
        }
        // With no answer the user may have stopped the work, and a message about the call would
        // set the agent going again.
        call.is_settled |= answer.is_none();
        let reason = "the user has not allowed you to read this message; do not try it another way";
        Err(CallError::new(Status::Rejected, reason))
    }
}
