//! Sandboxes and secrets in E2B's shapes. What E2B has no word for is under `dormouse`, or is an extra key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use crate::template::Template;

pub type Map = BTreeMap<String, String>;

/// The keys of a body that no field has. The server refuses them by name.
pub type Others = BTreeMap<String, serde_json::Value>;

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
    /// In seconds. With one, or from an E2B SDK, the sandbox follows E2B's rules: it ends then, and never falls idle.
    pub timeout: Option<u64>,
    /// Pause it at its timeout, rather than delete it.
    pub auto_pause: Option<bool>,
    /// False keeps only its disk then.
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    pub paused_retention_seconds: Option<u64>,
    /// Processes and files need the access token whatever this says.
    pub secure: Option<bool>,
    pub dormouse: NewSandboxExtras,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// Whether traffic resumes a paused sandbox.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    pub enabled: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub rules: HeaderRules,
    /// Whether its ports need no token. The default is true for E2B's SDKs, and false for any other client.
    pub allow_public_traffic: Option<bool>,
    /// The `Host` that requests to its ports get. `${PORT}` is filled in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// It cannot be false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// What it leaves out is cleared.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkUpdate {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub rules: HeaderRules,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// By host.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct HeaderRules(pub BTreeMap<String, Vec<HeaderRule>>);

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HeaderRule {
    pub transform: Transform,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Transform {
    /// Set in each request over HTTPS. A value may hold `${e2b.secrets.NAME}`, or a secret's placeholder.
    pub headers: Map,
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
    /// Whether it has `/memory`. The metadata `dormouse.memory: "true"` says the same, and `dormouse.user` implies it.
    pub memory: bool,
    /// The same, with credentials for the memory's mirror and observations. In metadata, `dormouse.memory: "credentials"`.
    pub memory_credentials: bool,
    /// Rules for its calls of tools. Without one it has none of your connections.
    #[serde(skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub tools: std::collections::BTreeMap<String, crate::tools::Verdict>,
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
    /// The template's name.
    #[serde(default)]
    pub alias: String,
    /// These three are left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Lifecycle>,
    /// `full` or `filesystem`, while it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<String>,
    pub dormouse: SandboxExtras,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub auto_resume: bool,
    /// `kill` or `pause`.
    pub on_timeout: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    /// In seconds from now.
    pub timeout: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retention {
    /// An hour or more. Null is for ever.
    pub paused_retention_seconds: Option<u64>,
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
    /// The end user whose sandbox it is, if any.
    #[serde(default)]
    pub end_user: Option<String>,
    pub vmm_pid: Option<u32>,
    /// How long it took to come up.
    pub boot_ms: Option<u64>,
    /// Whether that was from saved RAM.
    #[serde(default)]
    pub restored: bool,
    /// Why it was not, if it should have been.
    pub notice: Option<String>,
    /// The names of its template's, such as `desktop` or `model`.
    #[serde(default)]
    pub services: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Connect {
    /// For one that follows E2B's rules: it then runs for at least this many seconds. The default is 300.
    pub timeout: Option<u64>,
    /// These two must be what it has.
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub ram_mib: Option<u64>,
    /// False boots a sleeping sandbox from its disk, and discards its RAM.
    pub memory: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Pause {
    /// False keeps only the disk.
    pub memory: Option<bool>,
    /// Refuses if the guest does not answer.
    #[serde(rename = "requireHealthyGuest")]
    pub require_healthy_guest: Option<bool>,
    pub dormouse: PauseExtras,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PauseExtras {
    /// Cut work in progress short.
    pub force: bool,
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
    /// Whether a network rule can name it only by its placeholder.
    #[serde(rename = "randomizedPlaceholder")]
    pub randomized_placeholder: Option<bool>,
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
    #[serde(default)]
    pub randomized_placeholder: bool,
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
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub metadata: Map,
}
