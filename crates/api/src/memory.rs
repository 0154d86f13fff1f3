//! A user's memory, and a builder's end users.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The request header that names the end user whom a request is for.
pub const END_USER_HEADER: &str = "dormouse-user";
/// The response header that carries a notice for the user. After a delete, it says that work in the
/// sandbox's memory could not be saved and has been kept. When a local MCP server is removed or
/// replaced, it says where the server's files are kept.
pub const NOTICE_HEADER: &str = "dormouse-notice";

/// The state of a memory, which is a git repository of notes.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Memory {
    pub id: String,
    /// The commit that the branch `main` is at.
    pub head: String,
    /// The size of the memory, including its history.
    pub bytes: u64,
    pub max_bytes: u64,
    /// The time zone of the memory's timeline.
    pub time_zone: String,
    /// Where the memory is mirrored: an `s3://` URL that git-remote-s3 can clone, or a folder.
    pub mirror: String,
    /// Where the raw events are stored.
    pub observations: String,
    /// Whether the storage lacks something that the server has.
    pub behind: bool,
    /// When the mirror was last written, if it has been.
    pub mirrored_at: Option<String>,
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryChange {
    /// An IANA time zone, such as `Europe/Paris`.
    pub time_zone: Option<String>,
}

/// A note that matches a search.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Hit {
    pub id: String,
    pub path: String,
    /// How well the note matches. Higher is better.
    pub score: f64,
    pub snippet: String,
}

/// The result of checking a memory's links and conventions.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Report {
    /// The number of notes that were checked.
    pub notes: usize,
    /// The number of links that were checked.
    pub links: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub path: String,
    pub line: usize,
    pub kind: ProblemKind,
    pub message: String,
}

/// What is wrong in a note.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    BrokenLink,
    BrokenAnchor,
    Frontmatter,
    Id,
    DuplicateId,
    Status,
    Name,
    Conflict,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Commit {
    pub id: String,
    pub author: String,
    /// Who made the commit, according to the commit itself.
    pub by: AuthorKind,
    pub time: String,
    pub subject: String,
    /// The first 20 paths that the commit changes.
    pub paths: Vec<String>,
}

/// The kind of a commit's author.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuthorKind {
    Sandbox,
    Person,
    Server,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct FilePatch {
    pub path: String,
    /// The hunks of a unified diff. Empty for a file that is not text, and once the patches exceed
    /// 512 KiB in all.
    pub patch: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct MemoryEntry {
    pub name: String,
    pub folder: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Note {
    pub path: String,
    /// The commit that the note was read at. Give it as the `base` of an edit.
    pub commit: String,
    pub text: String,
    /// The note's body, with each working link rewritten as a Markdown link to `memory:PATH`,
    /// percent-encoded.
    pub linked: String,
    pub backlinks: Vec<Backlink>,
}

/// A place that links to a note.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Backlink {
    pub path: String,
    pub line: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NoteEdit {
    pub text: String,
    /// The commit that the edit started from, so that later changes can be merged with it. Without
    /// one, the note must be new.
    pub base: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Edited {
    /// The paths at which changes conflicted, and both sides were kept.
    pub conflicts: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Promoted {
    /// The note's new path.
    pub path: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    /// The number of files that were imported.
    pub files: usize,
    /// The paths that already existed with other content. The old content stays in the history.
    pub replaced: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Compacted {
    /// How many coarser notes were written to the timeline.
    pub notes: usize,
}

/// A request to remove things for good from a memory, its history and its chats.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Forget {
    /// The files and folders to forget.
    pub paths: Vec<String>,
    /// The texts to forget. Each is matched by whole words, like a search for it in quotes.
    pub texts: Vec<String>,
    /// If true, nothing changes, and the answer says what would.
    pub dry_run: bool,
}

/// What a request to forget has changed, or would change.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Forgotten {
    #[serde(flatten)]
    pub memory: Memory,
    pub dry_run: bool,
    /// How many places have changed, or would. Each version of a file counts.
    pub places: usize,
    /// How many notes, chats and other things the changed places are in.
    pub things: usize,
    /// The first 200 of the things that have changed, or would.
    pub changes: Vec<ForgottenIn>,
    /// The places out of the server's reach that may still hold what was forgotten.
    pub beyond_reach: Vec<String>,
}

/// One note, chat or other thing that forgetting changes.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ForgottenIn {
    /// `note`, `name`, `removed_file`, `commits`, `observations`, `unsaved`, `clone`, `chat`,
    /// `attachment`, `model_steps`, `approvals`, `automation`, `calls`, `instructions`, `guidance`,
    /// `responses`, `audit_log` or `session`.
    pub kind: String,
    /// A path, or the id of a chat or a sandbox.
    pub name: String,
    /// How many places in this thing have changed, or would.
    pub places: usize,
    /// In a dry run, the first place with the words around it.
    pub sample: Option<String>,
}

/// Work that a sandbox had in `/memory`, and that could not be saved.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Unsaved {
    pub id: String,
    pub sandbox: String,
    pub time: String,
    /// Why the work could not be saved.
    pub reason: String,
    pub files: Vec<UnsavedFile>,
    /// Whether the work is still on the sandbox's disk, which is kept as a snapshot with this id.
    /// No files are then listed.
    pub on_disk: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct UnsavedFile {
    pub path: String,
    pub size: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestoreUnsaved {
    /// The files to restore. An empty list means all of them.
    pub paths: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct EndUser {
    pub id: String,
    /// The id of the end user's memory, if they have one.
    pub memory: Option<String>,
    pub sandboxes: usize,
    pub chats: usize,
}
