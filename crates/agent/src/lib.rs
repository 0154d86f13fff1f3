//! Runs agents: takes each stored message through its turn, in the chat's sandbox.
//!
//! This crate stands above chats, sandboxes, tools and memory, and is where they meet. Its
//! operations are functions of a [`Context`]. It knows nothing of HTTP or of any VMM.
//!
//! Start with [`runner`], which runs the turns. A harness's output offset is stored along with the
//! events that were made from it, so a server may die at any moment and the next one goes on with
//! no gap and no repeat.

pub mod agents;
pub mod approvals;
mod briefing;
pub mod cancel;
pub mod chats;
mod context;
mod error;
pub mod files;
pub mod forgetting;
mod harness;
mod history;
pub mod memory;
mod model_access;
pub mod network_requests;
mod observer;
mod recipes;
pub mod repository;
pub mod runner;
mod runner_table;
pub mod spares;
mod task_messages;
mod tasks;
pub mod toolbox;
pub mod triggers;
mod turn;
pub mod unsaved;
mod utf8;

pub use context::{Context, Services};
pub use error::Error;
pub use observer::ChatObserver;

/// The label that names the chat for which a sandbox was made.
pub const CHAT_LABEL: &str = "chat";
/// The label that names the agent for which a sandbox was made.
pub const AGENT_LABEL: &str = "agent";
