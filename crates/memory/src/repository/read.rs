//! Reads files and lists of changed files out of a repository.

use anyhow::{Context, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout};

use super::path::check_path;
use super::{EMPTY_TREE, Repository};
use crate::error::Result;

/// The git command that lists every change in a range of commits, for [`parse_changed_paths`].
pub const LOG_CHANGED_PATHS: &[&str] = &[
    "log",
    "--raw",
    "-z",
    "--no-abbrev",
    "--no-renames",
    "--diff-merges=first-parent",
    "--format=",
];

/// One path that differs between two commits.
pub struct ChangedPath {
    pub path: Vec<u8>,
    /// The id of the new content, if a plain file is there afterwards.
    pub blob: Option<String>,
}

/// A plain file in a commit.
pub struct TreeFile {
    pub path: String,
    /// The id of the file's content.
    pub blob: String,
}

/// Parses git's raw diff format, as `-z` prints it.
pub fn parse_changed_paths(raw_diff: &[u8]) -> Vec<ChangedPath> {
    let mut fields = raw_diff.split(|&byte| byte == 0);
    let mut changed = Vec::new();
    while let Some(summary) = fields.next()
        && let Some(path) = fields.next()
    {
        changed.push(ChangedPath {
            path: path.to_vec(),
            blob: new_blob(summary),
        });
    }
    changed
}

fn new_blob(summary: &[u8]) -> Option<String> {
    let words: Vec<&str> = str::from_utf8(summary).ok()?.split(' ').collect();
    match words[..] {
        [_old_mode, mode, _old_blob, blob, ..] if mode.starts_with("100") => Some(blob.to_owned()),
        _ => None,
    }
}

impl Repository {
    /// The content of a file, or `None` if `commit` has no such file.
    pub async fn read(&self, commit: &str, path: &str) -> Result<Option<Vec<u8>>> {
        check_path(path.as_bytes())?;
        let object = format!("{commit}:{path}");
        let output = self.git(&["cat-file", "blob", &object]).output().await?;
        if !output.succeeded() {
            return Ok(None);
        }
        Ok(Some(output.stdout))
    }

    /// The paths that differ between two commits: all, or only those below one of `folders`.
    pub async fn diff(&self, from: &str, to: &str, folders: &[&str]) -> Result<Vec<ChangedPath>> {
        let git = self.git(&["diff-tree", "-r", "-z", "--no-renames", from, to, "--"]);
        let raw_diff = git.args(folders).bytes().await?;
        Ok(parse_changed_paths(&raw_diff))
    }

    /// The plain files at any depth below `folder`, but for those whose paths are not UTF-8.
    pub async fn files_below(&self, commit: &str, folder: &str) -> Result<Vec<TreeFile>> {
        let changed = self.diff(EMPTY_TREE, commit, &[folder]).await?;
        let mut files = Vec::new();
        for ChangedPath { path, blob } in changed {
            if let Ok(path) = String::from_utf8(path)
                && let Some(blob) = blob
            {
                files.push(TreeFile { path, blob });
            }
        }
        Ok(files)
    }

    /// Starts to read `blobs` in order, all through one git process.
    pub fn read_blobs<'a>(&self, blobs: &'a [&'a str]) -> Result<BlobReader<'a>> {
        let git = self.git(&["cat-file", "--batch", "--buffer"]);
        let mut git = git.input(blobs.join("\n")).spawn()?;
        let stdout = git.stdout.take().context("git has no output")?;
        Ok(BlobReader {
            unread: blobs,
            stdout: BufReader::new(stdout),
            _git: git,
        })
    }
}

/// Reads a list of blobs one at a time. Dropping it ends git.
pub struct BlobReader<'a> {
    unread: &'a [&'a str],
    stdout: BufReader<ChildStdout>,
    _git: Child,
}

impl BlobReader<'_> {
    /// The first `limit` bytes of the next blob.
    pub async fn read_next(&mut self, limit: u64) -> Result<Vec<u8>> {
        let unread = self.unread;
        let (blob, rest) = unread.split_first().context("every blob has been read")?;
        self.unread = rest;

        let mut header = String::new();
        self.stdout.read_line(&mut header).await?;
        let Some(size) = blob_size(&header) else {
            return Err(anyhow!("the repository lacks the object {blob}").into());
        };

        let mut content = Vec::new();
        let mut wanted = (&mut self.stdout).take(size.min(limit));
        wanted.read_to_end(&mut content).await?;

        // Git ends each blob with a line break of its own.
        let mut unwanted = (&mut self.stdout).take(size.saturating_sub(limit) + 1);
        tokio::io::copy(&mut unwanted, &mut tokio::io::sink()).await?;
        Ok(content)
    }
}

/// The size in a header of `git cat-file --batch`. For a missing object there is none.
fn blob_size(header: &str) -> Option<u64> {
    header.trim_end().rsplit(' ').next()?.parse().ok()
}
