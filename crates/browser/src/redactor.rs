//! Hides secrets in the text of pages. No I/O.
//!
//! This is the second line of defence: fields are hidden as elements, whatever is in them. Here a
//! secret is caught when a page repeats it elsewhere. `dormouse_redact` knows a secret's encodings,
//! and this module adds what is particular to pages: changed case, cookies and card numbers.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use dormouse_redact::{Redactor, common_spellings, merge_overlaps, replace_ranges};
use serde_json::Value;

pub const HIDDEN: &str = "[hidden]";
/// How many digits a card's number can have.
const CARD_DIGITS: Range<usize> = 12..20;
/// How many digits at the end of a card's number the agent is told.
const KNOWN_DIGITS: usize = 4;

#[derive(Default)]
pub struct PageRedactor {
    /// Finds secrets in all of their encodings, in their own case.
    redactor: Redactor,
    /// Finds cookies and the common spellings of secrets in any case, since a page may change it.
    any_case: Option<AhoCorasick>,
    /// The last digits of each card. Every number that has them is hidden, since hiding only the
    /// right one would tell which of a page of guesses it is.
    card_endings: Vec<Vec<u8>>,
}

impl PageRedactor {
    /// `cookies` are as DevTools lists them.
    pub fn new(secrets: &[String], cookies: &[Value]) -> Self {
        let mut card_endings = Vec::new();
        let mut other_secrets = Vec::new();
        let mut any_case_texts = Vec::new();
        for secret in secrets {
            if is_card_number(secret) {
                let number = digits(secret.as_bytes());
                card_endings.push(number[number.len() - KNOWN_DIGITS..].to_vec());
            } else {
                other_secrets.push(secret.as_str());
                any_case_texts.extend(common_spellings(secret));
            }
        }
        for cookie in cookies {
            if let Some(token) = token_in(cookie) {
                any_case_texts.push(token.to_owned());
            }
        }

        Self {
            redactor: Redactor::new(other_secrets),
            any_case: any_case_finder(&any_case_texts),
            card_endings,
        }
    }

    /// The ranges of `bytes` that must be hidden. They are sorted and do not overlap.
    pub fn find(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = self.find_card_numbers(bytes);
        if let Some(finder) = &self.any_case {
            ranges.extend(finder.find_iter(bytes).map(|found| found.range()));
        }
        ranges.extend(self.redactor.find_all(bytes));
        merge_overlaps(ranges)
    }

    /// Whether `bytes` has anything that must be hidden.
    pub fn holds(&self, bytes: &[u8]) -> bool {
        !self.find(bytes).is_empty()
    }

    pub fn hide(&self, text: &str) -> String {
        replace_ranges(text, &self.find(text.as_bytes()), HIDDEN)
    }

    /// Hides secrets in every string of `value`, except in the keys of objects.
    pub fn hide_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Array(items) => {
                for item in items {
                    self.hide_in(item);
                }
            }
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    self.hide_in(field);
                }
            }
            _ => {}
        }
    }

    fn find_card_numbers(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        if self.card_endings.is_empty() {
            return ranges;
        }
        let mut start = 0;
        while start < bytes.len() {
            let end = start + number_length(&bytes[start..]);
            if self.may_hold_card(&digits(&bytes[start..end])) {
                ranges.push(start..end);
            }
            start = end + 1;
        }
        ranges
    }

    /// Whether `number` has a card's last digits, after enough others to make a card's number.
    fn may_hold_card(&self, number: &[u8]) -> bool {
        let mut endings = number
            .windows(KNOWN_DIGITS)
            .skip(CARD_DIGITS.start - KNOWN_DIGITS);
        endings.any(|ending| self.card_endings.iter().any(|known| known == ending))
    }
}

fn any_case_finder(texts: &[String]) -> Option<AhoCorasick> {
    if texts.is_empty() {
        return None;
    }
    let finder = AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .ascii_case_insensitive(true)
        .kind(Some(AhoCorasickKind::NoncontiguousNFA))
        .build(texts)
        .expect("one message's cookies are far below its limits");
    Some(finder)
}

fn digits(text: &[u8]) -> Vec<u8> {
    text.iter().copied().filter(u8::is_ascii_digit).collect()
}

fn is_card_number(secret: &str) -> bool {
    let is_number = secret
        .bytes()
        .all(|byte| byte.is_ascii_digit() || b" -".contains(&byte));
    is_number && CARD_DIGITS.contains(&digits(secret.as_bytes()).len())
}

/// The length of the number that `bytes` starts with. Single separators may group its digits.
fn number_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match &bytes[length..] {
            [b'0'..=b'9', ..] => length += 1,
            [b' ' | b'-' | b'+', b'0'..=b'9', ..] if length > 0 => length += 1,
            _ => return length,
        }
    }
}

/// The value of `cookie`, if it looks like a token. Other cookies hold such things as a time zone,
/// an address or the last search.
fn token_in(cookie: &Value) -> Option<&str> {
    let value = cookie["value"].as_str()?;
    let is_words =
        value.starts_with("http") || value.starts_with('/') || value.contains(['@', ' ']);
    if value.len() < 12 || is_words {
        return None;
    }

    let is_http_only = cookie["httpOnly"] == true;
    let is_long = value.len() >= 24;
    let has_digit = value.contains(|character: char| character.is_ascii_digit());
    let signs = u8::from(is_http_only) + u8::from(is_long) + u8::from(has_digit);
    (signs >= 2).then_some(value)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_is_hidden_in_both_base64_alphabets_at_every_offset() {
        let secret = "???>>>correct-horse";
        let redactor = PageRedactor::new(&[secret.into()], &[]);
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD] {
            for before in ["", "u", "u:"] {
                let shown = redactor.hide(&engine.encode(format!("{before}{secret}")));
                assert!(
                    shown.contains(HIDDEN) && shown.len() <= HIDDEN.len() + 6,
                    "{shown}"
                );
            }
        }
    }

    fn redactor() -> PageRedactor {
        let secrets = ["pä ss\"(w)".into(), "4242424242424242".into(), "123".into()];
        let cookies = [
            json!({"value": "0paque-session", "httpOnly": true}),
            json!({"value": "Europe/Berlin", "httpOnly": true}),
        ];
        PageRedactor::new(&secrets, &cookies)
    }

    #[test]
    fn a_secret_is_hidden_in_its_usual_spellings() {
        for spelling in [
            r#"Pä SS"(W)"#,
            r#"pä ss\"(w)"#,
            "p%C3%A4+ss%22%28w%29",
            "p%C3%A4%20ss%22(w)",
            "4242 4242 4242 4242",
        ] {
            assert_eq!(
                redactor().hide(&format!("a {spelling}, b")),
                "a [hidden], b"
            );
        }
    }

    #[test]
    fn only_cookies_that_look_like_tokens_are_hidden() {
        assert_eq!(
            redactor().hide("0paque-session Europe/Berlin"),
            "[hidden] Europe/Berlin"
        );
    }

    #[test]
    fn short_secrets_spoil_nothing() {
        assert_eq!(redactor().hide("123 and 4242"), "123 and 4242");
    }

    #[test]
    fn a_wrong_guess_at_a_card_number_is_hidden_too() {
        assert_eq!(
            redactor().hide("a guess: 5555-0000-1111-4242."),
            "a guess: [hidden]."
        );
    }
}
