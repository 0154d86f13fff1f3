//! Why a whole file is refused, and the limit on its size.

pub const MAX_ROWS: usize = 10_000;

/// Why no row of a file can be trusted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error(
        "it is not text in a known encoding; export or save it as CSV in UTF-8, or unpack it first \
         if it is a ZIP archive"
    )]
    NotText,
    #[error(
        "its first row must name a URL column and a password column, as in \
         `name,url,username,password`; export the logins as CSV, not as JSON or XML"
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
