//! Takes a person's answer to any of a chat's approvals.

use dormouse_base::ApprovalId;
use dormouse_chat::{ApprovalTopic, Chat};

use crate::context::Context;
use crate::error::Error;
use crate::network_requests;

/// Answers an approval. `option` is an option's id or kind.
pub async fn answer(
    context: &Context,
    chat: &Chat,
    id: &ApprovalId,
    option: &str,
) -> Result<(), Error> {
    match context.approvals.get(&chat.id, id).await? {
        (ApprovalTopic::Network, approval) => {
            network_requests::answer(context, chat, &approval, option).await?
        }
        (topic, _) => {
            context
                .approvals
                .answer(&chat.id, topic, id, option)
                .await?
        }
    }
    // The owner has seen the question, so their devices need not be notified of it any more.
    Ok(context.chats.mark_read(chat, chat.last_seq).await?)
}
