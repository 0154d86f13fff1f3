//! Parses what `git diff` prints into a bounded list of changed files. It does no I/O.
//!
//! The text comes from a guest, so it may be anything.

use dormouse_api::repository::ChangeKind;
use dormouse_base::{clip, tail};

const MAX_FILES: usize = 1000;
const MAX_PATH_BYTES: usize = 1000;
/// The most of one file's patch that is kept.
const MAX_PATCH_BYTES: usize = 100 * 1024;
/// The most of all files' patches together that is kept.
const MAX_TOTAL_BYTES: usize = 1 << 20;

/// One changed file.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    pub kind: ChangeKind,
    /// The number of lines added.
    pub added: u64,
    /// The number of lines removed.
    pub removed: u64,
    /// The hunks of a unified diff. A binary file has none.
    pub patch: String,
    /// Whether `patch` was truncated. The numbers of lines are still complete.
    pub cut: bool,
}

#[derive(Default)]
pub struct Diff {
    pub files: Vec<Change>,
    /// Whether the text names more files than are listed.
    pub has_more_files: bool,
}

pub fn parse(text: &str) -> Diff {
    let mut diff = Diff::default();
    let mut room = MAX_TOTAL_BYTES;
    let mut is_in_hunks = false;
    for line in text.split_inclusive('\n') {
        if let Some(names) = line.strip_prefix("diff --git ") {
            if diff.files.len() == MAX_FILES {
                diff.has_more_files = true;
                break;
            }
            diff.files.push(Change::from_names(names));
            is_in_hunks = false;
            continue;
        }

        let Some(file) = diff.files.last_mut() else {
            continue;
        };
        if line.starts_with("@@") {
            is_in_hunks = true;
        }
        if is_in_hunks {
            file.read_hunk_line(line, &mut room);
        } else {
            file.read_header_line(line);
        }
    }
    diff
}

impl Change {
    /// Starts a change from the `a/PATH b/PATH` that ends its first line.
    fn from_names(names: &str) -> Self {
        // Paths may hold spaces. But the two are the same, so the second is the line's second half.
        // If the file was renamed they differ, and a later line gives the new one.
        let half = names.len().saturating_sub(1) / 2;
        let second = tail(names.trim_end_matches('\n'), half);
        Self {
            path: clip(&second.replacen("b/", "", 1), MAX_PATH_BYTES),
            ..Self::default()
        }
    }

    fn read_header_line(&mut self, line: &str) {
        if let Some(path) = line.strip_prefix("rename to ") {
            self.kind = ChangeKind::Renamed;
            self.path = clip(path.trim_end_matches('\n'), MAX_PATH_BYTES);
        } else if line.starts_with("new file") {
            self.kind = ChangeKind::Added;
        } else if line.starts_with("deleted file") {
            self.kind = ChangeKind::Deleted;
        }
    }

    /// Counts a line, and keeps it if it fits. `room` is what is left for all files' patches.
    fn read_hunk_line(&mut self, line: &str, room: &mut usize) {
        if line.starts_with('+') {
            self.added += 1;
        } else if line.starts_with('-') {
            self.removed += 1;
        }

        let fits = line.len() <= *room && self.patch.len() + line.len() <= MAX_PATCH_BYTES;
        if !fits {
            self.cut = true;
        }
        if !self.cut {
            self.patch += line;
            *room -= line.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn repeatable_cases() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..Default::default()
        }
    }

    proptest! {
        #![proptest_config(repeatable_cases())]

        #[test]
        fn no_name_or_line_is_taken_for_a_header(
            name in "(b/|a/| |é|x){1,8}",
            lines in prop::collection::vec("[+-](diff --git |rename to |-- a/|@@|é)*", 0..6),
        ) {
            let header = format!("diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n");
            let mut patch = String::from("@@ -1 +1 @@\n");
            for line in &lines {
                patch += line;
                patch += "\n";
            }

            let diff = parse(&format!("{header}{patch}").repeat(2));

            let added = lines.iter().filter(|line| line.starts_with('+')).count() as u64;
            let expected = Change {
                path: name,
                kind: ChangeKind::Modified,
                added,
                removed: lines.len() as u64 - added,
                patch,
                cut: false,
            };
            prop_assert_eq!(&diff.files[1..], [expected]);
        }
    }

    /// Twelve new files of 50,000 lines each.
    fn long_files() -> Vec<Change> {
        let header = "diff --git a/f b/f\nnew file mode 100644\n@@ -0,0 +1 @@\n";
        let file = format!("{header}{}", "+line\n".repeat(50_000));
        parse(&file.repeat(12)).files
    }

    #[test]
    fn long_patches_are_cut() {
        let files = long_files();
        assert!(files.iter().all(|file| file.cut));
        let total: usize = files.iter().map(|file| file.patch.len()).sum();
        assert!(total <= MAX_TOTAL_BYTES);
    }

    #[test]
    fn a_cut_patch_is_still_described_in_full() {
        for file in long_files() {
            assert_eq!(file.added, 50_000);
            assert_eq!(file.kind, ChangeKind::Added);
        }
    }
}
