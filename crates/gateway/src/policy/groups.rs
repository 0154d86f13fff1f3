//! The operator's named groups of hosts.

use std::collections::BTreeMap;

use tokio::sync::OnceCell;

use super::rule::{Rule, Target, check_group_name};
use crate::Error;

/// The group that always exists, with the hosts that this machine's own package tools use.
const PACKAGES: &str = "packages";

#[derive(Default)]
pub struct Groups {
    configured: BTreeMap<String, Vec<Rule>>,
    find_packages: Option<fn() -> Vec<Rule>>,
    found_packages: OnceCell<Vec<Rule>>,
}

/// Rules with each group's members in its place.
#[derive(Default)]
pub(super) struct ExpandedRules {
    pub rules: Vec<Rule>,
    /// The name of a group that the rules used and that does not exist.
    pub missing_group: Option<String>,
}

impl Groups {
    /// `find_packages` lists the hosts of the group `packages`. It may block, and is called when
    /// that group is first used.
    pub fn new(find_packages: fn() -> Vec<Rule>) -> Self {
        Self {
            find_packages: Some(find_packages),
            ..Self::default()
        }
    }

    /// Adds `members`, as [`Rule::parse_hosts`] gives them, to a new or existing group.
    pub fn add(&mut self, name: &str, members: Vec<Rule>) -> Result<(), Error> {
        check_group_name(name)?;
        self.configured
            .entry(name.into())
            .or_default()
            .extend(members);
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let configured = self.configured.keys().map(String::as_str);
        std::iter::once(PACKAGES).chain(configured.filter(|&name| name != PACKAGES))
    }

    /// The members of a group, or `None` if it does not exist.
    pub async fn members(&self, name: &str) -> Option<Vec<Rule>> {
        let configured = self.configured.get(name).cloned();
        if name != PACKAGES {
            return configured;
        }
        let find = self.find_packages.unwrap_or(Vec::new);
        let found = self
            .found_packages
            .get_or_init(|| find_in_background(find))
            .await;

        let mut members = found.clone();
        members.extend(configured.unwrap_or_default());
        Some(members)
    }

    /// Parses a user's rule. A group must exist, and its name needs no `@`.
    pub fn parse(&self, text: &str) -> Result<Rule, Error> {
        let mut rule: Rule = text.parse()?;
        match &rule.target {
            Target::Hosts(hosts) if self.has(&hosts.to_string()) => {
                rule.target = Target::Group(hosts.to_string());
            }
            Target::Group(name) if !self.has(name) => {
                let known = self.names().collect::<Vec<_>>().join(", ");
                let reason = format!("there is no group `{name}`; this server has: {known}");
                return Err(Error::Invalid(reason));
            }
            _ => {}
        }
        Ok(rule)
    }

    /// Parses a user's rule for a list in which a method or a path would mean nothing.
    pub fn parse_hosts(&self, text: &str) -> Result<Rule, Error> {
        self.parse(text)?.require_only_hosts()
    }

    fn has(&self, name: &str) -> bool {
        self.names().any(|known| known == name)
    }

    pub(super) async fn expand(&self, rules: &[Rule]) -> ExpandedRules {
        let mut expanded = ExpandedRules::default();
        for rule in rules {
            let Target::Group(name) = &rule.target else {
                expanded.rules.push(rule.clone());
                continue;
            };
            let Some(members) = self.members(name).await else {
                expanded.missing_group = Some(name.clone());
                continue;
            };
            for member in members {
                expanded.rules.push(Rule {
                    target: member.target,
                    ports: member.ports.or(rule.ports),
                    ..rule.clone()
                });
            }
        }
        expanded
    }
}

async fn find_in_background(find: fn() -> Vec<Rule>) -> Vec<Rule> {
    match tokio::task::spawn_blocking(find).await {
        Ok(hosts) => hosts,
        Err(error) => {
            tracing::warn!(%error, "cannot find the hosts of this machine's package tools");
            Vec::new()
        }
    }
}
