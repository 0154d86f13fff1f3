//! What keeps a sandbox awake, and what it takes of the host.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A request to keep a sandbox awake.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewHold {
    /// How long the hold lasts, from 1 second to 7 days.
    pub seconds: u64,
    /// The pid of a command that was started through the API. The hold ends early if that command
    /// does.
    pub pid: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub id: String,
    pub expires_at: String,
}

/// What a sandbox was using of the host at one moment, in E2B's shape. Sizes are in bytes.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub timestamp: String,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    /// The host RAM that the sandbox shares with no other.
    pub mem_used: u64,
    /// The host RAM that the sandbox may share with others, such as its template's.
    pub mem_cache: u64,
    pub mem_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
