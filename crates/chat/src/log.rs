//! The numbered event logs, and waiting for them to grow. Reading one never touches a sandbox.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use dormouse_sandbox::{Observer, PushGuard, Rule, Sandbox, Status};
use dormouse_store::{EventRow, Store};
use tokio::sync::{broadcast, watch};

use crate::repository::Pushes;
use crate::{Error, Event};

const PAGE: u32 = 64;

pub type Entry = EventRow<Event>;

pub struct Log {
    pub(crate) store: Store,
    watchers: Mutex<HashMap<String, watch::Sender<()>>>,
    touched: broadcast::Sender<String>,
    news: broadcast::Sender<String>,
}

impl Log {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            watchers: Mutex::default(),
            touched: broadcast::Sender::new(4096),
            news: broadcast::Sender::new(256),
        }
    }

    fn watchers(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<()>>> {
        self.watchers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Some of the events after the one numbered `after`; none only if there are none.
    pub async fn read(&self, chat: &str, after: i64) -> Result<Vec<Entry>, Error> {
        Ok(self.store.events(chat, after, PAGE).await?)
    }

    /// Changes when the log grows, and closes when the chat is deleted. Take it before reading.
    pub fn watch(&self, chat: &str) -> watch::Receiver<()> {
        let mut watchers = self.watchers();
        watchers.retain(|_, watcher| !watcher.is_closed());
        watchers.entry(chat.to_owned()).or_default().subscribe()
    }

    /// The id of each chat, whoever's it is, that changes in any way.
    pub fn touched(&self) -> broadcast::Receiver<String> {
        self.touched.subscribe()
    }

    /// The id of each chat that may have news for its owner.
    pub fn news(&self) -> broadcast::Receiver<String> {
        self.news.subscribe()
    }

    pub(crate) fn touch(&self, chat: &str) {
        let _ = self.touched.send(chat.to_owned()); // Nobody need be listening.
    }

    /// Call it after each commit that adds events.
    pub(crate) fn grew(&self, chat: &str) {
        self.watchers()
            .get(chat)
            .into_iter()
            .for_each(|watcher| watcher.send_replace(()));
        self.touch(chat);
    }

    /// The same, for a commit that has stored a [`crate::Latest`].
    pub(crate) fn announce(&self, chat: &str) {
        self.grew(chat);
        let _ = self.news.send(chat.to_owned());
    }

    pub(crate) fn deleted(&self, chat: &str) {
        self.watchers().remove(chat);
        self.touch(chat);
    }

    /// Adds it to the first `count` of the sandbox's chats.
    async fn add(&self, sandbox: &str, count: usize, event: Event) {
        let append = async {
            for chat in self
                .store
                .chats_of_sandbox(sandbox)
                .await?
                .iter()
                .take(count)
            {
                let mut tx = self.store.begin().await?;
                tx.append_event(chat, &event).await?;
                tx.commit().await.map(|()| self.grew(chat))?;
            }
            Ok(())
        };
        complain(sandbox, append.await);
    }
}

fn complain(sandbox: &str, done: dormouse_store::Result<()>) {
    if let Err(error) = done {
        tracing::warn!("cannot add to the log of a chat of sandbox {sandbox}: {error}");
    }
}

/// Every chat of a sandbox hears of its state. The rest is for the one that is most likely the cause.
#[async_trait]
impl Observer for Log {
    async fn changed(&self, id: &str, status: &Status) {
        let (state, boot_ms, failure) = (
            status.state.name().into(),
            status.boot_ms,
            status.failure.clone(),
        );
        self.add(
            id,
            usize::MAX,
            Event::SandboxState {
                state,
                boot_ms,
                restored: status.restored,
                failure,
            },
        )
        .await;
    }

    async fn notice(&self, id: &str, text: String) {
        self.add(id, 1, Event::Notice { text }).await;
    }

    async fn wants(&self, sandbox: &Sandbox, rule: Rule) {
        complain(&sandbox.id, self.ask_to_reach(sandbox, &rule).await);
    }

    fn push_guard<'a>(&'a self, sandbox: &'a Sandbox) -> Option<Box<dyn PushGuard + 'a>> {
        let fence = &sandbox.spec.forge.as_ref()?.fence;
        Some(Box::new(Pushes {
            log: self,
            sandbox,
            fence,
        }))
    }
}
