//! Checks and edits a set of rules for tools. Pure.
//!
//! A rule's pattern is `[ROLE:]SCOPE`, where the scope is `*`, a namespace, or `NAMESPACE.ACTION`.
//! What the rules mean for a call is decided in `permission`.

use std::collections::BTreeMap;

use dormouse_api::tools::{ToolRules, Verdict};
use dormouse_base::clip;

use crate::error::Error;
use crate::permission::END_USERS;

const MAX_RULES: usize = 1000;
const MAX_NAME: usize = 128;
const ROLE_PREFIXES: [&str; 3] = ["main:", "task:", END_USERS];

/// Refuses rules that have a malformed pattern, or are too many.
pub fn check_rules(rules: &ToolRules) -> Result<(), Error> {
    check_patterns(rules)
}

/// Applies changes to a set of rules. Each replaces all the rules that its pattern covers, and one
/// with no verdict only removes them.
pub fn change_rules(
    rules: &mut ToolRules,
    changes: BTreeMap<String, Option<Verdict>>,
) -> Result<(), Error> {
    check_patterns(&changes)?;

    for changed in changes.keys() {
        rules.retain(|pattern, _| !covers(changed, pattern));
    }
    for (pattern, verdict) in changes {
        if let Some(verdict) = verdict {
            rules.insert(pattern, verdict);
        }
    }
    check_rules(rules)
}

fn check_patterns<V>(by_pattern: &BTreeMap<String, V>) -> Result<(), Error> {
    if let Some(malformed) = by_pattern.keys().find(|pattern| !is_pattern(pattern)) {
        return Err(Error::Invalid(format!(
            "`{}` is no pattern of tools; write `mail.send`, `mail` or `*`, \
             after an optional `main:`, `task:` or `user:`",
            clip(malformed, 80).escape_debug()
        )));
    }
    if by_pattern.len() > MAX_RULES {
        return Err(Error::Invalid(format!(
            "there may be {MAX_RULES} rules for tools"
        )));
    }
    Ok(())
}

fn is_pattern(pattern: &str) -> bool {
    let scope = ROLE_PREFIXES
        .iter()
        .find_map(|prefix| pattern.strip_prefix(prefix))
        .unwrap_or(pattern);
    match scope.split_once('.') {
        Some((namespace, action)) => is_namespace(namespace) && is_name(action),
        None => scope == "*" || is_namespace(scope),
    }
}

fn is_namespace(name: &str) -> bool {
    is_name(name) && !name.contains(':')
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && !name.contains(['*', ' '])
}

/// Whether the pattern `wide` matches all that `narrow` does.
fn covers(wide: &str, narrow: &str) -> bool {
    let (wide_role, wide_scope) = split_role(wide);
    let (role, scope) = split_role(narrow);
    if !wide_role.is_empty() && wide_role != role {
        return false;
    }
    let namespace = scope.split_once('.').map(|(namespace, _action)| namespace);
    wide_scope == "*" || wide_scope == scope || Some(wide_scope) == namespace
}

/// A pattern's role, which is empty if it names none, and its scope.
fn split_role(pattern: &str) -> (&str, &str) {
    pattern.split_once(':').unwrap_or(("", pattern))
}

#[cfg(test)]
mod tests {
    use Verdict::{Allow, Deny};

    use super::*;

    fn rules_of(rules: &[(&str, Verdict)]) -> ToolRules {
        rules
            .iter()
            .map(|(pattern, verdict)| (pattern.to_string(), *verdict))
            .collect()
    }

    #[test]
    fn a_change_replaces_the_rules_that_it_covers() {
        let mut rules = rules_of(&[("main:mail.send", Allow), ("mailer", Allow)]);
        let changes = BTreeMap::from([("mail".to_owned(), Some(Deny))]);
        change_rules(&mut rules, changes).unwrap();
        assert_eq!(rules, rules_of(&[("mail", Deny), ("mailer", Allow)]));
    }

    #[test]
    fn any_scope_may_follow_a_role() {
        for pattern in [
            "*",
            "mail",
            "mail.act",
            "task:*",
            "user:mail",
            "main:mail.act",
        ] {
            let rules = rules_of(&[(pattern, Deny)]);
            assert!(check_rules(&rules).is_ok(), "{pattern}");
        }
    }

    #[test]
    fn a_malformed_pattern_is_refused() {
        for pattern in ["", "mail.*", "boss:mail", "mail send"] {
            let rules = rules_of(&[(pattern, Deny)]);
            assert!(check_rules(&rules).is_err(), "{pattern}");
        }
    }
}
