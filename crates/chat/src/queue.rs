//! Each chat's queue of messages whose turn has not ended.
//!
//! A message is stored before it is acknowledged, and turns run in stored order. The queue does
//! not run them: it sends the chat's id through [`WorkSignals`] whenever there is something to do.

use dormouse_api::event::{Event, File, Sender};
use dormouse_base::ChatId;
use dormouse_store::{MessageRow, Store, TurnStop};
use tokio::sync::mpsc;

use crate::error::Error;
use crate::files::Files;
use crate::log::Log;
use crate::message::{Message, check_message};
use crate::records::{Chat, Latest, LatestKind};

const MAX_KEY: usize = 255;
const MAX_WAITING: i64 = 1000;

/// Receives the id of each chat that has a new message, a cancel or an answer to an approval.
pub type WorkSignals = mpsc::UnboundedReceiver<ChatId>;

#[derive(Clone)]
pub struct Queue {
    store: Store,
    log: Log,
    files: Files,
    signals: mpsc::UnboundedSender<ChatId>,
}

impl Queue {
    pub(crate) fn new(store: Store, log: Log, files: Files) -> (Self, WorkSignals) {
        let (signals, receiver) = mpsc::unbounded_channel();
        let queue = Self {
            store,
            log,
            files,
            signals,
        };
        (queue, receiver)
    }

    /// Tells the chat's runner to look at what is stored.
    pub fn signal(&self, chat: &ChatId) {
        // Without a receiver the server is stopping, and the next one reads the queue.
        let _ = self.signals.send(chat.clone());
    }

    /// Checks and queues a person's message, and returns its number.
    ///
    /// Each of `files` must have been added to the chat. Only its id and name are read.
    pub async fn send(
        &self,
        chat: &ChatId,
        text: String,
        files: &[File],
        key: Option<&str>,
    ) -> Result<i64, Error> {
        check_message(&text, files.len())?;
        let mut attached = Vec::new();
        for file in files {
            attached.push(self.files.describe(chat, &file.id, &file.name).await?);
        }
        if key.is_some_and(|key| key.is_empty() || key.len() > MAX_KEY) {
            return Err(Error::Invalid(format!(
                "an idempotency key is from 1 to {MAX_KEY} bytes"
            )));
        }
        let message = Message {
            text,
            files: attached,
            key: key.map(str::to_owned),
            from: None,
        };
        self.push(chat, message).await
    }

    /// Queues a message and returns its number. For a repeated key, that is the first message's.
    pub async fn push(&self, chat: &ChatId, message: Message) -> Result<i64, Error> {
        let mut tx = self.store.begin().await?;
        if let Some(key) = &message.key
            && let Some(seq) = tx.message_with_key(chat, key).await?
        {
            return Ok(seq);
        }
        if tx.count_waiting_messages(chat).await? >= MAX_WAITING {
            return Err(Error::QueueFull(MAX_WAITING));
        }

        let latest = Latest::new(LatestKind::Sent, message.summary());
        let Message {
            text,
            files,
            key,
            from,
        } = message;
        let event = Event::UserMessage {
            text,
            files,
            key: key.clone(),
            from,
        };
        let seq = tx.append_event(chat, &event).await?;
        // This marks the chat as read, which is true only if a person sent the message.
        if from.is_none() {
            Log::set_latest(&mut tx, chat, &latest).await?;
        }
        tx.queue_message(chat, seq, key.as_deref()).await?;
        self.log.commit(tx, chat).await?;

        tracing::debug!(%chat, turn = seq, ?from, "message queued");
        self.signal(chat);
        Ok(seq)
    }

    /// Tells a chat's agent that something it asked of a tool has ended. `key` names that thing.
    ///
    /// The text is only shown if it would run as a command, or would restart a halted task agent.
    pub async fn tell_of_call(&self, chat: &Chat, key: &str, text: String) -> Result<(), Error> {
        if chat.spec.harness.is_shell() || self.is_halted(&chat.id).await? {
            return self.log.notice(&chat.id, text).await;
        }
        let message = Message::automatic(Sender::Tool, format!("call {key}"), text);
        self.push(&chat.id, message).await?;
        Ok(())
    }

    /// The number of the message that was sent with `key`, if there is one.
    pub async fn message_with_key(&self, chat: &ChatId, key: &str) -> Result<Option<i64>, Error> {
        let mut tx = self.store.begin().await?;
        Ok(tx.message_with_key(chat, key).await?)
    }

    /// The messages whose turn is running or still to come, oldest first.
    pub async fn waiting(&self, chat: &ChatId) -> Result<Vec<MessageRow>, Error> {
        Ok(self.store.waiting_messages(chat).await?)
    }

    /// The message whose turn is running, or is next.
    pub async fn current(&self, chat: &ChatId) -> Result<Option<MessageRow>, Error> {
        Ok(self.waiting(chat).await?.into_iter().next())
    }

    /// Cancels the current turn, and returns its number if there is one.
    pub async fn cancel_current(&self, chat: &ChatId) -> Result<Option<i64>, Error> {
        let turn = self.store.cancel_message(chat).await?;
        self.signal(chat);
        Ok(turn)
    }

    /// Whether the current turn has been cancelled.
    pub async fn is_cancelled(&self, chat: &ChatId) -> Result<bool, Error> {
        let current = self.current(chat).await?;
        Ok(current.is_some_and(|message| message.cancelled))
    }

    /// Cancels the waiting messages that `sender` has sent.
    pub async fn cancel_from(&self, chat: &ChatId, sender: Sender) -> Result<(), Error> {
        for message in self.waiting(chat).await? {
            if let Some(entry) = self.log.entry(chat, message.seq).await?
                && let Event::UserMessage { from, .. } = entry.body
                && from == Some(sender)
            {
                self.store.cancel_waiting_message(chat, message.seq).await?;
            }
        }
        self.signal(chat);
        Ok(())
    }

    /// Cancels all of a task agent's messages, because a chat above it was stopped.
    ///
    /// Returns whether any was waiting.
    pub async fn halt(&self, chat: &ChatId) -> Result<bool, Error> {
        let was_working = self.store.halt_messages(chat).await?;
        self.signal(chat);
        Ok(was_working)
    }

    /// Whether a task agent has been halted, and has had no message since.
    pub async fn is_halted(&self, chat: &ChatId) -> Result<bool, Error> {
        Ok(self.store.stopped(chat).await? == TurnStop::FromAbove)
    }

    /// Whether the chat's current or latest turn was cancelled or halted.
    pub async fn is_stopped(&self, chat: &ChatId) -> Result<bool, Error> {
        Ok(self.store.stopped(chat).await? != TurnStop::No)
    }
}
