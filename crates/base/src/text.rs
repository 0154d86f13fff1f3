//! Decodes, shortens and quotes text.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const MAX_QUOTED_CHARS: usize = 80;

/// The text of a file that a person has saved.
#[derive(Debug)]
pub struct Decoded {
    /// The text, with `\n` at the end of each line.
    pub text: String,
    encoding: &'static Encoding,
    /// Whether some of the file's bytes are valid UTF-8 for a character outside ASCII.
    has_multibyte_utf_8: bool,
}

impl Decoded {
    /// The name of the file's code page, if it was not Unicode and so had to be guessed.
    pub fn guessed_encoding(&self) -> Option<&'static str> {
        if [UTF_8, UTF_16LE, UTF_16BE].contains(&self.encoding) {
            return None;
        }
        Some(self.encoding.name())
    }

    /// Whether the file was read in a code page although parts of it are multi-byte UTF-8.
    ///
    /// Such a file may be UTF-8 with a stray byte, and then the guess has garbled all of its text
    /// outside ASCII. Most files in a multi-byte code page, such as GBK, have this look too.
    pub fn may_be_garbled(&self) -> bool {
        self.has_multibyte_utf_8 && self.guessed_encoding().is_some()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it is not text; save it as UTF-8")]
pub struct NotText;

/// Decodes a file in UTF-8, in UTF-16 with a byte order mark, or in a code page such as Latin-1.
pub fn decode(bytes: &[u8]) -> Result<Decoded, NotText> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // A byte order mark overrides the guess.
    let (text, encoding, is_malformed) = detector.guess(None, Utf8Detection::Allow).decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err(NotText);
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let has_multibyte_utf_8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    Ok(Decoded {
        text,
        encoding,
        has_multibyte_utf_8,
    })
}

/// The longest start of `text` that fits in `limit` bytes.
pub fn prefix(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// The start of `text`, within `limit` bytes, followed by `…` if there was more.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", prefix(text, limit))
}

/// The start of `text` on one line, clipped to `limit` bytes. Each run of white space and control
/// characters becomes one space.
pub fn one_line(text: &str, limit: usize) -> String {
    let words: Vec<&str> = prefix(text, limit.saturating_mul(8))
        .split(|letter: char| letter.is_whitespace() || letter.is_control())
        .filter(|word| !word.is_empty())
        .collect();
    clip(&words.join(" "), limit)
}

/// The longest end of `text` that fits in `limit` bytes.
pub fn tail(text: &str, limit: usize) -> &str {
    let start = text.len().saturating_sub(limit);
    &text[text.ceil_char_boundary(start)..]
}

/// Puts a user's or a guest's text in backticks for a message, shortened and with control
/// characters escaped.
pub fn quoted(text: &str) -> String {
    let start = text.chars().take(MAX_QUOTED_CHARS);
    let escaped: String = start.flat_map(char::escape_debug).collect();
    format!("`{escaped}`")
}

/// The last part of a path that came from elsewhere, made safe to use as a file's name.
pub fn safe_file_name(path: &str) -> String {
    let last_part = path.rsplit(['/', '\\']).next().unwrap_or_default();
    let name = last_part.replace(char::is_control, "");
    let name = name.trim();
    if name.trim_matches(['.', ' ']).is_empty() {
        return "file".into();
    }
    clip(name, 200)
}

/// An error and its causes, on one line.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut source = error.source();
    while let Some(cause) = source {
        text += &format!(": {cause}");
        source = cause.source();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "Grüße aus dem Café\nà bientôt\n";

    fn utf_16(unit_to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        let marked = format!("\u{FEFF}{TEXT}");
        marked.encode_utf16().flat_map(unit_to_bytes).collect()
    }

    #[test]
    fn unicode_files_read_the_same_however_they_were_saved() {
        let files = [
            TEXT.as_bytes().to_vec(),
            format!("\u{FEFF}{TEXT}").into_bytes(),
            TEXT.replace('\n', "\r\n").into_bytes(),
            TEXT.replace('\n', "\r").into_bytes(),
            utf_16(u16::to_le_bytes),
            utf_16(u16::to_be_bytes),
        ];
        for file in files {
            let decoded = decode(&file).unwrap();
            assert_eq!(decoded.text, TEXT);
            assert_eq!(decoded.guessed_encoding(), None);
            assert!(!decoded.may_be_garbled());
        }
    }

    #[test]
    fn latin_1_is_read_as_a_guess() {
        let decoded = decode(&encoding_rs::mem::encode_latin1_lossy(TEXT)).unwrap();
        assert_eq!(decoded.text, TEXT);
        assert_eq!(decoded.guessed_encoding(), Some("windows-1252"));
        assert!(!decoded.may_be_garbled());
    }

    #[test]
    fn utf_8_with_a_stray_byte_may_be_garbled() {
        let file = [TEXT.as_bytes(), b"caf\xE9\n".as_slice()].concat();
        assert!(decode(&file).unwrap().may_be_garbled());
    }

    #[test]
    fn a_no_break_space_is_kept() {
        assert_eq!(decode("a\u{A0}b".as_bytes()).unwrap().text, "a\u{A0}b");
    }

    #[test]
    fn a_binary_file_is_refused() {
        assert!(decode(b"PK\x03\x04\0\0").is_err());
    }

    #[test]
    fn a_file_name_is_one_part_of_a_path() {
        let paths = [
            "../../.ssh/id",
            "C:\\Photos\\été 1.jpg",
            "\u{A0}..",
            "a\nb\u{1b}",
            "",
        ];
        let names = paths.map(safe_file_name);
        assert_eq!(names, ["id", "été 1.jpg", "file", "ab", "file"]);
    }

    #[test]
    fn quoting_escapes_control_characters() {
        assert_eq!(quoted("a\nb"), r"`a\nb`");
    }

    #[test]
    fn quoting_shortens_a_long_text() {
        assert_eq!(quoted(&"é".repeat(81)), format!("`{}`", "é".repeat(80)));
    }

    #[test]
    fn clipping_never_splits_a_character() {
        assert_eq!(clip("aéb", 2), "a…");
        assert_eq!(clip("aéb", 4), "aéb");
    }

    #[test]
    fn one_line_has_single_spaces_between_its_words() {
        assert_eq!(one_line(" a\r\n\tb\u{7}c ", 80), "a b c");
    }
}
