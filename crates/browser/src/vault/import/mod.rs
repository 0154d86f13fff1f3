//! Reads the CSV that a password manager exports, and works out what it adds to a vault. No I/O.
//!
//! Invariant: every cell that holds data is stored, or its row or its column is named in the report. No message quotes
//! a cell's value, since any cell may be a password.

mod addresses;
mod layout;
mod login;
mod merge;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use dormouse_api::vault::UnusedColumn;

use self::layout::{Format, SAMPLE_ROWS};
use self::login::Doubts;
pub use self::merge::merge;
use self::table::Dialect;
use super::item::Item;

pub const MAX_ROWS: usize = 10_000;
/// Custom fields are named by their labels, of which a file can have any number. Further ones share one name.
const MAX_NAMED_COLUMNS: usize = 1000;
const FURTHER_COLUMNS: &str = "further custom fields";
const ABOVE_HEADER: &str = "text above the header";

/// Why no row of a file can be trusted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error(
        "it is not text in a known encoding; export or save it as CSV in UTF-8, or unpack it first if it is a ZIP archive"
    )]
    NotText,
    #[error(
        "its first row must name a URL column and a password column, as in `name,url,username,password`; export the \
         logins as CSV, not as JSON or XML"
    )]
    UnknownLayout,
    #[error("row {0} opens a quote that is never closed; close it, or export the file again")]
    UnclosedQuote(usize),
    #[error(
        "it has over {} rows, which is more than a vault holds; remove some",
        MAX_ROWS
    )]
    TooManyRows,
}

/// What a file holds. A row's number is the line on which it starts.
#[derive(Default)]
pub struct Export {
    logins: Vec<(usize, Item)>,
    /// By row, why it is left out in whole or in part.
    problems: BTreeMap<usize, Vec<String>>,
    /// By column, the rows in which it holds data that is not stored.
    unused: BTreeMap<String, BTreeSet<usize>>,
}

impl Export {
    fn add_problem(&mut self, row: usize, cause: String) {
        self.problems.entry(row).or_default().push(cause);
    }

    fn add_unused(&mut self, row: usize, column: &str) {
        let has_room = self.unused.len() < MAX_NAMED_COLUMNS || self.unused.contains_key(column);
        let name = if has_room { column } else { FURTHER_COLUMNS };
        self.unused.entry(name.to_owned()).or_default().insert(row);
    }

    fn unused_columns(&self) -> Vec<UnusedColumn> {
        let describe = |(name, rows): (&String, &BTreeSet<usize>)| UnusedColumn {
            name: name.clone(),
            rows: rows.len(),
            first_row: rows.first().copied().unwrap_or_default(),
        };
        self.unused.iter().map(describe).collect()
    }
}

pub fn read(bytes: &[u8]) -> Result<Export, ImportError> {
    let decoded = table::decode(bytes)?;
    let Format { delimiter, layout } =
        layout::detect(&decoded.text).ok_or(ImportError::UnknownLayout)?;
    let text = if layout.is_padded() {
        table::unpadded(&decoded.text, delimiter)
    } else {
        decoded.text
    };
    let has_escapes = layout.is_keepass() && table::has_keepass_escapes(&text);
    let dialect = Dialect {
        delimiter,
        escape: has_escapes.then_some(b'\\'),
    };
    let doubts = Doubts {
        encoding: decoded.is_guessed,
        backslashes: layout.is_keepass() && !has_escapes,
    };

    let mut export = Export::default();
    let mut count = 0;
    for row in table::all_rows(&text, dialect, MAX_ROWS + SAMPLE_ROWS)? {
        if layout.is_header(&row) {
            continue;
        }
        if layout.is_above_header(&row) {
            export.add_unused(row.line, ABOVE_HEADER);
            continue;
        }
        count += 1;
        if count > MAX_ROWS {
            return Err(ImportError::TooManyRows);
        }
        let cells = match layout.cells(&row) {
            Ok(cells) => cells,
            Err(cause) => {
                export.add_problem(row.line, cause);
                continue;
            }
        };
        let reading = login::read(&cells, doubts);
        for cause in reading.causes {
            export.add_problem(row.line, cause);
        }
        for column in reading.unused {
            export.add_unused(row.line, &column);
        }
        if let Some(login) = reading.login {
            export.logins.push((row.line, login));
        }
    }
    Ok(export)
}
