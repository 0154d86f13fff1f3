//! Keeps an agent's deny rules in the policy of its lease's sandbox, where the gateway applies them to all that a page loads.
//!
//! The agent's allow rules are left out, since a page needs many hosts that nobody has listed.

use dormouse_sandbox::{Policy, Rule, Sandbox};

use crate::Error;

/// Any public host but those that `agents`, the agent's own policy, denies.
pub fn policy_for(agents: Policy) -> Policy {
    Policy {
        deny: agents.deny,
        exceptions: agents.exceptions,
        ..Policy::open()
    }
}

/// Rules that the user has given to the browser's own sandbox stay.
fn replace(rules: &mut Vec<Rule>, old: &[Rule], new: &[Rule]) {
    rules.retain(|rule| !old.contains(rule));
    for rule in new {
        rule.add_to(rules);
    }
}

/// Copies each change from `agent` to `browser`. Returns only when one cannot be stored.
pub async fn follow(agent: &Sandbox, browser: &Sandbox) -> Error {
    let mut changes = agent.policy_changes();
    let mut copied = browser.policy();
    loop {
        let wanted = policy_for(agent.policy());
        if wanted != copied {
            let mut draft = browser.draft_policy().await;
            replace(&mut draft.policy.deny, &copied.deny, &wanted.deny);
            replace(
                &mut draft.policy.exceptions,
                &copied.exceptions,
                &wanted.exceptions,
            );
            if let Err(error) = draft.save().await {
                return error.into();
            }
            copied = wanted;
        }
        let _ = changes.changed().await; // `agent` owns the sender.
    }
}
