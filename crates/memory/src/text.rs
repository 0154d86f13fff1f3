//! Text as it is compared, searched and shown.

use std::ops::Range;

use dormouse_base::text::{clip, one_line, prefix};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// The start of an untrusted text, made safe for a terminal.
pub fn printable(text: impl AsRef<[u8]>) -> String {
    let text = String::from_utf8_lossy(text.as_ref());
    clip(&text, 400).replace(char::is_control, "?")
}

/// The offset of the start of the line that holds the offset `position`.
pub fn line_start(text: &str, position: usize) -> usize {
    text[..position].rfind('\n').map_or(0, |end| end + 1)
}

/// A name as links match it: in either normal form, and in any case.
pub fn fold(name: &str) -> String {
    if name.is_ascii() {
        name.trim().to_ascii_lowercase()
    } else {
        name.trim().to_lowercase().nfc().collect()
    }
}

/// Whether a letter counts as a word by itself. Chinese, Japanese and Thai put no space between
/// words, and Korean joins endings to them.
fn stands_alone(letter: char) -> bool {
    matches!(
        u32::from(letter),
        0x0E00..=0x0EFF // Thai and Lao
            | 0x1100..=0x11FF // Parts of Korean syllables
            | 0x3040..=0x30FF // Hiragana and Katakana
            | 0x3400..=0x9FFF // Chinese characters
            | 0xAC00..=0xD7AF // Korean syllables
            | 0xF900..=0xFAFF // Compatibility forms of Chinese characters
            | 0xFF66..=0xFF9F // Half-width Katakana
            | 0x20000..=0x3FFFF // Rare Chinese characters
    )
}

/// Whether `letter` belongs to the word that began with `first`.
fn continues_word(first: char, letter: char) -> bool {
    if stands_alone(first) {
        // A Korean syllable may be written as its parts.
        return is_combining_mark(letter) || ('\u{1160}'..='\u{11FF}').contains(&letter);
    }
    if letter.is_ascii() {
        return letter.is_ascii_alphanumeric();
    }
    is_combining_mark(letter) || (letter.is_alphanumeric() && !stands_alone(letter))
}

/// Where each word is. In a script with no spaces each letter is a word, so that any run of
/// letters is a phrase.
pub fn word_ranges(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut letters = text.char_indices().peekable();
    std::iter::from_fn(move || {
        let (start, first) = letters.find(|(_, letter)| letter.is_alphanumeric())?;
        while let Some(&(end, letter)) = letters.peek() {
            if !continues_word(first, letter) {
                return Some(start..end);
            }
            letters.next();
        }
        Some(start..text.len())
    })
}

/// A word in lower case, and without accents.
pub fn plain_word(word: &str) -> String {
    if word.is_ascii() {
        return word.to_ascii_lowercase();
    }
    word.nfkd()
        .filter(|letter| !('\u{300}'..='\u{36F}').contains(letter))
        .flat_map(char::to_lowercase)
        .filter(|letter| !letter.is_ascii() || letter.is_alphanumeric())
        .collect()
}

/// The plain form of each word of `text`, with spaces between them.
pub fn plain_words(text: &str) -> String {
    // A list of a large note's words would take many times the note's size.
    let mut joined = String::new();
    for (index, range) in word_ranges(text).enumerate() {
        if index > 0 {
            joined.push(' ');
        }
        joined.push_str(&plain_word(&text[range]));
    }
    joined
}

/// The first words of `text` as part of a file's name, within `limit` bytes.
pub fn slug(text: &str, limit: usize) -> String {
    let words = plain_words(&one_line(text, 200));
    let hyphenated = prefix(&words, limit).trim_end().replace(' ', "-");
    hyphenated.nfc().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPOSED: [&str; 3] = ["한국어", "がっこう", "Việt"];

    #[test]
    fn plain_words_have_no_case_accents_or_width() {
        assert_eq!(
            plain_words("Cafe\u{301} CAFÉ, Ｆｕｌｌ; 東京tower"),
            "cafe cafe full 東 京 tower"
        );
    }

    #[test]
    fn plain_words_are_the_same_in_either_normal_form() {
        for text in COMPOSED {
            let decomposed: String = text.nfd().collect();
            assert_eq!(plain_words(text), plain_words(&decomposed));
        }
    }

    #[test]
    fn a_folded_name_is_the_same_however_it_was_written() {
        for text in COMPOSED {
            let decomposed: String = text.nfd().collect();
            assert_eq!(fold(text), fold(&decomposed.to_uppercase()));
        }
    }
}
