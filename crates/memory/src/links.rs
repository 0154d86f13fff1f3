//! What a path says about a file, and which file a link means.

use std::collections::HashMap;

use crate::note::Note;
use crate::text::fold;

/// A note of this name stands for its folder.
const FOLDER_NOTE: &str = "/_index";
/// How many ids and aliases of one note are looked up.
const MAX_OTHER_NAMES: usize = 1000;

/// How a name belongs to a file. A link prefers the lowest. The index stores these numbers.
pub type Rank = i64;
const BY_FILE_NAME: Rank = 0;
const BY_ID: Rank = 1;
const BY_ALIAS: Rank = 2;

pub fn is_note(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("md"))
}

/// Whether the file's content is searched.
pub fn is_text(path: &str) -> bool {
    is_note(path) || path.ends_with(".txt") || path.ends_with(".canvas")
}

/// Whether a name or a path is one that a merge gives to the other side of a conflict.
pub fn is_conflict_copy(name: &str) -> bool {
    name.contains(" (conflict ")
}

/// The path without `.md` and `/_index`.
fn without_suffixes(mut path: &str) -> &str {
    if is_note(path) {
        path = &path[..path.len() - ".md".len()];
    }
    path.strip_suffix(FOLDER_NOTE).unwrap_or(path)
}

/// The id that a note's path gives it.
pub fn name_of(path: &str) -> &str {
    let path = without_suffixes(path);
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// The key by which a link's target is looked up.
pub fn key(target: &str) -> String {
    fold(name_of(target.trim_end_matches('/')))
}

/// Each key that leads to a file.
pub fn keys(path: &str, note: &Note) -> Vec<(String, Rank)> {
    let mut keys = vec![(key(path), BY_FILE_NAME)];
    if let Some(id) = note.id() {
        keys.push((key(id), BY_ID));
    }
    for alias in note.aliases() {
        if keys.len() > MAX_OTHER_NAMES {
            break;
        }
        keys.push((key(alias), BY_ALIAS));
    }
    keys
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// Follows `path` from `folder`, and resolves `.` and `..`.
fn join(folder: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in folder.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => {
                names.pop();
            }
            _ => names.push(name),
        }
    }
    names.join("/")
}

/// How well a file's path fits a link's target, best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Relative,
    FromRoot,
    Suffix,
    /// The path does not fit, but the note has the target as its id or an alias.
    OtherName,
}

/// Chooses what a link in the note `from` means, among the files that have the target's key.
///
/// The lowest rank wins, then the best fit, then the shortest path.
fn resolve<'a>(
    from: &str,
    target: &str,
    candidates: impl IntoIterator<Item = (&'a str, Rank)>,
) -> Option<&'a str> {
    let wanted = fold(without_suffixes(target.trim_end_matches('/')));
    let relative = join(&fold(folder_of(from)), &wanted);
    let from_root = join("", &wanted);
    let suffix = format!("/{wanted}");

    let rated = candidates.into_iter().filter_map(|(path, rank)| {
        let folded = fold(without_suffixes(path));
        let fit = if folded == relative {
            Fit::Relative
        } else if folded == from_root {
            Fit::FromRoot
        } else if folded.ends_with(&suffix) {
            Fit::Suffix
        } else if rank != BY_FILE_NAME {
            Fit::OtherName
        } else {
            return None;
        };
        Some((rank, fit, path.len(), path))
    });
    let (.., path) = rated.min()?;
    Some(path)
}

/// The files that each key may mean.
#[derive(Default)]
pub struct NameTable(HashMap<String, Vec<(String, Rank)>>);

impl NameTable {
    pub fn insert(&mut self, key: String, path: String, rank: Rank) {
        self.0.entry(key).or_default().push((path, rank));
    }

    /// The file that a link to `target` in the note `from` leads to.
    pub fn resolve(&self, from: &str, target: &str) -> Option<&str> {
        let candidates = self.0.get(&key(target))?;
        let candidates = candidates.iter().map(|(path, rank)| (path.as_str(), *rank));
        resolve(from, target, candidates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTE: &str = "a/Plan.md";
    const FOLDER: &str = "b/c/plan/_index.md";
    const PICTURE: &str = "plan.png";
    const DECOMPOSED: &str = "Cafe\u{301}.MD";

    #[test]
    fn a_link_finds_the_nearest_file_of_its_name() {
        let mut names = NameTable::default();
        for path in [NOTE, FOLDER, PICTURE, DECOMPOSED] {
            names.insert(key(path), path.to_owned(), BY_FILE_NAME);
        }

        assert_eq!(names.resolve("x.md", "PLAN"), Some(NOTE));
        assert_eq!(names.resolve("b/c/x.md", "plan.md"), Some(FOLDER));
        assert_eq!(names.resolve("x.md", "c/plan"), Some(FOLDER));
        assert_eq!(
            names.resolve("a/x.md", "../b/c/plan/_index.md"),
            Some(FOLDER)
        );
        assert_eq!(names.resolve("a/x.md", "plan.png"), Some(PICTURE));
        assert_eq!(names.resolve("a/x.md", "/café"), Some(DECOMPOSED));
        assert_eq!(names.resolve("x.md", "elsewhere/plan"), None);
    }
}
