//! One turn: a message, and the agent's work on it.
//!
//! A harness adds events to the [`Turn`] and moves its [`Cursor`]. A commit stores both together,
//! and only then may the harness acknowledge output or send input.

pub mod blocks;
mod commit;
mod cursor;
mod draft;
mod events;

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{ChatId, now};
use dormouse_chat::{ApprovalTopic, Chat, Event, File};
use dormouse_sandbox::{Lease, Sandbox};

pub use self::cursor::{ContextSize, Cursor, LoopProgress, Preparation, ProcessCursor, Stage};
use crate::context::Context;
use crate::error::Error;
use crate::runner_table::Signals;

/// How often a turn that waits for disk space looks again.
pub const DISK_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a message that no person sent waits for RAM, disk or quota before its turn fails.
const UNATTENDED_TIMEOUT_MS: i64 = 3_600_000;

pub struct Turn<'a> {
    pub context: &'a Arc<Context>,
    pub chat: Chat,
    /// The number of the message, which also names the turn.
    pub seq: i64,
    /// The message's text.
    pub text: String,
    /// The message's files.
    pub files: Vec<File>,
    pub cursor: Cursor,
    /// The `builtin` harness's messages to and from the model, to be added at the next commit.
    pub new_steps: Vec<dormouse_model::Message>,
    /// Whether the next commit drops the stored steps before it adds `new_steps`.
    pub replaces_steps: bool,

    /// The events that the next commit stores.
    events: Vec<Event>,
    /// How many of `events` come before the draft.
    before_draft: usize,
    /// Until when the turn may wait for resources. Only an unattended turn may.
    may_wait_until: Option<i64>,
    signals: Signals,
}

impl<'a> Turn<'a> {
    /// Starts the turn of the chat's oldest waiting message, or resumes it from its cursor.
    pub async fn next(
        context: &'a Arc<Context>,
        chat: &ChatId,
        signals: Signals,
    ) -> Result<Option<Self>, Error> {
        let Some(message) = context.queue.current(chat).await? else {
            return Ok(None);
        };
        let Some(chat) = context.chats.find(chat).await? else {
            return Ok(None);
        };
        let Some(entry) = context.log.entry(&chat.id, message.seq).await? else {
            return Ok(None);
        };
        let Event::UserMessage {
            text, files, from, ..
        } = entry.body
        else {
            return Ok(None);
        };

        let mut turn = Self {
            context,
            cursor: context.store.cursor(&chat.id).await?,
            chat,
            seq: message.seq,
            text,
            files,
            new_steps: Vec::new(),
            replaces_steps: false,
            events: Vec::new(),
            before_draft: 0,
            may_wait_until: from.map(|_| entry.time + UNATTENDED_TIMEOUT_MS),
            signals,
        };
        if turn.cursor.turn != Some(turn.seq) {
            turn.cursor.turn = Some(turn.seq);
            turn.emit(Event::TurnStarted { turn: turn.seq });
            turn.commit().await?;
        }
        Ok(Some(turn))
    }

    /// Whether the turn should wait for resources rather than fail, as no person would resend it.
    pub fn may_wait(&self) -> bool {
        self.may_wait_until.is_some_and(|until| now() < until)
    }

    /// Whether the harness has been given the message.
    pub fn is_delivered(&self) -> bool {
        self.cursor.delivered
    }

    pub async fn is_cancelled(&self) -> Result<bool, Error> {
        Ok(self.context.queue.is_cancelled(&self.chat.id).await?)
    }

    /// Whether the harness can go no further until a person has answered an approval.
    pub async fn awaits_answer(&self) -> Result<bool, Error> {
        let asked = match &self.cursor.process {
            Some(process) => process.permission_requests.len(),
            None => 0,
        };
        if !self.is_delivered() || asked == 0 {
            return Ok(false);
        }
        let open = self
            .context
            .approvals
            .open(&self.chat.id, ApprovalTopic::Turn)
            .await?;
        Ok(open.len() >= asked && !self.is_cancelled().await?)
    }

    /// Returns when a client may have cancelled the turn or answered an approval. Cancel-safe.
    pub async fn signalled(&mut self) {
        if self.signals.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs `work`. Drops it and returns `None` if the turn is cancelled first.
    pub async fn unless_cancelled<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Error> {
        let mut work = std::pin::pin!(work);
        while !self.is_cancelled().await? {
            tokio::select! {
                result = &mut work => return Ok(Some(result)),
                () = self.signalled() => {}
            }
        }
        Ok(None)
    }

    /// Wakes the sandbox. Returns `None` if the turn is cancelled before the harness has it.
    pub async fn wake(&mut self, sandbox: &Sandbox) -> Result<Option<Lease>, Error> {
        let waking = wake_when_disk_allows(sandbox);
        // A harness that has the message must be woken even for a cancel, in order to be stopped.
        if self.is_delivered() {
            return Ok(Some(waking.await?));
        }
        Ok(self.unless_cancelled(waking).await?.transpose()?)
    }
}

async fn wake_when_disk_allows(sandbox: &Sandbox) -> Result<Lease, dormouse_sandbox::Error> {
    loop {
        match sandbox.wake_for_new_work().await {
            Err(dormouse_sandbox::Error::Stalled) => tokio::time::sleep(DISK_POLL_INTERVAL).await,
            other => return other,
        }
    }
}
