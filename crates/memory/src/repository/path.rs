//! Paths inside a repository: which are allowed, and how git quotes them.

use crate::error::{Error, Result};
use crate::text;

const MAX_PATH: usize = 1024;
const MAX_NAME: usize = 255;

/// Refuses a path that no clone could check out.
pub fn check_path(path: &[u8]) -> Result<()> {
    if path.len() <= MAX_PATH && path.split(|&byte| byte == b'/').all(is_valid_name) {
        return Ok(());
    }
    let path = text::printable(path);
    Err(Error::Invalid(format!(
        "`{path}` cannot be a path in a memory"
    )))
}

fn is_valid_name(name: &[u8]) -> bool {
    if matches!(name, b"" | b"." | b"..") || name.len() > MAX_NAME || name.contains(&0) {
        return false;
    }
    // Some file systems take these spellings for `.git` too.
    let lower_case = String::from_utf8_lossy(name).to_lowercase();
    !matches!(lower_case.trim_end_matches([' ', '.']), ".git" | "git~1")
}

/// Quotes a path as C would, with every byte escaped.
pub fn quote(path: &[u8]) -> String {
    let escaped: String = path.iter().map(|byte| format!("\\{byte:03o}")).collect();
    format!("\"{escaped}\"")
}

/// Reads a path that git has printed, in C's quotes or bare.
pub fn unquote(path: &[u8]) -> Vec<u8> {
    let [b'"', quoted @ .., b'"'] = path else {
        return path.to_vec();
    };
    let mut rest = quoted;
    let mut bytes = Vec::new();
    loop {
        let (byte, length) = match *rest {
            [] => return bytes,
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                (((a & 7) << 6) | ((b & 7) << 3) | (c & 7), 4)
            }
            [b'\\', letter, ..] => (escaped_byte(letter), 2),
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

/// The byte that a backslash and `letter` stand for.
fn escaped_byte(letter: u8) -> u8 {
    match letter {
        b'a' => 0x07,
        b'b' => 0x08,
        b't' => b'\t',
        b'n' => b'\n',
        b'v' => 0x0B,
        b'f' => 0x0C,
        b'r' => b'\r',
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::repeatable_cases())]

        #[test]
        fn a_path_survives_quoting(path: Vec<u8>) {
            prop_assert_eq!(unquote(quote(&path).as_bytes()), path);
        }
    }
}
