//! Reads the CSV that a password manager exports, and works out what it adds to a vault. No I/O.
//!
//! Invariant: every cell that holds data is stored, or its row or its column is named in the
//! report. No message quotes a cell's value, since any cell may be a password.

mod addresses;
mod error;
mod layout;
mod login;
mod merge;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use dormouse_api::vault::UnusedColumn;

use self::error::ImportError;
pub use self::error::MAX_ROWS;
use self::layout::{Format, Layout, SAMPLE_ROWS};
use self::login::Guesses;
pub use self::merge::{OnConflict, merge};
use self::table::{Dialect, Row};
use super::item::Item;

/// Custom fields are named by their labels, of which a file can have any number. The columns past
/// this limit are reported under one name.
const MAX_NAMED_COLUMNS: usize = 1000;
const FURTHER_COLUMNS: &str = "further custom fields";
const ABOVE_HEADER: &str = "text above the header";

/// What a file holds. A row's number is the line on which it starts.
#[derive(Default)]
pub struct Export {
    /// Each login, after the number of its row.
    logins: Vec<(usize, Item)>,
    /// For each row that is left out in whole or in part, the reasons.
    problems: BTreeMap<usize, Vec<String>>,
    /// For each column, the rows in which it holds data that is not stored.
    unused: BTreeMap<String, BTreeSet<usize>>,
}

pub fn read(bytes: &[u8]) -> Result<Export, ImportError> {
    let decoded = dormouse_base::text::decode(bytes).map_err(|_| ImportError::NotText)?;
    let guessed_encoding = decoded.guessed_encoding();
    let mut text = decoded.text;

    let Format { delimiter, layout } = layout::detect(&text).ok_or(ImportError::UnknownLayout)?;
    if layout.is_padded() {
        text = table::remove_padding(&text, delimiter);
    }
    let has_escapes = layout.is_keepass() && table::has_keepass_escapes(&text);
    let dialect = Dialect {
        delimiter,
        escape: has_escapes.then_some(b'\\'),
    };
    let guesses = Guesses {
        encoding: guessed_encoding,
        lacks_keepass_escapes: layout.is_keepass() && !has_escapes,
    };

    let mut export = Export::default();
    let mut data_rows = 0;
    for row in table::all_rows(&text, dialect, MAX_ROWS + SAMPLE_ROWS)? {
        if layout.is_header(&row) {
            continue;
        }
        if layout.is_above_header(&row) {
            export.add_unused(row.line, ABOVE_HEADER);
            continue;
        }
        data_rows += 1;
        if data_rows > MAX_ROWS {
            return Err(ImportError::TooManyRows);
        }
        export.add_row(&row, &layout, guesses);
    }
    Ok(export)
}

impl Export {
    fn add_row(&mut self, row: &Row, layout: &Layout, guesses: Guesses) {
        let cells = match layout.cells(row) {
            Ok(cells) => cells,
            Err(error) => {
                self.add_problem(row.line, error.to_string());
                return;
            }
        };
        let parsed = login::parse(&cells, guesses);
        for problem in parsed.problems {
            self.add_problem(row.line, problem);
        }
        for column in parsed.unused_columns {
            self.add_unused(row.line, &column);
        }
        if let Some(login) = parsed.login {
            self.logins.push((row.line, login));
        }
    }

    fn add_problem(&mut self, row: usize, problem: String) {
        self.problems.entry(row).or_default().push(problem);
    }

    fn add_unused(&mut self, row: usize, column: &str) {
        let has_room = self.unused.len() < MAX_NAMED_COLUMNS || self.unused.contains_key(column);
        let name = if has_room { column } else { FURTHER_COLUMNS };
        self.unused.entry(name.to_owned()).or_default().insert(row);
    }

    fn unused_columns(&self) -> Vec<UnusedColumn> {
        let mut columns = Vec::new();
        for (name, rows) in &self.unused {
            columns.push(UnusedColumn {
                name: name.clone(),
                rows: rows.len(),
                first_row: rows.first().copied().unwrap_or_default(),
            });
        }
        columns
    }
}
