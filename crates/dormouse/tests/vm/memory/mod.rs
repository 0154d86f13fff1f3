//! Memory: in sandboxes and chats, over git, in the storage, and for end users.

mod end_users;
mod forgetting;
mod mirrors;
mod notes;
mod repository;
mod sandboxes;
mod timeline;
mod unsaved;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::host::Ran;
use crate::support::{Host, column, contains_text, files_below};

/// Runs `dormouse memory`.
fn memory(host: &Host, words: &[&str]) -> Ran {
    host.run(&[&["memory"], words].concat())
}

/// A string field of `dormouse memory status`.
fn status(host: &Host, field: &str) -> String {
    let status = host.json(&["memory", "status"]);
    status[field].as_str().unwrap().to_owned()
}

/// A string field of the status of an end user's memory.
fn end_user_status(host: &Host, end_user: &str, field: &str) -> String {
    let status = host.json(&["memory", "--end-user", end_user, "status"]);
    status[field].as_str().unwrap().to_owned()
}

/// The text of the note with this name or path.
#[track_caller]
fn note(host: &Host, name: &str) -> String {
    let note = host.json(&["memory", "show", name]);
    note["text"].as_str().unwrap().to_owned()
}

/// Sends a note or an edit to the API, and returns the status and the body.
fn put_note(host: &Host, path: &str, body: Value) -> (u16, Value) {
    host.api("PUT", &format!("/api/v1/memory/note?path={path}"), body)
}

/// Adds a new note, which must succeed.
#[track_caller]
fn add_note(host: &Host, path: &str, text: &str) {
    let (status, body) = put_note(host, path, json!({"text": text}));
    assert_eq!(status, 200, "{body}");
}

/// The paths of the notes that a search finds, the best first.
fn search(host: &Host, query: &str) -> Vec<String> {
    column(&host.json(&["memory", "search", query]), "path")
}

/// Runs a bash script in the test's folder, as a person with git would. It stops at an error.
fn as_person(host: &Host, script: &str) -> Ran {
    let mut shell = host.program("bash");
    for role in ["AUTHOR", "COMMITTER"] {
        shell.env(format!("GIT_{role}_NAME"), "Ada");
        shell.env(format!("GIT_{role}_EMAIL"), "ada@example.com");
    }
    shell
        .env("GIT_TERMINAL_PROMPT", "0")
        .env("no_proxy", "*")
        .args(["-ec", script]);
    Ran::of_command(&mut shell)
}

/// Whether any file at or below `path` has the text, uncompressed.
fn is_anywhere(path: &Path, text: &str) -> bool {
    files_below(path).iter().any(|file| {
        let bytes = std::fs::read(file).unwrap_or_default();
        contains_text(&bytes, text)
    })
}
