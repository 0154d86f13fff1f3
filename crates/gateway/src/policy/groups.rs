//! The operator's named groups of hosts.

use std::collections::BTreeMap;

use tokio::sync::OnceCell;

use super::rule::{Rule, Target};
use crate::{Error, quoted};

/// The group that always exists, with the hosts that this machine's own package tools use.
pub const PACKAGES: &str = "packages";

#[derive(Default)]
pub struct Groups {
    named: BTreeMap<String, Vec<Rule>>,
    find_packages: Option<fn() -> Vec<Rule>>,
    packages: OnceCell<Vec<Rule>>,
}

pub(super) fn check_name(name: &str) -> Result<(), Error> {
    let fits = (1..=63).contains(&name.len())
        && name.bytes().all(|byte| {
            byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte)
        });
    let invalid = || {
        format!(
            "{} cannot name a group; use small letters, digits, `-` and `_`",
            quoted(name)
        )
    };
    fits.then_some(()).ok_or_else(|| Error::Invalid(invalid()))
}

impl Groups {
    /// `find_packages` may block, and is called at the first use of [`PACKAGES`].
    pub fn new(find_packages: fn() -> Vec<Rule>) -> Self {
        Self {
            find_packages: Some(find_packages),
            ..Self::default()
        }
    }

    /// Members are as [`Rule::parse_hosts`] gives them.
    pub fn add(&mut self, name: &str, members: Vec<Rule>) -> Result<(), Error> {
        check_name(name).map(|()| self.named.entry(name.into()).or_default().extend(members))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(PACKAGES).chain(
            self.named
                .keys()
                .map(String::as_str)
                .filter(|&name| name != PACKAGES),
        )
    }

    pub async fn members(&self, name: &str) -> Option<Vec<Rule>> {
        let named = self.named.get(name).cloned();
        if name != PACKAGES {
            return named;
        }
        let find = self.find_packages.unwrap_or(Vec::new);
        let found = self
            .packages
            .get_or_init(async || tokio::task::spawn_blocking(find).await.unwrap_or_default());
        Some([found.await.clone(), named.unwrap_or_default()].concat())
    }

    /// A user's rule. A group must exist, and its name needs no `@`.
    pub fn parse(&self, text: &str) -> Result<Rule, Error> {
        let mut rule: Rule = text.parse()?;
        let exists = |name: &str| self.names().any(|known| known == name);
        match &rule.target {
            Target::Hosts(hosts) if exists(&hosts.to_string()) => {
                rule.target = Target::Group(hosts.to_string())
            }
            Target::Group(name) if !exists(name) => {
                let known = self.names().collect::<Vec<_>>().join(", ");
                return Err(Error::Invalid(format!(
                    "there is no group `{name}`; this server has: {known}"
                )));
            }
            _ => {}
        }
        Ok(rule)
    }

    /// The same, for a list in which a method or a path would mean nothing.
    pub fn parse_hosts(&self, text: &str) -> Result<Rule, Error> {
        self.parse(text)?.only_hosts()
    }

    /// The rules with each group's members in its place, and the name of a group that does not exist, if there is one.
    pub(super) async fn expand(&self, rules: &[Rule]) -> (Vec<Rule>, Option<String>) {
        let (mut plain, mut missing) = (Vec::new(), None);
        for rule in rules {
            let Target::Group(name) = &rule.target else {
                plain.push(rule.clone());
                continue;
            };
            let stand_in = |member: Rule| Rule {
                target: member.target,
                ports: member.ports.or(rule.ports),
                ..rule.clone()
            };
            match self.members(name).await {
                Some(members) => plain.extend(members.into_iter().map(stand_in)),
                None => missing = Some(name.clone()),
            }
        }
        (plain, missing)
    }
}
