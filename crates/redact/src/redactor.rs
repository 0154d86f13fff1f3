//! Removes secrets from text that is about to be stored or shown, in every form that the gateway finds in replies.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::forms::{self, Form};

const MARK: &str = "[secret]";

/// Replaces secrets in whole texts with `[secret]`. Streams need a [`super::Scrubber`] instead.
#[derive(Default)]
pub struct Redactor {
    forms: Vec<Arc<Form>>,
}

impl Redactor {
    /// Values under 6 bytes are ignored, since they turn up in ordinary text by chance.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            forms: secrets
                .into_iter()
                .flat_map(|secret| forms::of(secret, MARK))
                .collect(),
        }
    }

    pub fn redact(&self, text: &str) -> String {
        let mut places = self.find_all(text.as_bytes());
        places.extend(self.find_wrapped(text));
        places.sort_by_key(|place| place.start);

        let mut redacted = String::with_capacity(text.len());
        let mut done = 0;
        for place in places {
            // Places that overlap share one mark.
            if place.start >= done {
                redacted.push_str(&text[done..place.start]);
                redacted.push_str(MARK);
            }
            done = done.max(place.end);
        }
        redacted.push_str(&text[done..]);
        redacted
    }

    /// Redacts every string in `value`, including the keys of objects.
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.redact(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    self.redact_json(&mut field);
                    fields.insert(self.redact(&key), field);
                }
            }
            _ => {}
        }
    }

    /// The places of the secrets in `data`. They are in no order, and may overlap.
    pub fn find_all(&self, data: &[u8]) -> Vec<Range<usize>> {
        let mut places = Vec::new();
        for form in &self.forms {
            let mut from = 0;
            while let Some(found) = form.find(&data[from..]) {
                places.push(from + found.start..from + found.end);
                from += found.end;
            }
        }
        places
    }

    /// Finds secrets that run over the end of a line, as they do in the output of `base64` and in mail.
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
            .map(|place| in_text(place.start)..in_text(place.end - 1) + 1)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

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
                assert!(
                    redacted.contains(MARK) && redacted.len() <= MARK.len() + 6,
                    "{redacted}"
                );
            }
        }
    }

    #[test]
    fn url_json_and_html_escapes_are_redacted() {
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
        assert_eq!(
            Redactor::new([secret]).redact(&json!(secret).to_string()),
            "\"[secret]\""
        );
    }

    #[test]
    fn a_secret_that_contains_another_is_redacted_whole() {
        assert_eq!(
            Redactor::new(["hunter2", "hunter2-and-more"]).redact("a hunter2-and-more b"),
            "a [secret] b"
        );
    }

    #[test]
    fn keys_of_objects_are_redacted() {
        let mut value = json!({SECRET: [SECRET, 7]});
        Redactor::new([SECRET]).redact_json(&mut value);
        assert_eq!(value, json!({"[secret]": ["[secret]", 7]}));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_wrapped_secret_is_redacted_and_its_surroundings_stay(
            before in "[é \r\n]{0,6}",
            after in "[é \r\n]{0,6}",
            line_end in "\r?\n",
            wrap_at in 1..SECRET.len(),
        ) {
            let (head, tail) = SECRET.split_at(wrap_at);
            let redacted = redact(&format!("{before}{head}{line_end}{tail}{after}"));
            prop_assert_eq!(redacted, format!("{before}{MARK}{after}"));
        }
    }
}
