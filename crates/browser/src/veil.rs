//! Finds secrets in text. Pure.
//!
//! It is the second net: fields are hidden as elements, whatever is in them. This one is for a page that repeats a
//! secret elsewhere, and it leaves short ones alone, since replacing those would spoil the page.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde_json::{Value, json};

use crate::text;

pub const HIDDEN: &str = "[hidden]";
const SHORTEST: usize = 6;

#[derive(Default)]
pub struct Veil(Option<AhoCorasick>);

fn spellings(secret: &str) -> [String; 8] {
    let (quoted, in_form) = (json!(secret).to_string(), url::form_urlencoded::byte_serialize(secret.as_bytes()));
    let in_form: String = in_form.collect();
    let in_script = [("+", "%20"), ("%21", "!"), ("%27", "'"), ("%28", "("), ("%29", ")"), ("%7E", "~")];
    let is_number = secret.bytes().all(|byte| byte.is_ascii_digit());
    let groups = secret.as_bytes().chunks(if secret.len() == 6 { 3 } else { 4 }).map(String::from_utf8_lossy);
    let groups: Vec<_> = if is_number { groups.collect() } else { vec![secret.into()] };
    [
        secret.into(),
        secret.split_whitespace().collect::<Vec<_>>().join(" "),
        quoted[1..quoted.len() - 1].into(),
        in_script.iter().fold(in_form.clone(), |text, (from, to)| text.replace(from, to)),
        in_form,
        BASE64_STANDARD_NO_PAD.encode(secret),
        groups.join(" "),
        groups.join("-"),
    ]
}

/// Others hold such things as a language or the last search.
fn is_token(cookie: &&Value) -> bool {
    let value = text(&cookie["value"]);
    let looks_random =
        value.len() >= 24 && value.contains(|letter: char| letter.is_ascii_digit()) && !value.contains(['@', ' ']);
    looks_random || (cookie["httpOnly"] == true && value.len() >= 12)
}

impl Veil {
    pub fn new(secrets: &[String], cookies: &[Value]) -> Self {
        let tokens = cookies.iter().filter(is_token).map(|cookie| text(&cookie["value"]).to_owned());
        let long = secrets.iter().filter(|secret| secret.len() >= SHORTEST).flat_map(|secret| spellings(secret));
        let all: Vec<_> = long.chain(tokens).filter(|one| one.len() >= SHORTEST).collect();
        let mut finder = AhoCorasick::builder();
        // A page may change a secret's case in showing it.
        finder.match_kind(MatchKind::LeftmostLongest).ascii_case_insensitive(true);
        finder.kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Self((!all.is_empty()).then(|| finder.build(all).expect("one message's cookies are far below its limits")))
    }

    pub fn find<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        self.0.iter().flat_map(move |finder| finder.find_iter(bytes)).map(|found| found.range())
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.find(bytes).next().is_some()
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
    use super::*;

    #[test]
    fn long_secrets_are_hidden_in_their_usual_spellings_and_short_ones_spoil_nothing() {
        let cookies = [json!({"value": "opaque-session", "httpOnly": true}), json!({"value": "running shoes"})];
        let veil = Veil::new(&["pä ss\"(w)".into(), "4242424242424242".into(), "123".into()], &cookies);
        assert_eq!(
            veil.hide(
                r#"Pä SS"(W) pä ss\"(w) p%C3%A4+ss%22%28w%29 p%C3%A4%20ss%22(w) 4242 4242 4242 4242 opaque-session"#
            ),
            [HIDDEN; 6].join(" ")
        );
        assert_eq!(veil.hide("123 running shoes"), "123 running shoes");
    }
}
