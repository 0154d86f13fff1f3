//! Templates and their builds, in E2B's shapes. A template's id is its name.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sandbox::{Map, Others};

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub id: String,
    /// Its name, and then its aliases.
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    /// Whether it is the operator's, which every user may use.
    pub public: bool,
    pub is_default: bool,
    /// Of its default version, or with none of its newest. So are the fields down to `bytes`.
    #[serde(rename = "buildID")]
    pub build: String,
    pub created_at: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub ram_mib: u64,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u64,
    pub digest: String,
    pub bytes: u64,
    pub default_build: Option<Build>,
    pub tags: Vec<String>,
    pub updated_at: String,
    /// Always null.
    pub created_by: Option<String>,
    /// These two count the caller's sandboxes that exist.
    pub last_spawned_at: Option<String>,
    pub spawn_count: usize,
    pub build_count: usize,
    pub envd_version: String,
    /// Of its last build.
    pub build_status: Status,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = BuildState)]
pub enum Status {
    Waiting,
    Building,
    #[default]
    Ready,
    Error,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    #[serde(rename = "buildID")]
    pub id: String,
    pub status: Status,
    pub created_at: String,
    pub updated_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub ram_mib: u64,
    /// Those that lead to it now.
    pub tags: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewBuild {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    pub name: String,
    pub tags: Vec<String>,
    /// What its sandboxes get unless they say otherwise.
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub ram_mib: Option<u64>,
    /// Up to the 256 GiB that a disk has anyway.
    pub min_free_disk_mb: Option<u64>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Requested {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub build: String,
    pub public: bool,
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub aliases: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UploadLink {
    pub present: bool,
    /// Takes a `PUT` of a tar, plain or under gzip or zstd, with no key, for a day.
    pub url: String,
}

/// It has no `Debug`, since it may hold a password.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Login>,
    /// Use no cached step.
    pub force: Option<bool>,
    pub steps: Vec<Step>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// With this the result is what Docker would make. Without, it also gets E2B's `user`.
    pub dormouse: Option<RecipeExtras>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RecipeExtras {
    /// Its text, in place of `fromImage` and `steps`.
    pub dockerfile: Option<String>,
    /// The hash of an upload, which is used up: the Dockerfile's context, or with none an image's archive or a root tar.
    pub files: Option<String>,
    pub build_args: Map,
    pub target: Option<String>,
    /// In place of `readyCmd`.
    pub ready_port: Option<u16>,
    pub aliases: Vec<String>,
    /// Boot the image's systemd.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub systemd: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Service>,
    /// With nothing else to build from, they are added to `model`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
}

/// Started at every boot, and again whenever it fails.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub name: String,
    /// For a login shell.
    pub command: String,
    /// The default is the template's.
    pub user: Option<String>,
}

/// A model in GGUF, which sandboxes see in `/models`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum Weights {
    /// `OWNER/REPOSITORY`, with `:QUANTIZATION` or `/FILE` after it if need be, or a file's URL.
    HuggingFace(String),
    /// `files` is the hash of an upload, which is used up.
    Upload { name: String, files: String },
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Login {
    /// `registry` or `gcp`.
    #[serde(rename = "type")]
    pub kind: String,
    pub username: String,
    pub password: String,
    pub service_account_json: String,
    /// Ours: the registry that it is for. The default is that of `fromImage`.
    pub host: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    /// Use no cached step from here on.
    pub force: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub build: String,
    pub status: Status,
    pub logs: Vec<String>,
    pub log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    pub timestamp: String,
    /// `info` or `warn`.
    pub level: String,
    pub message: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    pub message: String,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Aliased {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(default)]
    pub public: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Tagging {
    /// `NAME` or `NAME:TAG`. It is `name` when tags are removed.
    #[serde(alias = "name")]
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Tagged {
    pub tags: Vec<String>,
    #[serde(rename = "buildID")]
    pub build: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build: String,
    pub created_at: String,
}
