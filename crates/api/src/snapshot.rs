//! Forks and named snapshots, in E2B's shapes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ErrorBody;
use crate::maps::Others;
use crate::sandbox::Sandbox;

/// A request to copy a sandbox with its running processes.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Fork {
    /// How many copies to make, from 1 to 100. The default is 1.
    pub count: Option<u32>,
    /// The lifetime of each copy in seconds, as for a new sandbox.
    pub timeout: Option<u64>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// The result of making one copy. It has either a `sandbox` or an `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forked {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
    pub dormouse: ForkExtras,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForkExtras {
    /// How long the parent's processes were paused, in milliseconds.
    pub paused_ms: f64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct NewSnapshot {
    pub name: Option<String>,
    /// If false, only the disk is kept.
    pub memory: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub names: Vec<String>,
    pub dormouse: SnapshotExtras,
}

/// The facts about a snapshot that E2B has no field for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotExtras {
    /// The sandbox that the snapshot was taken of, which may no longer exist.
    pub sandbox: String,
    pub template: String,
    /// Whether the snapshot includes RAM, so that sandboxes made from it start with its processes
    /// running.
    pub ram: bool,
    /// The repository, if the server took this snapshot after a repository's set-up script. The
    /// server may remove such a snapshot.
    pub repository: Option<String>,
    /// The end user that the snapshot belongs to, if any.
    #[serde(default)]
    pub end_user: Option<String>,
    pub created_at: String,
}
