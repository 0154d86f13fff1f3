//! Sandboxes, templates and secrets in E2B's shapes. What E2B has no word for is under `dormouse`, or is an extra key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Map = BTreeMap<String, String>;

/// In `denyOut`: everything that `allowOut` does not name.
pub const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    pub metadata: Option<Map>,
    pub env_vars: Option<Map>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub ram_mib: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<Network>,
    pub dormouse: NewSandboxExtras,
}

/// Any other key is refused, since passing over a network rule would leave the sandbox more open than was meant.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    /// Whether its ports need no token. The default is true for E2B's SDKs, and false for any other client.
    pub allow_public_traffic: Option<bool>,
}

/// What it leaves out is cleared.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkUpdate {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandboxExtras {
    pub name: Option<String>,
    #[serde(rename = "diskMB")]
    pub disk_mib: Option<u64>,
    pub idle_seconds: Option<u64>,
    pub secrets: Vec<String>,
    /// Delete it when it falls idle.
    pub throwaway: bool,
    /// In place of E2B's `allowOut` and `denyOut`.
    pub policy: Option<crate::network::Policy>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "clientID")]
    pub client: String,
    pub envd_version: String,
    /// For its processes and files. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// For its ports, unless they are public. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    pub started_at: String,
    pub end_at: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub ram_mib: u64,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u64,
    /// `running` or `paused`.
    pub state: String,
    pub paused_retention_seconds: Option<u64>,
    pub expires_at: Option<String>,
    pub metadata: Map,
    pub dormouse: SandboxExtras,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxExtras {
    pub name: Option<String>,
    /// `starting`, `awake`, `asleep`, `cold` or `failed`.
    pub state: String,
    pub failure: Option<String>,
    pub agent: Option<String>,
    pub chat: Option<String>,
    pub vmm_pid: Option<u32>,
    /// How long it took to come up.
    pub boot_ms: Option<u64>,
    /// Whether that was from saved RAM.
    #[serde(default)]
    pub restored: bool,
    /// Why it was not, if it should have been.
    pub notice: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Connect {
    /// False boots a sleeping sandbox from its disk, and discards its RAM.
    pub memory: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Pause {
    /// False keeps only the disk.
    pub memory: Option<bool>,
    pub dormouse: PauseExtras,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PauseExtras {
    /// Cut work in progress short.
    pub force: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub id: String,
    pub names: Vec<String>,
    pub public: bool,
    pub created_at: String,
    pub digest: String,
    pub bytes: u64,
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct NewSecret {
    /// Needed to make a secret; not to change one.
    pub name: Option<String>,
    pub value: String,
    pub metadata: Option<Map>,
    /// The only hosts that are ever sent the value.
    pub hosts: Option<Vec<String>>,
    /// Whether it is swapped in queries too, and not only in headers.
    pub query: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub id: String,
    pub name: String,
    pub current_version: i64,
    pub metadata: Map,
    pub created_at: String,
    pub updated_at: String,
    pub placeholder: String,
    pub hosts: Vec<String>,
    #[serde(default)]
    pub query: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Folder {
    /// Absolute, and percent-encoded, since a path need not be UTF-8.
    pub path: String,
    /// Folders first, and then by name.
    pub entries: Vec<FolderEntry>,
    /// Whether it has more than these 3,000.
    pub more: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FolderEntry {
    /// Percent-encoded.
    pub name: String,
    pub folder: bool,
    pub size: u64,
    /// In Unix seconds.
    pub modified: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct WrittenFile {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
}
