//! The server itself, its users, and its harnesses.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub url: String,
    pub pid: u32,
    pub driver: String,
    /// False when guests are emulated.
    pub accelerated: bool,
    pub version: String,
    /// What the operator should know, such as why guests are emulated.
    pub notices: Vec<String>,
    /// Where devices reach it, if that is known.
    pub public_url: Option<String>,
    /// Absent unless the server speaks HTTPS itself.
    pub https: Option<Https>,
    /// In Unix milliseconds. A reload changes it.
    #[serde(default)]
    pub started_at: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Https {
    pub listen: String,
    /// Absent while it has only a certificate that nobody trusts.
    pub expires_at: Option<String>,
    /// Why the last order or reading of a certificate failed, and what to do.
    pub problem: Option<String>,
}

impl ServerStatus {
    pub fn how(&self) -> &'static str {
        match (&*self.driver, self.accelerated) {
            ("container", _) => "on the host's kernel",
            (_, true) => "with KVM",
            (_, false) => "emulated",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NewUser {
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct User {
    pub id: String,
    pub name: String,
    pub operator: bool,
    pub created_at: String,
    /// Only in the answer to the request that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Only in the answer to the request that replaced the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Revoked>,
    #[serde(default)]
    pub quota: Allowance,
}

/// How many devices were signed out, webhooks deleted and schedules paused with a key or a device.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Revoked {
    pub devices: usize,
    pub webhooks: usize,
    #[serde(default)]
    pub schedules: usize,
}

/// In a limit, null is no limit.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Sandboxes that are awake, and their RAM together.
    pub awake: Option<u64>,
    pub ram_mib: Option<u64>,
    /// What sandboxes and snapshots take of the host's disk.
    pub disk_mib: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Allowance {
    pub limit: Quota,
    pub used: Quota,
}

/// How many of each were removed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Cleaned {
    /// Of templates, booted.
    pub template_snapshots: usize,
    /// Of repositories, set up.
    pub repository_snapshots: usize,
    pub disks: usize,
    pub cache_entries: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Harness {
    pub name: String,
    pub command: Vec<String>,
    /// The npm package that it was installed from.
    pub package: Option<String>,
    /// The secret in which it looks for its model API's key, and that API's host.
    pub secret: Option<String>,
    pub host: Option<String>,
    pub bytes: u64,
    pub digest: String,
    pub created_at: String,
}

/// Where a sandbox sees its harness's files.
pub const HARNESS_FOLDER: &str = "/opt/harness";

/// One line of a build's answer. The last is `done` or `failed`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Progress {
    Working { fraction: f32, step: String },
    Done,
    Failed { message: String },
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Kernel {
    /// What guests boot: `lean`, `debian`, or for containers `host`.
    pub kind: String,
}
