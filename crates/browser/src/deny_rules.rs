//! Mirrors an agent's deny rules into the policy of its browser's sandbox, where the gateway
//! applies them to everything that a page loads.
//!
//! The agent's allow rules are left out, since a page needs many hosts that nobody has listed.

use dormouse_sandbox::{Policy, Rule, Sandbox};

use crate::Error;

/// The browser's policy: any public host, except those that the agent's own policy denies.
pub fn browser_policy(agent_policy: Policy) -> Policy {
    Policy {
        deny: agent_policy.deny,
        exceptions: agent_policy.exceptions,
        ..Policy::open()
    }
}

/// Copies each change of the agent's policy to the browser. Returns only if one cannot be stored.
pub async fn mirror(agent: &Sandbox, browser: &Sandbox) -> Error {
    let mut changes = agent.policy_changes();
    let mut copied = browser.policy();
    loop {
        let wanted = browser_policy(agent.policy());
        if wanted != copied {
            let mut draft = browser.draft_policy().await;
            replace_rules(&mut draft.policy.deny, &copied.deny, &wanted.deny);
            replace_rules(
                &mut draft.policy.exceptions,
                &copied.exceptions,
                &wanted.exceptions,
            );
            if let Err(error) = draft.save().await {
                return error.into();
            }
            copied = wanted;
        }
        // This cannot fail, since `agent` owns the sender.
        let _ = changes.changed().await;
    }
}

/// Replaces only the copied rules, so those that the user has given the browser's sandbox stay.
fn replace_rules(rules: &mut Vec<Rule>, old: &[Rule], new: &[Rule]) {
    rules.retain(|rule| !old.contains(rule));
    for rule in new {
        rule.add_to(rules);
    }
}
