//! The user's terminal and stdin.

use std::io::{IsTerminal, Read};

use dormouse_api::process::{Pty, Size};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::sync::mpsc;

/// Puts the terminal back as it was when it is dropped.
pub struct Changed(Termios);

impl Drop for Changed {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0); // The terminal may have gone.
    }
}

/// `None` if stdin is not a terminal.
fn change(how: impl FnOnce(&mut Termios)) -> Option<Changed> {
    let before = termios::tcgetattr(std::io::stdin()).ok()?;
    let mut after = before.clone();
    how(&mut after);
    termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &after)
        .ok()
        .map(|()| Changed(before))
}

pub fn raw() -> Option<Changed> {
    change(Termios::make_raw)
}

pub fn without_echo() -> Option<Changed> {
    change(|modes| {
        modes.local_modes = modes
            .local_modes
            .difference(LocalModes::ECHO)
            .union(LocalModes::ECHONL)
    })
}

pub fn is_interactive() -> bool {
    std::io::stdin().is_terminal()
}

/// Whether stdin is `/dev/null`, as it often is in scripts.
pub fn is_input_null() -> bool {
    let (Ok(input), Ok(null)) = (
        rustix::fs::fstat(std::io::stdin()),
        rustix::fs::stat("/dev/null"),
    ) else {
        return false;
    };
    (input.st_dev, input.st_ino) == (null.st_dev, null.st_ino)
}

pub fn size() -> Pty {
    let known = termios::tcgetwinsize(std::io::stdin())
        .ok()
        .filter(|size| size.ws_col > 0);
    Pty {
        size: known.map_or(Size { cols: 80, rows: 24 }, |size| Size {
            cols: size.ws_col,
            rows: size.ws_row,
        }),
    }
}

/// Stdin as it comes, a little ahead of whoever takes it.
pub fn chunks() -> mpsc::Receiver<Vec<u8>> {
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 * 1024];
        while let Ok(length @ 1..) = std::io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    chunks
}

pub fn lines() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        let text = std::io::BufRead::split(std::io::stdin().lock(), b'\n').map_while(Result::ok);
        text.map(|line| {
            String::from_utf8_lossy(&line)
                .trim_matches(['\r', '\u{FEFF}'])
                .to_owned()
        })
        .try_for_each(|line| sender.blocking_send(line))
    });
    lines
}
