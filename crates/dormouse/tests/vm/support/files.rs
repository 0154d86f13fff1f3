//! Lists and copies files on the host.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Returns the names of a folder's entries, in no particular order.
#[track_caller]
pub fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// Copies a file that is going to be executed.
///
/// A child process does the writing. If this process had the file open for writing while another
/// thread forked, executing the file could fail with "text file busy".
#[track_caller]
pub fn copy_program(from: &Path, to: &Path) {
    let status = Command::new("cp").arg(from).arg(to).status().unwrap();
    assert!(status.success());
}
