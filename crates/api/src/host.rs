//! The server itself, with its users, harnesses and kernel.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::display::display_as_serialized;

/// The state of a running server.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub url: String,
    pub pid: u32,
    /// What runs the sandboxes, such as `firecracker`, `qemu` or `container`.
    pub driver: String,
    /// False when guests are emulated.
    pub accelerated: bool,
    pub version: String,
    /// What the operator should know, such as why guests are emulated.
    pub notices: Vec<String>,
    /// The URL at which devices reach the server, if that is known.
    pub public_url: Option<String>,
    /// Absent unless the server serves HTTPS itself.
    pub https: Option<Https>,
    /// When the server started, in Unix milliseconds. A reload changes it.
    #[serde(default)]
    pub started_at: i64,
}

/// The state of the server's own HTTPS listener.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Https {
    pub listen: String,
    /// When the certificate expires. Absent while the server has only a certificate that nobody
    /// trusts.
    pub expires_at: Option<String>,
    /// Why the server last failed to order or read a certificate, and what to do.
    pub problem: Option<String>,
}

impl ServerStatus {
    /// How guests run, in words for the user.
    pub fn execution_mode(&self) -> &'static str {
        if self.driver == "container" {
            "on the host's kernel"
        } else if self.accelerated {
            "with KVM"
        } else {
            "emulated"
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
    /// Whether the user is the server's operator.
    pub operator: bool,
    pub created_at: String,
    /// The user's key. It is given only in the answer to the request that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// What ended with the old key. It is given only in the answer to the request that replaced the
    /// key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Revoked>,
    #[serde(default)]
    pub quota: Allowance,
}

/// How many devices were logged out, webhooks deleted and schedules paused when a key or a device
/// was revoked.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Revoked {
    pub devices: usize,
    pub webhooks: usize,
    #[serde(default)]
    pub schedules: usize,
}

/// Amounts of the host's resources. As a limit, null means no limit.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// The number of sandboxes that are awake.
    pub awake: Option<u64>,
    /// The RAM of the sandboxes that are awake, together.
    pub ram_mib: Option<u64>,
    /// The space that the user's sandboxes, chats and other data take on the host's disk.
    pub disk_mib: Option<u64>,
}

/// A user's limits, and how much of them the user is using.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Allowance {
    pub limit: Quota,
    pub used: Quota,
}

/// How many things of each kind a clean-up has removed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Cleaned {
    /// Snapshots of booted templates.
    pub template_snapshots: usize,
    /// Snapshots that were taken after a repository's set-up script.
    pub repository_snapshots: usize,
    pub disks: usize,
    pub cache_entries: usize,
}

/// An installed program that drives a model.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Harness {
    pub name: String,
    pub command: Vec<String>,
    /// The npm package that the harness was installed from.
    pub package: Option<String>,
    /// The name of the secret in which the harness looks for its model API's key.
    pub secret: Option<String>,
    /// The host of the harness's model API.
    pub host: Option<String>,
    pub bytes: u64,
    pub digest: String,
    pub created_at: String,
}

/// Where a sandbox sees its harness's files.
pub const HARNESS_FOLDER: &str = "/opt/harness";

/// One line of the streamed answer to a build or an installation. The last line is `done` or
/// `failed`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Progress {
    Working { fraction: f32, step: String },
    Done,
    Failed { message: String },
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Kernel {
    pub kind: KernelKind,
}

/// The kernel that guests boot. Containers run on the host's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KernelKind {
    Host,
    Debian,
    Lean,
}

display_as_serialized!(KernelKind);
