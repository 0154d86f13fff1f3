//! The record of a snapshot.

use dormouse_base::SandboxId;
use dormouse_store::SnapshotRow;
use serde::{Deserialize, Serialize};

use super::Spec;

pub type Snapshot = SnapshotRow<SnapshotSpec>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotSpec {
    /// The sandbox that the snapshot was taken of, which may be gone.
    pub sandbox: SandboxId,
    /// What a sandbox made from the snapshot starts with.
    pub spec: Spec,
    /// Whether the snapshot has RAM as well as a disk.
    pub ram: bool,
    /// Set if the server took the snapshot in order to save work, and so may remove it.
    #[serde(default)]
    pub seed: Option<Seed>,
}

/// Names the work whose result a snapshot caches, such as a repository's set-up.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed {
    /// What the work was for, in words for a person.
    pub subject: String,
    /// A text that changes whenever the work would have another result.
    pub version: String,
}
