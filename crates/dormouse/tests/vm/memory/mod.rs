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
use crate::support::{Host, holds};

fn memory(host: &Host, words: &[&str]) -> Ran {
    host.run(&[&["memory"], words].concat())
}

fn status(host: &Host, field: &str) -> String {
    host.json(&["memory", "status"])[field]
        .as_str()
        .unwrap()
        .to_owned()
}

#[track_caller]
fn note(host: &Host, name: &str) -> String {
    host.json(&["memory", "show", name])["text"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[track_caller]
fn put(host: &Host, path: &str, text: &str) {
    let (status, said) = host.api(
        "PUT",
        &format!("/api/v1/memory/note?path={path}"),
        json!({"text": text}),
    );
    assert_eq!(status, 200, "{said}");
}

fn column(rows: &Value, field: &str) -> Vec<String> {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].as_str().unwrap().to_owned())
        .collect()
}

fn found(host: &Host, query: &str) -> Vec<String> {
    column(&host.json(&["memory", "search", query]), "path")
}

/// Runs a script as a person with git would, in the test's folder.
fn person(host: &Host, script: &str) -> Ran {
    let mut shell = host.program("bash");
    for role in ["AUTHOR", "COMMITTER"] {
        shell
            .env(format!("GIT_{role}_NAME"), "Ada")
            .env(format!("GIT_{role}_EMAIL"), "ada@example.com");
    }
    Ran::of(
        shell
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("no_proxy", "*")
            .args(["-ec", script])
            .spawn()
            .unwrap(),
    )
}

/// Whether any file below has the text as it is.
fn is_anywhere(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(inside) => inside
            .flatten()
            .any(|entry| is_anywhere(&entry.path(), text)),
        Err(_) => path.is_file() && holds(&std::fs::read(path).unwrap_or_default(), text),
    }
}
