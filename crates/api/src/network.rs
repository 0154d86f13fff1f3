//! What a sandbox may reach, what it has tried to reach, and the ways in to its ports.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The value of the `Upgrade` header that turns a request into a connection to a sandbox's port.
pub const TUNNEL: &str = "tcp";

/// What a sandbox may reach. A rule is `[METHOD[|METHOD] ]TARGET[:PORTS][/PATH]`, where the target
/// is a host, `*.example.com`, `*`, a range of addresses or `@group`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Policy {
    /// Rules for what is allowed.
    pub allow: Vec<String>,
    /// Rules for what is refused, even if `allow` matches.
    pub deny: Vec<String>,
    /// Rules for what is allowed, even if `deny` matches.
    pub exceptions: Vec<String>,
    /// Rules for what is allowed until the end of the chat's turn that uses them.
    pub once: Vec<String>,
    /// The ports that an allow rule opens if it names none, such as `443` or `8000-8100`. An empty
    /// list means all ports.
    pub ports: Vec<String>,
    /// Whether the hosts of the sandbox's secrets are also allowed.
    pub allow_secret_hosts: bool,
    /// Whether all TLS is inspected, rather than only what a secret or a rule needs.
    pub inspect: bool,
    /// The hosts that `inspect` does not apply to.
    pub exempt: Vec<String>,
}

/// A change to a sandbox's policy. What the change leaves out stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyChange {
    /// Rules to take out of every list that has them, before anything is added.
    pub remove: Vec<String>,
    /// Rules to add to `allow`.
    pub allow: Vec<String>,
    /// Rules to add to `deny`.
    pub deny: Vec<String>,
    /// Hosts to add to `exempt`.
    pub exempt: Vec<String>,
    /// The ports that replace the policy's `ports`.
    pub ports: Option<Vec<String>>,
    pub inspect: Option<bool>,
}

/// A named set of hosts, which a rule can refer to as `@name`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Group {
    pub name: String,
    pub hosts: Vec<String>,
}

/// An entry in a sandbox's audit log.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct EgressEntry {
    /// The entry's position in the log. It grows from one entry to the next, by more than one.
    pub seq: u64,
    /// When the connection or request began.
    pub time: String,
    /// `connection`, `request`, or `gap` for entries that were lost.
    pub kind: String,
    pub host: String,
    pub port: u16,
    /// `allowed`, `refused`, `failed`, or `cut` by a change of policy.
    pub verdict: String,
    pub reason: Option<String>,
    /// For a refusal, the rule that would have allowed the connection or request.
    pub wanted: Option<String>,
    /// The bytes that the sandbox sent. For a request, only the body counts.
    pub sent: u64,
    pub received: u64,
    pub millis: u64,
    /// Whether the connection or request had not yet ended. A later entry records its end.
    pub open: bool,
    pub inspected: bool,
    /// `tcp`, `tls`, `http/1.1`, `h2` or `websocket`.
    pub protocol: Option<String>,
    pub address: Option<String>,
    pub method: Option<String>,
    /// The request's path, without its query.
    pub path: Option<String>,
    pub status: Option<u16>,
    /// The names of the secrets that the request carried.
    pub secrets: Vec<String>,
}

/// A request for a link to a web server in a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewPreview {
    pub port: u16,
    /// Whether the preview gets its own port on the host, rather than a host name. By default it
    /// does if no name would resolve.
    pub own_port: Option<bool>,
    /// How long the link's token works. The default is a day, and the maximum a year.
    pub seconds: Option<u64>,
}

/// A link to a web server in a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    /// The link's id, by which it can be revoked. Absent if the sandbox's ports are public.
    pub id: Option<String>,
    /// The link, including the token if one is needed.
    pub url: String,
    /// The value for the header `E2B-Traffic-Access-Token`. Absent if the sandbox's ports are
    /// public.
    pub token: Option<String>,
    pub expires_at: Option<String>,
}

/// A preview link that still works. A link's token is shown only when the link is made.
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
