//! Chooses what the model is shown of a text file, and applies its edits.
//!
//! Invariant: no I/O.

use dormouse_base::clip;

/// The most bytes in a file that is read or edited.
pub const MAX_FILE: usize = 8 << 20;
/// The most lines that one read returns.
pub const MAX_LINES: usize = 2000;
/// How far into a file to look for a NUL byte.
const BINARY_CHECK_BYTES: usize = 8000;

/// Why an edit cannot be made. The text is for the model.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("`old` is not in the file. Read it again.")]
    NotFound,
    #[error("`old` is in the file {0} times. Give more of it, or set `all`.")]
    Ambiguous(usize),
    #[error("The file would grow too large.")]
    TooLarge,
}

/// A replacement of one piece of text with another.
pub struct Edit<'a> {
    pub old: &'a str,
    pub new: &'a str,
    /// Whether to replace every occurrence. Otherwise there must be exactly one.
    pub all: bool,
}

pub fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(BINARY_CHECK_BYTES)].contains(&0)
}

/// Up to `count` lines in about `max_bytes`, from `first_line`, which counts from 1.
///
/// A note says where to go on, if more lines follow.
pub fn excerpt(text: &str, first_line: usize, count: usize, max_bytes: usize) -> String {
    let mut next_line = first_line.max(1);
    let mut shown = String::new();
    let lines = text.split_inclusive('\n').skip(next_line - 1);
    for line in lines.take(count.clamp(1, MAX_LINES)) {
        if !shown.is_empty() && shown.len() + line.len() > max_bytes {
            break;
        }
        shown += &clip(line, max_bytes);
        next_line += 1;
    }

    let total = text.lines().count();
    if next_line <= total {
        format!("{shown}\n[It has {total} lines. Line {next_line} is the next.]")
    } else if shown.is_empty() {
        format!("[It has {total} lines.]")
    } else {
        shown
    }
}

impl Edit<'_> {
    pub fn apply(&self, text: &str) -> Result<String, EditError> {
        // A model writes line ends as `\n`, whatever the file has.
        let matches_across_lines = self.old.contains('\n') && text.contains(self.old);
        let (old, new) = if text.contains("\r\n") && !matches_across_lines {
            (with_crlf(self.old), with_crlf(self.new))
        } else {
            (self.old.to_owned(), self.new.to_owned())
        };
        if old.is_empty() {
            return Err(EditError::NotFound);
        }

        let count = text.matches(&old).count();
        if count == 0 {
            return Err(EditError::NotFound);
        }
        if count > 1 && !self.all {
            return Err(EditError::Ambiguous(count));
        }
        if count.saturating_mul(new.len()) > MAX_FILE {
            return Err(EditError::TooLarge);
        }
        Ok(text.replace(&old, &new))
    }
}

fn with_crlf(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\n', "\r\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace_one(text: &str, old: &str, new: &str) -> Result<String, EditError> {
        Edit {
            old,
            new,
            all: false,
        }
        .apply(text)
    }

    fn replace_all(text: &str, old: &str, new: &str) -> Result<String, EditError> {
        Edit {
            old,
            new,
            all: true,
        }
        .apply(text)
    }

    #[test]
    fn an_edit_keeps_the_files_line_ends() {
        let edited = replace_one("a\r\nb\r\nc\r\n", "a\nb", "x\ny");
        assert_eq!(edited.unwrap(), "x\r\ny\r\nc\r\n");
    }

    #[test]
    fn several_matches_are_replaced_only_on_request() {
        assert_eq!(replace_all("a a", "a", "b").unwrap(), "b b");
        assert_eq!(replace_one("a a", "a", "b"), Err(EditError::Ambiguous(2)));
    }

    #[test]
    fn empty_text_matches_nothing() {
        assert_eq!(replace_all("a", "", "b"), Err(EditError::NotFound));
    }
}
