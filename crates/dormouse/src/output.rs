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
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
            std::process::exit(BROKEN_PIPE)
        }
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
    text.replace("\r\n", "\n").replace(
        |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'),
        "\u{FFFD}",
    )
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
    list_with_end_users(format, items, headings, row, |_| None);
}

/// The same as [`list`]. If any item is an end user's, the table has a second column that says whose each is.
pub fn list_with_end_users<T: Serialize, const N: usize>(
    format: Format,
    items: &[T],
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
    end_user: impl Fn(&T) -> Option<String>,
) {
    if format.json {
        return json(&items);
    }
    let cell = |text: String| {
        if text.is_empty() {
            "-".into()
        } else {
            plain(&text).replace(['\n', '\t'], " ")
        }
    };
    let mut rows = vec![Vec::from(headings.map(str::to_owned))];
    rows.extend(items.iter().map(|item| Vec::from(row(item).map(cell))));
    if items.iter().any(|item| end_user(item).is_some()) {
        rows[0].insert(1, "END USER".into());
        for (cells, item) in rows[1..].iter_mut().zip(items) {
            cells.insert(1, cell(end_user(item).unwrap_or_default()));
        }
    }
    let width_of = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows[0].len()).map(width_of).collect();
    for row in &rows {
        let padded: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "))
            .collect();
        line(padded.trim_end());
    }
}

pub fn came_up(millis: u64, restored: bool) -> String {
    let how = if restored { "woke" } else { "booted" };
    format!(
        "{how} in {:.2} s",
        std::time::Duration::from_millis(millis).as_secs_f64()
    )
}
