//! The log that a user sees of their build.

use dormouse_api::template::{LogEntry, LogLevel};
use dormouse_api::units::timestamp;
use dormouse_base::now;
use parking_lot::Mutex;

/// Once a log is this large, what steps print is left out of it.
const MAX_BYTES: usize = 2 << 20;
/// What an entry is counted as, beyond its message.
const ENTRY_OVERHEAD_BYTES: usize = 64;
const MAX_LINE_CHARS: usize = 2000;

#[derive(Default)]
pub struct Log(Mutex<Content>);

#[derive(Default)]
struct Content {
    entries: Vec<LogEntry>,
    bytes: usize,
}

impl Log {
    /// Adds a line of the build's own.
    pub fn info(&self, text: impl AsRef<str>) {
        self.add(LogLevel::Info, text.as_ref());
    }

    pub fn warn(&self, text: impl AsRef<str>) {
        self.add(LogLevel::Warn, text.as_ref());
    }

    /// Adds a line that a step has printed, unless the log is full.
    pub fn step_output(&self, line: &str) {
        if self.is_full() {
            return;
        }
        self.info(format!("  {line}"));
        if self.is_full() {
            self.warn(format!(
                "the log is past {} MiB, so what steps print is left out from here",
                MAX_BYTES >> 20
            ));
        }
    }

    pub fn page(&self, offset: usize, limit: usize) -> Vec<LogEntry> {
        let content = self.0.lock();
        content
            .entries
            .iter()
            .skip(offset)
            .take(limit)
            .cloned()
            .collect()
    }

    fn is_full(&self) -> bool {
        self.0.lock().bytes >= MAX_BYTES
    }

    fn add(&self, level: LogLevel, text: &str) {
        let entry = LogEntry {
            timestamp: timestamp(now()),
            level,
            message: sanitize(text),
        };
        let mut content = self.0.lock();
        content.bytes += ENTRY_OVERHEAD_BYTES + entry.message.len();
        content.entries.push(entry);
    }
}

/// Makes a text fit for a terminal: shortens it, and drops colours and other control codes.
pub fn sanitize(text: &str) -> String {
    let mut pieces = text.split("\x1B[");
    let before_first_escape = pieces.next().unwrap_or_default();
    std::iter::once(before_first_escape)
        .chain(pieces.map(after_escape_sequence))
        .flat_map(str::chars)
        .filter(|&letter| !letter.is_control() || matches!(letter, '\t' | '\n'))
        .take(MAX_LINE_CHARS)
        .collect()
}

/// Drops the rest of an escape sequence, which ends with its first letter.
fn after_escape_sequence(piece: &str) -> &str {
    match piece.split_once(|letter: char| letter.is_ascii_alphabetic()) {
        Some((_, rest)) => rest,
        None => "",
    }
}
