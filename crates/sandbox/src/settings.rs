//! What the server tells this crate when it opens a home's sandboxes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::{SandboxId, SnapshotId, UserId};
use serde::{Deserialize, Serialize};

use crate::capacity::Limits;
use crate::error::Error;

pub struct Settings {
    /// The server's home. This crate owns its folders `sandboxes`, `snapshots`, `shapes`,
    /// `spares`, `audit` and `scratch`.
    pub home: PathBuf,
    /// How long an unused sandbox stays awake, unless its spec says otherwise.
    pub idle: Duration,
    /// How long after a sandbox's last use its guest's own work may keep it awake.
    pub background: Duration,
    /// How long saved RAM is kept.
    pub cold_after: Duration,
    pub boot_timeout: Duration,
    /// How many paused machines are kept ready for each shape in use.
    pub pool: usize,
    /// How many sleeping sandboxes are kept ready for each purpose.
    pub spares: usize,
    pub limits: Limits,
    pub quotas: HashMap<UserId, Quota>,
    pub meter: Arc<dyn Meter>,
}

impl Settings {
    pub(crate) fn sandboxes_folder(&self) -> PathBuf {
        self.home.join("sandboxes")
    }

    pub(crate) fn sandbox_folder(&self, id: &SandboxId) -> PathBuf {
        self.sandboxes_folder().join(id)
    }

    pub(crate) fn audit_folder(&self, id: &SandboxId) -> PathBuf {
        self.home.join("audit").join(id)
    }

    pub(crate) fn snapshots_folder(&self) -> PathBuf {
        self.home.join("snapshots")
    }

    pub(crate) fn snapshot_folder(&self, id: &SnapshotId) -> PathBuf {
        self.snapshots_folder().join(id)
    }

    pub(crate) fn shapes_folder(&self) -> PathBuf {
        self.home.join("shapes")
    }

    pub(crate) fn spares_folder(&self) -> PathBuf {
        self.home.join("spares")
    }
}

/// What one user may take of the host. `None` means no limit.
///
/// This is a stored format: add fields, and change none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    /// How many sandboxes may be awake at once.
    pub awake: Option<u64>,
    /// The most RAM that the awake sandboxes may have together.
    pub ram_mib: Option<u64>,
    /// The most that the server stores for the user, in sandboxes and elsewhere.
    pub disk_mib: Option<u64>,
}

/// Measures what the server stores for an owner outside sandboxes and snapshots.
#[async_trait]
pub trait Meter: Send + Sync {
    async fn measure(&self, owner: &UserId) -> Result<StoredUsage, Error>;
}

/// What a [`Meter`] has found for one owner.
#[derive(Default)]
pub struct StoredUsage {
    pub bytes: u64,
    /// The digests of the owner's own templates.
    pub templates: Vec<String>,
}
