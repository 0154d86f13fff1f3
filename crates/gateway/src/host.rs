//! Hosts, each in its one spelling, and patterns of them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::{Error, quoted, stored_as_text};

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

    /// As it stands before a port.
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

    /// Whatever a URL parser or `inet_aton` takes for an address is one: `0x7f.1` and `2130706433` too.
    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            let advice = "give one such as `api.example.com`, with no scheme, port or path";
            Error::Invalid(format!("{} is not a host name; {advice}", quoted(text)))
        };
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(address.into());
        }
        let name = match url::Host::parse(text.strip_suffix('.').unwrap_or(text))
            .map_err(|_| invalid())?
        {
            url::Host::Ipv4(address) => return Ok(IpAddr::from(address).into()),
            url::Host::Ipv6(address) => return Ok(IpAddr::from(address).into()),
            url::Host::Domain(name) => name,
        };
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let fits = name.len() <= 253 && name.split('.').all(is_label);
        fits.then_some(Self {
            text: name,
            address: None,
        })
        .ok_or_else(invalid)
    }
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
    /// `*.example.com`: every name under it, but not itself.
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
        match text
            .strip_prefix("*.")
            .map(str::parse::<Host>)
            .transpose()?
        {
            _ if text == "*" => Ok(Self::Any),
            Some(parent) if parent.address.is_some() => Err(Error::Invalid(format!(
                "{} has `*` in an address; write a range as `192.0.2.0/24`",
                quoted(text)
            ))),
            Some(parent) => Ok(Self::Under(parent)),
            None => text.parse().map(Self::Exact),
        }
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
