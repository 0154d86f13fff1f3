//! Moves `main`, by a fast-forward or by a merge that never fails on a conflict.

use std::io::{self, Write};
use std::path::Path;

use anyhow::anyhow;
use dormouse_base::blocking;
use fs_err as fs;
use tokio::sync::{MutexGuard, watch};

use super::changes::{Author, Changes};
use super::{MAIN, Repository};
use crate::error::Result;
use crate::git::is_object_id;
use crate::text;

/// How many conflicting paths a merge's message lists.
const MAX_LISTED: usize = 20;
/// The stages under which `git merge-tree` lists the two sides of a conflict.
const OUR_STAGE: &str = "2";
const THEIR_STAGE: &str = "3";

/// The exclusive right to move `main`.
pub struct Writer<'a> {
    repository: &'a Repository,
    _guard: MutexGuard<'a, ()>,
}

impl Repository {
    /// Waits for the right to move `main`.
    pub async fn writer(&self) -> Writer<'_> {
        let guard = self.write_lock.lock().await;
        Writer {
            repository: self,
            _guard: guard,
        }
    }
}

impl Writer<'_> {
    /// Points `main` at `commit`, whose objects must all be durable.
    pub async fn set_head(&self, commit: &str) -> Result<()> {
        let path = self.repository.path.clone();
        let head = self.repository.head.clone();
        let commit = commit.to_owned();
        // One task changes the file and the cached head, so they agree even if the caller has gone.
        blocking(move || write_head(&path, commit, &head)).await?;
        Ok(())
    }

    /// Makes `commit` part of `main`. Returns the paths that conflict, where both sides are kept.
    pub async fn merge(&self, commit: &str) -> Result<Vec<String>> {
        let head = self.repository.head();
        let git = self.repository.git(&["merge-base", &head, commit]);
        let base = git.optional_text().await?;

        if base.as_deref() == Some(commit) {
            return Ok(Vec::new());
        }
        if base.as_deref() == Some(head.as_str()) {
            self.set_head(commit).await?;
            return Ok(Vec::new());
        }
        self.merge_diverged(&head, commit).await
    }

    async fn merge_diverged(&self, head: &str, commit: &str) -> Result<Vec<String>> {
        let repository = self.repository;
        let git = repository.git(&[
            "merge-tree",
            "--write-tree",
            "-z",
            "--no-messages",
            "--allow-unrelated-histories",
            head,
            commit,
        ]);
        let output = git.output().await?;
        let Some(merged) = MergedTree::parse(&output.stdout) else {
            return Err(anyhow!("cannot merge, which needs git 2.38: {}", output.stderr).into());
        };

        let mut changes = repository.new_changes()?;
        changes.replace_tree(&merged.tree)?;
        self.keep_dropped_sides(&merged, &mut changes).await?;

        let conflicts = merged.conflicting_paths();
        let message = merge_message(&conflicts);
        let merge = repository
            .create_commit(&[head, commit], Author::Server, &message, changes)
            .await?;
        self.set_head(&merge).await?;
        Ok(conflicts)
    }

    /// A file that is not text gets no conflict markers, and git keeps only our side of it. This
    /// puts their side next to ours, under another name.
    async fn keep_dropped_sides(&self, merged: &MergedTree, changes: &mut Changes) -> Result<()> {
        for pair in merged.sides.windows(2) {
            let ours = &pair[0];
            let theirs = &pair[1];
            if ours.stage != OUR_STAGE || theirs.stage != THEIR_STAGE || ours.path != theirs.path {
                continue;
            }

            let object = [merged.tree.as_bytes(), b":", ours.path.as_slice()].concat();
            let git = self
                .repository
                .git(&["cat-file", "--batch-check=%(objectname)", "-z"]);
            let kept_blob = git.input(object).text().await?;
            if kept_blob == ours.blob {
                let path = conflict_copy_path(&theirs.path, &theirs.blob);
                changes.put_object(&path, &theirs.mode, &theirs.blob)?;
            }
        }
        Ok(())
    }
}

fn write_head(repository: &Path, commit: String, head: &watch::Sender<String>) -> io::Result<()> {
    fs::File::open(repository.join("objects/pack"))?.sync_all()?;

    let mut file = tempfile::NamedTempFile::new_in(repository)?;
    file.write_all(format!("{commit}\n").as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(repository.join(MAIN))?;
    head.send_replace(commit);

    fs::File::open(repository.join("refs/heads"))?.sync_all()
}

/// What `git merge-tree --write-tree -z` prints.
struct MergedTree {
    tree: String,
    /// Each version of each conflicting file, sorted by path and then by stage.
    sides: Vec<ConflictSide>,
}

struct ConflictSide {
    mode: String,
    blob: String,
    stage: String,
    path: Vec<u8>,
}

impl MergedTree {
    fn parse(stdout: &[u8]) -> Option<Self> {
        let mut fields = stdout.split(|&byte| byte == 0);
        let tree = str::from_utf8(fields.next()?).ok()?;
        if !is_object_id(tree) {
            return None;
        }
        Some(Self {
            tree: tree.to_owned(),
            sides: fields.filter_map(ConflictSide::parse).collect(),
        })
    }

    fn conflicting_paths(&self) -> Vec<String> {
        let mut paths: Vec<String> = self
            .sides
            .iter()
            .map(|side| String::from_utf8_lossy(&side.path).into_owned())
            .collect();
        paths.dedup();
        paths
    }
}

impl ConflictSide {
    /// Parses `MODE BLOB STAGE\tPATH`.
    fn parse(field: &[u8]) -> Option<Self> {
        let tab = memchr::memchr(b'\t', field)?;
        let mut words = str::from_utf8(&field[..tab]).ok()?.split(' ');
        Some(Self {
            mode: words.next()?.to_owned(),
            blob: words.next()?.to_owned(),
            stage: words.next()?.to_owned(),
            path: field[tab + 1..].to_vec(),
        })
    }
}

/// Turns `plan.png` into `plan (conflict 1a2b3c4).png`.
fn conflict_copy_path(path: &[u8], blob: &str) -> Vec<u8> {
    let name_start = memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1);
    let stem_end = match memchr::memrchr(b'.', path) {
        Some(dot) if dot > name_start => dot,
        _ => path.len(),
    };
    let suffix = format!(" (conflict {})", &blob[..7]);
    [&path[..stem_end], suffix.as_bytes(), &path[stem_end..]].concat()
}

fn merge_message(conflicts: &[String]) -> String {
    if conflicts.is_empty() {
        return "Merge".to_owned();
    }
    let mut message = "Merge, keeping both sides of a conflict\n".to_owned();
    for path in conflicts.iter().take(MAX_LISTED) {
        message.push('\n');
        message.push_str(&text::printable(path));
    }
    message
}
