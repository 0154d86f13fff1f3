//! Chats as they are stored: the event log, the queue of messages, approvals, files and triggers.
//!
//! Each of those is a type of its own, and [`Conversations`] holds one of each. Nothing here runs
//! an agent or knows of sandboxes. A change is stored first, and then [`Queue`] tells whoever runs
//! the turns to look, so a server may die at any moment and the next one goes on.

mod agents;
mod approvals;
mod chats;
mod error;
mod files;
mod log;
mod message;
mod queue;
mod records;
mod schedules;
mod triggers;
mod webhooks;

use std::path::PathBuf;

use dormouse_store::Store;

pub use agents::Agents;
pub use approvals::{Approval, ApprovalTopic, Approvals};
pub use chats::{Chats, PARENT};
pub use dormouse_api::approval::{Choice, Outcome, Question};
pub use dormouse_api::event::{Diff, Ending, Event, File, Sender, StopReason};
pub use error::Error;
pub use files::{Files, MAX_FILE, image_type};
pub use log::{Entry, Log};
pub use message::{MAX_MESSAGE, Message, check_message};
pub use queue::{Queue, WorkSignals};
pub use records::*;
pub use schedules::{Schedule, Schedules, describe_schedule};
pub use triggers::Triggers;
pub use webhooks::{AcceptedDelivery, Delivery, Payload, Webhook, Webhooks};

/// The stored side of every user's chats. It is cheap to clone, as is each part.
#[derive(Clone)]
pub struct Conversations {
    pub agents: Agents,
    pub chats: Chats,
    pub log: Log,
    pub queue: Queue,
    pub approvals: Approvals,
    pub files: Files,
    pub triggers: Triggers,
    pub schedules: Schedules,
    pub webhooks: Webhooks,
}

impl Conversations {
    /// Keeps chats in `store`, and their files under `files_folder`.
    ///
    /// Also returns the signals for whoever runs the chats' turns.
    pub fn new(store: Store, files_folder: PathBuf) -> (Self, WorkSignals) {
        let log = Log::new(store.clone());
        let files = Files::new(files_folder);
        let chats = Chats::new(store.clone(), log.clone());
        let agents = Agents::new(store.clone(), chats.clone());
        let (queue, signals) = Queue::new(store.clone(), log.clone(), files.clone());
        let approvals = Approvals::new(store.clone(), chats.clone(), log.clone(), queue.clone());
        let triggers = Triggers::new(store.clone(), chats.clone());
        let schedules = Schedules::new(store.clone(), triggers.clone(), log.clone(), queue.clone());
        let webhooks = Webhooks::new(store, triggers.clone(), files.clone(), queue.clone());
        let conversations = Self {
            agents,
            chats,
            log,
            queue,
            approvals,
            files,
            triggers,
            schedules,
            webhooks,
        };
        (conversations, signals)
    }
}
