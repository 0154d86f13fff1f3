//! Turns keys and text into what an X server's American keyboard can press. It does no I/O.

use std::mem;

/// The key codes that X's standard layout leaves without a meaning.
const SPARE_KEY_CODES: [u8; 18] = [
    93, 97, 103, 120, 132, 149, 154, 168, 178, 183, 184, 197, 202, 217, 219, 222, 230, 248,
];
/// A key has one letter of its own, and another under Shift.
const LETTERS_PER_KEY: usize = 2;
const MAX_RARE_LETTERS: usize = SPARE_KEY_CODES.len() * LETTERS_PER_KEY;

/// A part of a text whose rare letters, which are those that have no key, all fit on spare keys.
///
/// xdotool would lend each rare letter a key for the moment of the press, and a busy program would
/// look its meaning up too late and drop it. So they are given keys beforehand, which they keep.
pub struct Segment<'a> {
    pub text: &'a str,
    rare_letters: Vec<char>,
}

impl Segment<'_> {
    /// The expressions for xmodmap that put the rare letters on spare keys.
    pub fn bindings(&self) -> Vec<String> {
        let pairs = self.rare_letters.chunks(LETTERS_PER_KEY);
        let mut bindings = Vec::new();
        for (code, letters) in SPARE_KEY_CODES.iter().zip(pairs) {
            let plain = unicode_key_name(letters[0]);
            let shifted = unicode_key_name(letters[letters.len() - 1]);
            bindings.push(format!("keycode {code} = {plain} {shifted}"));
        }
        bindings
    }
}

/// Cuts a text wherever the spare keys run out. There is always at least one segment.
pub fn segments(text: &str) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    let mut rare_letters = Vec::new();
    let mut start = 0;
    for (position, letter) in text.char_indices() {
        let is_rare = !letter.is_ascii() && !letter.is_control();
        if !is_rare || rare_letters.contains(&letter) {
            continue;
        }
        if rare_letters.len() == MAX_RARE_LETTERS {
            segments.push(Segment {
                text: &text[start..position],
                rare_letters: mem::take(&mut rare_letters),
            });
            start = position;
        }
        rare_letters.push(letter);
    }
    segments.push(Segment {
        text: &text[start..],
        rare_letters,
    });
    segments
}

#[derive(Debug, thiserror::Error)]
#[error("write one key, such as Enter, ctrl+c or ctrl+plus")]
pub struct InvalidKey;

/// Translates a key or a combination, such as `Control + C`, into xdotool's names.
pub fn parse_combination(combination: &str) -> Result<String, InvalidKey> {
    let has_modifiers = combination.contains('+');
    let mut names = Vec::new();
    for key in combination.split('+') {
        let mut name = key_name(key.trim());
        // A capital letter would add Shift to the modifiers.
        if has_modifiers && name.len() == 1 {
            name.make_ascii_lowercase();
        }

        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if name.is_empty() || !name.bytes().all(is_allowed) {
            return Err(InvalidKey);
        }
        names.push(name);
    }
    Ok(names.join("+"))
}

/// X's name for one key. A name that is not known here is left for xdotool to judge.
fn key_name(key: &str) -> String {
    let letters: Vec<char> = key.chars().collect();
    match letters[..] {
        [letter] if !letter.is_ascii_alphanumeric() => unicode_key_name(letter),
        ['f', '1'..='9', ..] => key.to_uppercase(),
        _ => special_key_name(key).unwrap_or(key).to_owned(),
    }
}

/// X's name for a special key, from any of the ways in which people write it.
fn special_key_name(key: &str) -> Option<&'static str> {
    let plain = key.to_lowercase().replace(['_', '-'], "");
    let name = match plain.as_str() {
        "enter" | "return" => "Return",
        "esc" | "escape" => "Escape",
        "backspace" => "BackSpace",
        "delete" | "del" => "Delete",
        "tab" => "Tab",
        "space" => "space",
        "home" => "Home",
        "end" => "End",
        "insert" => "Insert",
        "pageup" => "Prior",
        "pagedown" => "Next",
        "up" | "arrowup" => "Up",
        "down" | "arrowdown" => "Down",
        "left" | "arrowleft" => "Left",
        "right" | "arrowright" => "Right",
        "control" => "ctrl",
        "cmd" | "win" => "super",
        _ => return None,
    };
    Some(name)
}

/// The name by which X knows any letter, whether or not it has a key.
fn unicode_key_name(letter: char) -> String {
    format!("U{:04X}", u32::from(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_as_people_write_them() {
        for (given, meant) in [
            ("Enter", "Return"),
            ("Control + C", "ctrl+c"),
            ("page_down", "Next"),
            ("alt+f4", "alt+F4"),
            ("/", "U002F"),
        ] {
            assert_eq!(parse_combination(given).unwrap(), meant);
        }
    }

    #[test]
    fn what_is_not_a_key_is_refused() {
        for wrong in ["", "ctrl+", "a exec reboot", "--help"] {
            assert!(parse_combination(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_text_is_cut_where_the_spare_keys_run_out() {
        let rare: String = ('一'..).take(40).collect();
        let text = format!("é, é {rare}.");
        let parts = segments(&text);

        let joined: String = parts.iter().map(|part| part.text).collect();
        assert_eq!(joined, text);
        let counts: Vec<usize> = parts.iter().map(|part| part.rare_letters.len()).collect();
        assert_eq!(counts, [36, 5]);
    }

    #[test]
    fn rare_letters_share_keys_in_pairs() {
        assert_eq!(
            segments("é😀ü")[0].bindings(),
            ["keycode 93 = U00E9 U1F600", "keycode 97 = U00FC U00FC"]
        );
    }

    #[test]
    fn plain_text_needs_no_bindings() {
        assert!(segments("plain\n")[0].bindings().is_empty());
    }
}
