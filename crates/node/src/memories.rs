//! What a user does to a memory that takes more than one step: finding a note by its name,
//! forgetting, and restoring from the mirror or from unsaved work.

use std::sync::Arc;

use dormouse_agent::forgetting;
use dormouse_agent::unsaved::{kept_disks, recover_disk};
use dormouse_memory::{Forget, Memory, Page, Survey, Unsaved};
use dormouse_sandbox::Snapshot;
use tracing::Instrument;

use crate::{Error, Node, Result};

/// A note, and the path at which it was found.
pub struct FoundNote {
    pub path: String,
    pub page: Page,
}

/// What a sandbox had in `/memory` that could not be saved.
pub enum UnsavedWork {
    /// Files that were copied out of the sandbox.
    Files(Box<Unsaved>),
    /// The whole disk of a sandbox that could not run when it was deleted.
    Disk(Box<Snapshot>),
}

impl UnsavedWork {
    fn id(&self) -> &str {
        match self {
            Self::Files(files) => &files.id,
            Self::Disk(disk) => &disk.id,
        }
    }
}

/// Reads a note by its path, or else by any name that would do in a link.
pub async fn read_note(memory: &Memory, name: String) -> Result<FoundNote> {
    match memory.page(&name).await {
        Ok(page) => return Ok(FoundNote { path: name, page }),
        Err(dormouse_memory::Error::Missing(_)) => {}
        Err(error) => return Err(error.into()),
    }

    let path = memory.locate(&name).await?;
    let page = memory.page(&path).await?;
    Ok(FoundNote { path, page })
}

/// Merges a memory's mirror into its repository.
pub async fn restore_from_mirror(memory: &Memory) -> Result<()> {
    let has_mirror = memory.restore().await?;
    if !has_mirror {
        let mirror = memory.status().mirror;
        return Err(Error::Missing(format!(
            "there is no mirror at {mirror}; \
             check storage.url, and that the user has the name that they had"
        )));
    }
    Ok(())
}

/// Reports what [`forget`] would change, and changes nothing.
pub async fn preview_forgetting(node: &Node, memory: &Memory, what: Forget) -> Result<Survey> {
    let survey = forgetting::preview(&node.agent, &node.browsers, memory, what).await?;
    Ok(survey)
}

/// Takes files and texts out of a memory, and out of all that may hold a copy of them.
pub async fn forget(node: &Node, memory: Arc<Memory>, what: Forget) -> Result<Survey> {
    let work = forgetting::forget(node.agent.clone(), node.browsers.clone(), memory, what);
    // In a task of its own, the work is finished even if the caller goes away.
    let task = tokio::spawn(work.in_current_span());
    let outcome = task.await.map_err(anyhow::Error::from)?;
    Ok(outcome?)
}

/// Lists up to `limit` pieces of unsaved work in the order of their ids, from after the id `after`.
pub async fn list_unsaved(
    node: &Node,
    memory: &Memory,
    after: &str,
    limit: usize,
) -> Result<Vec<UnsavedWork>> {
    let mut all = Vec::new();
    for disk in kept_disks(&node.agent, memory).await? {
        all.push(UnsavedWork::Disk(Box::new(disk)));
    }
    for files in memory.unsaved()? {
        all.push(UnsavedWork::Files(Box::new(files)));
    }

    all.retain(|work| work.id() > after);
    all.sort_by(|first, second| first.id().cmp(second.id()));
    all.truncate(limit);
    Ok(all)
}

/// Merges unsaved work into the memory in `author`'s name, and returns the paths that conflict.
///
/// If `paths` is not empty, only those files are restored.
pub async fn restore_unsaved(
    node: &Node,
    memory: &Memory,
    author: &str,
    id: &str,
    paths: &[String],
) -> Result<Vec<String>> {
    let Some(disk) = find_kept_disk(node, memory, id).await? else {
        let conflicts = memory.restore_unsaved(author, id, paths).await?;
        return Ok(conflicts);
    };

    if !paths.is_empty() {
        return Err(Error::invalid(
            "work that is on a disk is restored whole; name no paths",
        ));
    }
    recover_disk(&node.agent, &disk).await?;
    Ok(Vec::new())
}

/// Deletes unsaved work for good.
pub async fn discard_unsaved(node: &Node, memory: &Memory, id: &str) -> Result<()> {
    match find_kept_disk(node, memory, id).await? {
        Some(disk) => node.sandboxes.delete_snapshot(&disk).await?,
        None => memory.discard_unsaved(id).await?,
    }
    tracing::info!(user = %memory.owner, work = id, "unsaved work discarded");
    Ok(())
}

async fn find_kept_disk(node: &Node, memory: &Memory, id: &str) -> Result<Option<Snapshot>> {
    let disks = kept_disks(&node.agent, memory).await?;
    Ok(disks.into_iter().find(|disk| disk.id == id))
}
