//! Leased browsers, their profiles, and grants for sites.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LeaseMode {
    /// Writable unless another lease is.
    #[default]
    Any,
    Read,
    /// Waits until it can be writable.
    Write,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewLease {
    /// The default is `default`. One that does not exist starts empty.
    pub profile: Option<String>,
    pub mode: LeaseMode,
    /// How long it lasts: 20 unless given, and 120 at most.
    pub minutes: Option<u64>,
    /// How many seconds to wait in line: 300 unless given, and 3600 at most.
    pub timeout: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub lease_id: String,
    pub profile: String,
    pub writable: bool,
    /// The agent that has it, or the sandbox if that is no chat's.
    pub agent: Option<String>,
    pub chat: Option<String>,
    pub expires_at: String,
    pub taken_over: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Released {
    pub saved: bool,
    /// What was not saved, and why.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Profile {
    pub name: String,
    pub saved_at: String,
    /// Those that it has cookies of.
    pub sites: Vec<String>,
    pub bytes: u64,
}

/// A stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Act,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SiteGrant {
    /// An agent's name, the id of a sandbox that is no chat's, or `*`.
    pub agent: String,
    /// A domain with all that is under it, or `*`.
    pub site: String,
    /// Where grants overlap, the narrowest decides. `null` takes the grant away, and a wider one then applies.
    pub access: Option<Access>,
}
