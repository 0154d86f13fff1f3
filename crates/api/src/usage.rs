//! What keeps a sandbox awake, and what it takes of the host.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewHold {
    /// From a second to 7 days.
    pub seconds: u64,
    /// A command that was started through the API. The hold ends sooner if that does.
    pub pid: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub id: String,
    pub expires_at: String,
}

/// E2B's shape. Sizes are in bytes.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub timestamp: String,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    /// Host RAM that it shares with no other sandbox.
    pub mem_used: u64,
    /// Host RAM that it may share, such as its template's.
    pub mem_cache: u64,
    pub mem_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
