//! What a user does to a chat: creating, listing, changing and messaging it.
//!
//! Turns are run by `dormouse_agent`. The caller has already checked that the chat is the user's.

use dormouse_agent::chats::Start;
use dormouse_agent::repository::{self, Watch};
use dormouse_api::chat::{ChatChange, NewMessage};
use dormouse_base::{EndUserId, UserId};
use dormouse_chat::{Approval, Chat};
use dormouse_sandbox::State;

use crate::credentials::Credential;
use crate::{Node, Result, end_users};

/// A chat, with the parts of its present state that are stored elsewhere.
pub struct Summary {
    pub chat: Chat,
    /// How many messages wait in the chat's queue.
    pub waiting: usize,
    pub open_approvals: Vec<Approval>,
    /// The state of the chat's sandbox, if it has one.
    pub sandbox_state: Option<State>,
    /// The branch and the pull request of a repository chat, once it has them.
    pub watch: Option<Watch>,
}

/// A request for a new chat.
pub struct NewChat<'a> {
    pub owner: &'a UserId,
    pub end_user: Option<EndUserId>,
    /// The name of the owner's agent.
    pub agent: &'a str,
    pub start: Start<'a>,
    /// An id that every retry of this request shares. It is stored with the chat.
    pub request_id: Option<String>,
    /// Whether an earlier try may have created the chat already.
    pub is_retry: bool,
}

/// Gathers a chat's present state. This wakes nothing.
pub async fn summarize(node: &Node, chat: Chat) -> Result<Summary> {
    let waiting = node.agent.queue.waiting(&chat.id).await?.len();
    let open_approvals = node.agent.approvals.all_open(&chat.id).await?;
    let watch = if chat.spec.checkout.is_some() {
        repository::watch(&node.agent, &chat.id).await?
    } else {
        None
    };
    let sandbox = node.agent.sandbox_of(&chat);

    Ok(Summary {
        chat,
        waiting,
        open_approvals,
        sandbox_state: sandbox.map(|sandbox| sandbox.status().state),
        watch,
    })
}

/// Creates a chat, or returns the one that an earlier try of the same request created.
pub async fn create(node: &Node, new: NewChat<'_>) -> Result<Summary> {
    if new.is_retry
        && let Some(request_id) = &new.request_id
        && let Some(chat) = node.agent.chats.created_by(new.owner, request_id).await?
    {
        tracing::info!(chat = %chat.id, "retried request found the chat that it had created");
        return summarize(node, chat).await;
    }

    let new = dormouse_agent::chats::NewChat {
        owner: new.owner,
        end_user: new.end_user,
        agent: new.agent,
        start: new.start,
        request_id: new.request_id,
    };
    let chat = dormouse_agent::chats::create(&node.agent, new).await?;
    summarize(node, chat).await
}

/// Lists a user's chats, the most recently active first.
///
/// `end_user` and `agent` each narrow the list to the chats that have them.
pub async fn list(
    node: &Node,
    owner: &UserId,
    end_user: Option<&EndUserId>,
    agent: Option<&str>,
) -> Result<Vec<Summary>> {
    let mut summaries = Vec::new();
    for chat in node.agent.chats.list(owner).await? {
        let is_visible = end_users::is_visible(end_user, chat.spec.end_user.as_ref());
        let has_agent = agent.is_none_or(|agent| agent == chat.agent);
        if is_visible && has_agent {
            summaries.push(summarize(node, chat).await?);
        }
    }
    Ok(summaries)
}

/// Applies the fields that `change` has, and leaves the rest of the chat as it is.
pub async fn change(node: &Node, chat: &Chat, change: ChatChange) -> Result<()> {
    if let Some(title) = &change.title {
        node.agent.chats.rename(chat, title).await?;
    }
    if let Some(wakes) = change.watch {
        repository::set_wakes(&node.agent, chat, wakes).await?;
    }
    if let Some(seq) = change.read {
        node.agent.chats.mark_read(chat, seq).await?;
    }
    Ok(())
}

/// Queues a message, and returns the number of its event.
///
/// A message whose idempotency key the chat has seen before is not stored again.
pub async fn send_message(
    node: &Node,
    chat: &Chat,
    sender: &Credential,
    message: NewMessage,
    idempotency_key: Option<&str>,
) -> Result<i64> {
    record_sender(node, chat, sender).await?;

    let queue = &node.agent.queue;
    let seq = queue
        .send(&chat.id, message.text, &message.files, idempotency_key)
        .await?;
    Ok(seq)
}

/// Records who is directing a chat. The schedules that are added to the chat next are paused when
/// that credential is revoked.
pub async fn record_sender(node: &Node, chat: &Chat, sender: &Credential) -> Result<()> {
    if let Some(sandbox) = node.agent.sandbox_of(chat) {
        sandbox.set_last_visitor(None);
    }
    node.store.set_chat_sender(&chat.id, &sender.id).await?;
    Ok(())
}
