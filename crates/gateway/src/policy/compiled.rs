//! Decides about connections and requests by one policy. No I/O.

use std::net::IpAddr;

use hyper::Method;

use super::Policy;
use super::groups::Groups;
use super::path::{Path, PathPattern};
use super::rule::{Ports, Rule, Target};
use crate::{Host, HostPattern};

/// The longest method that is put into a suggested rule.
const MAX_SUGGESTED_METHOD: usize = 32;

/// A policy with its groups expanded.
pub struct CompiledPolicy {
    policy: Policy,
    /// A denied group that the configuration no longer has. Any host might be in it.
    missing_group: Option<String>,
}

/// How much of a host a policy allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Anything may be sent.
    Whole,
    /// Only HTTP may be sent, and each request must be checked.
    ByRequest,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Denial {
    /// No rule allows it. This is the narrowest rule that would.
    NotAllowed(Rule),
    /// This rule denies it.
    Denied(Rule),
    /// The policy denies a group of this name, which does not exist.
    MissingGroup(String),
}

impl CompiledPolicy {
    /// `operator_exempt` are the hosts that the operator exempts from inspection in every sandbox.
    pub async fn new(
        policy: &Policy,
        secret_hosts: &[HostPattern],
        operator_exempt: &[Rule],
        groups: &Groups,
    ) -> Self {
        let mut allow = groups.expand(&policy.allow).await.rules;
        if policy.allow_secret_hosts {
            allow.extend(secret_hosts.iter().cloned().map(Rule::from));
        }
        let deny = groups.expand(&policy.deny).await;
        let exceptions = groups.expand(&policy.exceptions).await.rules;
        let exempt = [policy.exempt.as_slice(), operator_exempt].concat();
        let exempt = groups.expand(&exempt).await.rules;
        Self {
            policy: Policy {
                allow,
                deny: deny.rules,
                exceptions,
                exempt,
                ..policy.clone()
            },
            missing_group: deny.missing_group,
        }
    }

    pub fn check_connection(&self, host: &Host, port: u16) -> Result<Access, Denial> {
        if let Some(group) = &self.missing_group {
            return Err(Denial::MissingGroup(group.clone()));
        }
        if let Some(rule) = self
            .deny_rules(host, port)
            .find(|rule| !rule.is_for_requests())
        {
            return Err(Denial::Denied(rule.clone()));
        }
        if self.allow_rules(host, port).next().is_none() {
            return Err(Denial::NotAllowed(self.suggest_rule(host, port)));
        }

        let allows_anything = self
            .allow_rules(host, port)
            .any(|rule| !rule.is_for_requests());
        let denies_some_requests = self.deny_rules(host, port).next().is_some();
        if allows_anything && !denies_some_requests {
            Ok(Access::Whole)
        } else {
            Ok(Access::ByRequest)
        }
    }

    pub fn check_request(
        &self,
        host: &Host,
        port: u16,
        method: &Method,
        path_text: &str,
    ) -> Result<Access, Denial> {
        if self.check_connection(host, port)? == Access::Whole {
            return Ok(Access::Whole);
        }
        let path = Path::new(path_text);
        if let Some(rule) = self
            .deny_rules(host, port)
            .find(|rule| rule.may_match(method, &path))
        {
            return Err(Denial::Denied(rule.clone()));
        }
        if self
            .allow_rules(host, port)
            .any(|rule| rule.surely_matches(method, &path))
        {
            return Ok(Access::ByRequest);
        }

        let mut suggested = self.suggest_rule(host, port);
        suggested.path = PathPattern::narrowest_for(path_text);
        if can_stand_in_rule(method) {
            suggested.methods.push(method.clone());
        }
        Err(Denial::NotAllowed(suggested))
    }

    /// The rule that denies an `address` to which the allowed `name` has resolved, if there is one.
    pub fn rule_denying_address(&self, name: &Host, address: IpAddr, port: u16) -> Option<Rule> {
        if self.is_excepted(name, port) {
            return None;
        }
        let address = Host::from(address);
        let mut rules = self.deny_rules(&address, port);
        rules
            .find(|rule| !rule.is_for_requests() && !is_for_any_host(rule))
            .cloned()
    }

    /// The rules of [`Policy::once`] that are for this host and port.
    pub fn one_time_rules<'a>(
        &'a self,
        host: &'a Host,
        port: u16,
    ) -> impl Iterator<Item = &'a Rule> {
        self.policy
            .once
            .iter()
            .filter(move |rule| self.opens(rule, host, port))
    }

    /// Whether the policy asks for this host's TLS to be inspected, beyond what its rules need.
    pub fn inspects(&self, host: &Host, port: u16) -> bool {
        if self
            .policy
            .headers
            .iter()
            .any(|rule| rule.hosts.matches(host))
        {
            return true;
        }
        self.policy.inspect
            && !self
                .policy
                .exempt
                .iter()
                .any(|rule| rule.covers(host, port))
    }

    /// The names and values of the headers that the policy sets in requests to `host`.
    pub fn headers_for<'a>(
        &'a self,
        host: &'a Host,
    ) -> impl Iterator<Item = (&'a String, &'a String)> {
        let rules = self
            .policy
            .headers
            .iter()
            .filter(move |rule| rule.hosts.matches(host));
        rules.flat_map(|rule| &rule.set)
    }

    /// Whether no name could be refused on this port, so that a guest gains nothing by naming two.
    pub fn is_wide_open(&self, port: u16) -> bool {
        let allows_everything = |rule: &Rule| {
            is_for_any_host(rule) && !rule.is_for_requests() && self.opens_port(rule, port)
        };
        self.policy.deny.is_empty() && self.policy.allow.iter().any(allows_everything)
    }

    /// The rules that allow something on this host and port.
    fn allow_rules<'a>(&'a self, host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
        let Policy {
            allow,
            once,
            exceptions,
            ..
        } = &self.policy;
        let rules = allow.iter().chain(once).chain(exceptions);
        rules.filter(move |rule| self.opens(rule, host, port))
    }

    /// The rules that deny something on this host and port. An exception lifts them all.
    fn deny_rules<'a>(&'a self, host: &'a Host, port: u16) -> impl Iterator<Item = &'a Rule> {
        let rules: &[Rule] = if self.is_excepted(host, port) {
            &[]
        } else {
            &self.policy.deny
        };
        rules.iter().filter(move |rule| rule.covers(host, port))
    }

    fn is_excepted(&self, host: &Host, port: u16) -> bool {
        let mut exceptions = self.policy.exceptions.iter();
        exceptions.any(|rule| !rule.is_for_requests() && self.opens(rule, host, port))
    }

    /// Whether `rule`, as a rule that allows, is for this host and port.
    fn opens(&self, rule: &Rule, host: &Host, port: u16) -> bool {
        self.opens_port(rule, port) && rule.covers_host(host)
    }

    /// A rule that allows, and names no port, is for the policy's default ports only.
    fn opens_port(&self, rule: &Rule, port: u16) -> bool {
        match rule.ports {
            Some(ports) => ports.contains(port),
            None => self.is_default_port(port),
        }
    }

    fn is_default_port(&self, port: u16) -> bool {
        self.policy.ports.is_empty() || self.policy.ports.iter().any(|ports| ports.contains(port))
    }

    /// The rule to suggest to the owner for a host and port that are not allowed.
    fn suggest_rule(&self, host: &Host, port: u16) -> Rule {
        let mut rule = Rule::from(HostPattern::Exact(host.clone()));
        if !self.is_default_port(port) {
            rule.ports = Some(Ports::only(port));
        }
        rule
    }
}

fn is_for_any_host(rule: &Rule) -> bool {
    rule.target == Target::Hosts(HostPattern::Any)
}

fn can_stand_in_rule(method: &Method) -> bool {
    let name = method.as_str();
    name.len() <= MAX_SUGGESTED_METHOD && name.bytes().all(|byte| byte.is_ascii_uppercase())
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

    /// `request` is `METHOD HOST PORT PATH`.
    async fn verdict(policy: &Policy, request: &str) -> String {
        let mut groups = Groups::new(|| rules("mirror.test:80"));
        groups.add("code", rules("git.test:22,hub.test")).unwrap();
        let secret_hosts = ["secret.test".parse().unwrap()];
        let policy = CompiledPolicy::new(policy, &secret_hosts, &[], &groups).await;

        let words: Vec<&str> = request.split(' ').collect();
        let method: Method = words[0].parse().unwrap();
        let host: Host = words[1].parse().unwrap();
        let port: u16 = words[2].parse().unwrap();
        match policy.check_request(&host, port, &method, words[3]) {
            Ok(_) => "allowed".into(),
            Err(Denial::NotAllowed(rule)) => format!("wants {rule}"),
            Err(Denial::Denied(rule)) => format!("denied by {rule}"),
            Err(Denial::MissingGroup(name)) => format!("lost {name}"),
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
        for (request, expected) in [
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
            assert_eq!(verdict(&policy, request).await, expected, "{request}");
        }
    }

    #[tokio::test]
    async fn an_allowed_group_that_has_gone_opens_nothing() {
        let allowing = Policy {
            allow: rules("@gone"),
            ..Policy::default()
        };
        assert_eq!(verdict(&allowing, "GET a.test 443 /").await, "wants a.test");
    }

    #[tokio::test]
    async fn a_denied_group_that_has_gone_closes_everything() {
        let denying = Policy {
            deny: rules("@gone"),
            ..Policy::open()
        };
        assert_eq!(verdict(&denying, "GET a.test 443 /").await, "lost gone");
    }
}
