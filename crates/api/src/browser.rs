//! Leased browsers, their profiles, and grants for sites.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Whether a lease may save changes to its profile.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LeaseMode {
    /// The lease is writable, unless another lease on the profile already is.
    #[default]
    Any,
    /// The lease saves nothing to the profile.
    Read,
    /// The request waits until the lease can be writable.
    Write,
}

/// A request to lease a browser.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewLease {
    /// The profile to use. The default is `default`. A profile that does not exist starts empty.
    pub profile: Option<String>,
    pub mode: LeaseMode,
    /// How long the lease lasts. The default is 20, and the maximum 120.
    pub minutes: Option<u64>,
    /// How many seconds to wait for a browser. The default is 300, and the maximum 3600.
    pub timeout: Option<u64>,
}

/// A browser that an agent or its owner is using.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub lease_id: String,
    pub profile: String,
    /// Whether the profile is saved when the lease ends.
    pub writable: bool,
    /// The agent that holds the lease, or the sandbox if that belongs to no chat.
    pub agent: Option<String>,
    pub chat: Option<String>,
    pub expires_at: String,
    /// Whether the owner has taken control of the browser.
    pub taken_over: bool,
}

/// The result of ending a lease.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Released {
    /// Whether the profile was saved.
    pub saved: bool,
    /// What could not be saved, and why.
    pub problem: Option<String>,
}

/// A browser's saved cookies and storage.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Profile {
    pub name: String,
    pub saved_at: String,
    /// The sites that the profile has cookies of.
    pub sites: Vec<String>,
    pub bytes: u64,
}

// This type is also stored, so its serialized names must not change.
/// What an agent may do on a site without asking.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Act,
}

/// An agent's permission to use a site without asking.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SiteGrant {
    /// An agent's name, the id of a sandbox that belongs to no chat, or `*`.
    pub agent: String,
    /// A domain, which includes its subdomains, or `*`.
    pub site: String,
    /// Where grants overlap, the narrowest decides. `null` revokes the grant, and a wider one then
    /// applies.
    pub access: Option<Access>,
}
