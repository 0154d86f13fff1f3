//! Asks the owner before an agent sees a message that holds a sign-in secret.
//!
//! Invariant: no rule answers this question, and no answer is remembered. The message has been fetched before the owner
//! is asked, so an approval releases exactly that message, to one call.

use dormouse_api::approval::{Choice, Question};

use crate::connections::replaced;
use crate::record::ONCE;
use crate::{Call, Caller, Output, Role, Status, Tools};

/// Who will see what a connection returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// The owner, or the vault on their behalf.
    Owner,
    /// Anyone else.
    Agent,
}

impl Reader {
    pub fn of(caller: &Caller) -> Self {
        if caller.role == Role::Owner && caller.end_user.is_none() {
            Self::Owner
        } else {
            Self::Agent
        }
    }
}

/// What a connection returns.
pub struct Reply {
    pub output: Output,
    /// Set if the output holds a sign-in secret. It identifies the message to the owner.
    pub secret_message: Option<String>,
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        Self {
            output,
            secret_message: None,
        }
    }
}

fn question(account: &str, message: &str) -> Question {
    let choice = |id: &str, name: &str, kind: &str| Choice {
        id: id.into(),
        name: name.into(),
        kind: kind.into(),
    };
    let warning = "It seems to hold a one-time code, a sign-in link or a password reset.\n\
        Whoever reads it may be able to sign in as you.";
    Question {
        title: "Let the agent read this withheld message?".into(),
        detail: Some(format!("account: {account}\n{message}\n\n{warning}")),
        options: vec![
            choice(ONCE, "Allow once", "allow_once"),
            choice("no", "Reject", "reject_once"),
        ],
        rule: None,
        image: None,
    }
}

impl Tools {
    /// Returns the reply's output if the caller may see it, after asking the owner if need be.
    pub(crate) async fn release(
        &self,
        call: &mut Call,
        reply: Reply,
    ) -> Result<Output, (Status, String)> {
        let caller = call.spec.caller.clone();
        let Some(message) = reply
            .secret_message
            .filter(|_| Reader::of(&caller) == Reader::Agent)
        else {
            return Ok(reply.output);
        };
        // A question in an end user's chat would be answered by that end user.
        let Some(chat) = caller.chat.as_ref().filter(|_| caller.end_user.is_none()) else {
            let why = "the message holds a sign-in secret; only the owner can release it, in a chat of their own";
            return Err((Status::Denied, why.into()));
        };

        // The stored call stays `running`: the message is only in RAM, so a new server cannot go on with it.
        let mut asking = call.clone();
        Status::Asking.set(&mut asking, None);
        self.publish(asking);
        let account = call.spec.namespace();
        let answer = self
            .conversations
            .approvals
            .ask_for_call(
                chat,
                &format!("{}q0", call.id).into(),
                question(account, &message),
            )
            .await;
        let answer = answer.map_err(|error| (Status::Failed, error.to_string()))?;
        if self.is_orphaned(call).await {
            return Err((Status::Failed, replaced(account)));
        }
        if answer.as_deref() != Some(ONCE) {
            // With no answer the user may have stopped the work, and a message would set the agent going again.
            call.is_settled |= answer.is_none();
            let why =
                "the user has not allowed you to read this message; do not try it another way";
            return Err((Status::Rejected, why.into()));
        }
        Ok(reply.output)
    }
}
