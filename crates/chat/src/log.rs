//! The numbered event logs, and waiting for them to grow. Reading one never touches a sandbox.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use dormouse_sandbox::{Observer, Rule, Sandbox, Spec, Status};
use dormouse_store::{EventRow, Store};
use tokio::sync::watch;

use crate::{CHAT_LABEL, Error, Event};

const PAGE: u32 = 64;

pub type Entry = EventRow<Event>;

pub struct Log {
    pub(crate) store: Store,
    watchers: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Log {
    pub fn new(store: Store) -> Self {
        Self { store, watchers: Mutex::default() }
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

    /// Call it after each commit that adds events.
    pub(crate) fn grew(&self, chat: &str) {
        self.watchers().get(chat).into_iter().for_each(|watcher| watcher.send_replace(()));
    }

    pub(crate) fn deleted(&self, chat: &str) {
        self.watchers().remove(chat);
    }

    async fn add(&self, sandbox: &Spec, event: Event) {
        let Some(chat) = sandbox.labels.get(CHAT_LABEL) else { return };
        let append = async {
            let mut tx = self.store.begin().await?;
            tx.append_event(chat, &event).await?;
            tx.commit().await
        };
        match append.await {
            Ok(()) => self.grew(chat),
            Err(error) => tracing::warn!("cannot add to the log of chat {chat}: {error}"),
        }
    }
}

#[async_trait]
impl Observer for Log {
    async fn changed(&self, spec: &Spec, status: &Status) {
        let (state, boot_ms, failure) = (status.state.name().into(), status.boot_ms, status.failure.clone());
        self.add(spec, Event::SandboxState { state, boot_ms, restored: status.restored, failure }).await;
    }

    async fn notice(&self, spec: &Spec, text: String) {
        self.add(spec, Event::Notice { text }).await;
    }

    async fn wants(&self, sandbox: &Sandbox, rule: Rule) {
        if let Some(chat) = sandbox.spec.labels.get(CHAT_LABEL)
            && let Err(error) = self.ask_to_reach(sandbox, chat, &rule).await
        {
            tracing::warn!("cannot add to the log of chat {chat}: {error}");
        }
    }
}
