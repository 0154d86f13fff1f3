//! A node is one host's running services, wired together, and the operations that span them.
//!
//! Start with [`Node`], which holds the services, and [`open`], which wires them. Operations are
//! functions of a node, grouped by subject. This crate knows nothing of routes, of requests or of
//! E2B's SDKs: its callers authenticate a user and pass explicit options.

pub mod agents;
pub mod backup;
pub mod ballast;
pub mod browsers;
pub mod caches;
pub mod chat_feed;
pub mod chats;
pub mod cleanup;
pub mod config;
pub mod connections;
pub mod creating;
pub mod credentials;
pub mod doctor;
pub mod end_users;
pub mod error;
pub mod firecracker;
pub mod forges;
pub mod home;
pub mod kernel;
pub mod library;
pub mod lifecycle;
pub mod machines;
pub mod memories;
pub mod open;
pub mod packages;
pub mod pausing;
pub mod policies;
pub mod policy_changes;
pub mod push;
pub mod quotas;
pub mod sandbox_view;
pub mod secrets;
pub mod status;
pub mod storage;
pub mod template_names;
pub mod tool_calls;
pub mod triggers;
pub mod unsaved;
pub mod uploads;
pub mod users;

use std::sync::Arc;
use std::time::Duration;

use dormouse_api::home::Home;
use dormouse_base::KeyedLock;
use dormouse_browser::Browsers;
use dormouse_forge::Forges;
use dormouse_gateway::Gateway;
use dormouse_memory::Memories;
use dormouse_sandbox::{Platform, Quota, Sandboxes};
use dormouse_secrets::Secrets;
use dormouse_store::Store;
use dormouse_templates::{Builds, Library};
use dormouse_tools::Tools;
use tokio::sync::{Notify, watch};

pub use error::{Error, Result};

/// The services of a running server. [`Node::open`] makes one.
pub struct Node {
    pub home: Home,
    /// When the node was opened, in Unix milliseconds.
    pub started_at: i64,
    /// The plain HTTP origin at which clients on this host reach the server.
    pub url: String,
    /// The origin at which devices reach the server, if the operator has set one or uses HTTPS.
    pub public_url: Option<String>,

    pub store: Store,
    pub credentials: credentials::Credentials,
    pub secrets: Secrets,
    pub gateway: Arc<Gateway>,
    pub platform: Arc<Platform>,
    pub library: Arc<Library>,
    pub builds: Arc<Builds>,
    pub sandboxes: Arc<Sandboxes>,
    pub memories: Arc<Memories>,
    pub forges: Arc<Forges>,
    pub agent: Arc<dormouse_agent::Context>,
    pub browsers: Arc<Browsers>,
    pub tools: Arc<Tools>,
    pub push: push::Push,
    pub backups: backup::Backups,
    pub ballast: ballast::Ballast,

    /// The quota of a user who has none of their own and is not the operator.
    pub usual_quota: Quota,
    /// How long a cache entry may go unused before the hourly cleanup removes it.
    pub keep_unused: Duration,
    /// How often watched pull requests are polled at their forges.
    pub forge_poll_interval: Duration,
    /// Serialises uploads by user, and creates by user and idempotency key.
    pub create_locks: KeyedLock,

    /// Why KVM was not tried, if it was not.
    pub no_kvm: Option<machines::NoKvm>,
    /// Why Firecracker was not tried on a host that has KVM.
    pub no_firecracker: Option<String>,
    /// Warnings for the operator that were found at the start.
    pub notices: Vec<String>,

    /// Asks the server to put every sandbox to sleep and stop.
    pub shutdown: Notify,
    /// Set once a shutdown has dealt with every sandbox. It has a line about each sandbox that did
    /// not stop cleanly.
    pub shutdown_report: watch::Sender<Option<Vec<String>>>,
    /// Asks the server to make way for its successor, and to leave every sandbox running.
    pub reload: Notify,
}
