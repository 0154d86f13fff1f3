//! Turns a file's text into rows of cells. It knows nothing of what the cells mean.

use csv::{ReaderBuilder, StringRecord};

use super::error::ImportError;

/// The CSV reader accepts a quote that is never closed. To detect one, this row is put after the
/// file, where such a quote swallows it.
const END_MARK: &str = "\u{1}end";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub escape: Option<u8>,
}

pub struct Row {
    /// The line on which the row starts.
    pub line: usize,
    pub cells: StringRecord,
}

impl Row {
    /// The cell at `index`, which is empty if the row is too short.
    pub fn cell(&self, index: usize) -> &str {
        self.cells.get(index).unwrap_or_default()
    }

    /// Whether any cell at `index` or after it is not blank.
    pub fn has_data_from(&self, index: usize) -> bool {
        self.cells
            .iter()
            .skip(index)
            .any(|cell| !cell.trim().is_empty())
    }
}

/// Removes the space that follows each separator, outside quotes.
pub fn remove_padding(text: &str, delimiter: u8) -> String {
    let bare = char::from(delimiter).to_string();
    let padded = format!("{bare} ");
    let mut parts = Vec::new();
    for (index, part) in text.split('"').enumerate() {
        let is_quoted = index % 2 == 1;
        parts.push(if is_quoted {
            part.to_owned()
        } else {
            part.replace(&padded, &bare)
        });
    }
    parts.join("\"")
}

/// Whether the file uses KeePass's escapes: `\"` for a quote and `\\` for a backslash.
///
/// KeePass quotes every cell. Other programs borrow its header without the escapes, so any other
/// backslash shows that the file has none.
pub fn has_keepass_escapes(text: &str) -> bool {
    let has_bare_backslash = text.replace(r"\\", "").replace("\\\"", "").contains('\\');
    text.contains(r#""Account","Login Name""#) && !has_bare_backslash
}

/// Reads the rows, except blank ones and the `sep=;` line that tells Excel the separator.
pub fn rows(text: &str, dialect: Dialect) -> impl Iterator<Item = Row> {
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.delimiter)
        .escape(dialect.escape)
        .from_reader(text.as_bytes());
    // A flexible reader of valid UTF-8 in memory has no errors to give.
    let records = reader.into_records().flatten();
    let numbered = records.map(move |cells| Row {
        line: first_line(text, &cells),
        cells,
    });
    numbered.filter(|row| row.has_data_from(0) && !is_separator_hint(row))
}

fn is_separator_hint(row: &Row) -> bool {
    let is_hint = row
        .cell(0)
        .strip_prefix("sep=")
        .is_some_and(|separator| separator.len() <= 1);
    row.line == 1 && is_hint && !row.has_data_from(1)
}

/// The line on which a record starts. The reader's own position is before the empty lines that
/// lead up to the record.
fn first_line(text: &str, record: &StringRecord) -> usize {
    let Some(position) = record.position() else {
        return 0;
    };
    let offset = usize::try_from(position.byte()).unwrap_or_default();
    let line = usize::try_from(position.line()).unwrap_or_default();
    let rest = text.as_bytes().get(offset..).unwrap_or_default();
    line + rest.iter().take_while(|&&byte| byte == b'\n').count()
}

/// Reads all rows, and fails if there are over `limit` or if a quote is never closed.
pub fn all_rows(text: &str, dialect: Dialect, limit: usize) -> Result<Vec<Row>, ImportError> {
    let marked = format!("{text}\n{END_MARK}");
    let mut all: Vec<Row> = rows(&marked, dialect).take(limit + 2).collect();
    let last = all.pop();
    if all.len() > limit {
        return Err(ImportError::TooManyRows);
    }
    match last {
        Some(row) if row.cell(0) != END_MARK => Err(ImportError::UnclosedQuote(row.line)),
        _ => Ok(all),
    }
}
