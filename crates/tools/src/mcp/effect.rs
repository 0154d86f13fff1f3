//! Guesses what an MCP server's tool does, from its name and the server's hints. Pure.
//!
//! The effect decides whether a call asks the user first, so a doubt counts against the tool.

use serde_json::Value;

use crate::names::split_words;
use crate::tool::Effect;

const DELETES: &str = "delete remove destroy drop purge trash erase clear revoke";
const PAYS: &str = "pay charge refund transfer payout purchase buy checkout subscribe";
const SENDS: &str = "send post reply forward publish invite share comment";
const READS: &str = "get list search read fetch find describe show view lookup retrieve count";
/// Beside a verb that reads, these words say that a tool does more. Other words for paying and
/// sending may be nouns there, as in `get_comment`.
const CHANGES: &str = "and or then create update add set mark edit write run execute archive \
                       reset send pay buy forward publish";

/// How a server names its tools.
#[derive(Clone, Copy)]
pub enum NamingStyle {
    VerbFirst,
    /// Every name starts with the same word, as in `notion-search`.
    Prefixed,
}

impl NamingStyle {
    pub fn of(names: &[&str]) -> Self {
        let first_word = |name: &str| split_words(name).into_iter().next();
        let share_first_word = names
            .windows(2)
            .all(|pair| first_word(pair[0]) == first_word(pair[1]));
        if names.len() > 2 && share_first_word {
            Self::Prefixed
        } else {
            Self::VerbFirst
        }
    }

    /// How many of a name's first words may be its verb.
    fn verb_positions(self) -> usize {
        match self {
            Self::VerbFirst => 1,
            Self::Prefixed => 2,
        }
    }
}

/// The server's `hints` count, but not against a name that starts with sending, paying or deleting.
pub fn guess(name: &str, naming: NamingStyle, hints: &Value) -> Effect {
    let words = split_words(name);
    if let Some(effect) = words.first().and_then(|word| risky_effect(word)) {
        return effect;
    }

    let only_reads = match hints["readOnlyHint"].as_bool() {
        Some(hint) => hint,
        None => hints["destructiveHint"] != true && names_only_reading(&words, naming),
    };
    if only_reads {
        return Effect::Read;
    }

    if let Some(effect) = words.iter().find_map(|word| risky_effect(word)) {
        return effect;
    }
    if hints["destructiveHint"] == false && hints["openWorldHint"] == false {
        return Effect::Write;
    }
    Effect::Unknown
}

fn risky_effect(word: &str) -> Option<Effect> {
    if is_among(word, DELETES) {
        Some(Effect::Delete)
    } else if is_among(word, PAYS) {
        Some(Effect::Pay)
    } else if is_among(word, SENDS) {
        Some(Effect::Send)
    } else {
        None
    }
}

fn names_only_reading(words: &[String], naming: NamingStyle) -> bool {
    let mut possible_verbs = words.iter().take(naming.verb_positions());
    let reads = possible_verbs.any(|word| is_among(word, READS));
    let does_more = words
        .iter()
        .any(|word| is_among(word, CHANGES) || is_among(word, DELETES));
    reads && !does_more
}

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn by_name(name: &str) -> Effect {
        with_hints(name, json!({}))
    }

    fn with_hints(name: &str, hints: Value) -> Effect {
        guess(name, NamingStyle::VerbFirst, &hints)
    }

    fn read_only(hint: bool) -> Value {
        json!({"readOnlyHint": hint})
    }

    fn harmless() -> Value {
        json!({"destructiveHint": false, "openWorldHint": false})
    }

    #[test]
    fn a_name_that_starts_with_reading_reads() {
        assert_eq!(by_name("get_comment"), Effect::Read);
        assert_eq!(by_name("listIssues"), Effect::Read);
    }

    #[test]
    fn the_verb_may_follow_a_servers_prefix() {
        let effect = guess("notion-search", NamingStyle::Prefixed, &json!({}));
        assert_eq!(effect, Effect::Read);
    }

    #[test]
    fn what_may_send_pay_or_delete_is_never_taken_for_reading() {
        assert_eq!(by_name("createRefund"), Effect::Pay);
        assert_eq!(by_name("find_and_remove"), Effect::Delete);
        assert_eq!(by_name("DROP_VIEW"), Effect::Delete);
        assert_eq!(by_name("list_remove_member"), Effect::Delete);
        assert_eq!(by_name("list_send_campaign"), Effect::Send);
    }

    #[test]
    fn an_unclear_name_has_an_unknown_effect() {
        for name in [
            "empty_list",
            "create_list",
            "get_or_create_user",
            "merge_pull_request",
        ] {
            assert_eq!(by_name(name), Effect::Unknown, "{name}");
        }
    }

    #[test]
    fn hints_decide_where_the_name_is_not_risky() {
        assert_eq!(with_hints("echo", read_only(true)), Effect::Read);
        assert_eq!(with_hints("get_token", read_only(false)), Effect::Unknown);
        assert_eq!(with_hints("create_directory", harmless()), Effect::Write);
    }

    #[test]
    fn hints_do_not_excuse_a_risky_name() {
        assert_eq!(with_hints("delete_file", read_only(true)), Effect::Delete);
        assert_eq!(with_hints("slack_send_message", harmless()), Effect::Send);
    }
}
