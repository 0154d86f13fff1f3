//! Secrets in header rules, which set headers on a sandbox's requests to certain hosts.
//!
//! A rule's value refers to a secret as `${e2b.secrets.NAME}`, or holds its placeholder.

use dormouse_base::UserId;
use dormouse_gateway::HeaderRule;

use crate::{Error, Secret, Secrets};

impl Secrets {
    /// Refuses rules that refer to a missing secret, or would send one to a host that it lacks.
    pub async fn check_header_rules(
        &self,
        owner: &UserId,
        rules: &[HeaderRule],
    ) -> Result<(), Error> {
        if rules.is_empty() {
            return Ok(());
        }
        let secrets = self.list(owner).await?;
        for rule in rules {
            for value in rule.set.values() {
                check_header_value(rule, value, &secrets)?;
            }
        }
        Ok(())
    }

    /// Replaces the rules' references with placeholders.
    ///
    /// Returns the secrets that the rules then use, each limited to those rules' hosts.
    pub async fn resolve_header_rules(
        &self,
        owner: &UserId,
        rules: &mut [HeaderRule],
    ) -> Result<Vec<dormouse_gateway::Secret>, Error> {
        if rules.is_empty() {
            return Ok(Vec::new());
        }
        let mut used = Vec::new();
        for secret in self.list(owner).await? {
            let mut hosts = Vec::new();
            for rule in rules.iter_mut() {
                if secret.spec.allows_rule_for(&rule.hosts) && insert_placeholder(rule, &secret) {
                    hosts.push(rule.hosts.clone());
                }
            }
            if !hosts.is_empty() {
                used.push(dormouse_gateway::Secret {
                    hosts,
                    in_query: false,
                    ..self.for_gateway(&secret)?
                });
            }
        }
        Ok(used)
    }
}

/// Replaces the rule's references to `secret`. Returns whether the rule then holds its placeholder.
fn insert_placeholder(rule: &mut HeaderRule, secret: &Secret) -> bool {
    if !secret.spec.nameless {
        let reference = format!("${{e2b.secrets.{}}}", secret.name);
        for value in rule.set.values_mut() {
            *value = value.replace(&reference, &secret.placeholder);
        }
    }
    rule.set
        .values()
        .any(|value| value.contains(&secret.placeholder))
}

fn check_header_value(rule: &HeaderRule, value: &str, secrets: &[Secret]) -> Result<(), Error> {
    for rest in value.split("${e2b.").skip(1) {
        let reference = rest.split('}').next().unwrap_or_default();
        check_hosts(rule, referred_to(reference, secrets)?)?;
    }
    for secret in secrets {
        if value.contains(&secret.placeholder) {
            check_hosts(rule, secret)?;
        }
    }
    Ok(())
}

/// The secret that `${e2b.REFERENCE}` means.
fn referred_to<'a>(reference: &str, secrets: &'a [Secret]) -> Result<&'a Secret, Error> {
    let Some(name) = reference.strip_prefix("secrets.") else {
        return Err(Error::UnsupportedReference(format!("${{e2b.{reference}}}")));
    };
    let found = secrets
        .iter()
        .find(|secret| secret.name == name && !secret.spec.nameless);
    found.ok_or_else(|| {
        Error::Invalid(format!(
            "there is no secret that a rule can name as `{name}`"
        ))
    })
}

fn check_hosts(rule: &HeaderRule, secret: &Secret) -> Result<(), Error> {
    if secret.spec.allows_rule_for(&rule.hosts) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the secret `{}` names its hosts, and `{}` is not one",
        secret.name, rule.hosts
    )))
}
