//! The server: reads the configuration, wires the other crates together, and puts HTTP routes in front of them.
//!
//! It decides who may ask for what. What the answer is belongs to the crates beneath.

mod app;
mod auth;
mod backup;
mod ballast;
mod caches;
mod cleanup;
mod config;
mod connect;
mod credentials;
mod cutoff;
mod devices;
mod doctor;
mod e2b;
mod error;
mod events;
mod extract;
mod firecracker;
mod guest;
mod https;
mod machines;

mod packages;
mod previews;
mod quotas;
mod routes;
mod signed;
mod start;
mod storage;

mod unread;
mod unsaved;

use std::sync::Arc;
use std::time::Duration;

use dormouse_api::home::Home;

use dormouse_forge::Forges;
use dormouse_gateway::Gateway;
use dormouse_memory::Memories;
use dormouse_sandbox::{Platform, Quota, Sandboxes};
use dormouse_store::Store;
use dormouse_templates::{Builds, Library};
use tokio::sync::Notify;

pub use config::{Driver, parse_domain, parse_https_listen, parse_listen};
pub use doctor::{Check, Verdict, doctor};
pub use machines::{configured_driver, container_runtime, platform, vmm_settings};
pub use routes::openapi;
pub use start::{Ending, Options, Server, lock};

/// What every route can reach.
type App = Arc<Parts>;

struct Parts {
    home: Home,
    started_at: i64,
    url: String,
    https: Option<Arc<https::Https>>,
    /// The origin at which devices reach the server, if the operator has said.
    public_url: Option<String>,
    credentials: credentials::Credentials,
    devices: devices::Devices,
    store: Store,
    platform: Arc<Platform>,
    library: Arc<Library>,
    builds: Arc<Builds>,
    sandboxes: Arc<Sandboxes>,
    agent: Arc<dormouse_agent::Context>,
    secrets: dormouse_secrets::Secrets,
    gateway: Arc<Gateway>,
    forges: Arc<Forges>,
    memories: Arc<Memories>,

    tools: Arc<dormouse_tools::Tools>,
    browsers: Arc<dormouse_browser::Browsers>,
    graphql: guest::tools::Graphql,
    /// For a user who has none of their own, and is not the operator.
    usual_quota: Quota,
    keep_unused: Duration,
    backups: backup::Backups,
    ballast: ballast::Ballast,
    /// By user for uploads, and by user and idempotency key for creates.
    creating: dormouse_base::KeyedLock,
    previews: previews::Listeners,
    preview_links: previews::Links,
    preview_domain: Option<config::PreviewDomain>,
    /// Why KVM was not tried, if it was not.
    no_kvm: Option<machines::NoKvm>,
    no_firecracker: Option<String>,
    notices: Vec<String>,
    shutdown: Notify,
    /// Set once a shutdown has dealt with every sandbox: a line about each that has not stopped cleanly.
    shutdown_report: tokio::sync::watch::Sender<Option<Vec<String>>>,
    reload: Notify,
}

/// The ids of the home's sandboxes whose machines are running, whether or not a server is.
pub fn running_sandboxes(home: &Home) -> Vec<String> {
    let folders = std::fs::read_dir(home.root.join("sandboxes"))
        .into_iter()
        .flatten()
        .flatten();
    let running = folders.filter(|folder| dormouse_vmm::is_running(&folder.path()));
    running
        .map(|folder| folder.file_name().to_string_lossy().into_owned())
        .collect()
}

impl Parts {
    /// The start of a link for others to follow: the public URL, or else the one by which this request came.
    fn origin_for(&self, request: &axum::http::HeaderMap) -> String {
        let get = |name| extract::header(request, name);
        let reached = || {
            get("origin")
                .map(str::to_owned)
                .or_else(|| Some(format!("http://{}", get("host")?)))
        };
        self.public_url
            .clone()
            .or_else(reached)
            .unwrap_or_else(|| self.url.clone())
    }
}
