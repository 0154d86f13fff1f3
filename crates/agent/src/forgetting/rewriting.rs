//! Lets what is stored of a chat be rewritten, in order to forget something, without a turn writing the old text back.

use crate::context::Context;
use crate::error::Error;
use crate::turn::Cursor;
use dormouse_base::ChatId;
use dormouse_chat::{Chat, Event};

/// Runs `rewrite` while the chat's runner is stopped. A turn that was under way then goes on from what is stored,
/// as after a restart, and the harness starts a new session from the rewritten log at the next message.
pub async fn rewrite<T>(
    context: &Context,
    chat: &Chat,
    rewrite: impl Future<Output = T>,
) -> Result<T, Error> {
    let _alone = context.lock_tree(chat).await;
    let rewritten = context
        .runners
        .while_stopped(&chat.id, rewrite_stopped(context, &chat.id, rewrite))
        .await;
    context.log.wake_readers(&chat.id);
    context.queue.signal(&chat.id);
    rewritten
}

/// Has the harness start a new session at the next message, for a chat whose own log stays as it is.
pub async fn retire_session(context: &Context, chat: &Chat) -> Result<(), Error> {
    let _alone = context.lock_tree(chat).await;
    let marked = context
        .runners
        .while_stopped(&chat.id, mark_session_stale(context, &chat.id))
        .await;
    context.queue.signal(&chat.id);
    marked
}

/// The chat's runner must be stopped.
async fn mark_session_stale(context: &Context, chat: &ChatId) -> Result<(), Error> {
    if context
        .store
        .chat::<serde_json::Value>(chat)
        .await?
        .is_none()
    {
        return Err(dormouse_chat::Error::NoChat(chat.clone()).into());
    }
    let mut cursor: Cursor = context.store.cursor(chat).await?;
    cursor.is_session_stale = true;
    // Between turns the outbox may still have the last prompt, for a process that will now be replaced.
    if !cursor.delivered
        && let Some(process) = &mut cursor.process
    {
        process.outbox.clear();
    }
    let mut tx = context.store.begin().await?;
    tx.set_cursor(chat, &cursor).await?;
    Ok(tx.commit().await?)
}

async fn rewrite_stopped<T>(
    context: &Context,
    chat: &ChatId,
    rewrite: impl Future<Output = T>,
) -> Result<T, Error> {
    // This comes first, since after a crash a second try may find nothing left to rewrite.
    mark_session_stale(context, chat).await?;
    let rewritten = rewrite.await;

    let mut tx = context.store.begin().await?;
    tx.append_event(chat, &Event::Forgotten).await?;
    tx.commit().await?;
    Ok(rewritten)
}
