//! Decides whether a whole push may go to the forge: its branches must be the sandbox's own, and its changes to CI's
//! definition must be approved. A push that cannot be checked is refused.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::remote::{Remote, RemoteError};
use crate::fence::ci::{self, Change};
use crate::fence::objects::{Entry, Format, Id, Keep, ObjectError, Objects};
use crate::fence::push::Update;
use crate::{BRANCH_PREFIX, CiFile, PushGuard, lock};

/// How often objects are fetched one by one, for each branch of a push.
const MAX_FETCHES: usize = 16;
const MAX_PARENTS: usize = 50;

#[derive(Debug, thiserror::Error)]
pub enum ReviewError {
    #[error("{0}")]
    Refused(String),
    #[error("the push cannot be checked, because {0}")]
    Objects(#[from] ObjectError),
    #[error("the push cannot be checked, because {0}")]
    Remote(#[from] RemoteError),
    #[error("the push cannot be checked, because the check was interrupted")]
    Interrupted(#[from] tokio::task::JoinError),
}

/// Objects that are worked on away from the async threads, since a large pack takes seconds to read.
struct Reader(Arc<Mutex<Objects>>);

impl Reader {
    fn new(format: Format, keep: Keep) -> Self {
        Self(Arc::new(Mutex::new(Objects::new(format, keep))))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Objects) -> Result<T, ObjectError> + Send + 'static,
    ) -> Result<T, ReviewError> {
        let objects = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut objects = lock(&objects);
            work(&mut objects)
        });
        Ok(task.await??)
    }

    async fn add_pack(&self, pack: Bytes) -> Result<(), ReviewError> {
        self.run(move |objects| objects.add_pack(&pack)).await
    }

    /// Gets those of the objects that are not here yet.
    async fn fetch(&self, remote: &Remote<'_>, mut wanted: Vec<Id>) -> Result<(), ReviewError> {
        wanted.retain(|id| !lock(&self.0).has(id));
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
    let baseline = guard.baseline().await.map_err(ReviewError::Refused)?;
    let base_ref = baseline.branch.map_or_else(
        || "HEAD".to_owned(),
        |branch| format!("refs/heads/{branch}"),
    );
    let chats_refs = format!("refs/heads/{BRANCH_PREFIX}");
    let refs = remote
        .refs(&[base_ref.as_str(), chats_refs.as_str()])
        .await?;
    for update in updates {
        let exists = refs
            .keys()
            .any(|name| name.to_lowercase() == update.name.to_lowercase());
        let allowed = if exists {
            guard.check_owns(update.branch()).await
        } else {
            guard.claim(update.branch()).await
        };
        allowed.map_err(ReviewError::Refused)?;
    }

    let trees = Reader::new(remote.format, Keep::CommitsAndTrees);
    trees.add_pack(pack.clone()).await?;
    // The deltas of a thin pack are against the trees of the commits that it builds on.
    let mut wanted: Vec<Id> = trees
        .run(|objects| Ok(objects.missing_parents()))
        .await?
        .into_iter()
        .collect();
    wanted.truncate(MAX_PARENTS);
    wanted.extend(refs.get(&base_ref).cloned());
    wanted.extend(
        updates
            .iter()
            .filter_map(|update| refs.get(&update.name).cloned()),
    );
    trees.fetch(remote, wanted).await?;

    let mut start = baseline
        .commit
        .filter(|id| Format::of(id) == Some(remote.format));
    // The forge may have dropped that commit since. With one baseline fewer, the check is only stricter.
    if trees
        .fetch(remote, start.iter().cloned().collect())
        .await
        .is_err()
    {
        start = None;
    }

    for update in updates {
        let baselines = [refs.get(&update.name), start.as_ref(), refs.get(&base_ref)];
        let baselines: Vec<Id> = baselines.into_iter().flatten().cloned().collect();
        let changes = find_changes(&trees, remote, &update.new, baselines).await?;
        if !changes.is_empty() {
            let files = describe(remote, pack.clone(), changes).await;
            guard
                .review(update.branch(), &files)
                .await
                .map_err(ReviewError::Refused)?;
        }
    }
    Ok(())
}

/// A push leaves out whatever the forge has already, even its tip, so missing objects are fetched as they are met.
async fn find_changes(
    trees: &Reader,
    remote: &Remote<'_>,
    tip: &str,
    baselines: Vec<Id>,
) -> Result<Vec<Change>, ReviewError> {
    for _ in 0..MAX_FETCHES {
        let (tip, baselines) = (tip.to_owned(), baselines.clone());
        let missing = match trees
            .run(move |objects| ci::changes(objects, &tip, &baselines))
            .await
        {
            Err(ReviewError::Objects(ObjectError::Missing(id))) => id,
            found => return found,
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

/// Adds the files' contents where they can be had. The owner is told of each file whose content cannot be shown.
async fn describe(remote: &Remote<'_>, pack: Bytes, changes: Vec<Change>) -> Vec<CiFile> {
    let files = Reader::new(remote.format, Keep::SmallFiles);
    let befores: Vec<Id> = changes
        .iter()
        .filter_map(|change| Some(change.before.as_ref()?.id.clone()))
        .collect();
    let afters: Vec<Id> = changes
        .iter()
        .filter_map(|change| Some(change.after.as_ref()?.id.clone()))
        .collect();
    // A failure here loses only a text. The old files come before the new, which may be deltas against them.
    let _ = files.add_pack(pack).await;
    let _ = files.fetch(remote, befores).await;
    let _ = files.fetch(remote, afters).await;

    let objects = lock(&files.0);
    let text = |entry: &Option<Entry>| match entry {
        Some(entry) => objects.text(&entry.id),
        None => Some(String::new()),
    };
    let mut described = Vec::new();
    for Change {
        path,
        before,
        after,
    } in changes
    {
        let texts = text(&before).zip(text(&after));
        let version = after.map(|entry| format!("{:o} {}", entry.mode, entry.id));
        described.push(CiFile {
            path,
            version,
            texts,
        });
    }
    described
}
