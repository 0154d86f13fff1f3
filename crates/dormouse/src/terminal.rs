//! Controls the user's terminal, and reads stdin without blocking the async threads.

use std::io::{self, BufRead, IsTerminal, Read};

use dormouse_api::process::{Pty, Size};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::sync::mpsc;

use crate::output::notice;

const DEFAULT_SIZE: Size = Size { cols: 80, rows: 24 };
const CHUNK_BYTES: usize = 256 * 1024;

/// Puts the terminal's modes back as they were when this guard is dropped.
pub struct ModeGuard {
    original: Termios,
}

impl Drop for ModeGuard {
    fn drop(&mut self) {
        // The terminal may have gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
    }
}

/// Changes the terminal's modes. Returns `None` if stdin is not a terminal.
fn change_modes(change: impl FnOnce(&mut Termios)) -> Option<ModeGuard> {
    let original = termios::tcgetattr(io::stdin()).ok()?;
    let mut changed = original.clone();
    change(&mut changed);
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &changed).ok()?;
    Some(ModeGuard { original })
}

/// Passes every key through as it is pressed, Ctrl-C included.
pub fn raw() -> Option<ModeGuard> {
    change_modes(Termios::make_raw)
}

/// Hides what is typed, except for the Enter that ends it.
pub fn without_echo() -> Option<ModeGuard> {
    change_modes(|modes| {
        modes.local_modes.remove(LocalModes::ECHO);
        modes.local_modes.insert(LocalModes::ECHONL);
    })
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
}

/// Whether stdin is `/dev/null`, as it often is in scripts.
pub fn is_input_null() -> bool {
    let Ok(input) = rustix::fs::fstat(io::stdin()) else {
        return false;
    };
    let Ok(null) = rustix::fs::stat("/dev/null") else {
        return false;
    };
    input.st_dev == null.st_dev && input.st_ino == null.st_ino
}

/// The size of the terminal, or 80 by 24 if there is none.
pub fn size() -> Pty {
    let size = match termios::tcgetwinsize(io::stdin()) {
        Ok(window) if window.ws_col > 0 => Size {
            cols: window.ws_col,
            rows: window.ws_row,
        },
        _ => DEFAULT_SIZE,
    };
    Pty { size }
}

/// Reads stdin on a thread of its own, a few chunks ahead of the receiver.
pub fn chunks() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
    });
    receiver
}

/// Reads the lines of stdin on a thread of its own.
pub fn lines() -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        for line in io::stdin().lock().split(b'\n').map_while(Result::ok) {
            if sender.blocking_send(decode_line(&line)).is_err() {
                break;
            }
        }
    });
    receiver
}

/// Decodes one line. A line that is not text is kept as far as it can be read, so that one stray
/// byte does not end a conversation.
fn decode_line(bytes: &[u8]) -> String {
    let text = match dormouse_base::text::decode(bytes) {
        Ok(decoded) => {
            if let Some(encoding) = decoded.guessed_encoding() {
                notice(format_args!(
                    "a line is not UTF-8, and is read as {encoding}"
                ));
            }
            decoded.text
        }
        Err(_) => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_matches(['\r', '\n', '\u{FEFF}']).to_owned()
}
