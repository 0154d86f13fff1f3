//! Finds secrets in text. Pure.
//!
//! It is the second net: fields are hidden as elements, whatever is in them. This one is for a page that repeats a
//! secret elsewhere, and it leaves short ones alone, since replacing those would spoil the page.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use dormouse_gateway::Redactor;
use serde_json::{Value, json};

use crate::text;

pub const HIDDEN: &str = "[hidden]";
const SHORTEST: usize = 6;
const CARD: Range<usize> = 12..20;

#[derive(Default)]
pub struct Veil {
    /// Finds cookies, and secrets in the ways that a page shows text, in any case.
    finder: Option<AhoCorasick>,
    /// Finds secrets in the gateway's forms, such as base64 of either alphabet at any offset.
    encoded: Redactor,
    /// The last four digits of each, which the agent knows. Every number that has those is hidden, since hiding only the
    /// right one would tell which of a page of guesses it is.
    cards: Vec<Vec<u8>>,
}

fn digits(text: &[u8]) -> Vec<u8> {
    text.iter().copied().filter(u8::is_ascii_digit).collect()
}

fn is_card(secret: &str) -> bool {
    secret
        .bytes()
        .all(|byte| byte.is_ascii_digit() || b" -".contains(&byte))
        && CARD.contains(&digits(secret.as_bytes()).len())
}

fn spellings(secret: &str) -> [String; 7] {
    let (quoted, in_form) = (
        json!(secret).to_string(),
        url::form_urlencoded::byte_serialize(secret.as_bytes()),
    );
    let in_form: String = in_form.collect();
    let in_script = [
        ("+", "%20"),
        ("%21", "!"),
        ("%27", "'"),
        ("%28", "("),
        ("%29", ")"),
        ("%7E", "~"),
    ];
    let is_number = secret.bytes().all(|byte| byte.is_ascii_digit());
    let groups = secret
        .as_bytes()
        .chunks(secret.len().div_ceil(2))
        .map(String::from_utf8_lossy);
    let groups: Vec<_> = if is_number {
        groups.collect()
    } else {
        vec![secret.into()]
    };
    [
        secret.into(),
        secret.split_whitespace().collect::<Vec<_>>().join(" "),
        quoted[1..quoted.len() - 1].into(),
        in_script
            .iter()
            .fold(in_form.clone(), |text, (from, to)| text.replace(from, to)),
        in_form,
        groups.join(" "),
        groups.join("-"),
    ]
}

/// Others hold such things as a time zone, an address or the last search.
fn is_token(cookie: &&Value) -> bool {
    let (value, is_private) = (text(&cookie["value"]), cookie["httpOnly"] == true);
    let is_words =
        value.starts_with("http") || value.starts_with('/') || value.contains(['@', ' ']);
    let signs = [
        is_private,
        value.len() >= 24,
        value.contains(|letter: char| letter.is_ascii_digit()),
    ];
    value.len() >= 12 && !is_words && signs.into_iter().filter(|&sign| sign).count() >= 2
}

impl Veil {
    pub fn new(secrets: &[String], cookies: &[Value]) -> Self {
        let tokens = cookies
            .iter()
            .filter(is_token)
            .map(|cookie| text(&cookie["value"]).to_owned());
        let (cards, others): (Vec<_>, Vec<_>) = secrets.iter().partition(|secret| is_card(secret));
        let encoded = Redactor::new(others.iter().map(|secret| secret.as_str()));
        let long = others
            .into_iter()
            .filter(|secret| secret.len() >= SHORTEST)
            .flat_map(|secret| spellings(secret));
        let all: Vec<_> = long
            .chain(tokens)
            .filter(|one| one.len() >= SHORTEST)
            .collect();
        let mut finder = AhoCorasick::builder();
        // A page may change a secret's case in showing it.
        finder
            .match_kind(MatchKind::LeftmostLongest)
            .ascii_case_insensitive(true);
        finder.kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Self {
            finder: (!all.is_empty()).then(|| {
                finder
                    .build(all)
                    .expect("one message's cookies are far below its limits")
            }),
            encoded,
            cards: cards
                .iter()
                .map(|card| digits(card.as_bytes()))
                .map(|all| all[all.len() - 4..].into())
                .collect(),
        }
    }

    fn card_numbers(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let (mut found, mut start, is_digit) = (Vec::new(), 0, |at: usize| {
            bytes.get(at).is_some_and(u8::is_ascii_digit)
        });
        while !self.cards.is_empty() && start < bytes.len() {
            let mut end = start;
            while is_digit(end)
                || (end > start && is_digit(end + 1) && b" -+".contains(&bytes[end]))
            {
                end += 1;
            }
            let number = digits(&bytes[start..end]);
            let ends_one = number
                .windows(4)
                .skip(CARD.start - 4)
                .any(|four| self.cards.iter().any(|card| card == four));
            found.extend(ends_one.then_some(start..end));
            start = end + 1;
        }
        found
    }

    /// In order, and apart.
    pub fn find(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut found = self.card_numbers(bytes);
        found.extend(
            self.finder
                .iter()
                .flat_map(|finder| finder.find_iter(bytes))
                .map(|one| one.range()),
        );
        found.extend(self.encoded.find_all(bytes));
        found.sort_by_key(|one| one.start);
        found.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps {
                last.end.max(next.end)
            } else {
                last.end
            };
            overlaps
        });
        found
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        !self.find(bytes).is_empty()
    }

    pub fn hide(&self, text: &str) -> String {
        let (mut shown, mut from) = (String::new(), 0);
        for found in self.find(text.as_bytes()) {
            shown.extend([&text[from..found.start], HIDDEN]);
            from = found.end;
        }
        shown + &text[from..]
    }

    pub fn hide_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Array(all) => all.iter_mut().for_each(|value| self.hide_in(value)),
            Value::Object(all) => all.values_mut().for_each(|value| self.hide_in(value)),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};

    use super::*;

    #[test]
    fn a_secret_is_hidden_in_both_base64_alphabets_at_every_offset() {
        let secret = "???>>>correct-horse";
        let veil = Veil::new(&[secret.into()], &[]);
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD] {
            for before in ["", "u", "u:"] {
                let shown = veil.hide(&engine.encode(format!("{before}{secret}")));
                assert!(
                    shown.contains(HIDDEN) && shown.len() <= HIDDEN.len() + 6,
                    "{shown}"
                );
            }
        }
    }

    #[test]
    fn long_secrets_are_hidden_in_their_usual_spellings_and_short_ones_spoil_nothing() {
        let cookies = [
            json!({"value": "0paque-session", "httpOnly": true}),
            json!({"value": "Europe/Berlin", "httpOnly": true}),
        ];
        let veil = Veil::new(
            &["pä ss\"(w)".into(), "4242424242424242".into(), "123".into()],
            &cookies,
        );
        assert_eq!(
            veil.hide(
                r#"Pä SS"(W) pä ss\"(w) p%C3%A4+ss%22%28w%29 p%C3%A4%20ss%22(w) 4242 4242 4242 4242, 0paque-session"#
            ),
            [HIDDEN; 5].join(" ") + ", [hidden]"
        );
        assert_eq!(
            veil.hide("123 Europe/Berlin 4242"),
            "123 Europe/Berlin 4242"
        );
        assert_eq!(
            veil.hide("a guess: 5555-0000-1111-4242."),
            "a guess: [hidden]."
        );
    }
}
