//! Paths and errors that the file operations share.

use std::io;
use std::path::{Component, Path, PathBuf};

use dormouse_link::message::Failure;

/// What the name of a file starts with while it is being uploaded.
pub const PARTIAL_UPLOAD_PREFIX: &str = ".dormouse-";

/// Removes `.` and `..` from `path`, with no look at the disk.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}

/// The failure "cannot VERB PATH: ERROR".
pub fn failure(verb: &str, path: &Path, error: io::Error) -> Failure {
    Failure::io(format_args!("{verb} {}", path.display()), &error)
}
