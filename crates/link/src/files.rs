//! What the host can ask about a guest's files, besides uploading and downloading them. Paths are
//! relative to the user's home.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most entries that one listing may have.
pub const MAX_LISTED: usize = 100_000;

#[derive(Debug, Serialize, Deserialize)]
pub enum Operation {
    /// Replies with the file's [`Entry`].
    Stat { path: String },
    /// Replies with the new folder's [`Entry`].
    MakeFolder { path: String },
    /// Replies with the file's [`Entry`] at its new place.
    Move { from: String, to: String },
    /// Replies `()`.
    Remove { path: String },
    /// Replies with `Vec`s of [`Entry`], the last one empty. The entries are sorted by name, each
    /// folder before what it holds.
    List { path: String, depth: u32 },
    /// Starts watching a folder, under an id that the host chooses. Replies `()`.
    Watch {
        id: String,
        path: String,
        recursive: bool,
        with_entries: bool,
    },
    /// Replies with a `Vec` of the watch's [`Event`]s since the last such request. With `wait`, the
    /// guest waits some seconds for one.
    Events { id: String, wait: bool },
    /// Replies `()`.
    Unwatch { id: String },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// The file's type and permissions. For a link they are its target's, if that exists.
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    pub modified_ms: i64,
    /// The final target of a link.
    pub target: Option<String>,
    /// E2B's metadata, which is stored in extended attributes.
    pub notes: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    /// The path of what changed, relative to the folder that is watched.
    pub name: String,
    pub change: Change,
    pub entry: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}
