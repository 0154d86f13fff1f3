//! Decodes the files that an operator edits, into which no-break spaces get pasted from web pages.

use dormouse_base::text::{NotText, decode};

pub const NO_BREAK_SPACE: &str = "\u{A0}";
/// The quotes that delimit a TOML string. The longer ones come first, since they start alike.
const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

/// Decodes a PEM file, in which a no-break space can only be meant as white space.
pub fn decode_pem(bytes: &[u8]) -> Result<String, NotText> {
    Ok(decode(bytes)?.text.replace(NO_BREAK_SPACE, " "))
}

/// Decodes a TOML file. A no-break space counts as white space, unless it is inside a string.
pub fn decode_toml(bytes: &[u8]) -> Result<String, NotText> {
    let text = decode(bytes)?.text;
    let mut decoded = String::with_capacity(text.len());
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_length(rest));
        decoded += if token == NO_BREAK_SPACE { " " } else { token };
        rest = after;
    }
    Ok(decoded)
}

/// The length of the comment, the string or else the one character with which `text` starts.
fn token_length(text: &str) -> usize {
    if text.starts_with('#') {
        return text.find('\n').unwrap_or(text.len());
    }
    match QUOTES.into_iter().find(|quote| text.starts_with(*quote)) {
        Some(quote) => string_length(text, quote),
        None => text.ceil_char_boundary(1),
    }
}

/// The length of the string with which `text` starts, with its quotes.
fn string_length(text: &str, quote: &str) -> usize {
    let has_escapes = quote.starts_with('"');
    let is_single_line = quote.len() == 1;
    let mut characters = text.char_indices().skip(quote.len());
    while let Some((index, character)) = characters.next() {
        if text[index..].starts_with(quote) {
            return index + quote.len();
        }
        if character == '\n' && is_single_line {
            return index;
        }
        if character == '\\' && has_escapes {
            characters.next();
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes TOML in which `~` stands for a no-break space, and writes the result likewise.
    fn decoded(toml: &str) -> String {
        let toml = toml.replace('~', NO_BREAK_SPACE);
        let decoded = decode_toml(toml.as_bytes()).unwrap();
        decoded.replace(NO_BREAK_SPACE, "~")
    }

    #[test]
    fn a_no_break_space_between_tokens_is_white_space() {
        assert_eq!(decoded("~a~=~['b',~'']~"), " a = ['b', ''] ");
    }

    #[test]
    fn a_no_break_space_in_a_string_is_kept() {
        for toml in ["a = 'b~c'", r#"a = "b\"~c""#, "a = '''b'\n~c'''"] {
            assert_eq!(decoded(toml), toml);
        }
    }

    #[test]
    fn a_quote_in_a_comment_opens_no_string() {
        assert_eq!(decoded("# '''\na~= 1"), "# '''\na = 1");
    }
}
