//! What is printed: results on stdout, and everything else on stderr.

use std::fmt::Display;
use std::io::Write;

use serde::Serialize;

use crate::arguments::Format;

/// What a shell reports for a program that wrote to a closed pipe.
pub const BROKEN_PIPE: i32 = 141;

pub fn raw(bytes: &[u8]) {
    let mut stdout = std::io::stdout();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(BROKEN_PIPE),
        Err(error) => {
            note(format_args!("error: cannot write to stdout: {error}"));
            std::process::exit(1);
        }
    }
}

pub fn line(text: impl Display) {
    raw(format!("{text}\n").as_bytes());
}

pub fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", plain(&text.to_string())); // There is nowhere else to say so.
}

/// Text that may come from a guest, with nothing left in it that would command a terminal.
pub fn plain(text: &str) -> String {
    text.replace("\r\n", "\n").replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "\u{FFFD}")
}

pub fn json(value: &impl Serialize) {
    line(format_args!("{:#}", serde_json::json!(value)));
}

/// Prints `items` as JSON, or as a table of the cells that `row` gives.
pub fn list<T: Serialize, const N: usize>(
    format: Format,
    items: &[T],
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) {
    if format.json {
        return json(&items);
    }
    let cell = |text: String| if text.is_empty() { "-".into() } else { plain(&text).replace(['\n', '\t'], " ") };
    let rows: Vec<_> =
        std::iter::once(headings.map(str::to_owned)).chain(items.iter().map(|item| row(item).map(cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        line(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end());
    }
}

pub fn came_up(millis: u64, restored: bool) -> String {
    let how = if restored { "woke" } else { "booted" };
    format!("{how} in {:.2} s", std::time::Duration::from_millis(millis).as_secs_f64())
}
