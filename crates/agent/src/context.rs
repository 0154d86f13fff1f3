//! Everything that running agents needs from the crates below.

use std::sync::Arc;

use dormouse_base::{KeyedGuard, KeyedLock};
use dormouse_chat::{
    Agents, Approvals, Chat, Chats, Conversations, Files, Log, Queue, Schedules, Triggers,
    Webhooks, root_of,
};
use dormouse_forge::Forges;
use dormouse_gateway::Gateway;
use dormouse_sandbox::{Sandbox, Sandboxes};
use dormouse_secrets::Secrets;
use dormouse_store::Store;
use dormouse_templates::Library;

use crate::memory::AgentMemory;
use crate::runner_table::RunnerTable;

/// The parts from which a [`Context`] is made.
pub struct Services {
    pub store: Store,
    pub conversations: Conversations,
    pub sandboxes: Arc<Sandboxes>,
    pub library: Arc<Library>,
    pub gateway: Arc<Gateway>,
    pub forges: Arc<Forges>,
    pub secrets: Secrets,
    pub memory: Arc<AgentMemory>,
}

/// The first argument of this crate's functions. A server has one.
pub struct Context {
    pub agents: Agents,
    pub chats: Chats,
    pub log: Log,
    pub queue: Queue,
    pub approvals: Approvals,
    pub files: Files,
    pub triggers: Triggers,
    pub schedules: Schedules,
    pub webhooks: Webhooks,
    pub memory: Arc<AgentMemory>,

    pub(crate) store: Store,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) library: Arc<Library>,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) forges: Arc<Forges>,
    pub(crate) secrets: Secrets,

    pub(crate) runners: RunnerTable,
    /// Held for a repository while it is set up, so that chats which start together share the work.
    pub(crate) setup_locks: KeyedLock,
    tree_locks: KeyedLock,
}

impl Context {
    pub fn new(services: Services) -> Arc<Self> {
        let conversations = services.conversations;
        Arc::new(Self {
            agents: conversations.agents,
            chats: conversations.chats,
            log: conversations.log,
            queue: conversations.queue,
            approvals: conversations.approvals,
            files: conversations.files,
            triggers: conversations.triggers,
            schedules: conversations.schedules,
            webhooks: conversations.webhooks,
            memory: services.memory,
            store: services.store,
            sandboxes: services.sandboxes,
            library: services.library,
            gateway: services.gateway,
            forges: services.forges,
            secrets: services.secrets,
            runners: RunnerTable::default(),
            setup_locks: KeyedLock::default(),
            tree_locks: KeyedLock::default(),
        })
    }

    /// A chat's sandbox, unless it has none yet or that has been deleted.
    pub fn sandbox_of(&self, chat: &Chat) -> Option<Arc<Sandbox>> {
        self.require_sandbox(chat).ok()
    }

    /// A chat's sandbox, for work that cannot go on without one.
    pub(crate) fn require_sandbox(
        &self,
        chat: &Chat,
    ) -> Result<Arc<Sandbox>, dormouse_sandbox::Error> {
        match &chat.sandbox {
            Some(id) => self.sandboxes.get(id),
            None => Err(dormouse_sandbox::Error::NotFound(String::new())),
        }
    }

    /// Locks the tree of task agents that `chat` is in.
    ///
    /// Task agents are started, stopped and messaged under this lock, so that the limits on a tree
    /// hold and no message slips past a cancel.
    pub(crate) async fn lock_tree(&self, chat: &Chat) -> KeyedGuard {
        self.tree_locks.lock(root_of(chat)).await
    }
}
