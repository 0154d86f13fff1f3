//! Keys by the names that Playwright gives them, as in `Enter` or `Control+Shift+K`, on a US keyboard.

use std::str::FromStr;

use serde_json::{Value, json};

use super::Tab;
use crate::{Error, Result, clip};

const ALT: u8 = 1;
const CONTROL: u8 = 2;
const META: u8 = 4;
const SHIFT: u8 = 8;
const MODIFIERS: [(&str, u8); 7] = [
    ("alt", ALT),
    ("control", CONTROL),
    ("ctrl", CONTROL),
    ("controlormeta", CONTROL),
    ("meta", META),
    ("cmd", META),
    ("shift", SHIFT),
];
/// With Windows' numbers for them, which pages read as `keyCode`.
const NAMED: [(&str, u32); 13] = [
    ("Backspace", 8),
    ("Tab", 9),
    ("Enter", 13),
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

#[derive(Debug, Default, PartialEq)]
pub struct Key {
    name: String,
    code: String,
    number: u32,
    text: String,
    modifiers: u8,
}

impl Key {
    pub fn of(letter: char) -> Self {
        let big = letter.to_ascii_uppercase();
        let (code, number) = match big {
            '\n' | '\r' => return Self::named("Enter", 13),
            'A'..='Z' => (format!("Key{big}"), big.into()),
            '0'..='9' => (format!("Digit{big}"), big.into()),
            ' ' => ("Space".into(), 32),
            _ => (String::new(), 0),
        };
        Self {
            name: letter.into(),
            code,
            number,
            text: letter.into(),
            modifiers: 0,
        }
    }

    fn named(name: &str, number: u32) -> Self {
        Self {
            name: name.into(),
            code: name.into(),
            number,
            text: if number == 13 { "\r" } else { "" }.into(),
            modifiers: 0,
        }
    }

    /// Whether it leaves a field's text as it is.
    pub fn only_leaves(&self) -> bool {
        ["Enter", "Tab", "Escape"].contains(&&*self.name)
    }

    pub fn uses_clipboard(&self) -> bool {
        (self.modifiers & (CONTROL | META) != 0 && ["KeyC", "KeyX", "KeyV"].contains(&&*self.code))
            || (self.modifiers & SHIFT != 0 && self.name == "Delete")
    }

    pub fn events(&self) -> [Value; 2] {
        let text = if self.modifiers & !SHIFT == 0 {
            &*self.text
        } else {
            ""
        };
        [(if text.is_empty() { "rawKeyDown" } else { "keyDown" }, text), ("keyUp", "")].map(|(kind, text)| {
            json!({"type": kind, "key": self.name, "code": self.code, "windowsVirtualKeyCode": self.number, "text": text, "modifiers": self.modifiers})
        })
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut rest, mut modifiers) = (text, 0);
        while let Some((first, after)) = rest.split_once('+')
            && let Some((_, bit)) = MODIFIERS
                .iter()
                .find(|(name, _)| first.eq_ignore_ascii_case(name))
        {
            (rest, modifiers) = (after, modifiers | bit);
        }
        let is_named = |name: &str| {
            [name, name.trim_start_matches("Arrow")]
                .iter()
                .any(|name| rest.eq_ignore_ascii_case(name))
        };
        let function = rest
            .strip_prefix('F')
            .and_then(|number| number.parse::<u32>().ok())
            .filter(|number| (1..=12).contains(number));
        let key = match (
            rest.parse::<char>(),
            NAMED.iter().find(|(name, _)| is_named(name)),
            function,
        ) {
            (Ok(letter), ..) => Self::of(if modifiers == SHIFT {
                letter.to_ascii_uppercase()
            } else {
                letter
            }),
            (_, Some(&(name, number)), _) => Self::named(name, number),
            (.., Some(number)) => Self::named(rest, 111 + number),
            _ if is_named("Space") => Self::of(' '),
            _ => {
                let names = NAMED.map(|(name, _)| name).join(", ");
                return Err(Error::Invalid(format!(
                    "{:?} is no key; give one letter, Space, F1 to F12 or one of {names}, after any of Control+, Shift+, Alt+ and Meta+",
                    clip(text, 40)
                )));
            }
        };
        Ok(Self { modifiers, ..key })
    }
}

impl Tab {
    pub async fn press(&self, key: &Key) -> Result<()> {
        for event in key.events() {
            self.call("Input.dispatchKeyEvent", event).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_in_any_case_and_the_clipboards_are_known() {
        let key = |text: &str| text.parse::<Key>().unwrap();
        assert_eq!(
            key("ctrl+SHIFT+down"),
            Key {
                modifiers: CONTROL | SHIFT,
                ..key("ArrowDown")
            }
        );
        assert_eq!(
            [
                &key("Shift+a").events()[0]["text"],
                &key("Control++").events()[0]["key"]
            ],
            ["A", "+"]
        );
        assert!(
            ["Control+C", "Meta+v", "Shift+Delete"]
                .iter()
                .all(|text| key(text).uses_clipboard())
        );
        assert!(
            !key("Control+a").uses_clipboard()
                && ["", "Hyper+a", "F13", "Insert"]
                    .iter()
                    .all(|text| text.parse::<Key>().is_err())
        );
    }
}
