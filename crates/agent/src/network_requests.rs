//! Turns a refusal by the gateway into a question for the chat's owner.
//!
//! The program in the sandbox has had its 403 and waits for nothing, so these approvals hold up no
//! turn and outlive theirs. No setting answers them: an agent that approves its own actions still
//! cannot widen its own network.

use dormouse_base::ApprovalId;
use dormouse_chat::{
    Approval, ApprovalTopic, Approvals, Chat, Choice, Conversations, Outcome, Question,
};
use dormouse_gateway::Rule;
use dormouse_sandbox::Sandbox;
use dormouse_store::Store;

use crate::context::Context;
use crate::error::Error;

/// The most open questions in a chat. A guest decides what is asked, and a person has to read it.
const MAX_OPEN: usize = 20;

const ONCE: &str = "once";
const ALWAYS: &str = "always";
const NEVER: &str = "never";

fn question(rule: &Rule, is_for_end_user: bool) -> Question {
    let verb = if rule.is_for_requests() {
        "send"
    } else {
        "reach"
    };
    let always = if is_for_end_user {
        "Always allow in this chat"
    } else {
        "Always allow this agent"
    };
    let detail = "It was refused, and will have to try again. \
                  Once lasts to the end of the turn that uses it.";
    Question {
        title: format!("Let the sandbox {verb} {rule}?"),
        detail: Some(detail.into()),
        options: vec![
            Choice::allow_once(ONCE, "Allow once"),
            Choice::allow_always(ALWAYS, always),
            Choice::reject_once("no", "Reject"),
            Choice::reject_always(NEVER, "Never in this chat"),
        ],
        rule: Some(rule.to_string()),
        image: None,
    }
}

/// Asks whether the sandbox may have `rule`, in the chat that most likely needed it.
pub(crate) async fn ask(
    store: &Store,
    conversations: &Conversations,
    sandbox: &Sandbox,
    rule: &Rule,
) -> Result<(), Error> {
    let chats = store.chats_of_sandbox(&sandbox.id).await?;
    let Some(chat) = chats.first() else {
        return Ok(());
    };
    let question = question(rule, sandbox.spec.end_user().is_some());

    // The approvals are read while the transaction holds the only writer, so none is asked twice.
    let mut tx = store.begin().await?;
    let open = conversations
        .approvals
        .open(chat, ApprovalTopic::Network)
        .await?;
    let is_asked = open
        .iter()
        .any(|approval| approval.question.rule == question.rule);
    if is_asked || open.len() >= MAX_OPEN {
        return Ok(());
    }
    let id = ApprovalId::generate();
    Approvals::request(
        &mut tx,
        &sandbox.owner,
        chat,
        ApprovalTopic::Network,
        &id,
        question,
    )
    .await?;
    Ok(conversations.log.commit_and_notify(tx, chat).await?)
}

/// Stores an answer, and its changes to the sandbox's policy and to the agent, in one commit.
pub(crate) async fn answer(
    context: &Context,
    chat: &Chat,
    approval: &Approval,
    option: &str,
) -> Result<(), Error> {
    let rule = approval.question.rule.as_deref().unwrap_or_default();
    let rule = rule
        .parse::<Rule>()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let sandbox = context.sandbox_of(chat);
    // A draft of the policy must be taken before the transaction.
    let draft = match &sandbox {
        Some(sandbox) => Some(sandbox.draft_policy().await),
        None => None,
    };

    let mut tx = context.store.begin().await?;
    let chosen = context
        .approvals
        .record_answer(
            &mut tx,
            &chat.id,
            ApprovalTopic::Network,
            &approval.id,
            option,
        )
        .await?;
    match chosen.as_str() {
        ALWAYS => {
            context
                .agents
                .always_allow(&mut tx, &chat.id, &rule)
                .await?
        }
        NEVER => context.agents.always_deny(&mut tx, &chat.id, &rule).await?,
        _ => {}
    }
    let Some(mut draft) = draft else {
        return Ok(context.log.commit(tx, &chat.id).await?);
    };
    match chosen.as_str() {
        ONCE => rule.add_to(&mut draft.policy.once),
        ALWAYS => rule.add_to(&mut draft.policy.allow),
        NEVER => rule.add_to(&mut draft.policy.deny),
        _ => {}
    }
    draft.save_with(tx).await?;
    context.log.wake_readers(&chat.id);
    Ok(())
}

/// Closes the open questions about rules that the sandbox's policy has gained in some other way.
pub async fn close_granted(context: &Context, sandbox: &Sandbox) -> Result<(), Error> {
    let allowed: Vec<String> = sandbox.policy().allow.iter().map(Rule::to_string).collect();
    let outcome = Outcome::Selected {
        option: "policy".into(),
    };
    for chat in context.store.chats_of_sandbox(&sandbox.id).await? {
        for approval in context
            .approvals
            .open(&chat, ApprovalTopic::Network)
            .await?
        {
            if approval
                .question
                .rule
                .is_some_and(|rule| allowed.contains(&rule))
            {
                context
                    .approvals
                    .withdraw(&chat, ApprovalTopic::Network, Some(&approval.id), &outcome)
                    .await?;
            }
        }
    }
    Ok(())
}
