//! Decides whether a whole push may go to the forge.
//!
//! Its branches must be the sandbox's own, and its changes to CI's definition must be approved.
//! A push that cannot be checked is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::remote::{Remote, RemoteError};
use crate::fence::ci::{self, Change};
use crate::fence::objects::{Entry, Format, Id, KeptObjects, ObjectError, Objects};
use crate::fence::push::Update;
use crate::{BRANCH_PREFIX, CiFile, PushGuard, PushRefusal};

/// How many missing objects are fetched one by one, for each branch of a push.
const MAX_FETCHES: usize = 16;
const MAX_PARENTS: usize = 50;

#[derive(Debug, thiserror::Error)]
pub enum ReviewError {
    #[error(transparent)]
    Refused(#[from] PushRefusal),
    #[error("the push cannot be checked, because {0}")]
    Objects(#[from] ObjectError),
    #[error("the push cannot be checked, because {0}")]
    Remote(#[from] RemoteError),
    #[error("the push cannot be checked, because the check was interrupted")]
    Interrupted(#[from] tokio::task::JoinError),
}

/// Objects that are worked on off the async threads, since a large pack takes seconds to read.
struct ObjectStore(Arc<Mutex<Objects>>);

impl ObjectStore {
    fn new(format: Format, keep: KeptObjects) -> Self {
        Self(Arc::new(Mutex::new(Objects::new(format, keep))))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Objects) -> Result<T, ObjectError> + Send + 'static,
    ) -> Result<T, ReviewError> {
        let objects = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut objects = objects.lock();
            work(&mut objects)
        });
        Ok(task.await??)
    }

    async fn add_pack(&self, pack: Bytes) -> Result<(), ReviewError> {
        self.run(move |objects| objects.add_pack(&pack)).await
    }

    /// Fetches those of the `wanted` objects that are not here yet.
    async fn fetch(&self, remote: &Remote<'_>, mut wanted: Vec<Id>) -> Result<(), ReviewError> {
        wanted.retain(|id| !self.0.lock().has(id));
        wanted.sort();
        wanted.dedup();
        if wanted.is_empty() {
            return Ok(());
        }
        let pack = remote.pack(&wanted).await?;
        self.add_pack(pack).await
    }
}

pub async fn review(
    guard: &dyn PushGuard,
    remote: &Remote<'_>,
    updates: &[Update],
    pack: Bytes,
) -> Result<(), ReviewError> {
    let baseline = guard.baseline().await?;
    let base_ref = match baseline.branch {
        Some(branch) => format!("refs/heads/{branch}"),
        None => "HEAD".to_owned(),
    };
    let chat_refs = format!("refs/heads/{BRANCH_PREFIX}");
    let refs = remote
        .refs(&[base_ref.as_str(), chat_refs.as_str()])
        .await?;
    check_branches(guard, &refs, updates).await?;

    let trees = ObjectStore::new(remote.format, KeptObjects::CommitsAndTrees);
    trees.add_pack(pack.clone()).await?;
    // The deltas of a thin pack are against the trees of the commits that it builds on.
    let parents = trees.run(|objects| Ok(objects.missing_parents())).await?;
    let mut wanted: Vec<Id> = parents.into_iter().take(MAX_PARENTS).collect();
    wanted.extend(refs.get(&base_ref).cloned());
    for update in updates {
        wanted.extend(refs.get(&update.name).cloned());
    }
    trees.fetch(remote, wanted).await?;
    let start = fetch_start(&trees, remote, baseline.commit).await;

    for update in updates {
        let baselines = [refs.get(&update.name), start.as_ref(), refs.get(&base_ref)];
        let baselines: Vec<Id> = baselines.into_iter().flatten().cloned().collect();
        let changes = find_changes(&trees, remote, &update.new, baselines).await?;
        if !changes.is_empty() {
            let files = describe(remote, pack.clone(), changes).await;
            guard.review(update.branch(), &files).await?;
        }
    }
    Ok(())
}

/// Each branch must be the sandbox's own, or else be new at the forge and free to claim.
async fn check_branches(
    guard: &dyn PushGuard,
    forge_refs: &BTreeMap<String, Id>,
    updates: &[Update],
) -> Result<(), PushRefusal> {
    for update in updates {
        let name = update.name.to_lowercase();
        let exists = forge_refs.keys().any(|known| known.to_lowercase() == name);
        if exists {
            guard.check_owns(update.branch()).await?;
        } else {
            guard.claim(update.branch()).await?;
        }
    }
    Ok(())
}

/// Fetches the commit at which the sandbox's work started, and returns it if that succeeds.
///
/// The forge may have dropped that commit since. With one baseline fewer, the check is stricter.
async fn fetch_start(trees: &ObjectStore, remote: &Remote<'_>, commit: Option<Id>) -> Option<Id> {
    let commit = commit?;
    if Format::of(&commit) != Some(remote.format) {
        return None;
    }
    if let Err(error) = trees.fetch(remote, vec![commit.clone()]).await {
        tracing::warn!(%error, "cannot fetch the commit that a sandbox's work started from");
        return None;
    }
    Some(commit)
}

/// A push leaves out whatever the forge already has, even its own tip, so missing objects are
/// fetched as they are met.
async fn find_changes(
    trees: &ObjectStore,
    remote: &Remote<'_>,
    tip: &str,
    baselines: Vec<Id>,
) -> Result<Vec<Change>, ReviewError> {
    for _ in 0..MAX_FETCHES {
        let tip = tip.to_owned();
        let baselines = baselines.clone();
        let missing = match trees
            .run(move |objects| ci::changes(objects, &tip, &baselines))
            .await
        {
            Err(ReviewError::Objects(ObjectError::Missing(id))) => id,
            outcome => return outcome,
        };
        match trees.fetch(remote, vec![missing.clone()]).await {
            Err(ReviewError::Remote(RemoteError::Unanswered)) => {
                return Err(ObjectError::Missing(missing).into());
            }
            fetched => fetched?,
        }
    }
    Err(ObjectError::TooMany("folders from other commits").into())
}

/// Adds the files' contents where they can be had. A failure loses only a text, and the owner is
/// told of each file whose content cannot be shown.
async fn describe(remote: &Remote<'_>, pack: Bytes, changes: Vec<Change>) -> Vec<CiFile> {
    let mut old_ids = Vec::new();
    let mut new_ids = Vec::new();
    for change in &changes {
        old_ids.extend(change.before.as_ref().map(|entry| entry.id.clone()));
        new_ids.extend(change.after.as_ref().map(|entry| entry.id.clone()));
    }

    let files = ObjectStore::new(remote.format, KeptObjects::SmallFiles);
    if let Err(error) = files.add_pack(pack).await {
        tracing::warn!(%error, "cannot read the files of a push for its review");
    }
    // The old files come first, since the new ones may be deltas against them.
    for ids in [old_ids, new_ids] {
        if let Err(error) = files.fetch(remote, ids).await {
            tracing::warn!(%error, "cannot fetch files for the review of a push");
        }
    }

    let objects = files.0.lock();
    changes
        .into_iter()
        .map(|change| describe_change(&objects, change))
        .collect()
}

fn describe_change(objects: &Objects, change: Change) -> CiFile {
    let old_text = text_of(objects, change.before.as_ref());
    let new_text = text_of(objects, change.after.as_ref());
    CiFile {
        path: change.path,
        version: change
            .after
            .map(|entry| format!("{:o} {}", entry.mode, entry.id)),
        texts: old_text.zip(new_text),
    }
}

/// A file that does not exist counts as empty.
fn text_of(objects: &Objects, file: Option<&Entry>) -> Option<String> {
    match file {
        Some(entry) => objects.text(&entry.id),
        None => Some(String::new()),
    }
}
