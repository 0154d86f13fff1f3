//! The records of agents and chats. They do no I/O.
//!
//! These are stored formats: add fields with defaults, and change none.

mod agent;
mod chat;
mod checkout;
mod harness;
mod latest;

pub use agent::{Agent, AgentSpec, Approve, LoopSpec, SHELL_AGENT};
pub use chat::{Chat, ChatSpec, HOME, Task, root_of};
pub use checkout::Checkout;
pub use harness::{AcpHarness, Harness, HarnessName};
pub use latest::{Latest, LatestKind, MAX_LATEST};
