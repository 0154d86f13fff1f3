//! Templates and their builds, in E2B's shapes. A template's id is its name.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::maps::{Map, Others};

/// A root disk that sandboxes start from. The fields `buildID`, `createdAt`, `cpuCount`,
/// `memoryMB`, `diskSizeMB`, `digest` and `bytes` describe its default version, or its newest if it
/// has no default.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub id: String,
    /// The template's name, followed by its aliases.
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    /// Whether the template is the operator's, which every user may use.
    pub public: bool,
    pub is_default: bool,
    /// The id of the template's default version, or of its newest if it has no default.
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
    /// When the newest of the caller's existing sandboxes of this template was made.
    pub last_spawned_at: Option<String>,
    /// How many of the caller's existing sandboxes are of this template.
    pub spawn_count: usize,
    pub build_count: usize,
    pub envd_version: String,
    /// The status of the template's last build.
    pub build_status: Status,
}

/// The status of a build.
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

/// One version of a template.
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
    /// The tags that now point to this build.
    pub tags: Vec<String>,
}

/// A request for a new build of a template. The build starts once its recipe is sent.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewBuild {
    /// The template, as `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    pub name: String,
    pub tags: Vec<String>,
    /// The default number of CPUs for the template's sandboxes.
    pub cpu_count: Option<u32>,
    /// The default amount of RAM for the template's sandboxes.
    #[serde(rename = "memoryMB")]
    pub ram_mib: Option<u64>,
    /// The free disk space that is needed. It can be up to the 256 GiB that every disk has anyway.
    pub min_free_disk_mb: Option<u64>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

/// A build that has been given an id, and waits for its recipe.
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

/// Where to upload files for a build.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UploadLink {
    /// Whether the server already has the files.
    pub present: bool,
    /// A URL that takes a `PUT` of a tar, either plain or compressed with gzip or zstd. It needs no
    /// key, and works for a day.
    pub url: String,
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// How to build a template.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Login>,
    /// If true, no cached step is used.
    pub force: Option<bool>,
    pub steps: Vec<Step>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// The options that E2B does not have. With this field, the result is what Docker would make.
    /// Without it, the template also gets E2B's `user` account.
    pub dormouse: Option<RecipeExtras>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RecipeExtras {
    /// The text of a Dockerfile, in place of `fromImage` and `steps`.
    pub dockerfile: Option<String>,
    /// The hash of an upload, which the build consumes. It is the Dockerfile's context or, without
    /// a Dockerfile, an image's archive or a tar of a root file system.
    pub files: Option<String>,
    pub build_args: Map,
    /// The Dockerfile's stage to build.
    pub target: Option<String>,
    /// A port that the start command listens on once it is ready, in place of `readyCmd`.
    pub ready_port: Option<u16>,
    pub aliases: Vec<String>,
    /// Whether sandboxes boot the image's systemd.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub systemd: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Service>,
    /// A model to include. If there is nothing else to build from, it is added to the `model`
    /// template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
}

/// A command that is started at every boot, and again whenever it fails.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub name: String,
    /// The command, which a login shell runs.
    pub command: String,
    /// The user to run the command as. The default is the template's user.
    pub user: Option<String>,
}

/// A model in the GGUF format, which sandboxes see in `/models`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum Weights {
    /// A model on Hugging Face: `OWNER/REPOSITORY`, followed by `:QUANTIZATION` or `/FILE` if need
    /// be, or a file's URL.
    HuggingFace(String),
    /// An uploaded file. `files` is the hash of the upload, which the build consumes.
    Upload { name: String, files: String },
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// The credentials for a registry.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Login {
    /// `registry` or `gcp`.
    #[serde(rename = "type")]
    pub kind: String,
    pub username: String,
    pub password: String,
    pub service_account_json: String,
    /// The registry that the credentials are for. The default is the registry of `fromImage`. A
    /// dormouse extension.
    pub host: Option<String>,
}

/// One step of a build.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    /// If true, no cached step is used from this one on.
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
    pub level: LogLevel,
    pub message: String,
}

// This type is also stored, so its serialized names must not change.
/// The severity of an entry in a build's log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Info,
    Warn,
}

/// Why a build has failed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    pub message: String,
    /// Where the build failed: `base`, a step's number from 1, or `finalize`.
    pub step: String,
}

/// The template that an alias stands for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Aliased {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(default)]
    pub public: bool,
}

/// A request to add tags to a version of a template, or to remove them.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Tagging {
    /// The version, as `NAME` or `NAME:TAG`. When tags are removed, this field is called `name`.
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
