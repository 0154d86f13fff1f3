//! The life cycle of sandboxes, and the processes and files inside them.
//!
//! One task owns each sandbox, and all other code sends it requests. A caller that needs the
//! guest takes a [`Lease`], which wakes the sandbox if need be and keeps it awake. This crate
//! knows nothing of HTTP or chats.
//!
//! Each layer imports only those below it:
//!
//! | Layer | Modules |
//! |---|---|
//! | All of a home's sandboxes and snapshots | `registry` ([`Sandboxes`]) |
//! | The task that changes one sandbox | `lifecycle`, which opens with the state diagram |
//! | The handle on one sandbox, and what all handles share | `sandbox` ([`Sandbox`]) |
//! | Machines, which know of no sandbox | `platform`, `vm`, `guest`, `start`, `outbound` |
//! | Files and the host's resources | `layout`, `scratch`, `disk_usage`, `capacity` |
//! | Plain data and pure decisions | `spec`, `settings`, `status`, `plan`, `error` |

pub mod bare;
mod capacity;
mod disk_usage;
mod environment;
mod error;
mod fault;
mod guest;
mod identity;
mod layout;
mod lifecycle;
mod metrics;
mod outbound;
mod plan;
mod platform;
mod registry;
mod sandbox;
mod scratch;
mod settings;
mod spec;
mod start;
mod status;
mod vm;

pub use capacity::{Limits, has_reflinks};
pub use dormouse_gateway::{HeaderRule, HostPattern, Policy, Ports, PushGuard, Rule};
pub use dormouse_store::specs::Sizes;
pub use error::Error;
pub use guest::{Attachment, Download, Guest, KILL_GRACE, SIGKILL, SIGTERM};
pub use layout::DISK;
pub use platform::{Candidate, Platform};
pub use registry::{ClosedGate, Disks, Forked, QuotaUsage, Sandboxes, SpareRequest};
pub use sandbox::{
    BackupClaim, GuestConnection, GuestListener, Hold, HookError, Hooks, HostService,
    KEPT_DISK_LABEL, Lease, MEMORY_HOST, MemorySync, Observer, PolicyDraft, QuotaReservation,
    SMALL_WRITE, STORAGE_HOST, Sample, Sandbox, SleepOptions, Visit,
};
pub use scratch::ScratchFolder;
pub use settings::{Meter, Quota, Settings, StoredUsage};
pub use spec::{
    AtEnd, END_USER, ExtraDisk, ForgeGrant, Image, Lifetime, MemoryGrant, Ready, Seed, Service,
    Snapshot, SnapshotSpec, Spec, Start, default_cpus, host_ram_mib,
};
pub use status::{State, Status};
