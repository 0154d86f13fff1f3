//! The repository as one bundle in the storage, laid out as git-remote-s3 has it.
//!
//! Invariant: a bundle is removed only after a newer one is whole, and only if that has its history or has forgotten it.

use std::io::{BufRead, Seek, SeekFrom, Write};

use dormouse_base::fault;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};

use crate::git::is_commit_id;
use crate::repository::{MAIN, quoted};
use crate::{Error, Memory, Result};

/// git-remote-s3 takes a lock that is older for one that was left behind.
const STALE_MS: i64 = 60_000;

fn commit_of(bundle: &ObjectMeta) -> Option<&str> {
    bundle
        .location
        .filename()?
        .strip_suffix(".bundle")
        .filter(|commit| is_commit_id(commit))
}

impl Memory {
    pub(crate) fn mirror_prefix(&self) -> String {
        format!("memory/{}", self.id)
    }

    /// `Path::from` would escape the `#` in the lock's name.
    fn key(&self, name: &str) -> Result<Path> {
        Ok(Path::parse(format!("{}/{name}", self.mirror_prefix()))
            .map_err(object_store::Error::from)?)
    }

    /// Newest first.
    async fn bundles(&self, branch: &str) -> Result<Vec<ObjectMeta>> {
        let mut all = self
            .settings
            .storage
            .list(&format!("{}/{branch}", self.mirror_prefix()))
            .await?;
        all.retain(|object| commit_of(object).is_some());
        all.sort_by_key(|bundle| std::cmp::Reverse(bundle.last_modified));
        Ok(all)
    }

    /// The whole history of `commit`, read from its start.
    pub async fn bundle(&self, commit: &str) -> Result<std::fs::File> {
        let mut file = self.repository.scratch()?;
        write!(file, "# v2 git bundle\n{commit} {MAIN}\n\n")?;
        let pack = self.repository.git(&[
            "pack-objects",
            "-q",
            "--revs",
            "--stdout",
            "--delta-base-offset",
        ]);
        pack.input(format!("{commit}\n"))
            .writing(file.try_clone()?)
            .bytes()
            .await?;
        Ok(file.rewind().map(|()| file)?)
    }

    /// Merges what the mirror has into the repository, whether or not the two are related. Returns whether it had any.
    pub async fn restore(&self) -> Result<bool> {
        let _storing = self.storing.lock().await;
        self.forget_here().await?;
        self.take_mirror(true).await
    }

    pub(crate) async fn take_mirror(&self, even_unrelated: bool) -> Result<bool> {
        let mut bundles = self.bundles(MAIN).await?;
        if bundles.is_empty()
            && let Some(branch) = self.settings.storage.read(&self.key("HEAD")?).await?
        {
            bundles = self
                .bundles(String::from_utf8_lossy(&branch).trim())
                .await?;
        }
        self.take_all(&bundles, even_unrelated)
            .await
            .map(|()| !bundles.is_empty())
    }

    async fn take_all(&self, bundles: &[ObjectMeta], even_unrelated: bool) -> Result<()> {
        for (place, (bundle, commit)) in bundles
            .iter()
            .filter_map(|bundle| Some((bundle, commit_of(bundle)?)))
            .enumerate()
        {
            let is_known = (self.is_forgetting()
                && self.record().sent.iter().any(|sent| sent == commit))
                || self.repository.has(commit).await?;
            // An older one that is unrelated is what a crash left of a history that has been forgotten.
            if !is_known
                && !self
                    .take(bundle, commit, even_unrelated && place == 0)
                    .await?
                && place == 0
            {
                return Err(Error::Conflict("it holds a history that this memory has not, so it is left as it is; `dormouse memory restore` merges the two".into()));
            }
            // Once history has been rewritten, only this says that it may be replaced.
            if self.record().sent.iter().all(|sent| sent != commit) {
                self.change_record(|record| record.sent.push(commit.into()))
                    .await?;
            }
        }
        Ok(())
    }

    /// Whether it was taken.
    async fn take(&self, bundle: &ObjectMeta, commit: &str, even_unrelated: bool) -> Result<bool> {
        let (repository, damaged) = (&self.repository, |why: &str| {
            Error::Outside(format!("the mirror's {commit}.bundle is damaged: {why}"))
        });
        if bundle.size > repository.max_size {
            return Err(Error::TooLarge(format!(
                "the mirror is over the limit of {} MiB, which `memory.max_size` sets",
                repository.max_size >> 20
            )));
        }
        let mut file = self
            .settings
            .storage
            .download(&bundle.location, repository.scratch()?)
            .await?;
        let head = std::io::BufReader::new(std::io::Read::take(&file, 1 << 20))
            .split(b'\n')
            .map_while(Result::ok);
        let pack = head
            .take_while(|line| !line.is_empty())
            .map(|line| line.len() as u64 + 1)
            .sum::<u64>()
            + 1;
        file.seek(SeekFrom::Start(pack))?;

        let apart = tempfile::Builder::new()
            .prefix("incoming-")
            .tempdir_in(&repository.path)?;
        fs_err::create_dir(apart.path().join("pack"))?;
        let ours = quoted(
            repository
                .path
                .join("objects")
                .as_os_str()
                .as_encoded_bytes(),
        );
        let git = |arguments: &[&str]| {
            repository
                .git(arguments)
                .env("GIT_OBJECT_DIRECTORY", apart.path())
        };
        for step in [
            git(&["index-pack", "--stdin"]).reading(file),
            git(&["rev-list", "--objects", "--quiet", commit]),
        ] {
            let ran = step.status().await?;
            (ran.code == Some(0))
                .then_some(())
                .ok_or_else(|| damaged(&ran.complaint))?;
        }
        let (writer, head) = (repository.writer().await, self.head());
        let is_related = git(&["merge-base", &head, commit])
            .env("GIT_ALTERNATE_OBJECT_DIRECTORIES", &ours)
            .maybe()
            .await?
            .is_some();
        if !is_related && !even_unrelated {
            return Ok(false);
        }
        repository.take_packs(apart.path())?;
        let is_empty = repository
            .git(&["rev-list", "--count", "-2", &head])
            .text()
            .await?
            == "1"
            && self.folder("").await?.is_empty();
        if is_empty {
            writer.set_head(commit).await.map(|()| true)
        } else {
            writer.land(commit).await.map(|_| true)
        }
    }

    async fn lock_mirror(&self, lock: &Path) -> Result<()> {
        let (storage, mark) = (
            &self.settings.storage,
            self.store.token("the lock on a mirror"),
        );
        let create = async || {
            storage
                .objects
                .put_opts(lock, mark.clone().into(), PutMode::Create.into())
                .await
        };
        match create().await {
            Err(object_store::Error::AlreadyExists { .. }) => {}
            created => return Ok(created.map(drop)?),
        }
        let age = dormouse_base::now()
            - storage
                .objects
                .head(lock)
                .await?
                .last_modified
                .timestamp_millis();
        if age < STALE_MS
            && storage
                .read(lock)
                .await?
                .is_some_and(|held| held != mark.as_bytes())
        {
            return Err(Error::Outside("someone else is pushing to it".into()));
        }
        storage.remove(lock).await?;
        Ok(create().await.map(drop)?)
    }

    /// What someone else has pushed there is merged first.
    pub(crate) async fn mirror(&self) -> Result<()> {
        let (storage, lock) = (
            &self.settings.storage,
            self.key(&format!("{MAIN}/LOCK#.lock"))?,
        );
        self.lock_mirror(&lock).await?;
        let replace = async {
            fault::step("mirror.locked")?;
            let bundles = self.bundles(MAIN).await?;
            // One that began during an outage has yet to meet its mirror.
            let record = self.record();
            self.take_all(
                &bundles,
                record.mirrored.is_none() && record.sent.is_empty() && !self.is_forgetting(),
            )
            .await?;
            let head = self.head();
            let sent = bundles
                .iter()
                .filter_map(commit_of)
                .chain([&*head])
                .map(Into::into)
                .collect();
            self.change_record(|record| {
                (record.sent, record.mirrored) = (
                    sent,
                    record
                        .mirrored
                        .take()
                        .map(|(_, time)| (String::new(), time)),
                )
            })
            .await?;
            if bundles
                .iter()
                .all(|bundle| commit_of(bundle) != Some(&head))
            {
                let bundle = self.bundle(&head).await?;
                storage
                    .upload(self.key(&format!("{MAIN}/{head}.bundle"))?, bundle)
                    .await?;
            }
            fault::step("mirror.uploaded")?;
            storage.objects.put(&self.key("HEAD")?, MAIN.into()).await?;
            for old in bundles
                .iter()
                .filter(|bundle| commit_of(bundle) != Some(&head))
            {
                storage.remove(&old.location).await?;
            }
            Ok(fault::step("mirror.replaced").map(|()| head)?)
        };
        let replaced: Result<String> = replace.await;
        let head = storage.remove(&lock).await.and(replaced)?;
        self.change_record(|record| {
            (record.sent, record.mirrored) =
                (vec![head.clone()], Some((head, dormouse_base::now())))
        })
        .await
    }
}
