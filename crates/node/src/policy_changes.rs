//! Changes what a sandbox may reach.
//!
//! A change counts at once, and cuts the connections that it no longer allows. A change that is
//! refused in part changes nothing.

use dormouse_api::network::PolicyChange;
use dormouse_sandbox::{Policy, Rule, Sandbox, Spec};

use crate::{Error, Node, Result, policies};

/// Replaces a sandbox's policy, and returns it as saved. E2B's header rules stay.
pub async fn replace(sandbox: &Sandbox, policy: Policy) -> Result<Policy> {
    let mut draft = sandbox.draft_policy().await;
    draft.policy = Policy {
        headers: sandbox.policy().headers,
        ..policy
    };
    let saved = draft.save().await?;
    tracing::info!(sandbox = %sandbox.id, "policy replaced");
    Ok(saved)
}

/// Replaces a sandbox's allowed hosts, denied hosts, exceptions and header rules with those of
/// `given`. The rest of its policy stays.
pub async fn replace_hosts_and_headers(sandbox: &Sandbox, given: Policy) -> Result<()> {
    let mut draft = sandbox.draft_policy().await;
    draft.policy = Policy {
        allow: given.allow,
        deny: given.deny,
        exceptions: given.exceptions,
        headers: given.headers,
        ..sandbox.policy()
    };
    draft.save().await?;
    tracing::info!(sandbox = %sandbox.id, "policy's hosts and header rules replaced");
    Ok(())
}

/// Removes and adds rules, and returns the policy as saved. The sandbox's open requests for hosts
/// that it now allows are closed.
pub async fn apply(node: &Node, sandbox: &Sandbox, change: &PolicyChange) -> Result<Policy> {
    // Each rule is checked against all the others, so the limit comes first.
    let count = change.remove.len() + change.allow.len() + change.deny.len() + change.exempt.len();
    Spec::check_rule_count(count)?;

    let mut draft = sandbox.draft_policy().await;
    edit(node, &mut draft.policy, change)?;
    let saved = draft.save().await?;
    tracing::info!(sandbox = %sandbox.id, "policy changed");

    dormouse_agent::network_requests::close_granted(&node.agent, sandbox).await?;
    Ok(saved)
}

fn edit(node: &Node, policy: &mut Policy, change: &PolicyChange) -> Result<()> {
    for text in &change.remove {
        let rule = parse_rule_to_remove(node, text)?;
        if !policy.remove(&rule) {
            let message = format!("the policy has no rule `{rule}`, so nothing was changed");
            return Err(Error::invalid(message));
        }
    }

    for rule in policies::rules(node, &change.allow)? {
        rule.add_to(&mut policy.allow);
    }
    for rule in policies::rules(node, &change.deny)? {
        rule.add_to(&mut policy.deny);
    }
    for rule in policies::hosts(node, &change.exempt)? {
        rule.add_to(&mut policy.exempt);
    }

    if let Some(ports) = &change.ports {
        policy.ports = policies::parse_all(ports)?;
    }
    if let Some(inspect) = change.inspect {
        policy.inspect = inspect;
    }
    Ok(())
}

fn parse_rule_to_remove(node: &Node, text: &str) -> Result<Rule> {
    if let Ok(rule) = node.gateway.groups().parse(text) {
        return Ok(rule);
    }
    // A group that has gone from the configuration must still be removable.
    text.parse::<Rule>().map_err(Error::invalid)
}
