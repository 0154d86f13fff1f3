//! Stops a chat's runner while its records are rewritten, so that no turn writes the old text back.

use dormouse_base::ChatId;
use dormouse_chat::{Chat, Error as ChatError, Event};
use serde_json::Value;

use crate::context::Context;
use crate::error::Result;
use crate::turn::Cursor;

/// Runs `work` while the chat's runner is stopped.
///
/// A turn that was under way then goes on from what is stored, as after a restart. At the next
/// message, the harness starts a new session from the rewritten log.
pub async fn rewrite<T>(
    context: &Context,
    chat: &Chat,
    work: impl Future<Output = T>,
) -> Result<T> {
    let _tree = context.lock_tree(chat).await;
    let rewriting = rewrite_stopped(context, &chat.id, work);
    let result = context.runners.while_stopped(&chat.id, rewriting).await;
    context.log.wake_readers(&chat.id);
    context.queue.signal(&chat.id);
    result
}

/// Has the harness start a new session at the next message. The chat's log stays as it is.
pub async fn retire_session(context: &Context, chat: &Chat) -> Result<()> {
    let _tree = context.lock_tree(chat).await;
    let marking = mark_session_stale(context, &chat.id);
    let result = context.runners.while_stopped(&chat.id, marking).await;
    context.queue.signal(&chat.id);
    result
}

/// Runs `work`, and notes it in the cursor and the log. The chat's runner must be stopped.
async fn rewrite_stopped<T>(
    context: &Context,
    chat: &ChatId,
    work: impl Future<Output = T>,
) -> Result<T> {
    // This comes first, since after a crash a second try may find nothing left to rewrite.
    mark_session_stale(context, chat).await?;
    let output = work.await;

    let mut tx = context.store.begin().await?;
    tx.append_event(chat, &Event::Forgotten).await?;
    tx.commit().await?;
    Ok(output)
}

/// Stores that the harness's session must be replaced. The chat's runner must be stopped.
async fn mark_session_stale(context: &Context, chat: &ChatId) -> Result<()> {
    let store = &context.store;
    if store.chat::<Value>(chat).await?.is_none() {
        return Err(ChatError::NoChat(chat.clone()).into());
    }

    let mut cursor: Cursor = store.cursor(chat).await?;
    cursor.is_session_stale = true;
    // Between turns the outbox may still have the last prompt, for a process that will be replaced.
    if !cursor.delivered
        && let Some(process) = &mut cursor.process
    {
        process.outbox.clear();
    }

    let mut tx = store.begin().await?;
    tx.set_cursor(chat, &cursor).await?;
    Ok(tx.commit().await?)
}
