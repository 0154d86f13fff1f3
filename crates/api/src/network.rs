//! What a sandbox may reach, what it has tried to, and the ways in to its ports.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What `Upgrade` names to make a request into a connection to a sandbox's port.
pub const TUNNEL: &str = "tcp";

/// A rule is `[METHOD[|METHOD] ]TARGET[:PORTS][/PATH]`, where the target is a host, `*.example.com`, `*`, a range of
/// addresses or `@group`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Policy {
    pub allow: Vec<String>,
    /// It beats `allow`.
    pub deny: Vec<String>,
    /// Allowed, whatever is denied.
    pub exceptions: Vec<String>,
    /// Allowed to the end of the chat's turn that uses them.
    pub once: Vec<String>,
    /// For the rules that allow and name no port, as `443` or `8000-8100`. None means all.
    pub ports: Vec<String>,
    /// Whether the hosts of its secrets are allowed too.
    pub allow_secret_hosts: bool,
    /// Whether all TLS is inspected, rather than only what a secret or a rule needs.
    pub inspect: bool,
    /// Hosts that `inspect` leaves alone.
    pub exempt: Vec<String>,
}

/// What it leaves out stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyChange {
    /// Taken out of every list that has them, before anything is added.
    pub remove: Vec<String>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub exempt: Vec<String>,
    pub ports: Option<Vec<String>>,
    pub inspect: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Group {
    pub name: String,
    pub hosts: Vec<String>,
}

/// A line of the audit log.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct EgressEntry {
    /// It grows from entry to entry, by more than one.
    pub seq: u64,
    /// When it began.
    pub time: String,
    /// `connection`, `request`, or `gap` for entries that were lost.
    pub kind: String,
    pub host: String,
    pub port: u16,
    /// `allowed`, `refused`, `failed`, or `cut` by a change of policy.
    pub verdict: String,
    pub reason: Option<String>,
    /// The rule that would have allowed it.
    pub wanted: Option<String>,
    /// Bytes from the sandbox: of a request, those of its body.
    pub sent: u64,
    pub received: u64,
    pub millis: u64,
    /// It had not ended, and has another entry for when it did.
    pub open: bool,
    pub inspected: bool,
    /// `tcp`, `tls`, `http/1.1`, `h2` or `websocket`.
    pub protocol: Option<String>,
    pub address: Option<String>,
    pub method: Option<String>,
    /// Without its query.
    pub path: Option<String>,
    pub status: Option<u16>,
    /// The names of those that it carried.
    pub secrets: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewPreview {
    pub port: u16,
    /// Whether it gets a port of the host's, rather than a name. By default it does where no name would resolve.
    pub own_port: Option<bool>,
    /// How long its token works: a day by default, and a year at most.
    pub seconds: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    /// The link's id, by which it can be withdrawn. Absent if the sandbox's ports are public.
    pub id: Option<String>,
    /// With the token in it, if one is needed.
    pub url: String,
    /// For `E2B-Traffic-Access-Token`. Absent if the sandbox's ports are public.
    pub token: Option<String>,
    pub expires_at: Option<String>,
}

/// A link that still works. Its token is shown only when it is made.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PreviewLink {
    pub id: String,
    pub port: u16,
    /// The id of the key or device that asked for the link. Revoking that ends the link.
    pub made_by: String,
    pub created_at: String,
    pub expires_at: String,
}
