//! Keeps new git objects apart from a repository's own until they have been checked.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use fs_err as fs;
use tempfile::TempDir;

use super::Repository;
use super::path::quote;
use crate::git::Git;

/// A temporary object store. What has not been admitted is removed when it is dropped.
pub struct Quarantine<'a> {
    repository: &'a Repository,
    folder: TempDir,
}

impl<'a> Quarantine<'a> {
    pub fn new(repository: &'a Repository) -> io::Result<Self> {
        let folder = repository.staging_folder()?;
        fs::create_dir(folder.path().join("pack"))?;
        Ok(Self { repository, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A git command that sees only the quarantined objects.
    pub fn isolated_git(&self, arguments: &[&str]) -> Git {
        let git = self.repository.git(arguments);
        git.env("GIT_OBJECT_DIRECTORY", self.path())
    }

    /// A git command that sees the repository's objects too, and writes only to the quarantine.
    pub fn git(&self, arguments: &[&str]) -> Git {
        let objects = self.repository.path.join("objects");
        // In quotes, a colon in the home's path is no separator.
        let objects = quote(objects.as_os_str().as_encoded_bytes());
        self.isolated_git(arguments)
            .env("GIT_ALTERNATE_OBJECT_DIRECTORIES", objects)
    }

    /// Moves the quarantined packs into the repository.
    pub fn admit(&self) -> io::Result<()> {
        let mut files: Vec<_> = fs::read_dir(self.path().join("pack"))?.flatten().collect();
        // Git sees a pack once its index is there, so the index goes last.
        files.sort_by_key(|file| file.path().extension() == Some(OsStr::new("idx")));

        let packs = self.repository.path.join("objects/pack");
        for file in files {
            fs::rename(file.path(), packs.join(file.file_name()))?;
        }
        Ok(())
    }
}
