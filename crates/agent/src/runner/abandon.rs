//! Cancels a turn whose sandbox cannot run, as on a full disk.
//!
//! The turn ends at once, and its processes are killed when the sandbox next runs.

use dormouse_base::ChatId;
use dormouse_chat::Ending;

use crate::context::Context;
use crate::error::Error;
use crate::runner_table::Signals;
use crate::turn::{DISK_POLL_INTERVAL, Preparation, Turn};

/// Runs `work`. Drops it and returns `None` if the turn is cancelled while its sandbox waits for
/// disk space.
pub async fn unless_cancelled_without_disk<T>(
    context: &Context,
    chat: &ChatId,
    signals: &Signals,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        result = Box::pin(work) => Some(result),
        Ok(()) = cancelled_without_disk(context, chat, signals.clone()) => None,
    }
}

async fn cancelled_without_disk(
    context: &Context,
    chat: &ChatId,
    mut signals: Signals,
) -> Result<(), Error> {
    loop {
        // Waiting first spares a short turn the query, and lets an ordinary cancel finish.
        tokio::time::sleep(DISK_POLL_INTERVAL).await;
        if !context.queue.is_cancelled(chat).await? {
            let _ = signals.changed().await;
            continue;
        }
        if let Some(chat) = context.chats.find(chat).await?
            && let Some(sandbox) = context.sandbox_of(&chat)
            && sandbox.waits_for_disk()
        {
            return Ok(());
        }
    }
}

/// Marks the turn's process to be killed when the sandbox next runs. The caller ends the turn.
pub async fn abandon_turn(turn: &mut Turn<'_>) -> Result<Ending, Error> {
    let process = if turn.is_delivered() {
        turn.cursor.process.take()
    } else {
        None
    };
    if let Some(sandbox) = turn.context.sandbox_of(&turn.chat) {
        if let Some(process) = process {
            sandbox.abandon(&process.id).await?;
        }
        sandbox.end_spent_grants().await?;
    }
    turn.notice(
        "the sandbox is waiting for room, so this turn's command will be killed when the sandbox \
         next runs",
    );

    let mut ending = Ending::cancelled();
    if turn.chat.spec.harness.is_builtin() {
        ending.usage = Some(turn.cursor.progress.usage);
    }
    Ok(ending)
}

/// Marks a running step of a repository's set-up to be killed when the sandbox next runs.
pub async fn abandon_set_up(turn: &mut Turn<'_>) -> Result<(), Error> {
    let preparation = turn.cursor.preparation.as_mut();
    if let Some(step) = preparation.and_then(Preparation::abandon_step)
        && let Some(sandbox) = turn.context.sandbox_of(&turn.chat)
    {
        sandbox.abandon(&step.id).await?;
    }
    Ok(())
}
