//! A user's memory, and a builder's end users.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Names the end user that a request is for.
pub const END_USER_HEADER: &str = "dormouse-user";
/// On the answer to a delete, says that work in the sandbox's memory could not be saved and has been kept.
/// When a local MCP server is removed or replaced, says where its files are kept.
pub const NOTICE_HEADER: &str = "dormouse-notice";

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Memory {
    pub id: String,
    /// The commit that `main` is at.
    pub head: String,
    /// With its history.
    pub bytes: u64,
    pub max_bytes: u64,
    pub time_zone: String,
    /// An `s3://` URL that git-remote-s3 can clone, or a folder.
    pub mirror: String,
    pub observations: String,
    /// Whether the storage lacks something that is here.
    pub behind: bool,
    pub mirrored_at: Option<String>,
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryChange {
    /// As `Europe/Paris`.
    pub time_zone: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Hit {
    pub id: String,
    pub path: String,
    /// Higher is better.
    pub score: f64,
    pub snippet: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub notes: usize,
    pub links: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub path: String,
    pub line: usize,
    /// `broken_link`, `broken_anchor`, `frontmatter`, `id`, `duplicate_id`, `status`, `name` or `conflict`.
    pub kind: String,
    pub message: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Commit {
    pub id: String,
    pub author: String,
    /// `sandbox`, `person` or `server`, as the commit says.
    pub by: String,
    pub time: String,
    pub subject: String,
    /// The first 20.
    pub paths: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct FilePatch {
    pub path: String,
    /// The hunks of a unified diff. Empty for what is not text, and past 512 KiB in all.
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
    /// Give it as an edit's `base`.
    pub commit: String,
    pub text: String,
    /// Its body, in which each link that leads somewhere is a Markdown link to `memory:PATH`, percent-encoded.
    pub linked: String,
    pub backlinks: Vec<Backlink>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Backlink {
    pub path: String,
    pub line: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NoteEdit {
    pub text: String,
    /// The commit that was edited, so that what has come since is merged. With none, the note must be new.
    pub base: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Edited {
    /// The paths where both sides are kept.
    pub conflicts: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Promoted {
    pub path: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub files: usize,
    /// Those that were there with other content, which stays in history.
    pub replaced: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Compacted {
    /// How many coarser notes were written.
    pub notes: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Forget {
    /// Files and folders.
    pub paths: Vec<String>,
    /// Each is matched by whole words, as a search for it in quotes is.
    pub texts: Vec<String>,
    /// Only says what would change.
    pub dry_run: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Forgotten {
    #[serde(flatten)]
    pub memory: Memory,
    pub dry_run: bool,
    /// How many places have changed, or would. Each version of a file counts.
    pub places: usize,
    /// How many notes, chats and other things those are in.
    pub things: usize,
    /// The first 200 of those things.
    pub changes: Vec<ForgottenIn>,
    /// What may still hold it.
    pub beyond_reach: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ForgottenIn {
    /// `note`, `name`, `removed_file`, `commits`, `observations`, `unsaved`, `clone`, `chat`, `attachment`,
    /// `model_steps`, `approvals`, `automation`, `calls`, `instructions`, `guidance`, `responses`, `audit_log`
    /// or `session`.
    pub kind: String,
    /// A path, or the id of a chat or a sandbox.
    pub name: String,
    pub places: usize,
    /// In a dry run, the first place with the words around it.
    pub sample: Option<String>,
}

/// What a sandbox had in `/memory` that could not be saved.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Unsaved {
    pub id: String,
    pub sandbox: String,
    pub time: String,
    /// Why it could not be saved.
    pub reason: String,
    pub files: Vec<UnsavedFile>,
    /// Whether it is still on the sandbox's disk, which is kept as the snapshot of this id. It then lists no files.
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
    /// With none, all of its files.
    pub paths: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct EndUser {
    pub id: String,
    /// The id of their memory, if they have one.
    pub memory: Option<String>,
    pub sandboxes: usize,
    pub chats: usize,
}
