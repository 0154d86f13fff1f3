//! Holds every memory still at one instant, for a backup.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use dormouse_base::blocking;
use fs_err as fs;
use tokio::sync::OwnedMutexGuard;

use crate::error::Result;
use crate::memories::Memories;
use crate::memory::{INDEX_PREFIX, Memory, StorageState};
use crate::repository::STAGING_PREFIX;

/// The starts of the names of files that can be made again, or are not whole yet.
const SKIPPED_PREFIXES: [&str; 4] = [INDEX_PREFIX, STAGING_PREFIX, "tmp_", ".tmp"];

/// Memories that nobody can change.
pub struct HeldMemories(Vec<HeldMemory>);

struct HeldMemory {
    memory: Arc<Memory>,
    storage: OwnedMutexGuard<StorageState>,
    _no_writer: OwnedMutexGuard<()>,
}

impl Memories {
    /// Waits for the changes that are under way, and lets no other begin.
    pub async fn hold(&self) -> HeldMemories {
        let mut held = Vec::new();
        for memory in self.all() {
            let storage = memory.storage_lock.clone().lock_owned().await;
            let no_writer = memory.repository.block_writers().await;
            held.push(HeldMemory {
                memory,
                storage,
                _no_writer: no_writer,
            });
        }
        HeldMemories(held)
    }
}

impl HeldMemories {
    /// Fills `folder` with hard links to each memory's files, and releases each memory as soon as
    /// it is done.
    pub async fn link_into(self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for held in self.0 {
            let from = held.memory.folder.clone();
            let to = folder.join(&held.memory.id);
            if !held.storage.is_erased && from.exists() {
                blocking(move || link_tree(&from, &to)).await?;
            }
        }
        Ok(())
    }
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)?.flatten() {
        let name = entry.file_name();
        if is_skipped(&name) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            link_tree(&entry.path(), &to.join(name))?;
        } else {
            fs::hard_link(entry.path(), to.join(name))?;
        }
    }
    Ok(())
}

fn is_skipped(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    SKIPPED_PREFIXES
        .into_iter()
        .any(|prefix| name.starts_with(prefix))
}
