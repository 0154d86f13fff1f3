//! Keys of a US keyboard, by the names that Playwright gives them: `Enter`, `Control+Shift+K`.

use std::str::FromStr;

use dormouse_base::clip;
use serde_json::{Value, json};

use super::Tab;
use crate::{Error, Result};

const ALT: u8 = 1;
const CONTROL: u8 = 2;
const META: u8 = 4;
const SHIFT: u8 = 8;

const ENTER_CODE: u32 = 13;
const SPACE_CODE: u32 = 32;
const F1_CODE: u32 = 112;
/// The keys that have names, each with its Windows key code.
const NAMED_KEYS: [(&str, u32); 13] = [
    ("Backspace", 8),
    ("Tab", 9),
    ("Enter", ENTER_CODE),
    ("Escape", 27),
    ("PageUp", 33),
    ("PageDown", 34),
    ("End", 35),
    ("Home", 36),
    ("ArrowLeft", 37),
    ("ArrowUp", 38),
    ("ArrowRight", 39),
    ("ArrowDown", 40),
    ("Delete", 46),
];

/// A key, with the modifiers that are held while it is pressed.
#[derive(Debug, PartialEq)]
pub struct Key {
    /// What pages read as `key`.
    name: String,
    /// What pages read as `code`: the physical key.
    code: String,
    /// What pages read as `keyCode`: Windows' number for the key.
    key_code: u32,
    /// The text that the key types.
    text: String,
    modifiers: u8,
}

impl Key {
    pub fn enter() -> Self {
        Self::named("Enter", ENTER_CODE)
    }

    /// The key that types this letter.
    pub fn from_char(letter: char) -> Self {
        let upper = letter.to_ascii_uppercase();
        let (code, key_code) = match upper {
            '\n' | '\r' => return Self::enter(),
            'A'..='Z' => (format!("Key{upper}"), u32::from(upper)),
            '0'..='9' => (format!("Digit{upper}"), u32::from(upper)),
            ' ' => ("Space".into(), SPACE_CODE),
            _ => (String::new(), 0),
        };
        Self {
            name: letter.into(),
            code,
            key_code,
            text: letter.into(),
            modifiers: 0,
        }
    }

    fn named(name: &str, key_code: u32) -> Self {
        let text = if key_code == ENTER_CODE { "\r" } else { "" };
        Self {
            name: name.into(),
            code: name.into(),
            key_code,
            text: text.into(),
            modifiers: 0,
        }
    }

    /// Finds a key by its letter or its name. `Down` will do for `ArrowDown`.
    fn find(name: &str, modifiers: u8) -> Option<Self> {
        if let Ok(mut letter) = name.parse::<char>() {
            if modifiers == SHIFT {
                letter.make_ascii_uppercase();
            }
            return Some(Self::from_char(letter));
        }
        for (known, key_code) in NAMED_KEYS {
            let short = known.trim_start_matches("Arrow");
            if name.eq_ignore_ascii_case(known) || name.eq_ignore_ascii_case(short) {
                return Some(Self::named(known, key_code));
            }
        }
        if name.eq_ignore_ascii_case("Space") {
            return Some(Self::from_char(' '));
        }
        match name.strip_prefix('F')?.parse::<u32>() {
            Ok(number @ 1..=12) => Some(Self::named(name, F1_CODE + number - 1)),
            _ => None,
        }
    }

    /// Whether the key only leaves or submits a field, and cannot change or select its text.
    pub fn leaves_text_alone(&self) -> bool {
        matches!(self.name.as_str(), "Enter" | "Tab" | "Escape")
    }

    pub fn uses_clipboard(&self) -> bool {
        let is_shortcut = self.modifiers & (CONTROL | META) != 0
            && matches!(self.code.as_str(), "KeyC" | "KeyX" | "KeyV");
        let is_shift_delete = self.modifiers & SHIFT != 0 && self.name == "Delete";
        is_shortcut || is_shift_delete
    }

    /// The DevTools events that press the key and release it.
    pub fn events(&self) -> [Value; 2] {
        let types_text = self.modifiers & !SHIFT == 0 && !self.text.is_empty();
        let press = if types_text {
            self.event("keyDown", &self.text)
        } else {
            self.event("rawKeyDown", "")
        };
        [press, self.event("keyUp", "")]
    }

    fn event(&self, kind: &str, text: &str) -> Value {
        json!({
            "type": kind,
            "key": self.name,
            "code": self.code,
            "windowsVirtualKeyCode": self.key_code,
            "text": text,
            "modifiers": self.modifiers,
        })
    }
}

fn modifier_bit(name: &str) -> Option<u8> {
    match name.to_ascii_lowercase().as_str() {
        "alt" => Some(ALT),
        "control" | "ctrl" | "controlormeta" => Some(CONTROL),
        "meta" | "cmd" => Some(META),
        "shift" => Some(SHIFT),
        _ => None,
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut name = text;
        let mut modifiers = 0;
        while let Some((first, rest)) = name.split_once('+')
            && let Some(bit) = modifier_bit(first)
        {
            modifiers |= bit;
            name = rest;
        }

        let Some(key) = Self::find(name, modifiers) else {
            let names = NAMED_KEYS.map(|(name, _)| name).join(", ");
            return Err(Error::Invalid(format!(
                "{:?} is no key; give one letter, Space, F1 to F12 or one of {names}, after any \
                 of Control+, Shift+, Alt+ and Meta+",
                clip(text, 40)
            )));
        };
        Ok(Self { modifiers, ..key })
    }
}

impl Tab {
    pub async fn press(&self, key: &Key) -> Result<()> {
        for event in key.events() {
            self.execute("Input.dispatchKeyEvent", event).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(text: &str) -> Key {
        text.parse().unwrap()
    }

    #[test]
    fn names_are_read_in_any_case() {
        let expected = Key {
            modifiers: CONTROL | SHIFT,
            ..key("ArrowDown")
        };
        assert_eq!(key("ctrl+SHIFT+down"), expected);
    }

    #[test]
    fn shift_types_a_capital() {
        assert_eq!(key("Shift+a").events()[0]["text"], "A");
    }

    #[test]
    fn the_plus_key_may_follow_a_modifier() {
        assert_eq!(key("Control++").events()[0]["key"], "+");
    }

    #[test]
    fn the_clipboards_shortcuts_are_recognized() {
        for text in ["Control+C", "Meta+v", "Shift+Delete"] {
            assert!(key(text).uses_clipboard(), "{text}");
        }
        assert!(!key("Control+a").uses_clipboard());
    }

    #[test]
    fn an_unknown_key_is_refused() {
        for text in ["", "Hyper+a", "F13", "Insert"] {
            assert!(text.parse::<Key>().is_err(), "{text}");
        }
    }
}
