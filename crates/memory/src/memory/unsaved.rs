//! Keeps the work that a sandbox could not push, until its owner restores or discards it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_base::{SandboxId, blocking};
use fs_err as fs;

use super::Memory;
use crate::erase::{FileVersion, Pass, Plan, Survey};
use crate::error::{Error, Result};
use crate::repository::{
    Author, Changes, LOG_CHANGED_PATHS, MAIN, MAX_FILE, check_path, parse_changed_paths,
};
use crate::text;
use crate::unsaved::{Unsaved, UnsavedFile};

impl Memory {
    /// The folder that holds a folder for each piece of work.
    fn unsaved_root(&self) -> PathBuf {
        self.folder.join("unsaved")
    }

    fn folder_of(&self, work: &Unsaved) -> PathBuf {
        self.unsaved_root().join(&work.id)
    }

    /// All unsaved work, oldest first.
    pub fn unsaved(&self) -> Result<Vec<Unsaved>> {
        let Ok(entries) = std::fs::read_dir(self.unsaved_root()) else {
            return Ok(Vec::new());
        };
        let mut all: Vec<Unsaved> = Vec::new();
        for entry in entries {
            all.extend(Unsaved::load(&entry?.path())?);
        }
        all.sort_by_key(|work| work.time);
        Ok(all)
    }

    fn find_unsaved(&self, id: &str) -> Result<Unsaved> {
        let work = self.unsaved()?.into_iter().find(|work| work.id == id);
        work.ok_or_else(|| {
            let id = text::printable(id);
            Error::Missing(format!("there is no unsaved work `{id}`"))
        })
    }

    /// Keeps what only this clone has, durably, or returns `None` if it has nothing new. `clone` is
    /// a tar of its folder, and is read on a thread that may block.
    pub async fn keep_unsaved(
        &self,
        sandbox: &SandboxId,
        reason: &str,
        clone: impl Read + Send + 'static,
    ) -> Result<Option<Unsaved>> {
        let _derive = self.derive_lock.lock().await;
        let known = self.known_versions().await?;
        let staging = self.repository.staging_folder()?;
        let root = self.unsaved_root();
        let mut work = Unsaved::new(sandbox, reason);

        let kept = blocking(move || -> Result<Option<Unsaved>> {
            work.capture(clone, &known, staging.path())?;
            if work.files.is_empty() {
                return Ok(None);
            }
            work.store(staging.path())?;
            move_durably(staging.path(), &root, &work.id)?;
            Ok(Some(work))
        })
        .await?;

        if let Some(work) = &kept {
            let files = work.files.len();
            tracing::info!(memory = %self.id, %sandbox, files, "unsaved work kept");
        }
        Ok(kept)
    }

    /// Every version of every file that is safe already, in history or as unsaved work.
    async fn known_versions(&self) -> Result<HashSet<FileVersion>> {
        let git = self.repository.git(LOG_CHANGED_PATHS).args(&[MAIN]);
        let raw_diff = git.bytes().await?;

        let mut known = HashSet::new();
        for change in parse_changed_paths(&raw_diff) {
            if let Some(blob) = change.blob {
                let path = String::from_utf8_lossy(&change.path).into_owned();
                known.insert((path, blob));
            }
        }
        for work in self.unsaved()? {
            known.extend(work.files.into_iter().map(|file| (file.path, file.blob)));
        }
        Ok(known)
    }

    pub fn open_unsaved(&self, id: &str, path: &str) -> Result<File> {
        let work = self.find_unsaved(id)?;
        let file = work.file(path)?;
        Ok(File::open(self.folder_of(&work).join(&file.blob))?)
    }

    /// Calls `each` with the name and content of every file of all unsaved work.
    pub async fn export_unsaved(
        &self,
        mut each: impl FnMut(&str, File) -> io::Result<()>,
    ) -> Result<()> {
        let _derive = self.derive_lock.lock().await;
        for work in self.unsaved()? {
            let folder = self.folder_of(&work);
            for file in &work.files {
                // A guest chose the path, and it must not lead out of the folder where the export
                // is unpacked.
                let is_safe = check_path(file.path.as_bytes()).is_ok();
                let name = if is_safe { &file.path } else { &file.blob };
                let content = File::open(folder.join(&file.blob))?;
                each(&format!("{}/{name}", work.id), content)?;
            }
        }
        Ok(())
    }

    /// Merges files of a piece of work into the memory: those in `paths`, or all if that is empty.
    /// Returns the paths that conflict.
    pub async fn restore_unsaved(
        &self,
        by: &str,
        id: &str,
        paths: &[String],
    ) -> Result<Vec<String>> {
        let _derive = self.derive_lock.lock().await;
        let mut work = self.find_unsaved(id)?;
        let chosen = take_files(&mut work, paths)?;
        let files = chosen.len();
        let bytes: u64 = chosen.iter().map(|file| file.size).sum();
        let _reservation = self.reserve(bytes).await?;

        let changes = self.repository.new_changes()?;
        let folder = self.folder_of(&work);
        let changes = blocking(move || add_files(changes, &chosen, &folder)).await?;
        let base = self.base_for(&work).await?;
        let message = format!("Restore unsaved work of sandbox {}", work.sandbox);
        let conflicts = self
            .repository
            .commit(&base, Author::Person(by), &message, changes)
            .await?;

        let _no_backup = self.repository.writer().await;
        work.store(&self.folder_of(&work))?;
        tracing::info!(
            memory = %self.id,
            files,
            conflicts = conflicts.len(),
            "unsaved work restored"
        );
        Ok(conflicts)
    }

    /// The commit on which work is restored: its own base if history has that, and else the first.
    /// On the first every file is new, so both sides are kept wherever the memory differs.
    async fn base_for(&self, work: &Unsaved) -> Result<String> {
        if self.repository.contains(&work.base).await? {
            return Ok(work.base.clone());
        }
        let git = self
            .repository
            .git(&["rev-list", "--max-parents=0", "--max-count=1", MAIN]);
        git.text().await
    }

    pub async fn discard_unsaved(&self, id: &str) -> Result<()> {
        let _derive = self.derive_lock.lock().await;
        let work = self.find_unsaved(id)?;
        let folder = self.folder_of(&work);
        let _no_backup = self.repository.writer().await;
        blocking(move || fs::remove_dir_all(folder)).await?;
        tracing::info!(memory = %self.id, files = work.files.len(), "unsaved work discarded");
        Ok(())
    }

    /// Forgets in all unsaved work. The caller holds `derive_lock`.
    pub(super) async fn erase_in_unsaved(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let plan = plan.clone();
        let all = self.unsaved()?;
        let root = self.unsaved_root();
        blocking(move || -> Result<Survey> {
            let mut survey = Survey::default();
            for work in all {
                let folder = root.join(&work.id);
                work.erase(&folder, &plan, pass, &mut survey)?;
            }
            Ok(survey)
        })
        .await
    }
}

/// Makes `staging` the folder `name` in `root`, which need not exist yet.
fn move_durably(staging: &Path, root: &Path, name: &str) -> io::Result<()> {
    if !root.exists() {
        fs::create_dir(root)?;
    }
    fs::rename(staging, root.join(name))?;
    for changed in root.ancestors().take(2) {
        fs::File::open(changed)?.sync_all()?;
    }
    Ok(())
}

/// Takes the files that are to be restored out of the work's list: `paths`, or all if that is
/// empty.
fn take_files(work: &mut Unsaved, paths: &[String]) -> Result<Vec<UnsavedFile>> {
    for path in paths {
        work.file(path)?;
    }
    let chosen: Vec<UnsavedFile> = work
        .files
        .extract_if(.., |file| paths.is_empty() || paths.contains(&file.path))
        .collect();

    if let Some(large) = chosen.iter().find(|file| file.size > MAX_FILE) {
        return Err(Error::TooLarge(format!(
            "`{}` is over the limit of {} MiB for a file; \
             download it, and restore the others by name",
            text::printable(&large.path),
            MAX_FILE >> 20
        )));
    }
    Ok(chosen)
}

fn add_files(mut changes: Changes, files: &[UnsavedFile], folder: &Path) -> Result<Changes> {
    for file in files {
        let content = File::open(folder.join(&file.blob))?;
        changes.copy(file.path.as_bytes(), &file.mode, file.size, content)?;
    }
    Ok(changes)
}
