//! Forks and named snapshots, in E2B's shapes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ErrorBody;
use crate::sandbox::{Others, Sandbox};

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Fork {
    /// From 1, the default, to 100.
    pub count: Option<u32>,
    /// In seconds, as for a new sandbox.
    pub timeout: Option<u64>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// It has a `sandbox` or an `error`.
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
    /// How long the parent's processes stood still.
    pub paused_ms: f64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct NewSnapshot {
    pub name: Option<String>,
    /// False keeps only the disk.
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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotExtras {
    /// The sandbox that it was taken of, which may be gone.
    pub sandbox: String,
    pub template: String,
    /// Whether sandboxes made from it start with its processes running.
    pub ram: bool,
    /// For one that the server took after a repository's set-up script, and may remove.
    pub repository: Option<String>,
    /// The end user whose snapshot it is, if any.
    #[serde(default)]
    pub end_user: Option<String>,
    pub created_at: String,
}
