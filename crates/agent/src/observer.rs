//! Writes what happens to a sandbox into the logs of its chats.

use async_trait::async_trait;
use dormouse_base::SandboxId;
use dormouse_chat::{Conversations, Event};
use dormouse_gateway::{PushGuard, Rule};
use dormouse_sandbox::{Observer, Sandbox, Status};
use dormouse_store::Store;

use crate::error::Error;
use crate::network_requests;
use crate::repository::SandboxPushGuard;

/// The sandboxes' [`Observer`]. It exists before they do, so it cannot use a `Context`.
pub struct ChatObserver {
    store: Store,
    conversations: Conversations,
}

impl ChatObserver {
    pub fn new(store: Store, conversations: Conversations) -> Self {
        Self {
            store,
            conversations,
        }
    }

    async fn append_to_all(&self, sandbox: &SandboxId, event: Event) -> Result<(), Error> {
        for chat in self.store.chats_of_sandbox(sandbox).await? {
            self.conversations.log.append(&chat, &event).await?;
        }
        Ok(())
    }

    /// Adds a notice to the chat that most likely caused it.
    async fn notice_to_one(&self, sandbox: &SandboxId, text: String) -> Result<(), Error> {
        if let Some(chat) = self.store.chats_of_sandbox(sandbox).await?.first() {
            self.conversations.log.notice(chat, text).await?;
        }
        Ok(())
    }
}

fn warn_on_failure(sandbox: &SandboxId, result: Result<(), Error>) {
    if let Err(error) = result {
        tracing::warn!(%sandbox, error = error.chain(), "cannot add to a chat's log");
    }
}

#[async_trait]
impl Observer for ChatObserver {
    async fn changed(&self, id: &SandboxId, status: &Status) {
        let event = Event::SandboxState {
            state: status.state.name().into(),
            boot_ms: status.boot_ms,
            restored: status.restored,
            failure: status.failure.clone(),
        };
        warn_on_failure(id, self.append_to_all(id, event).await);
    }

    async fn notice(&self, id: &SandboxId, text: String) {
        warn_on_failure(id, self.notice_to_one(id, text).await);
    }

    async fn wants(&self, sandbox: &Sandbox, rule: Rule) {
        let asked = network_requests::ask(&self.store, &self.conversations, sandbox, &rule).await;
        warn_on_failure(&sandbox.id, asked);
    }

    fn push_guard<'a>(&'a self, sandbox: &'a Sandbox) -> Option<Box<dyn PushGuard + 'a>> {
        let forge = sandbox.spec.forge.as_ref()?;
        Some(Box::new(SandboxPushGuard {
            store: &self.store,
            conversations: &self.conversations,
            sandbox,
            fence: &forge.fence,
        }))
    }
}
