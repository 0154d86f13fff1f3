//! One bare repository with one branch, and the only ways in which that branch moves.
//!
//! Invariant: `main` moves only to a commit that has the old one in its history, and durably.
//! Forgetting and restoring are the exceptions.

mod changes;
mod path;
mod quarantine;
mod read;
mod receive;
mod writer;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_base::{blocking, write_private};
use fs_err as fs;
use tempfile::TempDir;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use self::changes::commit_header;
pub use self::changes::{Author, Changes, SYMLINK_MODE, file_mode};
pub use self::path::{check_path, quote, unquote};
pub use self::quarantine::Quarantine;
pub use self::read::{ChangedPath, LOG_CHANGED_PATHS, TreeFile, parse_changed_paths};
pub use self::receive::{PushError, RefUpdate};
use crate::error::{Error, Result};
use crate::git::{Git, is_object_id};

pub const MAIN: &str = "refs/heads/main";
/// The size limit of one file, in bytes.
pub const MAX_FILE: u64 = 64 << 20;
pub const MAX_FILES: usize = 500_000;
pub const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
/// The start of the name of a folder whose content is not whole or not checked yet.
pub const STAGING_PREFIX: &str = "incoming-";
const MAX_PACKS: usize = 32;

pub struct Repository {
    pub path: PathBuf,
    /// The size limit of the repository with its history, in bytes.
    pub max_size: u64,
    /// The commit that `main` points at, as it is on the disk.
    head: watch::Sender<String>,
    write_lock: Arc<Mutex<()>>,
}

/// The total size of the files below `folder`. What cannot be read counts as empty.
pub fn folder_size(folder: &Path) -> u64 {
    let Ok(entries) = std::fs::read_dir(folder) else {
        return 0;
    };
    let mut size = 0;
    for entry in entries.flatten() {
        match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => size += folder_size(&entry.path()),
            Ok(metadata) => size += metadata.len(),
            Err(_) => {}
        }
    }
    size
}

/// Makes an empty bare repository with no hooks, durably.
pub fn init_bare(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.join("objects/pack"))?;
    fs::create_dir_all(path.join("refs/heads"))?;
    let config = b"[core]\nrepositoryformatversion = 0\nbare = true\n";
    write_private(&path.join("config"), config)?;
    write_private(&path.join("HEAD"), format!("ref: {MAIN}\n").as_bytes())?;
    for parent in path.ancestors().skip(1).take(2) {
        fs::File::open(parent)?.sync_all()?;
    }
    Ok(())
}

impl Repository {
    /// Opens a repository, which need not exist yet.
    pub fn open(path: PathBuf, max_size: u64) -> Self {
        let head = std::fs::read_to_string(path.join(MAIN)).unwrap_or_default();
        Self {
            path,
            max_size,
            head: watch::Sender::new(head.trim().to_owned()),
            write_lock: Arc::default(),
        }
    }

    pub fn git(&self, arguments: &[&str]) -> Git {
        Git::new(&self.path, arguments)
    }

    /// The commit that `main` points at. It is empty until there is a commit.
    pub fn head(&self) -> String {
        self.head.borrow().clone()
    }

    /// The size of all objects, in bytes.
    pub fn size(&self) -> u64 {
        folder_size(&self.path.join("objects"))
    }

    /// Fails if `added_bytes` more would put the repository over its limit.
    pub fn check_size_limit(&self, added_bytes: u64) -> Result<()> {
        if self.size() + added_bytes <= self.max_size {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "the memory would be over its limit of {} MiB, history included; \
             `dormouse memory forget --path` removes a file from all of it",
            self.max_size >> 20
        )))
    }

    /// Waits for the current writer, and admits no other until the guard is dropped.
    pub async fn block_writers(&self) -> OwnedMutexGuard<()> {
        self.write_lock.clone().lock_owned().await
    }

    /// A file with no name, on the home's disk.
    pub fn temporary_file(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.path)
    }

    /// A temporary folder on the home's disk. If a crash leaves it, the next start removes it.
    pub fn staging_folder(&self) -> io::Result<TempDir> {
        tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .tempdir_in(&self.path)
    }

    /// Removes the staging folders that a crash has left.
    pub fn remove_staging_folders(&self) {
        let Ok(entries) = std::fs::read_dir(&self.path) else {
            return;
        };
        for entry in entries.flatten() {
            let name = entry.file_name();
            if name.to_string_lossy().starts_with(STAGING_PREFIX)
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!(%error, "cannot remove a memory's staging folder");
            }
        }
    }

    pub fn new_changes(&self) -> Result<Changes> {
        Ok(Changes::new(self.temporary_file()?))
    }

    /// Whether `commit` is in the history of `main`.
    pub async fn contains(&self, commit: &str) -> Result<bool> {
        if !is_object_id(commit) {
            return Ok(false);
        }
        let git = self.git(&["merge-base", "--is-ancestor", commit, &self.head()]);
        Ok(git.output().await?.succeeded())
    }

    /// Makes a commit that no branch leads to yet, and returns its id.
    pub async fn create_commit(
        &self,
        parents: &[&str],
        author: Author<'_>,
        message: &str,
        changes: Changes,
    ) -> Result<String> {
        let header = commit_header(parents, author, message);
        let stream = self.temporary_file()?;
        let stream = blocking(move || changes.into_stream(&header, stream)).await?;
        let git = self.git(&["fast-import", "--quiet", "--done"]);
        git.stdin(stream).text().await
    }

    /// Commits on top of `base`, and merges that into `main`, which may have moved since. Returns
    /// the paths that conflict. Changes that change nothing leave no commit.
    pub async fn commit(
        &self,
        base: &str,
        author: Author<'_>,
        message: &str,
        changes: Changes,
    ) -> Result<Vec<String>> {
        let writer = self.writer().await;
        if base != self.head() && !self.contains(base).await? {
            return Err(Error::Conflict(
                "the memory's history has been replaced meanwhile; try again".into(),
            ));
        }

        let commit = self
            .create_commit(&[base], author, message, changes)
            .await?;
        let git = self.git(&["diff-tree", "--quiet", base, &commit]);
        let is_unchanged = git.optional_text().await?.is_some();
        if is_unchanged {
            return Ok(Vec::new());
        }
        writer.merge(&commit).await
    }

    /// Joins small packs once there are many. It removes no object.
    pub async fn repack(&self) -> Result<()> {
        // Each pack has an index beside it.
        let files = fs::read_dir(self.path.join("objects/pack"))?.count();
        if files <= 2 * MAX_PACKS {
            return Ok(());
        }
        let _writer = self.writer().await;
        let git = self.git(&["repack", "-q", "-d", "-n", "--geometric=2"]);
        git.run().await
    }
}
