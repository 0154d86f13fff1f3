//! Cancelling a turn whose sandbox cannot run, as on a full disk. The turn ends at once, and its processes are ended
//! when the sandbox next runs.

use tokio::sync::watch;

use crate::repository::Preparation;
use crate::turn::{LOOK_FOR_ROOM_EVERY, Turn};
use crate::{BUILTIN, Chats, Ending, Error};

impl Chats {
    /// Runs `work`. Drops it and returns `None` if the turn is cancelled while its sandbox waits for disk space.
    pub(crate) async fn unless_cancelled_without_disk<T>(
        &self,
        chat: &str,
        pokes: &watch::Receiver<()>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            done = Box::pin(work) => Some(done),
            Ok(()) = self.cancelled_without_disk(chat, pokes.clone()) => None,
        }
    }

    async fn cancelled_without_disk(
        &self,
        chat: &str,
        mut pokes: watch::Receiver<()>,
    ) -> Result<(), Error> {
        loop {
            // Waiting first spares a short turn the query, and lets an ordinary cancel finish.
            tokio::time::sleep(LOOK_FOR_ROOM_EVERY).await;
            if !self.is_cancelled(chat).await? {
                let _ = pokes.changed().await;
                continue;
            }
            let row: Option<crate::Chat> = self.store.chat(chat).await?;
            let sandbox = row.and_then(|row| self.sandboxes.get(&row.sandbox).ok());
            if sandbox.is_some_and(|sandbox| sandbox.waits_for_disk()) {
                return Ok(());
            }
        }
    }

    /// Marks the turn's process to be killed when the sandbox next runs. The caller ends the turn.
    pub(crate) async fn abandon(&self, turn: &mut Turn<'_>) -> Result<Ending, Error> {
        let is_delivered = turn.is_delivered();
        let process = turn.cursor.process.take_if(|_| is_delivered);
        if let Ok(sandbox) = self.sandboxes.get(&turn.chat.sandbox) {
            if let Some(process) = process {
                sandbox.abandon(&process.id).await?;
            }
            sandbox.end_spent_grants().await?;
        }
        turn.notice(
            "the sandbox is waiting for room, so this turn's command will be killed when the sandbox next runs",
        );
        let is_builtin = turn.chat.spec.agent.harness == BUILTIN;
        let usage = is_builtin.then_some(turn.cursor.progress.usage);
        Ok(Ending {
            usage,
            ..Ending::cancelled()
        })
    }

    /// If a step of a repository's set-up is under way, marks it to be killed when the sandbox next runs.
    pub(crate) async fn abandon_set_up(&self, turn: &mut Turn<'_>) -> Result<(), Error> {
        let step = turn
            .cursor
            .preparation
            .as_mut()
            .and_then(Preparation::abandon_step);
        if let (Some(step), Ok(sandbox)) = (step, self.sandboxes.get(&turn.chat.sandbox)) {
            sandbox.abandon(&step.id).await?;
        }
        Ok(())
    }
}
