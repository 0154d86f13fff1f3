//! Removes secrets from whole texts that are about to be stored or shown.

use std::ops::Range;

use serde_json::Value;

use crate::matcher::Matcher;

const MARK: &str = "[secret]";

/// Replaces secrets in whole texts with `[secret]`. Streams need a [`crate::Scrubber`] instead.
#[derive(Default)]
pub struct Redactor {
    matcher: Matcher,
}

impl Redactor {
    /// Secrets that are shorter than [`crate::MIN_SECRET_LENGTH`] are ignored.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut matcher = Matcher::default();
        for secret in secrets {
            matcher.include(&Matcher::new(secret, MARK));
        }
        Self { matcher }
    }

    /// Redacts `text`, including secrets that are wrapped over several lines.
    pub fn redact(&self, text: &str) -> String {
        let mut ranges = self.find_all(text.as_bytes());
        ranges.extend(self.find_wrapped(text));
        replace_ranges(text, &merge_overlaps(ranges), MARK)
    }

    /// Redacts every string in `value`, including the keys of objects.
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.redact(text),
            Value::Array(items) => {
                for item in items {
                    self.redact_json(item);
                }
            }
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    self.redact_json(&mut field);
                    fields.insert(self.redact(&key), field);
                }
            }
            _ => {}
        }
    }

    /// The ranges of the secrets in `data`. They are in no order, and may overlap.
    pub fn find_all(&self, data: &[u8]) -> Vec<Range<usize>> {
        self.matcher.find_all(data)
    }

    /// Finds secrets that run over the end of a line, as in mail and in the output of `base64`.
    fn find_wrapped(&self, text: &str) -> Vec<Range<usize>> {
        let mut unwrapped = Vec::with_capacity(text.len());
        // For each byte that was removed, the length of `unwrapped` at that point.
        let mut removed = Vec::new();
        for byte in text.bytes() {
            match byte {
                b'\r' | b'\n' => removed.push(unwrapped.len()),
                _ => unwrapped.push(byte),
            }
        }
        if removed.is_empty() {
            return Vec::new();
        }

        let in_text = |offset: usize| offset + removed.partition_point(|&at| at <= offset);
        self.find_all(&unwrapped)
            .into_iter()
            .map(|range| in_text(range.start)..in_text(range.end - 1) + 1)
            .collect()
    }
}

/// Sorts `ranges`, and joins those that overlap.
pub fn merge_overlaps(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start < last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

/// Puts `mark` in the place of each range of `text`. The ranges must be sorted and not overlap.
pub fn replace_ranges(text: &str, ranges: &[Range<usize>], mark: &str) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut done = 0;
    for range in ranges {
        replaced.push_str(&text[done..range.start]);
        replaced.push_str(mark);
        done = range.end;
    }
    replaced.push_str(&text[done..]);
    replaced
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::common_spellings;

    /// The two base64 alphabets encode this differently at every alignment.
    const SECRET: &str = "sk-???>>>/live+9f8e7d6c5b4a";

    fn redact(text: &str) -> String {
        Redactor::new([SECRET]).redact(text)
    }

    #[test]
    fn both_base64_alphabets_are_redacted_at_every_alignment() {
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD] {
            for before in ["", "u", "u:"] {
                let redacted = redact(&engine.encode(format!("{before}{SECRET}")));
                assert!(redacted.contains(MARK), "{redacted}");
                assert!(redacted.len() <= MARK.len() + 6, "{redacted}");
            }
        }
    }

    #[test]
    fn an_escaped_secret_is_redacted() {
        for escaped in [
            "sk-%3f%3f%3f%3e%3e%3e%2flive%2b9f8e7d6c5b4a",
            r"sk-???\u003e\u003e\u003e\/live+9f8e7d6c5b4a",
            "sk-???&gt;&gt;&gt;&#x2F;live&#43;9f8e7d6c5b4a",
        ] {
            assert_eq!(redact(&format!("é {escaped} é")), "é [secret] é");
        }
    }

    #[test]
    fn a_secret_of_several_lines_is_redacted_inside_json_text() {
        let secret = "first line\nsecond line";
        let redacted = Redactor::new([secret]).redact(&json!(secret).to_string());
        assert_eq!(redacted, "\"[secret]\"");
    }

    #[test]
    fn a_secret_that_looks_escaped_is_redacted_when_it_is_escaped_again() {
        let redacted = Redactor::new(["100000%25x"]).redact("?key=100000%2525x");
        assert_eq!(redacted, "?key=[secret]");
    }

    #[test]
    fn a_secret_is_redacted_with_its_white_space_collapsed() {
        let redacted = Redactor::new(["correct \t horse"]).redact("a correct horse");
        assert_eq!(redacted, "a [secret]");
    }

    #[test]
    fn a_number_is_redacted_in_two_groups() {
        let redacted = Redactor::new(["123456"]).redact("123 456, 123-456");
        assert_eq!(redacted, "[secret], [secret]");
    }

    #[test]
    fn a_secret_that_contains_another_is_redacted_whole() {
        let redactor = Redactor::new(["hunter2", "hunter2-and-more"]);
        assert_eq!(redactor.redact("a hunter2-and-more b"), "a [secret] b");
    }

    #[test]
    fn keys_of_objects_are_redacted() {
        let mut value = json!({SECRET: [SECRET, 7]});
        Redactor::new([SECRET]).redact_json(&mut value);
        assert_eq!(value, json!({"[secret]": ["[secret]", 7]}));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_wrapped_secret_is_redacted_without_its_surroundings(
            before in "[é \r\n]{0,6}",
            after in "[é \r\n]{0,6}",
            line_end in "\r?\n",
            wrap_at in 1..SECRET.len(),
        ) {
            let (head, tail) = SECRET.split_at(wrap_at);
            let redacted = redact(&format!("{before}{head}{line_end}{tail}{after}"));
            prop_assert_eq!(redacted, format!("{before}{MARK}{after}"));
        }

        #[test]
        fn every_common_spelling_is_redacted(secret in "[a25é%&;+~'\"\\\\ \t\u{8}]{6,12}") {
            let redactor = Redactor::new([secret.as_str()]);
            for spelling in common_spellings(&secret) {
                prop_assert_eq!(redactor.redact(&spelling), MARK);
            }
        }
    }
}
