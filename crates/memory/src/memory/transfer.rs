//! Git's smart HTTP. Fetching is git's own. A push is read here, kept apart until it has been checked, and then merged.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use fs_err as fs;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::OwnedSemaphorePermit;

use crate::git::{Git, is_commit_id};
use crate::repository::{
    MAIN, MAX_FILE, MAX_FILES, NOTHING, Repository, check_path, read_changes, size_of,
};
use crate::{Error, Memory, Result, text};

/// A push to this is never out of date, since it is merged into `main`.
const FOR_MAIN: &str = "refs/for/main";

const PUSH_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Fetch,
    Push,
}

impl Service {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Fetch, Self::Push]
            .into_iter()
            .find(|service| service.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fetch => "git-upload-pack",
            Self::Push => "git-receive-pack",
        }
    }
}

fn line(text: impl AsRef<[u8]>) -> Vec<u8> {
    [
        format!("{:04x}", text.as_ref().len() + 4).as_bytes(),
        text.as_ref(),
    ]
    .concat()
}

#[derive(Debug, PartialEq)]
struct Update {
    old: String,
    new: String,
    name: String,
}

/// The updates, whether the client takes messages beside the result, and where the pack starts.
fn read_updates(start: &[u8]) -> Option<(Vec<Update>, bool, usize)> {
    let (mut updates, mut has_bands, mut at) = (Vec::new(), false, 0);
    loop {
        let length =
            usize::from_str_radix(str::from_utf8(start.get(at..at + 4)?).ok()?, 16).ok()?;
        if length == 0 {
            return Some((updates, has_bands, at + 4));
        }
        let text = str::from_utf8(start.get(at + 4..at + length)?).ok()?;
        let (command, abilities) = text.split_once('\0').unwrap_or((text, ""));
        has_bands |= abilities.contains("side-band-64k");
        match command.trim_end().split(' ').collect::<Vec<_>>()[..] {
            ["shallow", _] => {}
            [old, new, name]
                if is_commit_id(old)
                    && is_commit_id(new)
                    && name.len() < 300
                    && updates.len() < 100 =>
            {
                updates.push(Update {
                    old: old.into(),
                    new: new.into(),
                    name: name.into(),
                })
            }
            _ => return None,
        }
        at += length;
    }
}

impl Memory {
    /// The answer to `GET info/refs`.
    pub async fn advertise(&self, service: Service) -> Result<Vec<u8>> {
        let _turn = self.transfers.acquire().await;
        let refs = match service {
            Service::Fetch => {
                self.repository
                    .git(&[
                        "upload-pack",
                        "--stateless-rpc",
                        "--advertise-refs",
                        &self.repository.path.to_string_lossy(),
                    ])
                    .bytes()
                    .await?
            }
            Service::Push => [
                line(format!(
                    "{} {MAIN}\0report-status delete-refs side-band-64k ofs-delta\n",
                    self.head()
                )),
                b"0000".into(),
            ]
            .concat(),
        };
        Ok([
            line(format!("# service={}\n", service.name())),
            b"0000".into(),
            refs,
        ]
        .concat())
    }

    /// The answer is written to a file first, so that a client which does not read it holds no process. Keep the permit
    /// for as long as the file.
    pub async fn fetch(&self, request: Vec<u8>) -> Result<(tokio::fs::File, OwnedSemaphorePermit)> {
        let permit = self
            .spools
            .clone()
            .acquire_owned()
            .await
            .map_err(anyhow::Error::from)?;
        let (_turn, mut answer) = (self.transfers.acquire().await, self.repository.scratch()?);
        let git = self.repository.git(&[
            "upload-pack",
            "--stateless-rpc",
            &self.repository.path.to_string_lossy(),
        ]);
        git.input(request)
            .writing(answer.try_clone()?)
            .status()
            .await?;
        Ok(answer.rewind().map(|()| (answer.into(), permit))?)
    }

    /// Returns the answer, in which a refusal has its reason. What it accepts is durable by then.
    pub async fn push(&self, request: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
        let (_turn, mut body) = (self.spools.acquire().await, self.repository.scratch()?);
        let mut spool = tokio::fs::File::from_std(body.try_clone()?);
        let mut request = request.take(
            self.repository
                .max_size
                .saturating_sub(self.repository.size())
                + (64 << 10),
        );
        let read = async {
            let size = tokio::io::copy(&mut request, &mut spool).await?;
            // A client that is still sending would not see the reason.
            request.set_limit(u64::MAX);
            tokio::io::copy(&mut request, &mut tokio::io::sink())
                .await
                .map(|_| size)
        };
        let size = tokio::time::timeout(PUSH_PATIENCE, read)
            .await
            .map_err(std::io::Error::from)??;
        let mut start = Vec::new();
        body.rewind()
            .and_then(|()| (&mut body).take(64 << 10).read_to_end(&mut start))?;
        let (updates, has_bands, pack) =
            read_updates(&start).ok_or_else(|| Error::Invalid("that is not a git push".into()))?;
        body.seek(SeekFrom::Start(pack as u64))?;
        let landed = match &updates[..] {
            // Before a large push, git tries an empty one.
            [] => return Ok(Vec::new()),
            [update] => {
                async {
                    let _room = self.take_room(size).await?;
                    self.repository.receive(update, body).await
                }
                .await
            }
            _ => Err(Error::Invalid("a memory has only the branch `main`".into())),
        };
        let mut report = line("unpack ok\n");
        for Update { name, .. } in &updates {
            report.extend(line(match &landed {
                Ok(_) => format!("ok {name}\n"),
                Err(error) => format!("ng {name} {}\n", text::shown(error.to_string())),
            }));
        }
        report.extend(b"0000");
        if !has_bands {
            return Ok(report);
        }
        let warn = |path: &String| {
            line(format!(
                "\x02conflict in {}: both sides are kept; run `git pull`, settle it and commit\n",
                text::shown(path)
            ))
        };
        let warnings = landed.iter().flatten().take(20).flat_map(warn);
        Ok(warnings
            .chain(
                report
                    .chunks(60_000)
                    .flat_map(|part| line([b"\x01", part].concat())),
            )
            .chain(*b"0000")
            .collect())
    }
}

impl Repository {
    async fn receive(
        &self,
        Update { old, new, name }: &Update,
        pack: std::fs::File,
    ) -> Result<Vec<String>> {
        let refuse = |why: &str| Err(Error::Invalid(why.into()));
        if ![MAIN, FOR_MAIN].contains(&&**name) || new == NOTHING {
            return refuse("a memory has only the branch `main`, which cannot be deleted");
        }
        let writer = self.writer().await;
        let (apart, head) = (
            tempfile::Builder::new()
                .prefix("incoming-")
                .tempdir_in(&self.path)?,
            self.head(),
        );
        fs::create_dir(apart.path().join("pack"))?;
        let alone = |arguments: &[&str]| {
            self.git(arguments)
                .env("GIT_OBJECT_DIRECTORY", apart.path())
        };
        // In quotes, a colon in the home's path is no separator.
        let ours =
            crate::repository::quoted(self.path.join("objects").as_os_str().as_encoded_bytes());
        let git = |arguments: &[&str]| -> Git {
            alone(arguments).env("GIT_ALTERNATE_OBJECT_DIRECTORIES", &ours)
        };

        let unpacked = git(&["index-pack", "--stdin", "--fix-thin", "--strict"])
            .reading(pack)
            .status()
            .await?;
        if unpacked.code != Some(0) {
            return refuse(&format!(
                "it holds what git refuses: {}",
                unpacked.complaint
            ));
        }
        let (commit, range) = (format!("{new}^{{commit}}"), format!("{head}..{new}"));
        let (sizes, found, roots, whole) = tokio::try_join!(
            alone(&[
                "cat-file",
                "--batch-all-objects",
                "--unordered",
                "--batch-check=%(objectsize)"
            ])
            .text(),
            git(&["rev-parse", "-q", "--verify", &commit]).maybe(),
            git(&["rev-list", "-1", "--max-parents=0", &range]).status(),
            git(&["rev-list", "--objects", "--quiet", &range]).status(),
        )?;
        if found.as_ref() != Some(new) || whole.code != Some(0) || !roots.output.is_empty() {
            return refuse(
                "it has history that this memory has not, or has forgotten; clone it again, and copy your changes over",
            );
        }
        if name == MAIN
            && git(&["merge-base", "--is-ancestor", old, new])
                .status()
                .await?
                .code
                != Some(0)
        {
            return refuse("a memory's history cannot be rewritten; pull, and push again");
        }
        if sizes
            .lines()
            .any(|size| !size.parse().is_ok_and(|size: u64| size <= MAX_FILE))
        {
            return refuse(&format!(
                "it has a file over the limit of {} MiB; take that out of the commits",
                MAX_FILE >> 20
            ));
        }
        let too_large = format!(
            "it expands past {MAX_FILES} files or {} MiB",
            self.max_size >> 20
        );
        let log = [
            "log",
            "--raw",
            "-z",
            "--no-abbrev",
            "--no-renames",
            "--diff-merges=first-parent",
            "--format=",
            &range,
        ];
        let Ok(listed) = git(&log).bytes().await else {
            return refuse(&too_large);
        };
        let (mut changed, mut seen) = (read_changes(&listed), std::collections::HashSet::new());
        changed.retain(|change| change.blob.is_some() && seen.insert(change.path.clone()));
        changed
            .iter()
            .try_for_each(|change| check_path(&change.path))?;
        let blobs: Vec<_> = changed
            .iter()
            .filter_map(|change| change.blob.as_deref())
            .collect();
        let expanded = match blobs.len() as u64 {
            count if count * MAX_FILE <= self.max_size => 0,
            _ => git(&["cat-file", "--batch-check=%(objectsize)", "--buffer"])
                .input(blobs.join("\n"))
                .text()
                .await?
                .lines()
                .flat_map(str::parse::<u64>)
                .sum(),
        };
        if blobs.len() > MAX_FILES || expanded > self.max_size {
            return refuse(&too_large);
        }
        self.check_room(size_of(apart.path()))?;
        self.take_packs(apart.path())?;
        writer.land(new).await
    }

    /// Git sees a pack once its index is there, so that goes last.
    pub(crate) fn take_packs(&self, objects: &Path) -> std::io::Result<()> {
        let mut files: Vec<_> = fs::read_dir(objects.join("pack"))?.flatten().collect();
        files.sort_by_key(|file| {
            file.path()
                .extension()
                .is_some_and(|ending| ending == "idx")
        });
        files.iter().try_for_each(|file| {
            fs::rename(
                file.path(),
                self.path.join("objects/pack").join(file.file_name()),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_push_is_refused_or_names_only_commits(place in 0usize..130, byte: u8, cut in 0usize..140) {
            let mut push = [line(format!("{NOTHING} {} {MAIN}\0 side-band-64k", "a".repeat(40))), b"0000PACK".into()].concat();
            prop_assert_eq!(read_updates(&push).map(|(updates, bands, pack)| (updates.len(), bands, pack)), Some((1, true, push.len() - 4)));
            push.get_mut(place).into_iter().for_each(|old| *old = byte);
            push.truncate(cut);
            for update in read_updates(&push).into_iter().flat_map(|read| read.0) {
                prop_assert!(is_commit_id(&update.old) && is_commit_id(&update.new));
            }
        }
    }
}
