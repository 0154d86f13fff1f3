//! Host names and addresses in their canonical spelling, and patterns that match them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use dormouse_base::text::quoted;

use crate::Error;
use crate::text::stored_as_text;

const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;

/// A name in lower-case ASCII with no final dot, or an address as the standard library writes it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Host {
    text: String,
    address: Option<IpAddr>,
}

impl Host {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// The host as it is written before a port, which puts an IPv6 address in brackets.
    pub fn bracketed(&self) -> String {
        if self.address.is_some_and(|address| address.is_ipv6()) {
            format!("[{self}]")
        } else {
            self.text.clone()
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        let address = address.to_canonical();
        Self {
            text: address.to_string(),
            address: Some(address),
        }
    }
}

impl FromStr for Host {
    type Err = Error;

    /// Whatever a URL parser or `inet_aton` takes for an address is parsed as one, including
    /// `0x7f.1` and `2130706433`.
    fn from_str(text: &str) -> Result<Self, Error> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(address.into());
        }
        match url::Host::parse(text.strip_suffix('.').unwrap_or(text)) {
            Ok(url::Host::Ipv4(address)) => Ok(IpAddr::from(address).into()),
            Ok(url::Host::Ipv6(address)) => Ok(IpAddr::from(address).into()),
            Ok(url::Host::Domain(name)) if is_dns_name(&name) => Ok(Self {
                text: name,
                address: None,
            }),
            _ => Err(Error::Invalid(format!(
                "{} is not a host name; \
                 give one such as `api.example.com`, with no scheme, port or path",
                quoted(text)
            ))),
        }
    }
}

fn is_dns_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LENGTH && name.split('.').all(is_dns_label)
}

fn is_dns_label(label: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_LABEL_LENGTH).contains(&label.len()) && label.bytes().all(is_allowed)
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostPattern {
    /// `*`: any host.
    Any,
    /// `*.example.com`: every name under `example.com`, but not that name itself.
    Under(Host),
    Exact(Host),
}

stored_as_text!(HostPattern);

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Any => true,
            Self::Under(parent) => host
                .text
                .strip_suffix(&parent.text)
                .is_some_and(|rest| rest.ends_with('.')),
            Self::Exact(exact) => exact == host,
        }
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if text == "*" {
            return Ok(Self::Any);
        }
        let Some(parent) = text.strip_prefix("*.") else {
            return Ok(Self::Exact(text.parse()?));
        };
        let parent: Host = parent.parse()?;
        if parent.address.is_some() {
            return Err(Error::Invalid(format!(
                "{} has `*` in an address; write a range as `192.0.2.0/24`",
                quoted(text)
            )));
        }
        Ok(Self::Under(parent))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Under(parent) => write!(f, "*.{parent}"),
            Self::Exact(host) => host.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_labels_in_any_spelling() {
        for (pattern, host, matches) in [
            ("Example.com", "example.COM.", true),
            ("example.com", "a.example.com", false),
            ("*.example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "badexample.com", false),
            ("bücher.example", "xn--bcher-kva.example", true),
            ("192.0.2.1", "::ffff:192.0.2.1", true),
            ("192.0.2.1", "0xc0.0.01001", true),
            ("[2001:db8::1]", "2001:DB8:0::1", true),
        ] {
            let found = pattern
                .parse::<HostPattern>()
                .unwrap()
                .matches(&host.parse().unwrap());
            assert_eq!(found, matches, "{pattern} {host}");
        }
    }

    #[test]
    fn a_malformed_pattern_is_refused() {
        for bad in [
            "",
            "https://example.com",
            "example.com:443",
            "a..b",
            "a*.com",
            "a b",
            "*.1",
            "1.2.3.4.5",
        ] {
            assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
        }
    }
}
