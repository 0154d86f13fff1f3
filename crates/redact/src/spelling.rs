//! How URLs, JSON and HTML may write one letter. Encoders differ in which letters they escape, and in case.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Whether encoders leave it alone.
pub fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '.' | '_')
}

pub fn for_query(value: &str) -> String {
    percent_encoding::utf8_percent_encode(value, RESERVED).to_string()
}

/// The longest first.
pub struct Spellings(Vec<String>);

impl Spellings {
    pub fn only(text: &str) -> Self {
        Self(vec![text.into()])
    }

    pub fn of(letter: char) -> Self {
        let (text, code) = (letter.to_string(), u32::from(letter));
        if is_plain(letter) {
            return Self(vec![text]);
        }
        let url: String = text.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let json: String = text
            .encode_utf16()
            .map(|unit| format!("\\u{unit:04X}"))
            .collect();
        let in_hex = [url.replace('%', "%25"), url, json, format!("&#x{code:X};")];
        let named: &[&str] = match letter {
            '&' => &["&amp;"],
            '<' => &["&lt;"],
            '>' => &["&gt;"],
            '"' => &["&quot;"],
            '\'' => &["&apos;", "&#039;"],
            ' ' => &["+", "%2B"],
            '\n' => &["\\n"],
            '\r' => &["\\r"],
            '\t' => &["\\t"],
            _ => &[],
        };
        let mut all: Vec<_> = in_hex
            .into_iter()
            .flat_map(|hex| [hex.to_lowercase(), hex])
            .collect();
        all.extend(named.iter().map(|&name| name.into()).chain([
            format!("&#{code};"),
            format!("\\{text}"),
            text,
        ]));
        all.sort_by_key(|spelling| !spelling.len());
        all.dedup();
        Self(all)
    }

    pub fn all(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(String::as_bytes)
    }
}
