//! The life cycle of sandboxes, and the processes and files inside them.
//!
//! One task owns each sandbox and everyone else asks it. Whoever needs the guest takes a [`Lease`], which wakes it if
//! need be and keeps it awake. This crate knows nothing of HTTP or chats.

mod abandoned;
mod activity;
pub mod bare;
mod building;
mod capacity;
mod copies;
mod egress;
mod fault;
mod guest;
mod holds;
mod identity;
mod ingress;
mod instant;
mod layout;
mod lifetime;
mod memory;
mod metrics;
mod owner;
mod plan;
mod platform;
mod pool;
mod quota;
mod registry;
mod rules;
mod sandbox;
mod scratch;
mod seeds;
mod services;
mod shapes;
mod snapshots;
mod spares;
mod spec;
mod start;
mod trial;
mod usage;
mod vm;

use async_trait::async_trait;
use dormouse_base::SandboxId;
use dormouse_link::message::Failure;

pub use capacity::{Limits, has_reflinks};
pub use copies::Disks;
pub use dormouse_gateway::{HeaderRule, HostPattern, Policy, Ports, PushGuard, Rule};
pub use dormouse_store::specs::Sizes;
pub use guest::{Attachment, Download, Guest, KILL_GRACE, SIGKILL, SIGTERM};
pub use holds::Hold;
pub use ingress::Visit;
pub use instant::{Claim, Standstill};
pub use layout::DISK;
pub use lifetime::{AtEnd, Lifetime};
pub use memory::{KEPT_DISK_LABEL, MemoryGrant, MemorySync};
pub use platform::{Candidate, Platform};
pub use quota::ledger::{Meter, Room, SMALL_WRITE, Stored};
pub use quota::{Quota, Used};
pub use registry::{Hooks, Sandboxes, Settings};
pub use rules::Draft;
pub use sandbox::{Lease, Sandbox, State, Status};
pub use scratch::ScratchFolder;
pub use seeds::Seed;
pub use services::{GuestConnection, GuestListener, HostService, MEMORY_HOST, STORAGE_HOST};
pub use snapshots::{Forked, Snapshot, SnapshotSpec};
pub use spares::Order;
pub use spec::{END_USER, ExtraDisk, ForgeGrant, Image, Spec, default_cpus, host_ram_mib};
pub use start::{Ready, Service, Start};
pub use usage::Sample;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("sandbox `{0}` was not found")]
    NotFound(String),
    #[error("a sandbox named `{0}` exists already")]
    NameTaken(String),
    /// E2B's clients know by the first words that it is not running.
    #[error(
        "a running sandbox `{0}` was not found: it is paused; resume it with `connect`, or `dormouse wake {0}`"
    )]
    Paused(String),
    /// A snapshot or a hold.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the host is short of RAM, and every awake sandbox has work or a hold; try again when one has finished"
    )]
    NoRoom,
    #[error("{0}")]
    Quota(String),
    #[error("the sandbox stays awake, since its RAM could not be saved: {0}")]
    StaysAwake(Box<Error>),
    #[error(
        "the sandbox has work in progress, which sleeping would cut short; wait for it, or use `--force`"
    )]
    Busy,
    #[error(
        "the sandbox has {} connections to its ports open, which is the limit",
        ingress::MAX_VISITS
    )]
    Crowded,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error(
        "the host's disk is full; the sandbox is paused with nothing lost, and goes on once there is room"
    )]
    Stalled,
    #[error("the host's disk is full, or down to its reserve; free some space and try again")]
    DiskFull,
    #[error("the sandbox did not boot: {0}")]
    Boot(String),
    /// The VM ended, or stopped making sense, in the middle of something.
    #[error("{0}")]
    Lost(String),
    /// The guest could not do what it was asked.
    #[error(transparent)]
    Guest(Failure),
    #[error("{0}")]
    Host(String),
}

impl Error {
    /// A failure of the host's own files or programs.
    fn host(error: impl Into<anyhow::Error>) -> Self {
        let text = format!("{:#}", error.into());
        if text.contains("No space left on device") {
            Self::DiskFull
        } else {
            Self::Host(text)
        }
    }
}

impl From<dormouse_store::Error> for Error {
    fn from(error: dormouse_store::Error) -> Self {
        match error {
            dormouse_store::Error::DiskFull => Self::DiskFull,
            error => Self::host(error),
        }
    }
}

impl From<dormouse_base::InvalidName> for Error {
    fn from(error: dormouse_base::InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<dormouse_secrets::Error> for Error {
    fn from(error: dormouse_secrets::Error) -> Self {
        match error {
            dormouse_secrets::Error::Store(error) => error.into(),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<dormouse_vmm::Error> for Error {
    fn from(error: dormouse_vmm::Error) -> Self {
        Self::host(error)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Error::host)?
        .map_err(Error::host)
}

/// Hears what happens to sandboxes. A sandbox's task waits for it, so changes arrive in order and before their effects.
#[async_trait]
pub trait Observer: Send + Sync {
    async fn changed(&self, id: &SandboxId, status: &Status);

    /// Something that the sandbox's owner should know.
    async fn notice(&self, id: &SandboxId, text: String);

    /// The sandbox was refused something that this rule would allow.
    async fn wants(&self, sandbox: &Sandbox, rule: Rule);

    /// Decides about the sandbox's pushes to its repository, if it has one.
    fn push_guard<'a>(&'a self, sandbox: &'a Sandbox) -> Option<Box<dyn PushGuard + 'a>>;
}
