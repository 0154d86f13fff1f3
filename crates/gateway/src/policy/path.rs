//! Matches the paths of requests.
//!
//! Servers differ in how they read an odd path, so each path is read both strictly and loosely.
//! A rule allows a path only if both readings match, and denies it if either does.

use std::fmt;

use percent_encoding::percent_decode;

/// The limits on a pattern that is made from a request's path.
const MAX_SUGGESTED_SEGMENTS: usize = 8;
const MAX_SUGGESTED_SEGMENT_LENGTH: usize = 64;

type Segments = Vec<Vec<u8>>;

/// Segments that a path must start with. A `*` in one stands for any text within a segment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathPattern(Vec<String>);

#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    #[error("a path is matched without its query")]
    HasQuery,
    #[error("a path cannot have spaces, `.` or `..` in it")]
    NotPlain,
}

/// A request's path in both of its readings.
pub struct Path {
    /// The path cut at each `/`, and then decoded.
    strict: Segments,
    /// The path as the most forgiving server would read it.
    loose: Segments,
    /// Whether the path has `..` or the like, and so could lead anywhere.
    may_traverse: bool,
}

impl Path {
    pub fn new(path: &str) -> Self {
        let segments = path.split('/').skip(1);
        let strict = segments.map(|segment| decode(segment.as_bytes())).collect();
        let loose = read_loosely(path);
        let may_traverse = has_traversal(&loose);
        Self {
            strict,
            loose,
            may_traverse,
        }
    }
}

/// Whether some server could take `path` to lead out of where it starts.
pub fn may_traverse(path: &str) -> bool {
    has_traversal(&read_loosely(path))
}

fn has_traversal(segments: &[Vec<u8>]) -> bool {
    segments
        .iter()
        .any(|segment| matches!(&segment[..], b"." | b"..") || segment.contains(&0))
}

fn decode(text: &[u8]) -> Vec<u8> {
    percent_decode(text).collect()
}

/// Decodes three times, ignores case, takes `\` for `/`, and drops parameters and empty segments.
fn read_loosely(path: &str) -> Segments {
    let decoded = decode(&decode(&decode(path.as_bytes()))).to_ascii_lowercase();
    let mut segments = Vec::new();
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        let name = segment
            .split(|byte| b";?#".contains(byte))
            .next()
            .unwrap_or_default();
        let name = name.trim_ascii();
        if !name.is_empty() {
            segments.push(name.to_vec());
        }
    }
    segments
}

impl PathPattern {
    /// Returns `None` for a pattern that every path would match.
    pub fn parse(text: &str) -> Result<Option<Self>, PatternError> {
        if text.contains(['?', '#']) {
            return Err(PatternError::HasQuery);
        }
        if may_traverse(text)
            || text.contains(char::is_whitespace)
            || text.contains(char::is_control)
        {
            return Err(PatternError::NotPlain);
        }
        let segments = text.split('/').filter(|segment| !segment.is_empty());
        Ok(Self::from_segments(segments))
    }

    /// The narrowest pattern for `path`, or for as much of its start as a pattern can name.
    pub fn narrowest_for(path: &str) -> Option<Self> {
        let segments = path.split('/').skip(1).take(MAX_SUGGESTED_SEGMENTS);
        Self::from_segments(segments.take_while(|segment| is_plain_segment(segment)))
    }

    fn from_segments<'a>(segments: impl Iterator<Item = &'a str>) -> Option<Self> {
        let segments: Vec<String> = segments.map(str::to_owned).collect();
        if segments.is_empty() {
            return None;
        }
        Some(Self(segments))
    }

    /// Whether every server would find `path` under this pattern.
    pub fn surely_matches(&self, path: &Path) -> bool {
        !path.may_traverse && self.matches_strictly(path) && self.matches_loosely(path)
    }

    /// Whether any server might find `path` under this pattern.
    pub fn may_match(&self, path: &Path) -> bool {
        path.may_traverse || self.matches_strictly(path) || self.matches_loosely(path)
    }

    fn matches_strictly(&self, path: &Path) -> bool {
        let patterns: Segments = self
            .0
            .iter()
            .map(|segment| decode(segment.as_bytes()))
            .collect();
        starts_with(&path.strict, &patterns)
    }

    fn matches_loosely(&self, path: &Path) -> bool {
        starts_with(&path.loose, &read_loosely(&self.0.join("/")))
    }
}

/// Whether `segment` means only itself, both in a pattern and in a shell's quotes.
fn is_plain_segment(segment: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~@%+=:".contains(&byte);
    (1..=MAX_SUGGESTED_SEGMENT_LENGTH).contains(&segment.len())
        && segment.bytes().all(is_plain)
        && !may_traverse(segment)
}

fn starts_with(path: &[Vec<u8>], patterns: &[Vec<u8>]) -> bool {
    let mut pairs = patterns.iter().zip(path);
    path.len() >= patterns.len() && pairs.all(|(pattern, segment)| glob_matches(pattern, segment))
}

fn glob_matches(pattern: &[u8], text: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let first = pieces.next().unwrap_or_default();
    let Some(mut rest) = text.strip_prefix(first) else {
        return false;
    };
    let Some(last) = pieces.next_back() else {
        return rest.is_empty();
    };
    for piece in pieces {
        let Some(start) = memchr::memmem::find(rest, piece) else {
            return false;
        };
        rest = &rest[start + piece.len()..];
    }
    rest.ends_with(last)
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for segment in &self.0 {
            write!(f, "/{segment}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_path_may_match_but_never_surely() {
        let pattern = PathPattern::parse("/repos/*/app*.git").unwrap().unwrap();
        for (path, surely, may) in [
            ("/repos/acme/app.git", true, true),
            ("/repos/acme/app-2.git/info/refs", true, true),
            ("/repos/acme/%61pp.git/@scope%2fname", true, true),
            ("/repos/acme/app.github", false, false),
            ("/repos/acme", false, false),
            ("/other", false, false),
            ("/REPOS/acme/app.git", false, true),
            ("//repos/acme/app.git", false, true),
            ("/repos;v=1/acme/app.git", false, true),
            ("/repos%2facme/app.git", false, true),
            ("/repos\\acme\\app.git", false, true),
            ("/repos/acme%2fother/app.git", false, true),
            ("/repos/acme/app.git/../other", false, true),
            ("/repos/acme/app.git/%252e%252e/other", false, true),
            ("/repos/acme/app.git/..;/other", false, true),
            ("/other/../repos/acme/app.git", false, true),
        ] {
            let parsed = Path::new(path);
            assert_eq!(pattern.surely_matches(&parsed), surely, "{path}");
            assert_eq!(pattern.may_match(&parsed), may, "{path}");
        }
    }
}
