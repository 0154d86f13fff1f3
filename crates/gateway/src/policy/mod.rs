//! Decides what a sandbox may reach.
//!
//! Invariant: no decision needs the network, so a refused name is never looked up.

mod groups;
mod path;
mod rule;

use std::collections::BTreeMap;
use std::net::IpAddr;

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

pub use self::groups::Groups;
pub(crate) use self::path::wanders;
use self::path::{Path, PathPattern};
use self::rule::Target;
pub use self::rule::{Ports, Rule};
use crate::{Host, HostPattern};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub allow: Vec<Rule>,
    /// Whether the hosts of the sandbox's secrets are allowed too.
    pub allow_secret_hosts: bool,
    /// It beats `allow`. A rule here that names no port is for all of them.
    pub deny: Vec<Rule>,
    /// Allowed, whatever is denied.
    pub exceptions: Vec<Rule>,
    /// Allowed until whoever granted them takes them back, for which [`crate::Grant::used_once`] tells of their use.
    pub once: Vec<Rule>,
    /// For the rules that allow and name no port. None means all.
    pub ports: Vec<Ports>,
    /// Whether all TLS is inspected, rather than only what a secret or a rule needs.
    pub inspect: bool,
    /// Hosts that `inspect` leaves alone.
    pub exempt: Vec<Rule>,
    /// They allow nothing by themselves.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<HeaderRule>,
}

/// Headers that are set in requests over TLS, before placeholders are swapped. A stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderRule {
    pub hosts: HostPattern,
    pub set: BTreeMap<String, String>,
}

impl HeaderRule {
    pub fn check(&self) -> Result<(), crate::Error> {
        const FRAMING: [&str; 6] = [
            "host",
            "content-length",
            "transfer-encoding",
            "connection",
            "upgrade",
            "te",
        ];
        let is_fit = |name: &str, value: &str| {
            name.parse::<HeaderName>()
                .is_ok_and(|name| !FRAMING.contains(&name.as_str()))
                && value.len() <= 8192
                && value.parse::<HeaderValue>().is_ok()
        };
        let unfit = self.set.iter().find(|(name, value)| !is_fit(name, value));
        unfit.map_or(Ok(()), |(name, _)| {
            Err(crate::Error::Invalid(format!(
                "a rule cannot set the header {} to that",
                crate::quoted(name)
            )))
        })
    }
}

impl Policy {
    /// Any public host, on any port.
    pub fn open() -> Self {
        Self {
            allow: vec![HostPattern::Any.into()],
            ..Self::default()
        }
    }

    /// From every list. Returns whether any had it.
    pub fn remove(&mut self, rule: &Rule) -> bool {
        let lists = [
            &mut self.allow,
            &mut self.deny,
            &mut self.exceptions,
            &mut self.once,
            &mut self.exempt,
        ];
        lists
            .map(|list| list.extract_if(.., |other| other == rule).count())
            .iter()
            .any(|&count| count > 0)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        [
            &self.allow,
            &self.deny,
            &self.exceptions,
            &self.once,
            &self.exempt,
        ]
        .into_iter()
        .flatten()
    }
}

/// A policy with its groups spelt out.
pub(crate) struct Judge {
    policy: Policy,
    /// A denied group that the configuration no longer has. Nothing can then be known not to be in it.
    lost_group: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Whole,
    /// Each request must be judged.
    ByRequest,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    /// With the narrowest rule that would allow it.
    NotAllowed(Rule),
    Denied(Rule),
    LostGroup(String),
}

impl Judge {
    /// `exempt` is the operator's own list.
    pub async fn new(
        policy: &Policy,
        secret_hosts: &[HostPattern],
        exempt: &[Rule],
        groups: &Groups,
    ) -> Self {
        let ((mut allow, _), (deny, lost_group)) = (
            groups.expand(&policy.allow).await,
            groups.expand(&policy.deny).await,
        );
        allow.extend(
            secret_hosts
                .iter()
                .filter(|_| policy.allow_secret_hosts)
                .cloned()
                .map(Rule::from),
        );
        let exceptions = groups.expand(&policy.exceptions).await.0;
        let exempt = groups.expand(&[&policy.exempt, exempt].concat()).await.0;
        Self {
            policy: Policy {
                allow,
                deny,
                exceptions,
                exempt,
                ..policy.clone()
            },
            lost_group,
        }
    }

    fn is_usual(&self, port: u16) -> bool {
        self.policy.ports.is_empty() || self.policy.ports.iter().any(|ports| ports.contains(port))
    }

    fn opening<'a>(
        &self,
        rules: &'a [Rule],
        host: &'a Host,
        port: u16,
    ) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let usual = self.is_usual(port);
        rules.iter().filter(move |rule| {
            rule.ports.map_or(usual, |ports| ports.contains(port)) && rule.covers(host)
        })
    }

    fn allowing<'a>(&'a self, host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
        let Policy {
            allow,
            once,
            exceptions,
            ..
        } = &self.policy;
        [allow, once, exceptions]
            .into_iter()
            .flat_map(move |rules| self.opening(rules, host, port))
    }

    fn denying<'a>(&'a self, host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
        let excepted = self.is_excepted(host, port);
        on_any_port(&self.policy.deny, host, port).filter(move |_| !excepted)
    }

    fn is_excepted(&self, host: &Host, port: u16) -> bool {
        self.opening(&self.policy.exceptions, host, port)
            .any(|rule| !rule.is_for_requests())
    }

    fn wanted(&self, host: &Host, port: u16) -> Rule {
        Rule {
            ports: (!self.is_usual(port)).then_some(Ports::only(port)),
            ..Rule::only(host, port)
        }
    }

    pub fn connection(&self, host: &Host, port: u16) -> Result<Access, Denial> {
        if let Some(group) = &self.lost_group {
            return Err(Denial::LostGroup(group.clone()));
        }
        if let Some(rule) = self
            .denying(host, port)
            .find(|rule| !rule.is_for_requests())
        {
            return Err(Denial::Denied(rule.clone()));
        }
        if self.allowing(host, port).next().is_none() {
            return Err(Denial::NotAllowed(self.wanted(host, port)));
        }
        let whole = self
            .allowing(host, port)
            .any(|rule| !rule.is_for_requests());
        Ok(if whole && self.denying(host, port).next().is_none() {
            Access::Whole
        } else {
            Access::ByRequest
        })
    }

    pub fn request(
        &self,
        host: &Host,
        port: u16,
        method: &Method,
        path_text: &str,
    ) -> Result<Access, Denial> {
        if self.connection(host, port)? == Access::Whole {
            return Ok(Access::Whole);
        }
        let path = Path::new(path_text);
        let fits = |rule: &Rule, test: fn(&PathPattern, &Path) -> bool| {
            rule.covers_method(method)
                && rule
                    .path
                    .as_ref()
                    .is_none_or(|pattern| test(pattern, &path))
        };
        if let Some(rule) = self
            .denying(host, port)
            .find(|rule| fits(rule, PathPattern::may_match))
        {
            return Err(Denial::Denied(rule.clone()));
        }
        if self
            .allowing(host, port)
            .any(|rule| fits(rule, PathPattern::surely_matches))
        {
            return Ok(Access::ByRequest);
        }
        let methods = method
            .as_str()
            .bytes()
            .all(|byte| byte.is_ascii_uppercase())
            .then(|| method.clone());
        let methods = methods
            .into_iter()
            .filter(|method| method.as_str().len() <= 32)
            .collect();
        Err(Denial::NotAllowed(Rule {
            methods,
            path: PathPattern::of(path_text),
            ..self.wanted(host, port)
        }))
    }

    /// The rule that denies an address which an allowed name has led to, if there is one.
    pub fn denies_address(&self, name: &Host, address: IpAddr, port: u16) -> Option<Rule> {
        let address = Host::from(address);
        let by_address = |rule: &&Rule| {
            !rule.is_for_requests() && rule.target != Target::Hosts(HostPattern::Any)
        };
        self.denying(&address, port)
            .find(by_address)
            .filter(|_| !self.is_excepted(name, port))
            .cloned()
    }

    /// The one-time grants that are for this host and port.
    pub fn once<'a>(&'a self, host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
        self.opening(&self.policy.once, host, port)
    }

    pub fn inspects(&self, host: &Host, port: u16) -> bool {
        (self.policy.inspect
            && on_any_port(&self.policy.exempt, host, port)
                .next()
                .is_none())
            || self
                .policy
                .headers
                .iter()
                .any(|rule| rule.hosts.matches(host))
    }

    pub fn set_headers(
        &self,
        host: &Host,
        headers: &mut HeaderMap,
        may_send: impl Fn(&str) -> bool,
    ) {
        for (name, value) in self
            .policy
            .headers
            .iter()
            .filter(|rule| rule.hosts.matches(host))
            .flat_map(|rule| &rule.set)
        {
            if let (true, Ok(name), Ok(value)) =
                (may_send(value), name.parse::<HeaderName>(), value.parse())
            {
                headers.insert(name, value);
            }
        }
    }

    /// Whether no name could be refused on this port, so that a guest gains nothing by naming two.
    pub fn is_wide_open(&self, port: u16) -> bool {
        let anything = |rule: &Rule| {
            rule.target == Target::Hosts(HostPattern::Any)
                && !rule.is_for_requests()
                && rule
                    .ports
                    .map_or(self.is_usual(port), |ports| ports.contains(port))
        };
        self.policy.deny.is_empty() && self.policy.allow.iter().any(anything)
    }
}

fn on_any_port<'a>(rules: &'a [Rule], host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
    rules.iter().filter(move |rule| {
        rule.ports.is_none_or(|ports| ports.contains(port)) && rule.covers(host)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(text: &str) -> Vec<Rule> {
        text.split(',')
            .filter(|rule| !rule.is_empty())
            .map(|rule| rule.parse().unwrap())
            .collect()
    }

    /// `asked` is `METHOD HOST PORT PATH`.
    async fn verdict(policy: &Policy, asked: &str) -> String {
        let mut groups = Groups::new(|| rules("mirror.test:80"));
        groups.add("code", rules("git.test:22,hub.test")).unwrap();
        let judge = Judge::new(policy, &["secret.test".parse().unwrap()], &[], &groups).await;
        let [method, host, port, path] = asked.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{asked}")
        };
        match judge.request(
            &host.parse().unwrap(),
            port.parse().unwrap(),
            &method.parse().unwrap(),
            path,
        ) {
            Ok(_) => "allowed".into(),
            Err(Denial::NotAllowed(rule)) => format!("wants {rule}"),
            Err(Denial::Denied(rule)) => format!("denied by {rule}"),
            Err(Denial::LostGroup(name)) => format!("lost {name}"),
        }
    }

    #[tokio::test]
    async fn what_is_denied_beats_what_is_allowed() {
        let policy = Policy {
            allow: rules(
                "*.a.test,db.test:5432,GET api.test/repos,192.0.2.0/24,@code,GET @packages",
            ),
            deny: rules("bad.a.test,DELETE *.a.test,x.a.test/admin,192.0.2.9,*.b.a.test"),
            exceptions: rules("good.b.a.test"),
            ports: vec![Ports::only(443)],
            allow_secret_hosts: true,
            ..Policy::default()
        };
        for (asked, expected) in [
            ("GET x.a.test 443 /", "allowed"),
            ("GET x.a.test 80 /", "wants x.a.test:80"),
            ("GET a.test 443 /", "wants a.test"),
            ("GET bad.a.test 443 /", "denied by bad.a.test"),
            ("DELETE x.a.test 443 /", "denied by DELETE *.a.test"),
            ("GET x.a.test 443 /admin/users", "denied by x.a.test/admin"),
            ("GET x.b.a.test 443 /", "denied by *.b.a.test"),
            ("GET good.b.a.test 443 /", "allowed"),
            ("GET db.test 5432 /", "allowed"),
            ("GET db.test 443 /", "wants db.test"),
            ("HEAD api.test 443 /repos/x", "allowed"),
            ("POST api.test 443 /repos/x", "wants POST api.test/repos/x"),
            ("GET api.test 443 /user/$(id)", "wants GET api.test/user"),
            ("GET 192.0.2.8 443 /", "allowed"),
            ("GET 192.0.2.9 443 /", "denied by 192.0.2.9"),
            ("GET git.test 22 /", "allowed"),
            ("GET hub.test 443 /", "allowed"),
            ("GET mirror.test 80 /", "allowed"),
            ("PUT mirror.test 80 /", "wants PUT mirror.test:80"),
            ("GET secret.test 443 /", "allowed"),
        ] {
            assert_eq!(verdict(&policy, asked).await, expected, "{asked}");
        }
    }

    #[tokio::test]
    async fn a_group_that_has_gone_opens_nothing() {
        let allowing = Policy {
            allow: rules("@gone"),
            ..Policy::default()
        };
        assert_eq!(verdict(&allowing, "GET a.test 443 /").await, "wants a.test");
        let denying = Policy {
            deny: rules("@gone"),
            ..Policy::open()
        };
        assert_eq!(verdict(&denying, "GET a.test 443 /").await, "lost gone");
    }
}
