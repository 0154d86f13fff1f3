//! How URLs, JSON and HTML may write one character.
//!
//! Encoders differ in which characters they escape, and in the case of their hexadecimal digits.

use std::cmp::Reverse;

/// Whether encoders leave `character` alone.
pub fn is_never_escaped(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '.' | '_')
}

/// The ways of writing one part of a text, with the longest first.
pub struct Spellings(Vec<String>);

impl Spellings {
    pub fn only(text: &str) -> Self {
        Self(vec![text.into()])
    }

    pub fn of(character: char) -> Self {
        let text = character.to_string();
        if is_never_escaped(character) {
            return Self(vec![text]);
        }

        let code = u32::from(character);
        let in_url: String = text.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let in_url_twice = in_url.replace('%', "%25");
        let in_json: String = text
            .encode_utf16()
            .map(|unit| format!("\\u{unit:04X}"))
            .collect();
        let in_html = format!("&#x{code:X};");

        let mut all = Vec::new();
        for hexadecimal in [in_url_twice, in_url, in_json, in_html] {
            all.push(hexadecimal.to_lowercase());
            all.push(hexadecimal);
        }
        for &escape in special_escapes(character) {
            all.push(escape.to_owned());
        }
        all.push(format!("&#{code};"));
        all.push(format!("\\{text}"));
        all.push(text);

        all.sort_by_key(|spelling| Reverse(spelling.len()));
        all.dedup();
        Self(all)
    }

    pub fn all(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(String::as_bytes)
    }

    pub fn max_length(&self) -> usize {
        self.0.first().map_or(0, String::len)
    }

    /// Removes the longest of these spellings from the start of `data`.
    pub fn strip_from_start<'a>(&self, data: &'a [u8]) -> Option<&'a [u8]> {
        self.all().find_map(|spelling| data.strip_prefix(spelling))
    }

    /// Removes the longest of these spellings from the end of `data`.
    pub fn strip_from_end<'a>(&self, data: &'a [u8]) -> Option<&'a [u8]> {
        self.all().find_map(|spelling| data.strip_suffix(spelling))
    }
}

/// The escapes of `character` that do not follow from its code.
fn special_escapes(character: char) -> &'static [&'static str] {
    match character {
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        '"' => &["&quot;"],
        '\'' => &["&apos;", "&#039;"],
        ' ' => &["+", "%2B"],
        '\n' => &["\\n"],
        '\r' => &["\\r"],
        '\t' => &["\\t"],
        '\u{8}' => &["\\b"],
        '\u{c}' => &["\\f"],
        _ => &[],
    }
}
