//! The changes to files that a tool call tells of, as unified diffs.

use std::time::Duration;

use serde_json::Value;
use similar::TextDiff;

use dormouse_base::clip;
use dormouse_chat::Diff;

const MAX_FILES: usize = 16;
/// For all of a call's files together.
pub const MAX_PATCHES: usize = 64 * 1024;
/// Past this a file's diff is coarser, and still right.
const PATIENCE: Duration = Duration::from_millis(20);

pub fn between(path: &str, old: &str, new: &str, limit: usize) -> Diff {
    let lines = TextDiff::configure().timeout(PATIENCE).diff_lines(old, new);
    Diff {
        path: clip(path, 1024),
        patch: clip(
            &lines.unified_diff().missing_newline_hint(false).to_string(),
            limit,
        ),
    }
}

pub fn of(call: &Value) -> Vec<Diff> {
    let items = call["content"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|item| item["type"] == "diff");
    let items: Vec<_> = items.take(MAX_FILES).collect();
    let diff = |item: &&Value| {
        let [path, old, new] =
            ["path", "oldText", "newText"].map(|key| item[key].as_str().unwrap_or_default());
        between(path, old, new, MAX_PATCHES / items.len())
    };
    items.iter().map(diff).collect()
}
