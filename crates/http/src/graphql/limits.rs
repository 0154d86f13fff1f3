//! Bounds the work that a GraphQL request can cause, since a guest may send anything.
//!
//! The library's own limits apply only once it has parsed a query and followed its fragments, so
//! [`check_query`] looks at the text first. The usual introspection query is within every limit.

use axum::http::StatusCode;
use dormouse_http_common::error::{Error, Result};

/// Enough for 10 MiB of files as base64.
pub const MAX_BODY_BYTES: usize = 16 << 20;
pub const MAX_QUERY_BYTES: usize = 16 * 1024;
pub const MAX_DEPTH: usize = 15;
pub const MAX_COMPLEXITY: usize = 400;
pub const MAX_DIRECTIVES: usize = 4;
const MAX_BRACKET_DEPTH: usize = 32;
const MAX_FRAGMENT_SPREADS: usize = 20;
/// The library copies a variable at each of its uses.
const MAX_COPIED_BYTES: usize = 128 << 20;

/// Refuses a query that would be costly to parse or to expand. `body_bytes` is the size of the
/// whole request, which bounds the size of any variable.
pub fn check_query(query: &str, body_bytes: usize) -> Result<()> {
    if query.len() > MAX_QUERY_BYTES {
        let kib = MAX_QUERY_BYTES >> 10;
        let message = format!("a query may be {kib} KiB; send large values as variables");
        return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }

    let variable_uses = query.matches('$').count();
    if variable_uses * body_bytes > MAX_COPIED_BYTES {
        let message = "the query uses its variables too often for their size";
        return Err(Error::invalid(message));
    }

    // `Shape::of` does not know block strings, so one could hide brackets from it.
    if query.contains(r#"""""#) {
        let message = "send a text of several lines as a variable, and not as a block string";
        return Err(Error::invalid(message));
    }

    let shape = Shape::of(query);
    if shape.bracket_depth > MAX_BRACKET_DEPTH || shape.fragment_spreads > MAX_FRAGMENT_SPREADS {
        return Err(Error::invalid(format!(
            "the query is too deep: it may nest {MAX_BRACKET_DEPTH} brackets, and use fragments \
             {MAX_FRAGMENT_SPREADS} times"
        )));
    }
    Ok(())
}

/// What a scan of a query finds outside its strings and comments.
#[derive(Default)]
struct Shape {
    /// The deepest nesting of brackets of any kind.
    bracket_depth: usize,
    fragment_spreads: usize,
}

/// Where in a query the scan is.
#[derive(Clone, Copy)]
enum Within {
    Code,
    Comment,
    String,
    /// Just after a backslash in a string.
    Escape,
}

impl Shape {
    fn of(query: &str) -> Self {
        let bytes = query.as_bytes();
        let mut shape = Self::default();
        let mut within = Within::Code;
        let mut depth = 0usize;

        for (index, &byte) in bytes.iter().enumerate() {
            match (within, byte) {
                (_, b'\n' | b'\r') => within = Within::Code,
                (Within::Comment, _) => {}

                (Within::Escape, _) => within = Within::String,
                (Within::String, b'\\') => within = Within::Escape,
                (Within::String, b'"') => within = Within::Code,
                (Within::String, _) => {}

                (Within::Code, b'"') => within = Within::String,
                (Within::Code, b'#') => within = Within::Comment,
                (Within::Code, b'{' | b'[' | b'(') => {
                    depth += 1;
                    shape.bracket_depth = shape.bracket_depth.max(depth);
                }
                (Within::Code, b'}' | b']' | b')') => depth = depth.saturating_sub(1),
                (Within::Code, b'.') if bytes[index..].starts_with(b"...") => {
                    shape.fragment_spreads += 1;
                }
                (Within::Code, _) => {}
            }
        }
        shape
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_a_string_do_not_count() {
        let shape = Shape::of(r#"{ tools(path: "\"[[[") { path } }"#);
        assert_eq!(shape.bracket_depth, 2);
    }

    #[test]
    fn a_comment_ends_with_its_line() {
        let shape = Shape::of("# ...Hidden\n{ ...First ...Second }");
        assert_eq!(shape.fragment_spreads, 2);
    }
}
