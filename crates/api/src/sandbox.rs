//! Sandboxes and secrets, in E2B's shapes. What E2B has no word for is under the key `dormouse`, or
//! is an extra key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::display::display_as_serialized;
pub use crate::maps::{Map, Others};
use crate::network::Policy;
pub use crate::template::Template;
use crate::tools::Verdict;

/// The entry in `denyOut` that stands for everything that `allowOut` does not name.
pub const ALL_TRAFFIC: &str = "0.0.0.0/0";

/// A request to make a sandbox.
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
    /// The sandbox's lifetime in seconds. With a timeout, or when an E2B SDK makes it, a sandbox
    /// follows E2B's rules: it ends at that time, and never falls idle.
    pub timeout: Option<u64>,
    /// Whether the sandbox is paused at its timeout, rather than deleted.
    pub auto_pause: Option<bool>,
    /// If false, only the disk is kept when the sandbox is paused at its timeout.
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    pub paused_retention_seconds: Option<u64>,
    /// Processes and files need the access token, whatever this field says.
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

/// A sandbox's network settings, in E2B's shape.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub rules: HeaderRules,
    /// Whether the sandbox's ports can be reached without a token. The default is true for E2B's
    /// SDKs, and false for any other client.
    pub allow_public_traffic: Option<bool>,
    /// The `Host` header that requests to the sandbox's ports get. `${PORT}` is replaced by the
    /// port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// This field cannot be false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// New network settings for a sandbox. Whatever is left out is cleared.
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

/// Rules that add headers to a sandbox's requests, keyed by host.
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
    /// The headers to set in each request over HTTPS. A value may contain `${e2b.secrets.NAME}`, or
    /// a secret's placeholder.
    pub headers: Map,
}

/// The options for a new sandbox that E2B does not have.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandboxExtras {
    pub name: Option<String>,
    #[serde(rename = "diskMB")]
    pub disk_mib: Option<u64>,
    /// How long the sandbox may be idle before it sleeps.
    pub idle_seconds: Option<u64>,
    /// The names of the secrets to give the sandbox.
    pub secrets: Vec<String>,
    /// Whether the sandbox is deleted when it falls idle.
    pub throwaway: bool,
    /// Whether the sandbox has `/memory`. The metadata `dormouse.memory: "true"` has the same
    /// effect, and `dormouse.user` implies it.
    pub memory: bool,
    /// Whether the sandbox has `/memory` with credentials for the memory's mirror and observations.
    /// The metadata `dormouse.memory: "credentials"` has the same effect.
    pub memory_credentials: bool,
    /// The rules for the sandbox's tool calls. Without a rule, it can use none of your connections.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tools: BTreeMap<String, Verdict>,
    /// The network policy, in place of E2B's `allowOut` and `denyOut`.
    pub policy: Option<Policy>,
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
    /// The token for the sandbox's processes and files. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// The token for the sandbox's ports, unless they are public. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    pub started_at: String,
    pub end_at: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub ram_mib: u64,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u64,
    pub state: RunState,
    pub paused_retention_seconds: Option<u64>,
    pub expires_at: Option<String>,
    pub metadata: Map,
    /// The template's name.
    #[serde(default)]
    pub alias: String,
    /// The sandbox's network settings. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Whether the sandbox may reach the internet. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// What happens to the sandbox at its timeout. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Lifecycle>,
    /// What is kept while the sandbox is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    pub dormouse: SandboxExtras,
}

/// A sandbox's state in E2B's terms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Running,
    Paused,
}

/// What a paused sandbox has kept: its RAM and its disk (`full`), or only its disk (`filesystem`).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    Full,
    Filesystem,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub auto_resume: bool,
    pub on_timeout: TimeoutAction,
}

/// What happens to a sandbox at its timeout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TimeoutAction {
    Kill,
    Pause,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    /// The sandbox's new timeout, in seconds from now.
    pub timeout: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retention {
    /// How long a paused sandbox is kept: an hour or more, or null for ever.
    pub paused_retention_seconds: Option<u64>,
}

/// The facts about a sandbox that E2B has no field for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxExtras {
    pub name: Option<String>,
    pub state: SandboxState,
    /// Why the sandbox has failed, if it has.
    pub failure: Option<String>,
    pub agent: Option<String>,
    pub chat: Option<String>,
    /// The end user that the sandbox belongs to, if any.
    #[serde(default)]
    pub end_user: Option<String>,
    pub vmm_pid: Option<u32>,
    /// How long the sandbox took to boot or wake, in milliseconds.
    pub boot_ms: Option<u64>,
    /// Whether the sandbox came up from saved RAM.
    #[serde(default)]
    pub restored: bool,
    /// Why the sandbox did not come up from saved RAM, if it should have.
    pub notice: Option<String>,
    /// The names of the template's services, such as `desktop` or `model`.
    #[serde(default)]
    pub services: Vec<String>,
}

/// The state of a sandbox's machine. One that is `asleep` has saved RAM, and one that is `cold` or
/// `failed` has only its disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Starting,
    Awake,
    Asleep,
    Cold,
    Failed,
}

display_as_serialized!(SandboxState);

/// A request to connect to a sandbox, which wakes it if need be.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Connect {
    /// A sandbox that follows E2B's rules then runs for at least this many seconds. The default is
    /// 300.
    pub timeout: Option<u64>,
    /// If given, this must be the sandbox's number of CPUs.
    pub cpu_count: Option<u32>,
    /// If given, this must be the sandbox's amount of RAM.
    #[serde(rename = "memoryMB")]
    pub ram_mib: Option<u64>,
    /// If false, a sleeping sandbox boots from its disk, and its saved RAM is discarded.
    pub memory: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// A request to put a sandbox to sleep.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Pause {
    /// If false, only the disk is kept.
    pub memory: Option<bool>,
    /// If true, the request is refused when the guest does not answer.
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
    /// Whether to interrupt work in progress.
    pub force: bool,
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// A request to make or change a secret.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct NewSecret {
    /// The secret's name. It is required to make a secret, but not to change one.
    pub name: Option<String>,
    pub value: String,
    pub metadata: Option<Map>,
    /// The only hosts that are ever sent the value.
    pub hosts: Option<Vec<String>>,
    /// Whether the placeholder is swapped for the value in URL queries, and not only in headers.
    pub query: Option<bool>,
    /// Whether a network rule can refer to the secret only by its placeholder.
    #[serde(rename = "randomizedPlaceholder")]
    pub randomized_placeholder: Option<bool>,
}

/// A secret, without its value.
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

/// The listing of a folder in a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Folder {
    /// The folder's absolute path. It is percent-encoded, since a path need not be UTF-8.
    pub path: String,
    /// The folder's entries: folders first, and then by name.
    pub entries: Vec<FolderEntry>,
    /// Whether the folder has more entries than the 3,000 that are listed.
    pub more: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FolderEntry {
    /// The entry's name, percent-encoded.
    pub name: String,
    pub folder: bool,
    pub size: u64,
    /// When the entry was last changed, in Unix seconds.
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
