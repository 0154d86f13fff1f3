//! What a build has said so far.

use std::sync::{Mutex, MutexGuard, PoisonError};

use dormouse_api::template::LogEntry;
use dormouse_api::units::timestamp;

/// Past this, what steps print is left out.
const MAX_BYTES: usize = 2 << 20;
const MAX_LINE: usize = 2000;

#[derive(Default)]
pub struct Log(Mutex<(Vec<LogEntry>, usize)>);

/// It goes to a terminal, so colours and whatever else would steer one are dropped.
pub fn plain(text: &str) -> String {
    let mut parts = text.split("\x1B[");
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| {
        part.split_once(|letter: char| letter.is_ascii_alphabetic())
            .map_or("", |(_, rest)| rest)
    });
    let letters = std::iter::once(first).chain(rest).flat_map(str::chars);
    letters
        .filter(|letter| !letter.is_control() || ['\t', '\n'].contains(letter))
        .take(MAX_LINE)
        .collect()
}

impl Log {
    fn lock(&self) -> MutexGuard<'_, (Vec<LogEntry>, usize)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, level: &str, text: &str) {
        let entry = LogEntry {
            timestamp: timestamp(dormouse_base::now()),
            level: level.into(),
            message: plain(text),
        };
        let (entries, bytes) = &mut *self.lock();
        *bytes += 64 + entry.message.len();
        entries.push(entry);
    }

    pub fn say(&self, text: impl AsRef<str>) {
        self.add("info", text.as_ref());
    }

    pub fn warn(&self, text: impl AsRef<str>) {
        self.add("warn", text.as_ref());
    }

    pub fn printed(&self, line: &str) {
        let is_full = || self.lock().1 >= MAX_BYTES;
        if !is_full() {
            self.say(format!("  {line}"));
            if is_full() {
                self.warn(format!(
                    "the log is past {} MiB, so what steps print is left out from here",
                    MAX_BYTES >> 20
                ));
            }
        }
    }

    pub fn page(&self, offset: usize, limit: usize) -> Vec<LogEntry> {
        self.lock()
            .0
            .iter()
            .skip(offset)
            .take(limit)
            .cloned()
            .collect()
    }
}
