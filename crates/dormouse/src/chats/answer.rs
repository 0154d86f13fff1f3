//! Prints an agent's answer on stdout.
//!
//! A model's text may be discarded after it has been streamed. A pipe cannot take text back, so
//! pieces are held here until the conversation knows that they are final.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::ops::RangeInclusive;

use crate::output::{self, note, notice};

#[derive(Default)]
pub struct AnswerPrinter {
    held: Vec<Piece>,
    /// The number of the last event whose text has been printed, or 0.
    last_printed: i64,
    /// Whether the text that has been printed stops short of a line's end.
    is_mid_line: bool,
}

struct Piece {
    /// The number of the event that brought the text.
    seq: i64,
    text: String,
}

impl AnswerPrinter {
    pub fn hold(&mut self, seq: i64, text: String) {
        self.held.push(Piece { seq, text });
    }

    /// Prints all the text that is held.
    pub fn flush(&mut self) {
        for piece in std::mem::take(&mut self.held) {
            output::guest_text(&piece.text);
            self.is_mid_line = !piece.text.ends_with('\n');
            self.last_printed = piece.seq;
        }
    }

    /// Drops the text of these events. If some of it has been printed already, the user is told.
    pub fn discard(&mut self, events: RangeInclusive<i64>) {
        self.held.retain(|piece| !events.contains(&piece.seq));
        if self.last_printed >= *events.start() {
            self.last_printed = 0;
            self.end_line();
            notice("the answer above broke off, and starts again below");
        }
    }

    /// Writes a line to stderr. On a terminal, it does not run on from the answer's last line.
    pub fn aside(&mut self, text: impl Display) {
        if io::stdout().is_terminal() {
            self.end_line();
        }
        note(text);
    }

    pub fn end_line(&mut self) {
        if self.is_mid_line {
            self.is_mid_line = false;
            output::raw(b"\n");
        }
    }
}
