//! Prints results on stdout, and everything else on stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use crate::exit;

// The `--json` option of the commands that list or show something.
#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON.
    #[arg(long)]
    pub json: bool,
}

/// Writes bytes to stdout at once. If that fails, the program exits.
pub fn raw(bytes: &[u8]) {
    let Err(error) = write_stdout(bytes) else {
        return;
    };
    if error.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(exit::BROKEN_PIPE);
    }
    note(format_args!("error: cannot write to stdout: {error}"));
    std::process::exit(exit::FAILURE);
}

fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(bytes)?;
    stdout.flush()
}

/// Writes a line to stdout.
pub fn line(text: impl Display) {
    raw(format!("{text}\n").as_bytes());
}

/// Writes a value to stdout as indented JSON.
pub fn json(value: &impl Serialize) {
    line(format_args!("{:#}", serde_json::json!(value)));
}

/// Writes a guest's text to stdout: sanitized for a terminal, and unchanged for a pipe or a file.
pub fn guest_text(text: &str) {
    if io::stdout().is_terminal() {
        raw(sanitize(text).as_bytes());
    } else {
        raw(text.as_bytes());
    }
}

/// Writes a sanitized line to stderr.
pub fn note(text: impl Display) {
    // If stderr cannot be written, there is nowhere else to say so.
    let _ = writeln!(io::stderr(), "{}", sanitize(&text.to_string()));
}

/// Writes a line that starts with `note:` to stderr.
pub fn notice(text: impl Display) {
    note(format_args!("note: {text}"));
}

/// Writes an error and its causes to stderr.
pub fn error(error: &anyhow::Error) {
    note(format_args!("error: {error:#}"));
}

/// Replaces the control characters with which a guest's text could command a terminal.
pub fn sanitize(text: &str) -> String {
    text.replace("\r\n", "\n").replace(is_unsafe, "\u{FFFD}")
}

/// Sanitizes text, and puts it all on one line.
pub fn sanitize_line(text: &str) -> String {
    sanitize(text).replace(['\n', '\t'], " ")
}

/// Whether a terminal might act on this character rather than show it.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() && !matches!(character, '\n' | '\t')
}

/// The first `count` characters of a text, for a table's cell.
pub fn first_chars(text: &str, count: usize) -> String {
    text.chars().take(count).collect()
}

/// Puts text in single quotes, so that a shell reads it as one word.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Says how long a sandbox took to wake from saved RAM, or else to boot.
pub fn describe_start(millis: u64, was_restored: bool) -> String {
    let verb = if was_restored { "woke" } else { "booted" };
    let seconds = Duration::from_millis(millis).as_secs_f64();
    format!("{verb} in {seconds:.2} s")
}

/// Prints `items` as JSON, or as a table with one row of `cells` for each.
pub fn list<T: Serialize, const N: usize>(
    format: Format,
    items: &[T],
    headings: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) {
    list_with_end_users(format, items, headings, cells, |_| None);
}

/// Prints `items` as [`list`] does. If any item belongs to an end user, the table gets a second
/// column that names the end user of each.
pub fn list_with_end_users<T: Serialize, const N: usize>(
    format: Format,
    items: &[T],
    headings: [&str; N],
    cells: impl Fn(&T) -> [String; N],
    end_user: impl Fn(&T) -> Option<String>,
) {
    if format.json {
        json(&items);
        return;
    }
    let shows_end_users = items.iter().any(|item| end_user(item).is_some());

    let mut header = Vec::from(headings.map(str::to_owned));
    if shows_end_users {
        header.insert(1, "END USER".into());
    }
    let mut rows = vec![header];
    for item in items {
        let mut row = Vec::from(cells(item));
        if shows_end_users {
            row.insert(1, end_user(item).unwrap_or_default());
        }
        rows.push(row.iter().map(|text| table_cell(text)).collect());
    }
    print_aligned(&rows);
}

fn table_cell(text: &str) -> String {
    if text.is_empty() {
        return "-".into();
    }
    sanitize_line(text)
}

/// Prints rows that all have as many cells as the first, with each column padded to one width.
fn print_aligned(rows: &[Vec<String>]) {
    let mut widths = vec![0; rows[0].len()];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    for row in rows {
        let mut padded = String::new();
        for (cell, &width) in row.iter().zip(&widths) {
            padded += &format!("{cell:width$}  ");
        }
        line(padded.trim_end());
    }
}
