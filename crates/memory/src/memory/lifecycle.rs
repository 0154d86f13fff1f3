//! The start and the end of a memory.

use std::io;
use std::path::Path;
use std::time::Duration;

use dormouse_base::{blocking, new_id};
use dormouse_store::Table;
use fs_err as fs;
use tokio::sync::MutexGuard;

use super::mirror::UnrelatedHistory;
use super::{Memory, REPOSITORY_FOLDER, StorageState};
use crate::error::{Error, Result};
use crate::note::CONVENTIONS;
use crate::repository::{Author, MAIN, init_bare};

/// How long a new memory waits for its mirror.
const FIRST_RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

impl Memory {
    /// Gives a memory that has no commit its first ones: those of its mirror if it has a mirror,
    /// and else a README. `subject` is the name of whom the memory is about.
    pub(crate) async fn initialise(&self, subject: &str) -> Result<()> {
        let _init = self.init_lock.lock().await;
        let storage = self.storage_lock.lock().await;
        if storage.is_erased {
            return Err(Error::Conflict(
                "the memory has just been erased; try again".into(),
            ));
        }
        if self.has_commits() {
            return Ok(());
        }

        let first_commit = self.create_repository().await?;
        self.try_first_restore().await;
        let is_from_mirror = self.head() != first_commit;
        if !is_from_mirror {
            self.write_readme(&first_commit, subject).await?;
        }
        tracing::info!(memory = %self.id, user = %self.owner, is_from_mirror, "memory created");
        Ok(())
    }

    pub(crate) async fn wait_until_initialised(&self) {
        drop(self.init_lock.lock().await);
    }

    /// Makes the repository with one empty commit, and returns that commit.
    async fn create_repository(&self) -> Result<String> {
        let repository = &self.repository;
        let path = repository.path.clone();
        blocking(move || init_bare(&path)).await?;
        self.update_record(|record| {
            record.mirrored = None;
            record.sent.clear();
        })
        .await?;

        // The random id makes this history unrelated to every other.
        let message = format!("Start as {}", new_id('h'));
        let no_changes = repository.new_changes()?;
        let commit = repository
            .create_commit(&[], Author::Server, &message, no_changes)
            .await?;
        repository.writer().await.set_head(&commit).await?;
        Ok(commit)
    }

    /// If the mirror cannot be had now, the two histories are merged at the first upload.
    async fn try_first_restore(&self) {
        let restore = self.merge_mirror(UnrelatedHistory::Merge);
        let error = match tokio::time::timeout(FIRST_RESTORE_TIMEOUT, restore).await {
            Ok(Ok(_)) => return,
            Ok(Err(error)) => error.to_string(),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(memory = %self.id, %error, "a new memory cannot read its mirror");
    }

    async fn write_readme(&self, base: &str, subject: &str) -> Result<()> {
        let readme =
            format!("# Memory\n\nThis is what agents know of `{subject}`.\n\n{CONVENTIONS}");
        let mut changes = self.repository.new_changes()?;
        changes.write("README.md", readme)?;
        self.repository
            .commit(base, Author::Server, "Describe the layout", changes)
            .await?;
        Ok(())
    }

    /// Removes the memory from the storage, the disk and the database. Returns the storage lock,
    /// which keeps the memory from being initialised again meanwhile.
    pub(crate) async fn erase(&self) -> Result<MutexGuard<'_, StorageState>> {
        let mut storage = self.storage_lock.lock().await;
        let _derive = self.derive_lock.lock().await;
        self.update_record(|record| record.mirrored = None).await?;
        for prefix in [self.mirror_prefix(), self.observations_prefix()] {
            self.storage().remove_all(&prefix).await?;
        }

        let _writer = self.repository.writer().await;
        let folder = self.folder.clone();
        blocking(move || remove_folder(&folder)).await?;
        self.store
            .remove(Table::Memories, &self.owner, &self.id)
            .await?;
        storage.is_erased = true;
        tracing::info!(memory = %self.id, user = %self.owner, "memory erased");
        Ok(storage)
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    // With its head gone first, whatever a crash leaves is no memory. There may be no head.
    let _ = fs::remove_file(folder.join(REPOSITORY_FOLDER).join(MAIN));
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}
