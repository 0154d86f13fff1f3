//! Holds every memory still at one instant, for a backup.

use std::io;
use std::path::Path;
use std::sync::Arc;

use fs_err as fs;
use tokio::sync::OwnedMutexGuard;

use crate::{Memories, Memory, Result, blocking};

/// The starts of the names of files that can be made again, or are not whole yet.
const LEFT_OUT: [&str; 4] = ["index-", "incoming-", "tmp_", ".tmp"];

/// Memories that nobody can change.
pub struct Held(Vec<HeldMemory>);

struct HeldMemory {
    memory: Arc<Memory>,
    is_erased: OwnedMutexGuard<bool>,
    _writer: OwnedMutexGuard<()>,
}

impl Memories {
    /// Waits for the changes that are under way, and lets no other begin.
    pub async fn hold(&self) -> Held {
        let mut held = Vec::new();
        for memory in self.all() {
            let is_erased = memory.storing.clone().lock_owned().await;
            let writer = memory.repository.writing.clone().lock_owned().await;
            held.push(HeldMemory {
                memory,
                is_erased,
                _writer: writer,
            });
        }
        Held(held)
    }
}

impl Held {
    /// Fills `folder` with links to each memory's files, and lets each go on as soon as it is done.
    pub async fn link_into(self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for held in self.0 {
            let from = held.memory.folder.clone();
            let to = folder.join(&held.memory.id);
            if !*held.is_erased && from.exists() {
                blocking(move || Ok(link_tree(&from, &to)?)).await?;
            }
        }
        Ok(())
    }
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)?.flatten() {
        let name = entry.file_name();
        if LEFT_OUT
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        {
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
