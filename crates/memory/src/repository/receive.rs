//! Decides whether a push is accepted, and merges one that is.

use std::collections::HashSet;
use std::fs::File;
use std::io;

use super::path::check_path;
use super::quarantine::Quarantine;
use super::read::{LOG_CHANGED_PATHS, parse_changed_paths};
use super::{MAIN, MAX_FILE, MAX_FILES, Repository, folder_size};
use crate::error::{Error, Result};

/// A push to this ref is never out of date, since it is merged into `main`.
const FOR_MAIN: &str = "refs/for/main";
/// The id that stands for no commit. A push of it deletes a ref.
const NULL_ID: &str = "0000000000000000000000000000000000000000";

/// A client's request to move the ref `name` from the commit `old` to `new`.
pub struct RefUpdate {
    pub old: String,
    pub new: String,
    pub name: String,
}

/// Why a push was not merged. The client's git prints the message.
#[derive(Debug, thiserror::Error)]
pub enum PushError {
    #[error("a memory has only the branch `main`")]
    SeveralRefs,
    #[error("a memory has only the branch `main`, which cannot be deleted")]
    WrongRef,
    #[error("it holds what git refuses: {0}")]
    BadPack(String),
    #[error(
        "it has history that this memory has not, or has forgotten; \
         clone it again, and copy your changes over"
    )]
    UnknownHistory,
    #[error("a memory's history cannot be rewritten; pull, and push again")]
    Forced,
    #[error("it has a file over the limit of {max_mib} MiB; take that out of the commits")]
    FileTooLarge { max_mib: u64 },
    #[error("it expands past {max_files} files or {max_mib} MiB")]
    ExpandsTooFar { max_files: usize, max_mib: u64 },
    #[error(transparent)]
    Other(#[from] Error),
}

impl PushError {
    /// The name of the case, for a log line. The message itself may name a user's file.
    pub fn label(&self) -> &'static str {
        match self {
            Self::SeveralRefs => "several_refs",
            Self::WrongRef => "wrong_ref",
            Self::BadPack(_) => "bad_pack",
            Self::UnknownHistory => "unknown_history",
            Self::Forced => "forced",
            Self::FileTooLarge { .. } => "file_too_large",
            Self::ExpandsTooFar { .. } => "expands_too_far",
            Self::Other(error) => error.label(),
        }
    }
}

impl From<io::Error> for PushError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

impl Repository {
    /// Checks a pushed pack and merges it into `main`. Returns the paths that conflict.
    pub async fn receive(&self, update: &RefUpdate, pack: File) -> Result<Vec<String>, PushError> {
        let is_for_main = update.name == MAIN || update.name == FOR_MAIN;
        if !is_for_main || update.new == NULL_ID {
            return Err(PushError::WrongRef);
        }

        let writer = self.writer().await;
        let quarantine = Quarantine::new(self)?;
        let git = quarantine.git(&["index-pack", "--stdin", "--fix-thin", "--strict"]);
        let indexed = git.stdin(pack).output().await?;
        if !indexed.succeeded() {
            return Err(PushError::BadPack(indexed.stderr));
        }

        let new_commits = format!("{}..{}", self.head(), update.new);
        let (is_too_large, is_continuation) = tokio::try_join!(
            has_large_object(&quarantine),
            continues_history(&quarantine, &update.new, &new_commits),
        )?;
        if !is_continuation {
            return Err(PushError::UnknownHistory);
        }
        if update.name == MAIN && !is_fast_forward(&quarantine, update).await? {
            return Err(PushError::Forced);
        }
        if is_too_large {
            let max_mib = MAX_FILE >> 20;
            return Err(PushError::FileTooLarge { max_mib });
        }
        check_files(&quarantine, &new_commits, self.max_size).await?;
        self.check_size_limit(folder_size(quarantine.path()))?;

        quarantine.admit()?;
        let conflicts = writer.merge(&update.new).await?;
        Ok(conflicts)
    }
}

async fn has_large_object(quarantine: &Quarantine<'_>) -> Result<bool> {
    let git = quarantine.isolated_git(&[
        "cat-file",
        "--batch-all-objects",
        "--unordered",
        "--batch-check=%(objectsize)",
    ]);
    let sizes = git.text().await?;
    let fits = |size: &str| size.parse::<u64>().is_ok_and(|size| size <= MAX_FILE);
    Ok(!sizes.lines().all(fits))
}

/// Whether `tip` is a commit whose objects are all here, and which brings no first commit of its
/// own. A clone from before something was forgotten brings one.
async fn continues_history(
    quarantine: &Quarantine<'_>,
    tip: &str,
    new_commits: &str,
) -> Result<bool> {
    let tip_as_commit = format!("{tip}^{{commit}}");
    let resolve = quarantine.git(&["rev-parse", "-q", "--verify", &tip_as_commit]);
    let find_root = quarantine.git(&["rev-list", "-1", "--max-parents=0", new_commits]);
    let walk = quarantine.git(&["rev-list", "--objects", "--quiet", new_commits]);
    let (resolved, root, walked) =
        tokio::try_join!(resolve.optional_text(), find_root.output(), walk.output())?;
    Ok(resolved.as_deref() == Some(tip) && walked.succeeded() && root.stdout.is_empty())
}

async fn is_fast_forward(quarantine: &Quarantine<'_>, update: &RefUpdate) -> Result<bool> {
    let git = quarantine.git(&["merge-base", "--is-ancestor", &update.old, &update.new]);
    Ok(git.output().await?.succeeded())
}

/// Checks the paths that the new commits write, and how much a checkout of them would take.
async fn check_files(
    quarantine: &Quarantine<'_>,
    new_commits: &str,
    max_size: u64,
) -> Result<(), PushError> {
    let expands_too_far = PushError::ExpandsTooFar {
        max_files: MAX_FILES,
        max_mib: max_size >> 20,
    };
    let git = quarantine.git(LOG_CHANGED_PATHS).args(&[new_commits]);
    let Ok(raw_diff) = git.bytes().await else {
        return Err(expands_too_far);
    };

    // The log is newest first, so this takes the last version of each file.
    let mut seen: HashSet<Vec<u8>> = HashSet::new();
    let mut blobs: Vec<String> = Vec::new();
    for change in parse_changed_paths(&raw_diff) {
        if let Some(blob) = change.blob
            && !seen.contains(&change.path)
        {
            check_path(&change.path)?;
            seen.insert(change.path);
            blobs.push(blob);
        }
    }

    let surely_fits = blobs.len() as u64 * MAX_FILE <= max_size;
    let fits = surely_fits || total_size(quarantine, &blobs).await? <= max_size;
    if !fits || blobs.len() > MAX_FILES {
        return Err(expands_too_far);
    }
    Ok(())
}

async fn total_size(quarantine: &Quarantine<'_>, blobs: &[String]) -> Result<u64> {
    let git = quarantine.git(&["cat-file", "--batch-check=%(objectsize)", "--buffer"]);
    let sizes = git.input(blobs.join("\n")).text().await?;
    Ok(sizes.lines().flat_map(str::parse::<u64>).sum())
}
