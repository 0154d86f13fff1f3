//! What forgetting does to each file, commit and observation.

use std::collections::BTreeSet;

use super::eraser::Eraser;

/// One version of a file: its path, and git's id for its content.
pub type FileVersion = (String, String);

pub struct Plan {
    /// The eraser for files and their names.
    pub in_notes: Eraser,
    /// The eraser for commit messages and observations. There the mention of a forgotten file goes
    /// too, under any name that the file has had.
    pub in_messages: Eraser,
    paths: Vec<String>,
    earlier_versions: BTreeSet<FileVersion>,
}

impl Plan {
    /// `earlier_versions` are those that the files in `paths` had under other names.
    pub fn new(
        texts: &[String],
        paths: &[String],
        earlier_versions: &BTreeSet<FileVersion>,
    ) -> Self {
        let mut all_paths: BTreeSet<String> = paths.iter().cloned().collect();
        all_paths.extend(earlier_versions.iter().map(|(path, _blob)| path.clone()));
        Self {
            in_notes: Eraser::new(texts),
            in_messages: Eraser::new(texts).with_paths(all_paths.into_iter().collect()),
            paths: paths.to_vec(),
            earlier_versions: earlier_versions.clone(),
        }
    }

    /// Whether this version of a file goes whole.
    pub fn removes(&self, path: &[u8], blob: &str) -> bool {
        if self.paths.iter().any(|top| is_at_or_below(path, top)) {
            return true;
        }
        let version = (String::from_utf8_lossy(path).into_owned(), blob.to_owned());
        self.earlier_versions.contains(&version)
    }
}

/// Whether `path` is `top`, or is in the folder `top` at any depth.
pub fn is_at_or_below(path: &[u8], top: &str) -> bool {
    path.strip_prefix(top.as_bytes())
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}
