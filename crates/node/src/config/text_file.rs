//! Decodes the files that an operator edits, into which no-break spaces get pasted from web pages.

use anyhow::bail;
use dormouse_base::text::{NotText, decode};

pub const NO_BREAK_SPACE: &str = "\u{A0}";
/// The quotes that delimit a TOML string. The longer ones come first, since they start alike.
const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

/// A TOML file that is ready to be parsed.
#[derive(Debug)]
pub struct DecodedToml {
    pub text: String,
    /// The name of the file's code page, if it was not Unicode.
    pub guessed_encoding: Option<&'static str>,
}

/// Decodes a PEM file, in which a no-break space can only be meant as white space.
///
/// All that counts in such a file is ASCII, so a guess at its encoding cannot change it.
pub fn decode_pem(bytes: &[u8]) -> Result<String, NotText> {
    Ok(decode(bytes)?.text.replace(NO_BREAK_SPACE, " "))
}

/// Decodes a TOML file. A no-break space counts as white space, unless it is inside a string.
///
/// A file that mixes UTF-8 with other bytes is refused, unless only its comments could be garbled.
pub fn decode_toml(bytes: &[u8]) -> anyhow::Result<DecodedToml> {
    let decoded = decode(bytes)?;
    let mut text = String::with_capacity(decoded.text.len());
    let mut rest = decoded.text.as_str();
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_length(rest));
        let token = if token == NO_BREAK_SPACE { " " } else { token };
        let is_comment = token.starts_with('#');
        if decoded.may_be_garbled() && !is_comment && !token.is_ascii() {
            let line = text.matches('\n').count() + 1;
            bail!(
                "it is only partly UTF-8, so the text on line {line} could be misread; \
                 save the whole file as UTF-8, comments included"
            );
        }
        text += token;
        rest = after;
    }
    Ok(DecodedToml {
        text,
        guessed_encoding: decoded.guessed_encoding(),
    })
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
        decoded.text.replace(NO_BREAK_SPACE, "~")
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

    #[test]
    fn a_value_in_latin_1_is_read_as_a_guess() {
        let file = b"a = 'Gr\xFC\xDFe aus dem Caf\xE9'\n# \xE0 bient\xF4t\n";
        let decoded = decode_toml(file).unwrap();
        assert_eq!(decoded.text, "a = 'Grüße aus dem Café'\n# à bientôt\n");
        assert_eq!(decoded.guessed_encoding, Some("windows-1252"));
    }

    #[test]
    fn a_value_in_utf_16_is_read_without_a_guess() {
        let units = "\u{FEFF}a = 'Grüße'".encode_utf16();
        let file: Vec<u8> = units.flat_map(u16::to_le_bytes).collect();
        let decoded = decode_toml(&file).unwrap();
        assert_eq!(decoded.text, "a = 'Grüße'");
        assert_eq!(decoded.guessed_encoding, None);
    }

    #[test]
    fn a_value_in_utf_8_beside_a_stray_byte_is_refused() {
        let error = decode_toml(b"# caf\xE9\na = 'caf\xC3\xA9'\n").unwrap_err();
        let message = error.to_string();
        assert!(message.contains("line 2"), "{message}");
        assert!(message.contains("as UTF-8"), "{message}");
    }

    #[test]
    fn mixed_encodings_are_accepted_in_comments() {
        let decoded = decode_toml(b"# caf\xE9\n# caf\xC3\xA9\na = 'b'\n").unwrap();
        assert!(decoded.text.ends_with("\na = 'b'\n"));
        assert!(decoded.guessed_encoding.is_some());
    }
}
