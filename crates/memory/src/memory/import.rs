//! Takes a folder in, byte for byte, as one commit.

use std::io::{self, Read};

use dormouse_base::blocking;

use super::Memory;
use crate::error::{Error, Result};
use crate::repository::{Author, Changes, MAX_FILES, SYMLINK_MODE, file_mode};
use crate::tarball::{HeaderLimit, read_end_marker};
use crate::text;

#[derive(Debug, Default)]
pub struct Imported {
    pub files: usize,
    /// The paths that had other content before, which stays in history.
    pub replaced: Vec<String>,
}

impl Memory {
    /// Imports all of a tar, or nothing. `tar` is read on a thread that may block.
    pub async fn import(&self, by: &str, tar: impl Read + Send + 'static) -> Result<Imported> {
        let changes = self.repository.new_changes()?;
        let max_size = self.repository.max_size;
        let archive = blocking(move || read_archive(tar, changes, max_size)).await?;

        let _reservation = self.reserve(archive.bytes).await?;
        let before = self.head();
        let message = format!("Import {} files", archive.files);
        self.repository
            .commit(&before, Author::Person(by), &message, archive.changes)
            .await?;

        let git = self.repository.git(&[
            "diff-tree",
            "-r",
            "-z",
            "--name-only",
            "--no-renames",
            "--diff-filter=MTD",
            &before,
            &self.head(),
        ]);
        let replaced = git.text().await?;
        Ok(Imported {
            files: archive.files,
            replaced: replaced.split_terminator('\0').map(str::to_owned).collect(),
        })
    }
}

/// An archive's files, ready to be committed.
struct ArchiveContent {
    changes: Changes,
    files: usize,
    bytes: u64,
}

fn read_archive(tar: impl Read, mut changes: Changes, max_size: u64) -> Result<ArchiveContent> {
    let header_limit = HeaderLimit::new();
    let mut archive = header_limit.open(tar);
    let mut files = 0;
    let mut bytes: u64 = 0;
    for entry in archive.entries().map_err(broken_archive)? {
        let mut entry = entry.map_err(broken_archive)?;
        if !entry.header().entry_type().is_dir() {
            files += 1;
        }
        bytes = bytes.saturating_add(entry.size());
        if files > MAX_FILES || bytes > max_size {
            return Err(Error::TooLarge(format!(
                "it is over the limit of {MAX_FILES} files or {} MiB",
                max_size >> 20
            )));
        }
        header_limit.allow_entry(entry.size());
        add_entry(&mut changes, &mut entry)?;
    }
    read_end_marker(archive).map_err(broken_archive)?;
    Ok(ArchiveContent {
        changes,
        files,
        bytes,
    })
}

fn add_entry(changes: &mut Changes, entry: &mut tar::Entry<'_, impl Read>) -> Result<()> {
    let kind = entry.header().entry_type();
    if kind.is_dir() || kind.is_pax_global_extensions() {
        return Ok(());
    }
    let name = entry.path_bytes().into_owned();
    let path = name.strip_prefix(b"./").unwrap_or(&name);

    if kind.is_file() {
        let mode = file_mode(entry.header());
        let size = entry.size();
        return changes.copy(path, mode, size, entry);
    }
    if kind.is_symlink()
        && let Some(target) = entry.link_name_bytes()
    {
        return changes.copy(path, SYMLINK_MODE, target.len() as u64, &target[..]);
    }
    Err(Error::Invalid(format!(
        "`{}` is no file, folder or symbolic link",
        text::printable(path)
    )))
}

fn broken_archive(error: io::Error) -> Error {
    Error::Invalid(format!("it is not a whole tar archive: {error}"))
}
