//! Text as it is compared, searched and shown.

use std::ops::Range;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// The start of `text`, within `limit` bytes and marked if there was more.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(limit)])
    }
}

/// Short, and safe for a terminal.
pub fn shown(text: impl AsRef<[u8]>) -> String {
    clip(&String::from_utf8_lossy(text.as_ref()), 400).replace(char::is_control, "?")
}

pub fn one_line(text: &str, limit: usize) -> String {
    let start = &text[..text.floor_char_boundary(limit.saturating_mul(8))];
    clip(
        &start.split_whitespace().collect::<Vec<_>>().join(" "),
        limit,
    )
}

/// A name as links match it: in either normal form, and in any case.
pub fn fold(name: &str) -> String {
    if name.is_ascii() {
        name.trim().to_ascii_lowercase()
    } else {
        name.trim().to_lowercase().nfc().collect()
    }
}

/// Chinese, Japanese and Thai put no space between words, and Korean joins endings to them.
fn stands_alone(letter: char) -> bool {
    matches!(u32::from(letter), 0x0E00..=0x0EFF | 0x1100..=0x11FF | 0x3040..=0x30FF | 0x3400..=0x9FFF | 0xAC00..=0xD7AF | 0xF900..=0xFAFF | 0xFF66..=0xFF9F | 0x20000..=0x3FFFF)
}

/// Where each word is. In a script with no spaces each letter is one, so that any run of them is a phrase.
pub fn word_places(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut letters = text.char_indices().peekable();
    std::iter::from_fn(move || {
        let (start, first) = letters.find(|(_, letter)| letter.is_alphanumeric())?;
        let continues = |letter: char| match stands_alone(first) {
            // A Korean syllable may be written as its parts.
            true => is_combining_mark(letter) || ('\u{1160}'..='\u{11FF}').contains(&letter),
            false => {
                letter.is_ascii_alphanumeric()
                    || (!letter.is_ascii()
                        && (is_combining_mark(letter)
                            || (letter.is_alphanumeric() && !stands_alone(letter))))
            }
        };
        while letters.next_if(|&(_, letter)| continues(letter)).is_some() {}
        Some(start..letters.peek().map_or(text.len(), |&(end, _)| end))
    })
}

/// In lower case, and without accents.
pub fn plain_word(word: &str) -> String {
    match word.is_ascii() {
        true => word.to_ascii_lowercase(),
        false => word
            .nfkd()
            .filter(|letter| !('\u{300}'..='\u{36F}').contains(letter))
            .flat_map(char::to_lowercase)
            .filter(|letter| !letter.is_ascii() || letter.is_alphanumeric())
            .collect(),
    }
}

/// With a space between each two.
pub fn words(text: &str) -> String {
    // A list of a large note's words would take many times the note's size.
    let mut joined = String::new();
    for (index, place) in word_places(text).enumerate() {
        if index > 0 {
            joined.push(' ');
        }
        joined.push_str(&plain_word(&text[place]));
    }
    joined
}

/// For a file's name.
pub fn slug(text: &str, limit: usize) -> String {
    let all = words(&one_line(text, 200));
    all[..all.floor_char_boundary(limit)]
        .trim_end()
        .replace(' ', "-")
        .nfc()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_the_same_however_they_were_written() {
        assert_eq!(
            words("Cafe\u{301} CAFÉ, Ｆｕｌｌ; 東京tower"),
            "cafe cafe full 東 京 tower"
        );
        for text in ["한국어", "がっこう", "Việt"] {
            assert_eq!(words(text), words(&text.nfd().collect::<String>()));
            assert_eq!(
                fold(text),
                fold(&text.nfd().collect::<String>().to_uppercase())
            );
        }
    }
}
