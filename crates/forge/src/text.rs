//! Makes other people's text safe to put in a message or a URL.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// A slash stays as it is, since both forges want that in a branch's name.
const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');

/// Up to `max_chars` of a user's or a forge's `text`, with a space for each control character.
pub fn printable_prefix(text: &str, max_chars: usize) -> String {
    let start = text.chars().take(max_chars);
    start
        .map(|character| {
            if character.is_control() {
                ' '
            } else {
                character
            }
        })
        .collect()
}

/// Escapes `text` for a URL's path or query.
pub fn url_encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_URL).to_string()
}

/// The text of `value`, which is empty unless it is a string.
pub fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
