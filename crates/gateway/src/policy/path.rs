//! Matches the paths of requests. Servers differ in how they read an odd path, so each is read in two ways: a rule
//! allows it only if both readings agree, and denies it if either does.

use std::fmt;

use percent_encoding::percent_decode;

/// Segments that a path must start with. `*` in one stands for any text within a segment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathPattern(Vec<String>);

pub struct Path {
    /// Cut at each `/`, and then decoded.
    strict: Vec<Vec<u8>>,
    /// As the most forgiving server would have it.
    loose: Vec<Vec<u8>>,
    /// It has `..` or the like, and could lead anywhere.
    wanders: bool,
}

fn decode(text: &[u8]) -> Vec<u8> {
    percent_decode(text).collect()
}

fn loosely(path: &str) -> Vec<Vec<u8>> {
    let plain = decode(&decode(&decode(path.as_bytes()))).to_ascii_lowercase();
    let bare = |segment: &[u8]| {
        segment
            .split(|byte| b";?#".contains(byte))
            .next()
            .unwrap_or_default()
            .trim_ascii()
            .to_vec()
    };
    plain
        .split(|byte| b"/\\".contains(byte))
        .map(bare)
        .filter(|segment| !segment.is_empty())
        .collect()
}

/// Whether some server could take it to lead out of where it starts.
pub fn wanders(path: &str) -> bool {
    Path::new(path).wanders
}

impl Path {
    pub fn new(path: &str) -> Self {
        let loose = loosely(path);
        let odd = |segment: &Vec<u8>| matches!(&segment[..], b"." | b"..") || segment.contains(&0);
        let strict = path
            .split('/')
            .skip(1)
            .map(|segment| decode(segment.as_bytes()))
            .collect();
        Self {
            strict,
            wanders: loose.iter().any(odd),
            loose,
        }
    }
}

impl PathPattern {
    /// `None` for one that every path matches.
    pub fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        if text.contains(['?', '#']) {
            return Err("a path is matched without its query");
        }
        if Path::new(text).wanders
            || text.contains(|letter: char| letter.is_whitespace() || letter.is_control())
        {
            return Err("a path cannot have spaces, `.` or `..` in it");
        }
        let segments: Vec<_> = text
            .split('/')
            .filter(|segment| !segment.is_empty())
            .map(str::to_owned)
            .collect();
        Ok((!segments.is_empty()).then_some(Self(segments)))
    }

    /// The narrowest pattern for this path, or for as much of its start as a pattern can name.
    pub fn of(path: &str) -> Option<Self> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~@%+=:".contains(&byte);
        let segments = path.split('/').skip(1).take(8).take_while(|segment| {
            (1..=64).contains(&segment.len())
                && segment.bytes().all(plain)
                && !Path::new(segment).wanders
        });
        Some(Self(segments.map(str::to_owned).collect())).filter(|pattern| !pattern.0.is_empty())
    }

    pub fn surely_matches(&self, path: &Path) -> bool {
        !path.wanders && self.matches_strictly(path) && self.matches_loosely(path)
    }

    pub fn may_match(&self, path: &Path) -> bool {
        path.wanders || self.matches_strictly(path) || self.matches_loosely(path)
    }

    fn matches_strictly(&self, path: &Path) -> bool {
        starts_with(
            &path.strict,
            &self
                .0
                .iter()
                .map(|segment| decode(segment.as_bytes()))
                .collect::<Vec<_>>(),
        )
    }

    fn matches_loosely(&self, path: &Path) -> bool {
        starts_with(&path.loose, &loosely(&self.0.join("/")))
    }
}

fn starts_with(path: &[Vec<u8>], patterns: &[Vec<u8>]) -> bool {
    path.len() >= patterns.len()
        && patterns
            .iter()
            .zip(path)
            .all(|(pattern, segment)| glob(pattern, segment))
}

fn glob(pattern: &[u8], text: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let Some(rest) = text.strip_prefix(pieces.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = pieces.next_back() else {
        return rest.is_empty();
    };
    let rest = pieces.try_fold(rest, |rest, piece| {
        Some(&rest[memchr::memmem::find(rest, piece)? + piece.len()..])
    });
    rest.is_some_and(|rest| rest.ends_with(last))
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|segment| write!(f, "/{segment}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_path_is_never_allowed_and_always_denied() {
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
            let path_read = Path::new(path);
            assert_eq!(
                (
                    pattern.surely_matches(&path_read),
                    pattern.may_match(&path_read)
                ),
                (surely, may),
                "{path}"
            );
        }
    }
}
