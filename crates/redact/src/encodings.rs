//! The one list of the forms in which a secret may be repeated.
//!
//! | Form | Example for `a/b  cde` or `123456` |
//! |---|---|
//! | As it is | `a/b  cde` |
//! | With its white space collapsed, as a web page shows it | `a/b cde` |
//! | If it is a number, in two groups | `123 456`, `123-456` |
//! | In either base64 alphabet, alone or inside a longer text | `YS9iICBjZGU=` |
//! | Any of these, with any characters escaped for a URL, JSON or HTML | `a%2Fb++cde` |

use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::MIN_SECRET_LENGTH;
use crate::form::{Form, head_length};
use crate::spelling::is_never_escaped;

/// The characters with which an escape starts.
const ESCAPE_STARTS: [char; 3] = ['%', '&', '\\'];

/// What a browser escapes when it submits a form. A space becomes `+` instead.
const ESCAPED_IN_FORM: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b' ')
    .remove(b'*')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_');

/// What JavaScript's `encodeURIComponent` escapes.
const ESCAPED_IN_SCRIPT: &AsciiSet = &ESCAPED_IN_FORM
    .add(b' ')
    .remove(b'!')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')')
    .remove(b'~');

/// A secret in base64, and its replacement in the same encoding.
struct Encoded {
    text: String,
    replacement: String,
}

/// Every form of `secret`, each with `replacement` in the encoding that fits its place.
pub fn forms(secret: &str, replacement: &str) -> Vec<Form> {
    if secret.len() < MIN_SECRET_LENGTH {
        return Vec::new();
    }
    // A longer spelling must not give away more of the secret than the secret itself would.
    let head = head_length(secret);

    let mut forms = Vec::new();
    for text in layouts(secret) {
        forms.push(Form::with_any_escapes(&text, replacement, head));
    }
    for Encoded { text, replacement } in in_base64(secret, replacement) {
        forms.push(Form::with_any_escapes(
            &text,
            &replacement,
            head_length(&text),
        ));
    }
    // The forms above would read what looks like an escape in the secret as one character, and
    // they find escapes only around a character that is never escaped.
    if secret.contains(ESCAPE_STARTS) || !secret.contains(is_never_escaped) {
        for text in common_spellings(secret) {
            forms.push(Form::literal(&text, replacement, head));
        }
    }
    forms
}

/// The exact texts that the usual encoders make of `secret`, base64 aside.
///
/// A [`Matcher`](crate::Matcher) finds all of these. They are for a caller that must also find
/// them with their case changed.
pub fn common_spellings(secret: &str) -> Vec<String> {
    if secret.len() < MIN_SECRET_LENGTH {
        return Vec::new();
    }
    let json = Value::from(secret).to_string();
    let in_json = json[1..json.len() - 1].to_owned();
    let in_form = utf8_percent_encode(secret, ESCAPED_IN_FORM)
        .to_string()
        .replace(' ', "+");
    let in_script = utf8_percent_encode(secret, ESCAPED_IN_SCRIPT).to_string();

    let mut spellings = layouts(secret);
    spellings.extend([in_json, in_form, in_script]);
    spellings.sort();
    spellings.dedup();
    spellings
}

/// The secret itself, and the ways in which it may be laid out for a reader.
fn layouts(secret: &str) -> Vec<String> {
    let mut layouts = vec![secret.to_owned()];

    let words: Vec<&str> = secret.split_whitespace().collect();
    let collapsed = words.join(" ");
    if collapsed != secret && collapsed.len() >= MIN_SECRET_LENGTH {
        layouts.push(collapsed);
    }

    if secret.bytes().all(|byte| byte.is_ascii_digit()) {
        let (first, second) = secret.split_at(secret.len().div_ceil(2));
        layouts.push(format!("{first} {second}"));
        layouts.push(format!("{first}-{second}"));
    }
    layouts
}

fn in_base64(secret: &str, replacement: &str) -> Vec<Encoded> {
    let mut all = Vec::new();
    let has_padding = !secret.len().is_multiple_of(3);
    if has_padding {
        all.push(Encoded {
            text: BASE64_STANDARD.encode(secret),
            replacement: BASE64_STANDARD.encode(replacement),
        });
    }

    // Inside longer base64, the secret starts at one of three offsets in a group. Only whole
    // groups can be swapped for others, so the replacement is filled up to end at the same offset.
    let missing = (secret.len() + 2 * replacement.len()) % 3;
    let filled = format!("{replacement}{}", "-".repeat(missing));
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        for offset in 0..3 {
            all.push(Encoded {
                text: base64_at_offset(&engine, secret, offset),
                replacement: base64_at_offset(&engine, &filled, offset),
            });
        }
    }

    all.sort_by(|a, b| a.text.cmp(&b.text));
    all.dedup_by(|a, b| a.text == b.text);
    all
}

/// The base64 characters that depend on `text` alone, when it starts `offset` bytes into a group.
fn base64_at_offset(engine: &GeneralPurpose, text: &str, offset: usize) -> String {
    let encoded = engine.encode(" ".repeat(offset) + text);
    let start = (offset * 4).div_ceil(3);
    let end = (offset + text.len()) * 4 / 3;
    encoded[start..end].to_owned()
}
