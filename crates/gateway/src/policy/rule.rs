//! One rule of a policy, as people write it: `[METHOD[|METHOD] ]TARGET[:PORTS][/PATH]`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use dormouse_base::text::quoted;
use hyper::Method;
use ipnet::IpNet;

use super::path::{Path, PathPattern};
use crate::text::stored_as_text;
use crate::{Error, Host, HostPattern};

const MAX_RULE: usize = 1024;
const MAX_GROUP_NAME: usize = 63;
/// How many bits come before the IPv4 address in an IPv6 address such as `::ffff:10.0.0.0`.
const IPV4_MAPPED_PREFIX: u8 = 96;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    /// The methods that the rule is for. An empty list means all methods.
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

/// A range of ports, written as `443`, `8000-8100` or `*`.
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
        if text.trim() == "*" {
            return Ok(Self::ALL);
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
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

    /// Parses a rule that may have no method, path or group.
    pub fn parse_hosts(text: &str) -> Result<Self, Error> {
        let rule: Self = text.parse()?;
        if matches!(rule.target, Target::Group(_)) {
            return Err(Error::Invalid("a group cannot stand here".into()));
        }
        rule.require_only_hosts()
    }

    pub(super) fn require_only_hosts(self) -> Result<Self, Error> {
        if self.is_for_requests() {
            return Err(Error::Invalid(format!(
                "only hosts and ports can stand here, and `{self}` has a method or a path"
            )));
        }
        Ok(self)
    }

    /// Adds the rule to `rules`, unless it is there already.
    pub fn add_to(&self, rules: &mut Vec<Self>) {
        if !rules.contains(self) {
            rules.push(self.clone());
        }
    }

    /// Whether only a request, and not its connection, can show that the rule applies.
    pub fn is_for_requests(&self) -> bool {
        !self.methods.is_empty() || self.path.is_some()
    }

    /// Whether the rule is for this host and port, where naming no port means all ports.
    pub(crate) fn covers(&self, host: &Host, port: u16) -> bool {
        self.ports.is_none_or(|ports| ports.contains(port)) && self.covers_host(host)
    }

    /// A range covers only addresses. Trying it on a name would take a lookup of a name that may
    /// be refused.
    pub(super) fn covers_host(&self, host: &Host) -> bool {
        match &self.target {
            Target::Hosts(pattern) => pattern.matches(host),
            Target::Range(range) => host
                .address()
                .is_some_and(|address| range.contains(&address)),
            Target::Group(_) => false,
        }
    }

    /// Whether the rule is for this request, however a server reads its path.
    pub(super) fn surely_matches(&self, method: &Method, path: &Path) -> bool {
        self.covers_method(method)
            && self
                .path
                .as_ref()
                .is_none_or(|pattern| pattern.surely_matches(path))
    }

    /// Whether the rule is for this request, as some server might read its path.
    pub(super) fn may_match(&self, method: &Method, path: &Path) -> bool {
        self.covers_method(method)
            && self
                .path
                .as_ref()
                .is_none_or(|pattern| pattern.may_match(path))
    }

    fn covers_method(&self, method: &Method) -> bool {
        self.methods.is_empty()
            || self.methods.contains(method)
            || (method == Method::HEAD && self.methods.contains(&Method::GET))
    }

    /// Whether the path would be read back as the length of a range, as in `192.0.2.1/24`.
    fn has_path_like_a_range(&self) -> bool {
        let (Target::Hosts(HostPattern::Exact(host)), Some(path)) = (&self.target, &self.path)
        else {
            return false;
        };
        let starts_with_digit =
            path.to_string()[1..].starts_with(|first: char| first.is_ascii_digit());
        host.address().is_some() && starts_with_digit
    }
}

pub(super) fn check_group_name(name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    if (1..=MAX_GROUP_NAME).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{} cannot name a group; use small letters, digits, `-` and `_`",
        quoted(name)
    )))
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if text.len() > MAX_RULE {
            return Err(not_a_rule(text, format!("it is over {MAX_RULE} bytes")));
        }
        if text.contains("://") {
            let advice = "write it with no scheme, as `example.com` or `example.com:80/path`";
            return Err(not_a_rule(text, advice));
        }

        let Some((methods, rest)) = split_methods(text) else {
            let advice = "only methods, such as `GET|POST`, can stand before a space";
            return Err(not_a_rule(text, advice));
        };
        let (target, rest) = split_target(rest)?;
        let (ports, path) = split_before(rest, &['/']);
        let ports = match ports.strip_prefix(':') {
            Some(ports) => Some(ports.parse()?),
            None if ports.is_empty() => None,
            None => {
                return Err(not_a_rule(
                    text,
                    "only `:PORT` and `/PATH` can follow the host",
                ));
            }
        };
        let path = PathPattern::parse(path).map_err(|error| not_a_rule(text, error))?;
        Ok(Self {
            methods,
            target,
            ports,
            path,
        })
    }
}

fn not_a_rule(text: &str, reason: impl fmt::Display) -> Error {
    Error::Invalid(format!("{} is not a rule: {reason}", quoted(text)))
}

/// Splits `text` before the first of `marks`, or at its end.
fn split_before<'a>(text: &'a str, marks: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(marks).unwrap_or(text.len()))
}

/// Returns the methods that `text` starts with, and the rest. It is `None` if they are malformed.
fn split_methods(text: &str) -> Option<(Vec<Method>, &str)> {
    let Some((words, rest)) = text.split_once(char::is_whitespace) else {
        return Some((Vec::new(), text));
    };
    let mut methods = Vec::new();
    for word in words.split('|') {
        if !word.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return None;
        }
        methods.push(word.to_ascii_uppercase().parse::<Method>().ok()?);
    }
    Some((methods, rest.trim_start()))
}

/// Returns the target that `text` starts with, and the rest.
fn split_target(text: &str) -> Result<(Target, &str), Error> {
    let (host, rest) = split_host(text);
    if let Some(group) = host.strip_prefix('@') {
        check_group_name(group)?;
        return Ok((Target::Group(group.into()), rest));
    }
    if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>()
        && let Some((digits, rest)) = split_prefix_length(rest)
    {
        let Some(range) = address_range(address, digits) else {
            let reason = format!("{} is not a range of addresses", quoted(text));
            return Err(Error::Invalid(reason));
        };
        return Ok((Target::Range(range), rest));
    }
    Ok((Target::Hosts(host.parse()?), rest))
}

/// Splits `text` after its host, which may be an IPv6 address with or without brackets.
fn split_host(text: &str) -> (&str, &str) {
    if text.starts_with('[')
        && let Some(bracket) = text.find(']')
    {
        return text.split_at(bracket + 1);
    }
    let (before_path, path) = split_before(text, &['/']);
    if before_path.parse::<Ipv6Addr>().is_ok() {
        return (before_path, path);
    }
    split_before(text, &[':', '/'])
}

/// Returns the digits of a leading `/24` or the like, and the rest.
fn split_prefix_length(text: &str) -> Option<(&str, &str)> {
    let (digits, rest) = split_before(text.strip_prefix('/')?, &[':', '/']);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some((digits, rest))
}

fn address_range(address: IpAddr, prefix_length: &str) -> Option<IpNet> {
    let mut prefix_length: u8 = prefix_length.parse().ok()?;
    // Addresses are compared as IPv4 where they can be, so `::ffff:10.0.0.0/104` must be too.
    let canonical = address.to_canonical();
    if canonical != address {
        prefix_length = prefix_length.checked_sub(IPV4_MAPPED_PREFIX)?;
    }
    let range = IpNet::new(canonical, prefix_length).ok()?;
    Some(range.trunc())
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            let methods: Vec<&str> = self.methods.iter().map(Method::as_str).collect();
            write!(f, "{} ", methods.join("|"))?;
        }
        match &self.target {
            Target::Hosts(HostPattern::Exact(host)) => f.write_str(&host.bracketed())?,
            Target::Hosts(pattern) => write!(f, "{pattern}")?,
            Target::Range(range) => write!(f, "{range}")?,
            Target::Group(name) => write!(f, "@{name}")?,
        }
        if let Some(ports) = self.ports {
            write!(f, ":{ports}")?;
        } else if self.has_path_like_a_range() {
            // With two slashes before it, it is read as a path.
            f.write_str("/")?;
        }
        if let Some(path) = &self.path {
            write!(f, "{path}")?;
        }
        Ok(())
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
    }

    #[test]
    fn a_malformed_rule_is_refused_with_its_cause() {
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
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_rule_reads_back_as_it_was_stored(
            text in "(GET |a\\|b )?([*@a-c0-9.:\\[\\]é-]{0,6}|1.2.3.4|::1|\\[::2\\])\
                     (/[0-9]{0,2})?(:[0-9*-]{1,3})?[/a1*%é:]{0,5}"
        ) {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
            }
        }
    }
}
