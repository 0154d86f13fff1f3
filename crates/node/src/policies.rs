//! Parses a sandbox's network policy from the API's text, and prints its rules as text.

use std::str::FromStr;

use dormouse_api::network as api;
use dormouse_sandbox::{Policy, Rule};

use crate::{Error, Node, Result};

/// Prints each item as the API shows it.
pub fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// Parses each text, and reports the first failure as the caller's mistake.
pub fn parse_all<T: FromStr<Err: ToString>>(texts: &[String]) -> Result<Vec<T>> {
    texts
        .iter()
        .map(|text| text.parse().map_err(Error::invalid))
        .collect()
}

/// Parses rules, which may name the gateway's groups of hosts.
pub fn rules(node: &Node, texts: &[String]) -> Result<Vec<Rule>> {
    let groups = node.gateway.groups();
    texts
        .iter()
        .map(|text| groups.parse(text).map_err(Error::invalid))
        .collect()
}

/// Parses rules that must cover whole hosts, rather than some of their methods or paths.
pub fn hosts(node: &Node, texts: &[String]) -> Result<Vec<Rule>> {
    let groups = node.gateway.groups();
    texts
        .iter()
        .map(|text| groups.parse_hosts(text).map_err(Error::invalid))
        .collect()
}

/// Parses a whole policy. The result has no header rules, which this body cannot express.
pub fn read(node: &Node, given: &api::Policy) -> Result<Policy> {
    Ok(Policy {
        allow: rules(node, &given.allow)?,
        deny: rules(node, &given.deny)?,
        exceptions: hosts(node, &given.exceptions)?,
        once: rules(node, &given.once)?,
        ports: parse_all(&given.ports)?,
        allow_secret_hosts: given.allow_secret_hosts,
        inspect: given.inspect,
        exempt: hosts(node, &given.exempt)?,
        headers: Vec::new(),
    })
}
