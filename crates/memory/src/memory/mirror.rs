//! The repository as one bundle in the storage, laid out as git-remote-s3 has it.
//!
//! Invariant: a bundle is removed only after a newer one is whole, and only if that has its history
//! or has forgotten it.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};

use dormouse_base::fault;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};

use super::Memory;
use crate::error::{Error, Result};
use crate::git::is_object_id;
use crate::repository::{MAIN, Quarantine};

/// git-remote-s3 takes a lock that is older than this for one that was left behind.
const STALE_LOCK_MS: i64 = 60_000;
const MAX_BUNDLE_HEADER: u64 = 1 << 20;

/// What is done with a mirror that shares no commit with the repository.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UnrelatedHistory {
    Merge,
    Refuse,
}

/// An object in the mirror that holds the whole history of a commit.
struct Bundle {
    commit: String,
    object: ObjectMeta,
}

impl Bundle {
    /// Returns `None` unless the object is named `COMMIT.bundle`.
    fn of(object: ObjectMeta) -> Option<Self> {
        let commit = object.location.filename()?.strip_suffix(".bundle")?;
        if !is_object_id(commit) {
            return None;
        }
        let commit = commit.to_owned();
        Some(Self { commit, object })
    }
}

impl Memory {
    /// A git bundle with the whole history of `commit`, ready to be read.
    pub async fn bundle(&self, commit: &str) -> Result<File> {
        let mut file = self.repository.temporary_file()?;
        write!(file, "# v2 git bundle\n{commit} {MAIN}\n\n")?;
        let git = self.repository.git(&[
            "pack-objects",
            "-q",
            "--revs",
            "--stdout",
            "--delta-base-offset",
        ]);
        git.input(format!("{commit}\n"))
            .stdout(file.try_clone()?)
            .run()
            .await?;
        file.rewind()?;
        Ok(file)
    }

    /// The key of an object in the mirror. `Path::from` would escape the `#` in the lock's name.
    fn mirror_key(&self, name: &str) -> Result<Path> {
        let key = format!("{}/{name}", self.mirror_prefix());
        Path::parse(key).map_err(|error| object_store::Error::from(error).into())
    }

    /// The bundles of a branch, newest first.
    async fn list_bundles(&self, branch: &str) -> Result<Vec<Bundle>> {
        let prefix = format!("{}/{branch}", self.mirror_prefix());
        let objects = self.storage().list(&prefix).await?;
        let mut bundles: Vec<Bundle> = objects.into_iter().filter_map(Bundle::of).collect();
        bundles.sort_by_key(|bundle| Reverse(bundle.object.last_modified));
        Ok(bundles)
    }

    /// Merges what the mirror has into the repository. Returns whether there is a mirror.
    pub(super) async fn merge_mirror(&self, unrelated: UnrelatedHistory) -> Result<bool> {
        let mut bundles = self.list_bundles(MAIN).await?;
        if bundles.is_empty() {
            // Someone may have pushed a branch of another name, which `HEAD` then holds.
            let head_key = self.mirror_key("HEAD")?;
            if let Some(branch) = self.storage().read(&head_key).await? {
                let branch = String::from_utf8_lossy(&branch);
                bundles = self.list_bundles(branch.trim()).await?;
            }
        }
        self.merge_bundles(&bundles, unrelated).await?;
        Ok(!bundles.is_empty())
    }

    /// Merges bundles that are newest first. Only the newest may be unrelated and still be merged.
    async fn merge_bundles(&self, bundles: &[Bundle], unrelated: UnrelatedHistory) -> Result<()> {
        let Some((newest, older)) = bundles.split_first() else {
            return Ok(());
        };
        if !self.merge_bundle(newest, unrelated).await? {
            return Err(Error::Conflict(
                "it holds a history that this memory has not, so it is left as it is; \
                 `dormouse memory restore` merges the two"
                    .into(),
            ));
        }
        self.mark_replaceable(&newest.commit).await?;

        for bundle in older {
            // An unrelated one is what a crash left of a history that has been forgotten.
            self.merge_bundle(bundle, UnrelatedHistory::Refuse).await?;
            self.mark_replaceable(&bundle.commit).await?;
        }
        Ok(())
    }

    fn is_replaceable(&self, commit: &str) -> bool {
        self.record().sent.iter().any(|sent| sent == commit)
    }

    /// Once history has been rewritten, only this mark says that a bundle may be replaced.
    async fn mark_replaceable(&self, commit: &str) -> Result<()> {
        if self.is_replaceable(commit) {
            return Ok(());
        }
        let commit = commit.to_owned();
        self.update_record(|record| record.sent.push(commit)).await
    }

    /// Merges a bundle, unless its history is known. Returns false if it was refused as unrelated.
    async fn merge_bundle(&self, bundle: &Bundle, unrelated: UnrelatedHistory) -> Result<bool> {
        let repository = &self.repository;
        let commit = bundle.commit.as_str();
        let is_being_forgotten = self.is_forgetting() && self.is_replaceable(commit);
        if is_being_forgotten || repository.contains(commit).await? {
            return Ok(true);
        }

        let quarantine = self.download_bundle(bundle).await?;
        let writer = repository.writer().await;
        let git = quarantine.git(&["merge-base", &self.head(), commit]);
        let is_related = git.optional_text().await?.is_some();
        if !is_related && unrelated == UnrelatedHistory::Refuse {
            tracing::debug!(memory = %self.id, "unrelated bundle in the mirror not merged");
            return Ok(false);
        }

        quarantine.admit()?;
        let mut conflicts = 0;
        if self.has_only_empty_commit().await? {
            writer.set_head(commit).await?;
        } else {
            conflicts = writer.merge(commit).await?.len();
        }
        tracing::info!(memory = %self.id, is_related, conflicts, "mirror merged");
        Ok(true)
    }

    /// Downloads a bundle's objects, and checks that they are a whole history.
    async fn download_bundle(&self, bundle: &Bundle) -> Result<Quarantine<'_>> {
        let repository = &self.repository;
        if bundle.object.size > repository.max_size {
            return Err(Error::TooLarge(format!(
                "the mirror is over the limit of {} MiB, which `memory.max_size` sets",
                repository.max_size >> 20
            )));
        }
        let file = repository.temporary_file()?;
        let location = &bundle.object.location;
        let mut file = self.storage().download(location, file).await?;
        seek_to_pack(&mut file)?;

        let quarantine = Quarantine::new(repository)?;
        let commit = bundle.commit.as_str();
        let unpack = quarantine.isolated_git(&["index-pack", "--stdin"]);
        let walk = quarantine.isolated_git(&["rev-list", "--objects", "--quiet", commit]);
        for step in [unpack.stdin(file), walk] {
            let output = step.output().await?;
            if !output.succeeded() {
                return Err(Error::Upstream(format!(
                    "the mirror's {commit}.bundle is damaged: {}",
                    output.stderr
                )));
            }
        }
        Ok(quarantine)
    }

    /// Whether the repository is as it was created, so that replacing its history loses nothing.
    async fn has_only_empty_commit(&self) -> Result<bool> {
        let head = self.head();
        let git = self.repository.git(&["rev-list", "--count", "-2", &head]);
        let commit_count = git.text().await?;
        Ok(commit_count == "1" && self.folder("").await?.is_empty())
    }

    /// Makes the mirror hold `main` and nothing else. What someone else has pushed there is merged
    /// first. The caller holds the storage lock.
    pub(super) async fn update_mirror(&self) -> Result<()> {
        let lock = self.mirror_key(&format!("{MAIN}/LOCK#.lock"))?;
        self.lock_mirror(&lock).await?;
        let replaced = self.replace_bundles().await;
        self.storage().remove(&lock).await?;

        let head = replaced?;
        self.update_record(|record| {
            record.sent = vec![head.clone()];
            record.mirrored = Some((head, dormouse_base::now()));
        })
        .await
    }

    /// Takes git-remote-s3's lock. One that is stale, or is this server's own, is taken over.
    async fn lock_mirror(&self, lock: &Path) -> Result<()> {
        let storage = self.storage();
        let token = self.store.token("the lock on a mirror");
        match self.create_lock(lock, &token).await {
            Ok(()) => return Ok(()),
            Err(object_store::Error::AlreadyExists { .. }) => {}
            Err(error) => return Err(error.into()),
        }

        let locked_at = storage.objects.head(lock).await?.last_modified;
        let age_ms = dormouse_base::now() - locked_at.timestamp_millis();
        if age_ms < STALE_LOCK_MS {
            let holder = storage.read(lock).await?;
            if holder.is_some_and(|holder| holder != token.as_bytes()) {
                return Err(Error::Upstream("someone else is pushing to it".into()));
            }
        }
        tracing::info!(memory = %self.id, age_ms, "taking over a leftover lock on the mirror");
        storage.remove(lock).await?;
        self.create_lock(lock, &token).await?;
        Ok(())
    }

    async fn create_lock(&self, lock: &Path, token: &str) -> object_store::Result<()> {
        let objects = &self.storage().objects;
        objects
            .put_opts(lock, token.to_owned().into(), PutMode::Create.into())
            .await?;
        Ok(())
    }

    /// Uploads the head's bundle and removes the others, under the mirror's lock. Returns the head.
    async fn replace_bundles(&self) -> Result<String> {
        let storage = self.storage();
        fault::step("mirror.locked")?;
        let bundles = self.list_bundles(MAIN).await?;
        let unrelated = self.policy_for_unrelated_mirror();
        self.merge_bundles(&bundles, unrelated).await?;

        let head = self.head();
        self.record_upload_start(&bundles, &head).await?;
        let needs_upload = bundles.iter().all(|bundle| bundle.commit != head);
        if needs_upload {
            let file = self.bundle(&head).await?;
            let key = self.mirror_key(&format!("{MAIN}/{head}.bundle"))?;
            storage.upload(key, file).await?;
        }
        fault::step("mirror.uploaded")?;

        let head_key = self.mirror_key("HEAD")?;
        storage.objects.put(&head_key, MAIN.into()).await?;
        let mut removed: usize = 0;
        for bundle in &bundles {
            if bundle.commit != head {
                storage.remove(&bundle.object.location).await?;
                removed += 1;
            }
        }
        fault::step("mirror.replaced")?;

        tracing::info!(
            memory = %self.id,
            user = %self.owner,
            uploaded = needs_upload,
            removed,
            "mirror synced"
        );
        Ok(head)
    }

    /// A memory that began during an outage has yet to meet its mirror, and only such a one merges
    /// an unrelated history unasked.
    fn policy_for_unrelated_mirror(&self) -> UnrelatedHistory {
        let record = self.record();
        if record.mirrored.is_none() && record.sent.is_empty() && !self.is_forgetting() {
            UnrelatedHistory::Merge
        } else {
            UnrelatedHistory::Refuse
        }
    }

    /// Records which bundles a crash may now leave, and that no commit is known to be the only one.
    async fn record_upload_start(&self, bundles: &[Bundle], head: &str) -> Result<()> {
        let mut sent: Vec<String> = bundles.iter().map(|bundle| bundle.commit.clone()).collect();
        sent.push(head.to_owned());
        self.update_record(|record| {
            record.sent = sent;
            if let Some((commit, _time)) = &mut record.mirrored {
                commit.clear();
            }
        })
        .await
    }
}

/// Moves past a bundle's header, which ends with an empty line.
fn seek_to_pack(bundle: &mut File) -> io::Result<()> {
    let header_bytes: u64 = BufReader::new(Read::take(&*bundle, MAX_BUNDLE_HEADER))
        .split(b'\n')
        .map_while(io::Result::ok)
        .take_while(|line| !line.is_empty())
        .map(|line| line.len() as u64 + 1)
        .sum();
    bundle.seek(SeekFrom::Start(header_bytes + 1))?;
    Ok(())
}
