//! All the words of a message as one plain text, including those that a mail program would not
//! show.

use html5gum::{DefaultEmitter, Token, Tokenizer};
use mail_parser::{Message, MimeHeaders, PartType};
use unicode_normalization::UnicodeNormalization;

/// A longer run without a space is split, since matching phrases takes time with the square of a
/// word's length.
const MAX_WORD: usize = 2000;
const INLINE_TAGS: [&str; 12] = [
    "a", "b", "big", "code", "em", "font", "i", "small", "span", "strong", "td", "u",
];

/// The text of every part: both alternatives of the body, attached text, and attached messages with
/// their subjects.
pub fn of_parts(message: &Message) -> String {
    let mut texts: Vec<String> = Vec::new();
    let mut messages = vec![message];
    while let Some(message) = messages.pop() {
        for part in &message.parts {
            texts.extend(part.attachment_name().map(str::to_owned));
            match &part.body {
                PartType::Text(text) => texts.push(text.to_string()),
                PartType::Html(html) => texts.push(of_html(html)),
                PartType::Binary(bytes) | PartType::InlineBinary(bytes) => {
                    texts.extend(std::str::from_utf8(bytes).ok().map(str::to_owned));
                }
                PartType::Message(attached) => {
                    texts.extend(attached.subject().map(str::to_owned));
                    messages.push(attached);
                }
                PartType::Multipart(_) => {}
            }
        }
    }
    texts.join("\n")
}

/// The text of HTML. Unlike the Markdown that an agent reads, this keeps hidden elements, since a
/// search would find them.
pub fn of_html(html: &str) -> String {
    let mut emitter = DefaultEmitter::<()>::default();
    emitter.naively_switch_states(true);

    let mut text = String::new();
    let mut is_in_style_or_script = false;
    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match token {
            Token::StartTag(tag) => {
                is_in_style_or_script = tag.name[..] == *b"style" || tag.name[..] == *b"script";
                text.push(separator(&tag.name[..]));
                for attribute in ["href", "alt", "title", "value"] {
                    if let Some(value) = tag.attributes.get(attribute.as_bytes()) {
                        text += &String::from_utf8_lossy(value);
                        text.push(' ');
                    }
                }
            }
            Token::EndTag(tag) => {
                is_in_style_or_script = false;
                text.push(separator(&tag.name[..]));
            }
            Token::String(words) if !is_in_style_or_script => {
                text += &String::from_utf8_lossy(&words).replace(['\r', '\n'], " ");
            }
            _ => {}
        }
    }
    text
}

/// What stands for a tag in the text.
fn separator(tag: &[u8]) -> char {
    let is_inline = INLINE_TAGS.iter().any(|inline| inline.as_bytes() == tag);
    if is_inline { ' ' } else { '\n' }
}

/// Removes accents and invisible characters, and replaces variants such as full-width digits by
/// their plain forms.
pub fn fold(text: &str) -> String {
    text.nfkd()
        .filter(|letter| !is_accent(*letter) && !is_invisible(*letter))
        .nfc()
        .collect()
}

fn is_accent(letter: char) -> bool {
    matches!(letter, '\u{300}'..='\u{36f}')
}

fn is_invisible(letter: char) -> bool {
    matches!(letter, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Folds the text and reduces each run of spaces and decoration to one space or line break. No
/// control character stays.
pub fn normalize(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut gap: Option<char> = None;
    let mut word_length = 0;
    for letter in fold(text).chars() {
        if letter == '\n' {
            gap = Some('\n');
        } else if letter.is_whitespace() || letter.is_control() || "*|<>`\"".contains(letter) {
            gap = gap.or(Some(' '));
        } else {
            if gap.is_some() || word_length == MAX_WORD {
                plain.push(gap.take().unwrap_or(' '));
                word_length = 0;
            }
            word_length += 1;
            plain.push(match letter {
                '’' => '\'',
                '\u{2010}'..='\u{2013}' => '-',
                // Only the shape of a number matters, so any digit can stand for those of other
                // scripts.
                _ if letter.is_numeric() && !letter.is_ascii() => '7',
                _ => letter,
            });
        }
    }
    plain
}
