//! Decides which hosts a sandbox may name, and which addresses are public. No I/O.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A host's name or address, in its one spelling: lower case, with no final dot.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Host(String);

impl Host {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self(address.to_canonical().to_string()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > 253 || !name.split('.').all(is_label) {
            let shown: String = text.chars().take(80).flat_map(char::escape_debug).collect();
            return Err(Error::Invalid(format!(
                "`{shown}` is not a host name; give one such as `api.example.com`, with no scheme, port or path"
            )));
        }
        Ok(Self(name))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HostPattern {
    /// `*`: any public host.
    Any,
    /// `*.example.com`: every name under it, but not itself.
    Under(Host),
    Exact(Host),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Any => true,
            Self::Under(parent) => host.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.')),
            Self::Exact(exact) => exact == host,
        }
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim() {
            "*" => Ok(Self::Any),
            text => text
                .strip_prefix("*.")
                .map_or_else(|| text.parse().map(Self::Exact), |rest| rest.parse().map(Self::Under)),
        }
    }
}

impl TryFrom<String> for HostPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        match pattern {
            HostPattern::Any => "*".into(),
            HostPattern::Under(parent) => format!("*.{parent}"),
            HostPattern::Exact(host) => host.0,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub allow: Vec<HostPattern>,
    /// Whether the hosts of the sandbox's secrets are allowed too.
    pub allow_secret_hosts: bool,
}

impl Policy {
    pub(crate) fn allows(&self, host: &Host, has_secret: bool) -> bool {
        (has_secret && self.allow_secret_hosts) || self.allow.iter().any(|pattern| pattern.matches(host))
    }
}

/// What kind of address this is, unless it is a public one.
pub fn forbidden_kind(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => forbidden_v4(address),
        IpAddr::V6(address) if address.is_loopback() => Some("loopback"),
        IpAddr::V6(address) if address.is_unicast_link_local() => Some("link-local"),
        IpAddr::V6(address) if address.is_unique_local() => Some("private"),
        // Only 2000::/3 is global, less its tunnels (which embed any IPv4 address) and its examples.
        IpAddr::V6(address) => match address.segments() {
            [0x2001, 0..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => Some("reserved"),
            [0x2000..0x4000, ..] => None,
            _ => Some("reserved"),
        },
    }
}

fn forbidden_v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        [169, 254, 169, 254] | [168, 63, 129, 16] | [100, 100, 100, 200] => Some("cloud metadata"),
        [127, ..] => Some("loopback"),
        [169, 254, ..] => Some("link-local"),
        [10, ..] | [172, 16..32, ..] | [192, 168, ..] | [100, 64..128, ..] => Some("private"),
        [0 | 224.., ..] | [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 18 | 19, ..] => Some("reserved"),
        _ if address.is_documentation() => Some("reserved"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn patterns_match_whole_labels() {
        for (pattern, host, matches) in [
            ("Example.com", "example.COM.", true),
            ("example.com", "a.example.com", false),
            ("*.example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "badexample.com", false),
            ("192.0.2.1", "::ffff:192.0.2.1", true),
        ] {
            assert_eq!(
                pattern.parse::<HostPattern>().unwrap().matches(&host.parse().unwrap()),
                matches,
                "{pattern} {host}"
            );
        }
        for bad in ["", "https://example.com", "example.com:443", "a..b", "a*.com", "a b"] {
            assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_pattern_reads_back_as_it_was_stored(text in "[*a-cA-C0-9.:\\[\\]é -]{0,12}") {
            if let Ok(pattern) = text.parse::<HostPattern>() {
                prop_assert_eq!(String::from(pattern.clone()).parse::<HostPattern>().unwrap(), pattern);
            }
        }
    }
}
