//! A sandbox's files, in E2B's in-sandbox protocol. Relative paths and `~` start at the user's
//! home.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::maps::Map;

/// The body of `Stat`, `MakeDir`, `Remove`, `ListDir`, `WatchDir` and `CreateWatcher`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
#[schema(as = Place)]
pub struct PathRequest {
    pub path: String,
    /// How many levels of folders `ListDir` lists. The default is 1.
    pub depth: u32,
    /// Whether a watch includes subfolders.
    pub recursive: bool,
    /// Whether the events of a watch describe the file that has changed.
    pub include_entry: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

/// A file, folder or symbolic link in a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileEntry {
    pub name: String,
    /// A symbolic link has the type of its target, if the target exists.
    #[serde(rename = "type")]
    pub kind: FileKind,
    pub path: String,
    /// The size in bytes, as a decimal string.
    pub size: String,
    pub mode: u32,
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symlink_target: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_symlink: bool,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub metadata: Map,
}

/// The type of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum FileKind {
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct OneEntry {
    pub entry: FileEntry,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Entries {
    pub entries: Vec<FileEntry>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    pub watcher_id: String,
}

/// A change in a folder that is being watched.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileEvent {
    /// The path of what has changed, relative to the watched folder.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FileEventKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<FileEntry>>,
}

/// What has happened to a watched file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum FileEventKind {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileEvents {
    pub events: Vec<FileEvent>,
}

/// A message in the stream of `WatchDir`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Watched {
    Start {},
    Filesystem(FileEvent),
    Keepalive {},
}
