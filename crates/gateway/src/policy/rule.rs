//! One rule of a policy, as people write it: `[METHOD[|METHOD] ]TARGET[:PORTS][/PATH]`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use hyper::Method;
use ipnet::IpNet;

use super::path::PathPattern;
use crate::{Error, Host, HostPattern, quoted, stored_as_text};

const MAX_RULE: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    /// None means all.
    pub(crate) methods: Vec<Method>,
    pub(crate) target: Target,
    pub(crate) ports: Option<Ports>,
    pub(crate) path: Option<PathPattern>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Target {
    Hosts(HostPattern),
    Range(IpNet),
    /// `@name`, from the operator's configuration.
    Group(String),
}

/// `443`, `8000-8100` or `*`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

stored_as_text!(Rule);
stored_as_text!(Ports);

impl Ports {
    pub const ALL: Self = Self {
        first: 1,
        last: u16::MAX,
    };

    pub const fn only(port: u16) -> Self {
        Self {
            first: port,
            last: port,
        }
    }

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }
}

impl FromStr for Ports {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            _ if text.trim() == "*" => Ok(Self::ALL),
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(Error::Invalid(format!(
                "{} is not a port; write `443`, `8000-8100` or `*`",
                quoted(text)
            ))),
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ALL => f.write_str("*"),
            Self { first, last } if first == last => write!(f, "{first}"),
            Self { first, last } => write!(f, "{first}-{last}"),
        }
    }
}

impl From<HostPattern> for Rule {
    fn from(hosts: HostPattern) -> Self {
        Self {
            methods: Vec::new(),
            target: Target::Hosts(hosts),
            ports: None,
            path: None,
        }
    }
}

impl Rule {
    /// The narrowest rule for this host and port.
    pub fn only(host: &Host, port: u16) -> Self {
        Self {
            ports: Some(Ports::only(port)),
            ..HostPattern::Exact(host.clone()).into()
        }
    }

    /// A rule with no method, path or group.
    pub fn parse_hosts(text: &str) -> Result<Self, Error> {
        match text.parse::<Self>()? {
            Self {
                target: Target::Group(_),
                ..
            } => Err(Error::Invalid("a group cannot stand here".into())),
            rule => rule.only_hosts(),
        }
    }

    pub(super) fn only_hosts(self) -> Result<Self, Error> {
        let invalid = || {
            Error::Invalid(format!(
                "only hosts and ports can stand here, and `{self}` has a method or a path"
            ))
        };
        if self.is_for_requests() {
            Err(invalid())
        } else {
            Ok(self)
        }
    }

    /// Unless it is there.
    pub fn add_to(&self, rules: &mut Vec<Self>) {
        if !rules.contains(self) {
            rules.push(self.clone());
        }
    }

    /// Whether only a request, and not its connection, can show that it applies.
    pub fn is_for_requests(&self) -> bool {
        !self.methods.is_empty() || self.path.is_some()
    }

    /// A range covers addresses alone. To try it on a name would take a look-up of a name that may be refused.
    pub(crate) fn covers(&self, host: &Host) -> bool {
        match &self.target {
            Target::Hosts(pattern) => pattern.matches(host),
            Target::Range(range) => host
                .address()
                .is_some_and(|address| range.contains(&address)),
            Target::Group(_) => false,
        }
    }

    pub(crate) fn covers_method(&self, method: &Method) -> bool {
        self.methods.is_empty()
            || self.methods.contains(method)
            || (method == Method::HEAD && self.methods.contains(&Method::GET))
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let invalid = |why: &str| Error::Invalid(format!("{} is not a rule: {why}", quoted(text)));
        if text.len() > MAX_RULE {
            return Err(invalid(&format!("it is over {MAX_RULE} bytes")));
        }
        if text.contains("://") {
            return Err(invalid(
                "write it with no scheme, as `example.com` or `example.com:80/path`",
            ));
        }
        let (methods, rest) = match text.split_once(char::is_whitespace) {
            None => (Some(Vec::new()), text),
            Some((methods, rest)) => (methods.split('|').map(method).collect(), rest.trim_start()),
        };
        let methods = methods
            .ok_or_else(|| invalid("only methods, such as `GET|POST`, can stand before a space"))?;
        let (target, rest) = target(rest)?;
        let (ports, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let ports = match ports.strip_prefix(':') {
            Some(ports) => Some(ports.parse()?),
            None if ports.is_empty() => None,
            None => return Err(invalid("only `:PORT` and `/PATH` can follow the host")),
        };
        Ok(Self {
            methods,
            target,
            ports,
            path: PathPattern::parse(path).map_err(invalid)?,
        })
    }
}

fn method(word: &str) -> Option<Method> {
    let word = word.to_ascii_uppercase();
    word.parse()
        .ok()
        .filter(|_| word.bytes().all(|byte| byte.is_ascii_uppercase()))
}

/// The target that `text` starts with, and the rest.
fn target(text: &str) -> Result<(Target, &str), Error> {
    let end = |text: &str, marks: &[char]| text.find(marks).unwrap_or(text.len());
    let (head, rest) = text.split_at(match text.find(']') {
        Some(bracket) if text.starts_with('[') => bracket + 1,
        _ if text[..end(text, &['/'])].parse::<Ipv6Addr>().is_ok() => end(text, &['/']),
        _ => end(text, &[':', '/']),
    });
    if let Some(group) = head.strip_prefix('@') {
        return super::groups::check_name(group).map(|()| (Target::Group(group.into()), rest));
    }
    let address = head.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let bits = rest
        .strip_prefix('/')
        .map(|after| after.split_at(end(after, &[':', '/'])));
    match address.zip(
        bits.filter(|(bits, _)| !bits.is_empty() && bits.bytes().all(|byte| byte.is_ascii_digit())),
    ) {
        None => Ok((Target::Hosts(head.parse()?), rest)),
        Some((address, (bits, rest))) => {
            // Addresses are compared as IPv4 where they can be, so `::ffff:10.0.0.0/104` must be too.
            let spare = if address == address.to_canonical() {
                0
            } else {
                96
            };
            let bits = bits
                .parse::<u8>()
                .ok()
                .and_then(|bits| bits.checked_sub(spare));
            let range = bits.and_then(|bits| IpNet::new(address.to_canonical(), bits).ok());
            let invalid =
                || Error::Invalid(format!("{} is not a range of addresses", quoted(text)));
            Ok((Target::Range(range.ok_or_else(invalid)?.trunc()), rest))
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            write!(
                f,
                "{} ",
                self.methods
                    .iter()
                    .map(Method::as_str)
                    .collect::<Vec<_>>()
                    .join("|")
            )?;
        }
        match &self.target {
            Target::Hosts(HostPattern::Exact(host)) => f.write_str(&host.bracketed())?,
            Target::Hosts(pattern) => write!(f, "{pattern}")?,
            Target::Range(range) => write!(f, "{range}")?,
            Target::Group(name) => write!(f, "@{name}")?,
        }
        match (self.ports, &self.path, &self.target) {
            (Some(ports), ..) => write!(f, ":{ports}")?,
            // Else a path of digits would read back as the length of a range.
            (None, Some(path), Target::Hosts(HostPattern::Exact(host)))
                if host.address().is_some()
                    && path.to_string()[1..].starts_with(|first: char| first.is_ascii_digit()) =>
            {
                f.write_str("/")?;
            }
            _ => {}
        }
        self.path.iter().try_for_each(|path| write!(f, "{path}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn rules_are_read_as_people_write_them() {
        for (text, stored) in [
            (" Example.COM. ", "example.com"),
            ("*.example.com:8000-8100", "*.example.com:8000-8100"),
            (
                "get|Post  api.test/repos/*/pulls/",
                "GET|POST api.test/repos/*/pulls",
            ),
            ("example.com/", "example.com"),
            ("*:*", "*:*"),
            ("192.0.2.7/24:5432", "192.0.2.0/24:5432"),
            ("2001:db8::1", "[2001:db8::1]"),
            ("[2001:db8::]/32:443", "2001:db8::/32:443"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("GET @packages", "GET @packages"),
        ] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), stored);
        }
        for (text, cause) in [
            ("https://example.com", "no scheme"),
            ("example.com:0", "not a port"),
            ("example.com:90-80", "not a port"),
            ("10.0.0.0/33", "not a range"),
            ("a.test b.test", "only methods"),
            ("a.test/x?y=1", "query"),
            ("a.test/x/../y", "`..`"),
            ("@", "group"),
            ("", "not a host name"),
        ] {
            let error = text.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_rule_reads_back_as_it_was_stored(
            text in "(GET |a\\|b )?([*@a-c0-9.:\\[\\]é-]{0,6}|1.2.3.4|::1|\\[::2\\])(/[0-9]{0,2})?(:[0-9*-]{1,3})?[/a1*%é:]{0,5}"
        ) {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
            }
        }
    }
}
