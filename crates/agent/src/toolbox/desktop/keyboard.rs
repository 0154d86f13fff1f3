//! Turns keys and text into what an X server's American keyboard can press.

/// As people write them, and as X does.
const KEYS: &str = "enter=Return return=Return esc=Escape escape=Escape backspace=BackSpace delete=Delete del=Delete \
    tab=Tab space=space home=Home end=End insert=Insert pageup=Prior pagedown=Next up=Up down=Down left=Left right=Right \
    arrowup=Up arrowdown=Down arrowleft=Left arrowright=Right control=ctrl cmd=super win=super";
/// Codes that X's standard layout leaves without a meaning.
const SPARE: [u8; 18] = [
    93, 97, 103, 120, 132, 149, 154, 168, 178, 183, 184, 197, 202, 217, 219, 222, 230, 248,
];

/// A part of a text, and its letters that have no key.
///
/// xdotool would lend each of those a key for the moment of the press, and a busy program would look its meaning up too
/// late and drop it. So they are given keys beforehand, which they keep.
pub struct Stretch<'a> {
    pub text: &'a str,
    rare: Vec<char>,
}

impl Stretch<'_> {
    /// For xmodmap. A key has a second letter under Shift.
    pub fn bindings(&self) -> Vec<String> {
        let bind = |(code, letters): (&u8, &[char])| {
            let [plain, shifted] = [0, letters.len() - 1].map(|level| u32::from(letters[level]));
            format!("keycode {code} = U{plain:04X} U{shifted:04X}")
        };
        SPARE.iter().zip(self.rare.chunks(2)).map(bind).collect()
    }
}

pub fn stretches(text: &str) -> Vec<Stretch<'_>> {
    let (mut all, mut rare, mut start) = (Vec::new(), Vec::new(), 0);
    for (at, letter) in text
        .char_indices()
        .filter(|(_, letter)| !letter.is_ascii() && !letter.is_control())
    {
        if !rare.contains(&letter) {
            if rare.len() == 2 * SPARE.len() {
                all.push(Stretch {
                    text: &text[start..at],
                    rare: std::mem::take(&mut rare),
                });
                start = at;
            }
            rare.push(letter);
        }
    }
    all.push(Stretch {
        text: &text[start..],
        rare,
    });
    all
}

/// As xdotool names them.
pub fn keys(given: &str) -> Result<String, String> {
    let one = |key: &str| {
        let plain = key.to_lowercase().replace(['_', '-'], "");
        let known = KEYS
            .split_whitespace()
            .find_map(|pair| pair.strip_prefix(&plain)?.strip_prefix('='));
        match key.chars().collect::<Vec<_>>()[..] {
            [letter] if !letter.is_ascii_alphanumeric() => {
                Some(format!("U{:04X}", u32::from(letter)))
            }
            [letter] if given.contains('+') => Some(letter.to_ascii_lowercase().into()),
            ['f', '1'..='9', ..] => Some(key.to_uppercase()),
            _ => Some(known.unwrap_or(key).to_owned()),
        }
        .filter(|name: &String| {
            !name.is_empty()
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        })
    };
    let all: Option<Vec<_>> = given.split('+').map(str::trim).map(one).collect();
    all.map(|all| all.join("+"))
        .ok_or_else(|| "write one key, such as Enter, ctrl+c or ctrl+plus".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_are_read_as_people_write_them() {
        for (given, meant) in [
            ("Enter", "Return"),
            ("Control + C", "ctrl+c"),
            ("page_down", "Next"),
            ("alt+f4", "alt+F4"),
            ("/", "U002F"),
        ] {
            assert_eq!(super::keys(given).as_deref(), Ok(meant));
        }
        for wrong in ["", "ctrl+", "a exec reboot", "--help"] {
            assert!(super::keys(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_text_is_cut_where_the_spare_keys_run_out() {
        let rare: String = ('一'..).take(40).collect();
        let text = format!("é, é {rare}.");
        let stretches = super::stretches(&text);
        assert_eq!(
            stretches
                .iter()
                .map(|stretch| stretch.text)
                .collect::<String>(),
            text
        );
        assert_eq!(
            stretches
                .iter()
                .map(|stretch| stretch.rare.len())
                .collect::<Vec<_>>(),
            [36, 5]
        );
        assert_eq!(
            super::stretches("é😀ü")[0].bindings(),
            ["keycode 93 = U00E9 U1F600", "keycode 97 = U00FC U00FC"]
        );
        assert!(super::stretches("plain\n")[0].bindings().is_empty());
    }
}
