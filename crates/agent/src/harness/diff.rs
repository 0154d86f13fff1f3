//! Shows a tool call's changes to files as unified diffs.

use std::time::Duration;

use dormouse_base::clip;
use dormouse_chat::Diff;
use similar::TextDiff;

/// The most bytes in the patches of all of a call's files together.
pub const MAX_PATCHES: usize = 64 * 1024;
const MAX_PATH: usize = 1024;
/// After this long, the diff of a file is made coarser. It is still correct.
const DIFF_TIMEOUT: Duration = Duration::from_millis(20);

/// The change from `old` to `new`, with its patch cut to `limit` bytes.
pub fn between(path: &str, old: &str, new: &str, limit: usize) -> Diff {
    let lines = TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(old, new);
    let patch = lines.unified_diff().missing_newline_hint(false).to_string();
    Diff {
        path: clip(path, MAX_PATH),
        patch: clip(&patch, limit),
    }
}

/// A patch under its file's path, as an approval shows it.
///
/// The path is escaped, so that it cannot pass for lines of the patch.
pub fn with_header(path: &str, patch: &str) -> String {
    format!("--- {}\n{patch}", path.escape_debug())
}
