//! What a sandbox may reach: the policy as it is stored, its rules, and the decisions by them.
//!
//! Invariant: no decision needs the network, so a refused name is never looked up.

mod compiled;
mod groups;
mod path;
mod rule;

use std::collections::BTreeMap;

use dormouse_base::text::quoted;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

pub(crate) use self::compiled::{Access, CompiledPolicy, Denial};
pub use self::groups::Groups;
pub(crate) use self::path::may_traverse;
pub use self::rule::{Ports, Rule};
use crate::{Error, HostPattern};

/// Headers that say where a request goes or where it ends. No rule may set them.
const FRAMING_HEADERS: [&str; 6] = [
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
    "te",
];
const MAX_HEADER_VALUE: usize = 8192;

/// One sandbox's policy. This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub allow: Vec<Rule>,
    /// Whether the hosts of the sandbox's secrets are allowed too.
    pub allow_secret_hosts: bool,
    /// Rules that override `allow`. A rule here that names no port is for all ports.
    pub deny: Vec<Rule>,
    /// Rules that allow, and override `deny`.
    pub exceptions: Vec<Rule>,
    /// Rules that allow until whoever granted them takes them back.
    /// [`crate::EgressGrant::used_once`] tells of their use.
    pub once: Vec<Rule>,
    /// The ports of those rules that allow and name no port. An empty list means all ports.
    pub ports: Vec<Ports>,
    /// Whether all TLS is inspected, rather than only what a secret or a rule needs.
    pub inspect: bool,
    /// Hosts that `inspect` leaves alone.
    pub exempt: Vec<Rule>,
    /// Headers to set in requests. These rules allow nothing by themselves.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<HeaderRule>,
}

impl Policy {
    /// A policy that allows any public host, on any port.
    pub fn open() -> Self {
        Self {
            allow: vec![HostPattern::Any.into()],
            ..Self::default()
        }
    }

    /// Removes `rule` from every list. Returns whether any had it.
    pub fn remove(&mut self, rule: &Rule) -> bool {
        let Self {
            allow,
            deny,
            exceptions,
            once,
            exempt,
            ..
        } = self;
        let mut was_found = false;
        for list in [allow, deny, exceptions, once, exempt] {
            was_found |= list.contains(rule);
            list.retain(|other| other != rule);
        }
        was_found
    }

    /// The rules of every list.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let Self {
            allow,
            deny,
            exceptions,
            once,
            exempt,
            ..
        } = self;
        [allow, deny, exceptions, once, exempt]
            .into_iter()
            .flatten()
    }
}

/// Headers that are set in requests before placeholders are swapped. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderRule {
    pub hosts: HostPattern,
    /// The headers' values, by their names.
    pub set: BTreeMap<String, String>,
}

impl HeaderRule {
    /// Refuses a rule that would set a malformed header, or change a request's framing.
    pub fn check(&self) -> Result<(), Error> {
        for (name, value) in &self.set {
            if !may_set(name, value) {
                let reason = format!("a rule cannot set the header {} to that", quoted(name));
                return Err(Error::Invalid(reason));
            }
        }
        Ok(())
    }
}

fn may_set(name: &str, value: &str) -> bool {
    let Ok(name) = name.parse::<HeaderName>() else {
        return false;
    };
    !FRAMING_HEADERS.contains(&name.as_str())
        && value.len() <= MAX_HEADER_VALUE
        && value.parse::<HeaderValue>().is_ok()
}
