//! Stops what a chat is doing.

use dormouse_chat::{ApprovalTopic, Chat, Outcome, Sender};

use crate::context::Context;
use crate::error::Error;

/// Cancels the chat's current turn, the task agents below it and its calls that wait for approval.
///
/// Returns the turn's number, if there is one. The owner's later messages still get their turns.
pub async fn cancel(context: &Context, chat: &Chat) -> Result<Option<i64>, Error> {
    let turn = context.queue.cancel_current(&chat.id).await?;
    tracing::info!(chat = %chat.id, turn, "cancel requested");
    halt_task_agents(context, chat).await?;
    withdraw_calls(context, chat).await?;
    Ok(turn)
}

async fn halt_task_agents(context: &Context, chat: &Chat) -> Result<(), Error> {
    // Agents send messages under this lock, so each one is either cancelled here or refused later.
    let _tree = context.lock_tree(chat).await;
    let tasks = context.chats.descendants(chat).await?;
    if tasks.is_empty() {
        return Ok(());
    }

    let mut were_working = Vec::new();
    for task in &tasks {
        if context.queue.halt(&task.id).await? {
            were_working.push(task.spec.name());
        }
    }
    // Their reports would set this chat to work again.
    context.queue.cancel_from(&chat.id, Sender::Agent).await?;
    for task in &tasks {
        withdraw_calls(context, task).await?;
    }

    if !were_working.is_empty() {
        let text = format!(
            "these task agents were stopped: {}",
            were_working.join(", ")
        );
        context.log.notice(&chat.id, text).await?;
    }
    Ok(())
}

async fn withdraw_calls(context: &Context, chat: &Chat) -> Result<(), Error> {
    context
        .approvals
        .withdraw(&chat.id, ApprovalTopic::Call, None, &Outcome::Cancelled)
        .await?;
    Ok(())
}
