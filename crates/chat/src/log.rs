//! Each chat's numbered log of events, and waiting for it to grow.
//!
//! To add events along with other changes, append them to a transaction and commit that through
//! [`Log::commit`] or [`Log::commit_and_notify`], which wake the readers.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_api::event::{Event, File};
use dormouse_base::{ChatId, clip};
use dormouse_store::{EventRow, Store, Transaction};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

use crate::error::Error;
use crate::message::check_message;
use crate::records::{Latest, LatestKind};

/// How many events one read returns at most.
const PAGE: u32 = 64;
/// The length of a title that is made from a chat's first message.
const MAX_DEFAULT_TITLE: usize = 80;

pub type Entry = EventRow<Event>;

#[derive(Clone)]
pub struct Log {
    store: Store,
    watchers: Arc<Mutex<HashMap<ChatId, watch::Sender<()>>>>,
    changes: broadcast::Sender<ChatId>,
    notifications: broadcast::Sender<ChatId>,
}

impl Log {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            watchers: Arc::default(),
            changes: broadcast::Sender::new(4096),
            notifications: broadcast::Sender::new(256),
        }
    }

    /// Reads a page of the events after the one numbered `after`. It is empty only at the end.
    pub async fn read(&self, chat: &ChatId, after: i64) -> Result<Vec<Entry>, Error> {
        Ok(self.store.events(chat, after, PAGE).await?)
    }

    /// Reads the event numbered `seq`.
    pub async fn entry(&self, chat: &ChatId, seq: i64) -> Result<Option<Entry>, Error> {
        Ok(self.store.events(chat, seq - 1, 1).await?.pop())
    }

    /// A channel that changes when the log grows, and closes when the chat is deleted.
    ///
    /// Call this before reading, so that no event falls in between.
    pub fn watch(&self, chat: &ChatId) -> watch::Receiver<()> {
        let mut watchers = self.watchers.lock();
        watchers.retain(|_, watcher| !watcher.is_closed());
        watchers.entry(chat.clone()).or_default().subscribe()
    }

    /// Receives the id of any user's chat that changes in any way.
    pub fn subscribe_to_changes(&self) -> broadcast::Receiver<ChatId> {
        self.changes.subscribe()
    }

    /// Receives the id of any user's chat that may have a notification due.
    pub fn subscribe_to_notifications(&self) -> broadcast::Receiver<ChatId> {
        self.notifications.subscribe()
    }

    /// Adds one event in a transaction of its own.
    pub async fn append(&self, chat: &ChatId, event: &Event) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        tx.append_event(chat, event).await?;
        self.commit(tx, chat).await
    }

    /// Adds a notice, which the owner can read and is not notified of.
    pub async fn notice(&self, chat: &ChatId, text: String) -> Result<(), Error> {
        self.append(chat, &Event::Notice { text }).await
    }

    /// Adds a message from the agent with its files, and notifies the owner.
    pub async fn notify(&self, chat: &ChatId, text: &str, files: Vec<File>) -> Result<(), Error> {
        check_message(text, files.len())?;
        let mut tx = self.store.begin().await?;
        let message = Event::AgentText {
            text: format!("{}\n\n", text.trim_end()),
        };
        tx.append_event(chat, &message).await?;
        for file in files {
            tx.append_event(chat, &Event::AgentFile { file }).await?;
        }
        Self::set_latest(&mut tx, chat, &Latest::new(LatestKind::Notified, text)).await?;
        self.commit_and_notify(tx, chat).await
    }

    /// Adds a link and notifies the owner. It is a notice, and so no part of the agent's answer.
    pub async fn notify_of_link(&self, chat: &ChatId, text: &str, url: &str) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let link = Event::Notice {
            text: format!("[{text}]({url})"),
        };
        tx.append_event(chat, &link).await?;
        Self::set_latest(&mut tx, chat, &Latest::new(LatestKind::Notified, text)).await?;
        self.commit_and_notify(tx, chat).await
    }

    /// Records what the chat's list entry shows. Call this right after appending its event.
    pub async fn set_latest(
        tx: &mut Transaction,
        chat: &ChatId,
        latest: &Latest,
    ) -> Result<(), Error> {
        if latest.kind == LatestKind::Sent {
            let title = clip(&latest.text, MAX_DEFAULT_TITLE);
            tx.title_chat_if_untitled(chat, &title).await?;
        }
        tx.set_chat_latest(chat, latest, latest.kind.needs_notification())
            .await?;
        Ok(())
    }

    /// Commits a transaction that has added events, and wakes the chat's readers.
    pub async fn commit(&self, tx: Transaction, chat: &ChatId) -> Result<(), Error> {
        tx.commit().await?;
        self.wake_readers(chat);
        Ok(())
    }

    /// Commits a transaction that has also called [`Log::set_latest`], and wakes the notifier too.
    pub async fn commit_and_notify(&self, tx: Transaction, chat: &ChatId) -> Result<(), Error> {
        self.commit(tx, chat).await?;
        let _ = self.notifications.send(chat.clone()); // There need not be a listener.
        Ok(())
    }

    /// Wakes the chat's readers, after someone else has committed events.
    pub fn wake_readers(&self, chat: &ChatId) {
        if let Some(watcher) = self.watchers.lock().get(chat) {
            watcher.send_replace(());
        }
        self.mark_changed(chat);
    }

    /// Tells inboxes that the chat's record has changed.
    pub fn mark_changed(&self, chat: &ChatId) {
        let _ = self.changes.send(chat.clone()); // There need not be a listener.
    }

    /// Ends the readers of a chat that has been deleted.
    pub fn close(&self, chat: &ChatId) {
        self.watchers.lock().remove(chat);
        self.mark_changed(chat);
    }
}
