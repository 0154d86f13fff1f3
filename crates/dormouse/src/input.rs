//! Reads the text that a user supplies in a file or on stdin.
//!
//! A file in an old code page is decoded by a guess, and the user is told. A secret is never
//! guessed at, because nobody would see that it had been stored wrongly.

use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use dormouse_base::text;

use crate::output::{note, notice};
use crate::terminal;

/// The most that is read of a secret. It is well over what the server takes, so that the refusal
/// is the server's.
const MAX_SECRET_BYTES: u64 = 128 * 1024;

/// Opens a file, or stdin if the path is `-`.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(fs_err::File::open(path)?))
}

/// Reads to the end, or until `limit` bytes have been read.
pub fn read_up_to(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Decodes the bytes of the file at `path`, however an editor has saved it.
pub fn decode_file(path: &Path, bytes: &[u8]) -> anyhow::Result<String> {
    let name = path.display();
    let decoded = text::decode(bytes).with_context(|| format!("cannot read {name}"))?;
    if let Some(encoding) = decoded.guessed_encoding() {
        notice(format_args!(
            "{name} is not UTF-8, and is read as {encoding}"
        ));
    }
    Ok(decoded.text)
}

/// Decodes a secret, and trims the white space around it. `what` names the secret in errors.
pub fn decode_secret(what: &str, bytes: &[u8]) -> anyhow::Result<String> {
    let Ok(decoded) = text::decode(bytes) else {
        bail!("{what} is not text");
    };
    if let Some(encoding) = decoded.guessed_encoding() {
        bail!(
            "{what} is not UTF-8 text; it may be {encoding}, but a wrong guess would change it, \
             so convert it to UTF-8"
        );
    }
    // This character is the mark of an earlier program that could not decode the text.
    ensure!(
        !decoded.text.contains(char::REPLACEMENT_CHARACTER),
        "{what} is not text"
    );
    Ok(decoded.text.trim().to_owned())
}

/// Reads a secret from stdin: one hidden line from a terminal, or else all of the input.
pub fn read_secret(what: &str) -> anyhow::Result<String> {
    let mut stdin = io::stdin().lock().take(MAX_SECRET_BYTES);
    let mut bytes = Vec::new();
    let read = match terminal::without_echo() {
        Some(_hidden) => {
            note(format_args!(
                "paste {what}, and press Enter (it is not shown)"
            ));
            stdin.read_until(b'\n', &mut bytes)
        }
        None => stdin.read_to_end(&mut bytes),
    };
    read.context("cannot read the value from stdin")?;

    let secret = decode_secret("the value", &bytes)?;
    ensure!(
        !secret.is_empty(),
        "stdin is empty; pipe the value in, or paste it at the prompt"
    );
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_loses_what_an_editor_has_put_around_it() {
        let saved = "\u{FEFF}pässword\r\n";
        assert_eq!(decode_secret("it", saved.as_bytes()).unwrap(), "pässword");
    }

    #[test]
    fn a_secret_keeps_a_no_break_space_inside_it() {
        let secret = "open\u{A0}sesame";
        assert_eq!(decode_secret("it", secret.as_bytes()).unwrap(), secret);
    }

    #[test]
    fn a_secret_in_a_code_page_is_refused() {
        let error = decode_secret("the password", b"p\xE4ssword\n").unwrap_err();
        let message = error.to_string();
        assert!(
            message.starts_with("the password is not UTF-8"),
            "{message}"
        );
    }

    #[test]
    fn a_script_keeps_a_no_break_space() {
        let script = "echo 'a\u{A0}b'\n";
        let decoded = decode_file(Path::new("setup.sh"), script.as_bytes());
        assert_eq!(decoded.unwrap(), script);
    }

    #[test]
    fn a_binary_file_is_refused_by_name() {
        let error = decode_file(Path::new("setup.sh"), b"\x7FELF\0\0").unwrap_err();
        assert_eq!(error.to_string(), "cannot read setup.sh");
    }
}
