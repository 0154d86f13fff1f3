//! Which file a link means.

use crate::note::Note;
use crate::text::fold;

const INDEX: &str = "/_index";

/// How a name belongs to a file. A link prefers the first.
pub const BY_FILE: i64 = 0;
pub const BY_ID: i64 = 1;
const BY_ALIAS: i64 = 2;

pub fn is_note(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, ending)| ending.eq_ignore_ascii_case("md"))
}

/// Without `.md` and `/_index`.
fn bare(path: &str) -> &str {
    let path = if is_note(path) {
        &path[..path.len() - 3]
    } else {
        path
    };
    path.strip_suffix(INDEX).unwrap_or(path)
}

/// The id that a note's path gives it.
pub fn name_of(path: &str) -> &str {
    bare(path).rsplit('/').next().unwrap_or_default()
}

/// What a link's target is looked up by.
pub fn key(target: &str) -> String {
    fold(name_of(target.trim_end_matches('/')))
}

/// Each key that leads to a file.
pub fn keys(path: &str, note: &Note) -> Vec<(String, i64)> {
    let others = note
        .id()
        .map(|id| (id, BY_ID))
        .into_iter()
        .chain(note.aliases().iter().map(|alias| (&**alias, BY_ALIAS)));
    std::iter::once((key(path), BY_FILE))
        .chain(others.take(1000).map(|(name, rank)| (key(name), rank)))
        .collect()
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

fn join(folder: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in folder.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// Chooses among the files that have the target's key: the nearest, then the one from the root, then the shortest.
pub fn resolve<'a>(
    from: &str,
    target: &str,
    candidates: impl IntoIterator<Item = (&'a str, i64)>,
) -> Option<&'a str> {
    let wanted = fold(bare(target.trim_end_matches('/')));
    let (near, rooted, ending) = (
        join(&fold(folder_of(from)), &wanted),
        join("", &wanted),
        format!("/{wanted}"),
    );
    let rate = |(path, rank): (&'a str, i64)| {
        let own = fold(bare(path));
        let fit = [
            own == near,
            own == rooted,
            own.ends_with(&ending),
            rank != BY_FILE,
        ]
        .iter()
        .position(|&fits| fits)?;
        Some((rank, fit, path.len(), path))
    };
    candidates
        .into_iter()
        .filter_map(rate)
        .min()
        .map(|(.., path)| path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_finds_the_nearest_file_of_its_name() {
        let files = [
            "a/Plan.md",
            "b/c/plan/_index.md",
            "plan.png",
            "Cafe\u{301}.MD",
        ];
        let find = |from, target| {
            resolve(
                from,
                target,
                files
                    .into_iter()
                    .filter(|path| key(path) == key(target))
                    .map(|path| (path, BY_FILE)),
            )
        };
        for (from, target, found) in [
            ("x.md", "PLAN", Some(0)),
            ("b/c/x.md", "plan.md", Some(1)),
            ("x.md", "c/plan", Some(1)),
            ("a/x.md", "../b/c/plan/_index.md", Some(1)),
            ("a/x.md", "plan.png", Some(2)),
            ("a/x.md", "/café", Some(3)),
            ("x.md", "elsewhere/plan", None),
        ] {
            assert_eq!(
                find(from, target),
                found.map(|place| files[place]),
                "{target}"
            );
        }
    }
}
