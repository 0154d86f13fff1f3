//! A secret's settings, and the rules for them and for its value.

use std::collections::BTreeMap;

use dormouse_api::sandbox::NewSecret;
use dormouse_gateway::{Host, HostPattern};
use dormouse_store::SecretRow;
use serde::{Deserialize, Serialize};

use crate::Error;

const MAX_VALUE: usize = 16 * 1024;
const MAX_HOSTS: usize = 100;
/// How the access and refresh tokens of a Claude subscription start. They are meant for their
/// owner's own program, and must not be handed to a broker.
const SUBSCRIPTION_TOKENS: [&str; 2] = ["sk-ant-oat", "sk-ant-ort"];

/// A stored secret, with its value still sealed.
pub type Secret = SecretRow<SecretSpec>;

/// Where a secret may go. This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SecretSpec {
    /// The hosts that may get the value. A secret with none is used only through header rules.
    pub hosts: Vec<HostPattern>,
    pub metadata: BTreeMap<String, String>,
    /// Whether the placeholder is swapped in URLs' queries as well as in headers.
    #[serde(default)]
    pub query: bool,
    /// Whether a header rule must give the placeholder, and cannot refer to the secret by name.
    #[serde(default)]
    pub nameless: bool,
}

impl SecretSpec {
    /// Whether the secret names `host` as one that may get its value.
    pub fn is_for(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host))
    }

    /// Whether a header rule for `hosts` may use the secret.
    pub(crate) fn allows_rule_for(&self, hosts: &HostPattern) -> bool {
        self.hosts.is_empty() || self.hosts.contains(hosts)
    }

    /// Takes over the settings that `new` gives.
    pub(crate) fn apply(&mut self, new: &NewSecret) -> Result<(), Error> {
        self.nameless = new.randomized_placeholder.unwrap_or(self.nameless);
        self.query = new.query.unwrap_or(self.query);
        if let Some(metadata) = &new.metadata {
            self.metadata.clone_from(metadata);
        }
        if let Some(hosts) = &new.hosts {
            let parsed: Result<Vec<HostPattern>, _> =
                hosts.iter().map(|host| host.parse()).collect();
            self.hosts = parsed.map_err(|error| Error::Invalid(error.to_string()))?;
        }
        if self.hosts.contains(&HostPattern::Any) || self.hosts.len() > MAX_HOSTS {
            return Err(Error::Invalid(format!(
                "a secret has up to {MAX_HOSTS} hosts, and `*` would hand it to anyone"
            )));
        }
        Ok(())
    }
}

pub(crate) fn check_value(value: &str) -> Result<(), Error> {
    if !(1..=MAX_VALUE).contains(&value.len()) || value.contains(char::is_control) {
        return Err(Error::Invalid(format!(
            "a secret goes into headers, so it must be one line of 1 to {MAX_VALUE} bytes with no \
             control characters"
        )));
    }
    if SUBSCRIPTION_TOKENS
        .iter()
        .any(|start| value.starts_with(start))
    {
        let reason = "this is a subscription's sign-in, which dormouse never stores; \
                      use an API key, or sign in inside the sandbox";
        return Err(Error::Invalid(reason.into()));
    }
    Ok(())
}
