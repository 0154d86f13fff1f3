//! One bare repository with one branch, and the only ways in which that moves.
//!
//! Invariant: `main` moves only to a commit that has the old one in its history, and durably. Forgetting and restoring
//! are the exceptions.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::git::{Git, git, is_commit_id};
use crate::{Error, Result, blocking, text};

pub const MAIN: &str = "refs/heads/main";
pub const MAX_FILE: u64 = 64 << 20;
pub const MAX_FILES: usize = 500_000;
pub const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
pub const NOTHING: &str = "0000000000000000000000000000000000000000";
const MAX_PACKS: usize = 32;

pub struct Repository {
    pub path: PathBuf,
    /// In bytes.
    pub max_size: u64,
    pub head: watch::Sender<String>,
    pub writing: Arc<Mutex<()>>,
}

/// The right to move `main`.
pub struct Writer<'a> {
    pub repository: &'a Repository,
    _alone: MutexGuard<'a, ()>,
}

#[derive(Clone, Copy)]
pub enum Author<'a> {
    Server,
    Person(&'a str),
    Agent(&'a str),
}

/// Changes to files, in the words of `git fast-import`.
pub struct Changes(std::io::BufWriter<std::fs::File>);

/// One path that differs between two commits.
pub struct Changed {
    pub path: Vec<u8>,
    /// Of a plain file that is there afterwards.
    pub blob: Option<String>,
}

/// Refuses what no clone could check out.
pub fn check_path(path: &[u8]) -> Result<()> {
    let is_fit = |part: &[u8]| {
        let plain = String::from_utf8_lossy(part).to_lowercase();
        !matches!(part, b"" | b"." | b"..")
            && part.len() <= 255
            && !part.contains(&0)
            && ![".git", "git~1"].contains(&plain.trim_end_matches([' ', '.']))
    };
    let why = || format!("`{}` cannot be a path in a memory", text::shown(path));
    (path.len() <= 1024 && path.split(|&byte| byte == b'/').all(is_fit))
        .then_some(())
        .ok_or_else(|| Error::Invalid(why()))
}

pub fn quoted(path: &[u8]) -> String {
    format!(
        "\"{}\"",
        path.iter()
            .map(|byte| format!("\\{byte:03o}"))
            .collect::<String>()
    )
}

impl Changes {
    pub fn write(&mut self, path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Result<()> {
        self.copy(
            path.as_ref(),
            "100644",
            content.as_ref().len() as u64,
            content.as_ref(),
        )
    }

    pub fn copy(
        &mut self,
        path: &[u8],
        mode: &str,
        size: u64,
        content: impl std::io::Read,
    ) -> Result<()> {
        check_path(path)?;
        if size > MAX_FILE {
            return Err(Error::TooLarge(format!(
                "`{}` is over the limit of {} MiB for a file",
                text::shown(path),
                MAX_FILE >> 20
            )));
        }
        writeln!(self.0, "M {mode} inline {}\ndata {size}", quoted(path))?;
        let copied = std::io::copy(&mut content.take(size), &mut self.0)?;
        (copied == size)
            .then_some(())
            .ok_or_else(|| Error::Invalid(format!("`{}` is cut short", text::shown(path))))
    }

    pub fn place(&mut self, path: &[u8], mode: &str, blob: &str) -> Result<()> {
        Ok(writeln!(self.0, "M {mode} {blob} {}", quoted(path))?)
    }

    pub fn remove(&mut self, path: impl AsRef<[u8]>) -> Result<()> {
        check_path(path.as_ref())?;
        Ok(writeln!(self.0, "D {}", quoted(path.as_ref()))?)
    }
}

pub fn size_of(folder: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(about) if about.is_dir() => size_of(&entry.path()),
        about => about.map_or(0, |about| about.len()),
    };
    std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(size)
        .sum()
}

/// Makes an empty one, with no hooks.
pub fn lay_out(path: &Path) -> std::io::Result<()> {
    ["objects/pack", "refs/heads"]
        .iter()
        .try_for_each(|folder| fs::create_dir_all(path.join(folder)))?;
    dormouse_base::write_private(
        &path.join("config"),
        b"[core]\nrepositoryformatversion = 0\nbare = true\n",
    )?;
    dormouse_base::write_private(&path.join("HEAD"), format!("ref: {MAIN}\n").as_bytes())?;
    path.ancestors()
        .skip(1)
        .take(2)
        .try_for_each(|folder| fs::File::open(folder)?.sync_all())
}

impl Repository {
    /// Its head is empty until it has a commit.
    pub fn open(path: PathBuf, max_size: u64) -> Self {
        let head = std::fs::read_to_string(path.join(MAIN))
            .unwrap_or_default()
            .trim()
            .to_owned();
        Self {
            path,
            max_size,
            head: watch::Sender::new(head),
            writing: Arc::default(),
        }
    }

    pub fn git(&self, arguments: &[&str]) -> Git {
        git(&self.path, arguments)
    }

    pub fn head(&self) -> String {
        self.head.borrow().clone()
    }

    pub fn size(&self) -> u64 {
        size_of(&self.path.join("objects"))
    }

    pub fn check_room(&self, more: u64) -> Result<()> {
        let why = || {
            format!(
                "the memory would be over its limit of {} MiB, history included; `dormouse memory forget --path` removes a file from all of it",
                self.max_size >> 20
            )
        };
        (self.size() + more <= self.max_size)
            .then_some(())
            .ok_or_else(|| Error::TooLarge(why()))
    }

    pub async fn writer(&self) -> Writer<'_> {
        Writer {
            _alone: self.writing.lock().await,
            repository: self,
        }
    }

    /// A file with no name, on the home's disk.
    pub fn scratch(&self) -> std::io::Result<std::fs::File> {
        tempfile::tempfile_in(&self.path)
    }

    pub fn changes(&self) -> Result<Changes> {
        Ok(Changes(std::io::BufWriter::new(self.scratch()?)))
    }

    /// Whether `commit` is in the history of `main`.
    pub async fn has(&self, commit: &str) -> Result<bool> {
        Ok(is_commit_id(commit)
            && self
                .git(&["merge-base", "--is-ancestor", commit, &self.head()])
                .status()
                .await?
                .code
                == Some(0))
    }

    pub async fn read(&self, commit: &str, path: &str) -> Result<Option<Vec<u8>>> {
        check_path(path.as_bytes())?;
        let ran = self
            .git(&["cat-file", "blob", &format!("{commit}:{path}")])
            .status()
            .await?;
        Ok((ran.code == Some(0)).then_some(ran.output))
    }

    pub async fn read_text(&self, commit: &str, path: &str) -> Result<Option<String>> {
        Ok(self
            .read(commit, path)
            .await?
            .map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// Only below `within`, unless that is empty.
    pub async fn changed(&self, from: &str, to: &str, within: &[&str]) -> Result<Vec<Changed>> {
        let listed = self
            .git(
                &[
                    &["diff-tree", "-r", "-z", "--no-renames", from, to, "--"],
                    within,
                ]
                .concat(),
            )
            .bytes()
            .await?;
        Ok(read_changes(&listed))
    }

    /// Calls `each` with the first `most` bytes of every blob in turn, until it returns false.
    pub async fn read_blobs(
        &self,
        blobs: &[&str],
        most: u64,
        mut each: impl FnMut(usize, Vec<u8>) -> bool,
    ) -> Result<()> {
        let mut child = self
            .git(&["cat-file", "--batch", "--buffer"])
            .input(blobs.join("\n"))
            .spawn()?;
        let mut output = BufReader::new(
            child
                .stdout
                .take()
                .ok_or_else(|| anyhow::anyhow!("git has no output"))?,
        );
        for (place, blob) in blobs.iter().enumerate() {
            let (mut head, mut bytes) = (String::new(), Vec::new());
            output.read_line(&mut head).await?;
            let size = head
                .trim_end()
                .rsplit(' ')
                .next()
                .and_then(|size| size.parse::<u64>().ok());
            let size =
                size.ok_or_else(|| anyhow::anyhow!("the repository lacks the object {blob}"))?;
            (&mut output)
                .take(size.min(most))
                .read_to_end(&mut bytes)
                .await?;
            tokio::io::copy(
                &mut (&mut output).take(size.saturating_sub(most) + 1),
                &mut tokio::io::sink(),
            )
            .await?;
            if !each(place, bytes) {
                break;
            }
        }
        Ok(())
    }

    /// Makes a commit that nothing leads to yet.
    pub async fn commit(
        &self,
        parents: &[&str],
        author: Author<'_>,
        message: &str,
        changes: Changes,
    ) -> Result<String> {
        let (name, domain) = match author {
            Author::Server => ("dormouse", "server"),
            Author::Person(name) => (name, "person"),
            Author::Agent(name) => (name, "sandbox"),
        };
        let (time, mut stream) = (dormouse_base::now() / 1000, self.scratch()?);
        let mut head = format!(
            "commit refs/staged\nmark :1\ncommitter {name} <{name}@{domain}.invalid> {time} +0000\ndata {}\n{message}\n",
            message.len()
        );
        head.extend(
            ["from", "merge"]
                .iter()
                .zip(parents)
                .map(|(word, parent)| format!("{word} {parent}\n")),
        );
        let stream = blocking(move || {
            let mut body = changes.0.into_inner().map_err(std::io::Error::from)?;
            stream
                .write_all(head.as_bytes())
                .and_then(|()| body.rewind())
                .and_then(|()| std::io::copy(&mut body, &mut stream))?;
            stream
                .write_all(b"\nget-mark :1\nreset refs/staged\n\ndone\n")
                .and_then(|()| stream.rewind())?;
            Ok(stream)
        });
        self.git(&["fast-import", "--quiet", "--done"])
            .reading(stream.await?)
            .text()
            .await
    }

    /// Commits on top of `base`, and merges that with whatever has come since. Returns the paths that conflict.
    pub async fn change(
        &self,
        base: &str,
        author: Author<'_>,
        message: &str,
        changes: Changes,
    ) -> Result<Vec<String>> {
        let writer = self.writer().await;
        if base != self.head() && !self.has(base).await? {
            return Err(Error::Conflict(
                "the memory's history has been replaced meanwhile; try again".into(),
            ));
        }
        let commit = self.commit(&[base], author, message, changes).await?;
        match self
            .git(&["diff-tree", "--quiet", base, &commit])
            .maybe()
            .await?
        {
            Some(_) => Ok(Vec::new()),
            None => writer.land(&commit).await,
        }
    }

    /// Joins small packs. It removes no object.
    pub async fn tidy(&self) -> Result<()> {
        if fs::read_dir(self.path.join("objects/pack"))?.count() > 2 * MAX_PACKS {
            let _writer = self.writer().await;
            self.git(&["repack", "-q", "-d", "-n", "--geometric=2"])
                .bytes()
                .await?;
        }
        Ok(())
    }
}

/// From `diff-tree -z`.
pub fn read_changes(listed: &[u8]) -> Vec<Changed> {
    let fields: Vec<_> = listed.split(|&byte| byte == 0).collect();
    let change = |[about, path]: &[&[u8]; 2]| {
        let about: Vec<_> = str::from_utf8(about)
            .unwrap_or_default()
            .split(' ')
            .collect();
        let blob = about
            .get(3)
            .filter(|_| about[1].starts_with("100"))
            .map(|&blob| blob.into());
        Changed {
            path: path.to_vec(),
            blob,
        }
    };
    fields.as_chunks().0.iter().map(change).collect()
}

/// `plan (conflict 1a2b3c4).png`.
fn beside(path: &[u8], blob: &str) -> Vec<u8> {
    let name = path
        .iter()
        .rposition(|&byte| byte == b'/')
        .map_or(0, |slash| slash + 1);
    let dot = path
        .iter()
        .rposition(|&byte| byte == b'.')
        .filter(|&dot| dot > name)
        .unwrap_or(path.len());
    [
        &path[..dot],
        format!(" (conflict {})", &blob[..7]).as_bytes(),
        &path[dot..],
    ]
    .concat()
}

impl Writer<'_> {
    /// For a commit whose objects are all durable.
    pub async fn set_head(&self, commit: &str) -> Result<()> {
        let (path, text) = (self.repository.path.clone(), format!("{commit}\n"));
        let head = self.repository.head.clone();
        // In one task, so that the two agree even if the caller has gone.
        blocking(move || {
            fs::File::open(path.join("objects/pack"))?.sync_all()?;
            let mut file = tempfile::NamedTempFile::new_in(&path)?;
            file.write_all(text.as_bytes())
                .and_then(|()| file.as_file().sync_all())?;
            file.persist(path.join(MAIN))
                .map_err(std::io::Error::from)?;
            head.send_replace(text.trim_end().into());
            Ok(fs::File::open(path.join("refs/heads"))?.sync_all()?)
        })
        .await
    }

    /// Makes `commit` part of `main`. Returns the paths that conflict, where both sides are kept.
    pub async fn land(&self, commit: &str) -> Result<Vec<String>> {
        let (repository, head) = (self.repository, self.repository.head());
        match repository
            .git(&["merge-base", &head, commit])
            .maybe()
            .await?
        {
            Some(base) if base == commit => return Ok(Vec::new()),
            Some(base) if base == head => return self.set_head(commit).await.map(|()| Vec::new()),
            _ => {}
        }
        let merged = repository
            .git(&[
                "merge-tree",
                "--write-tree",
                "-z",
                "--no-messages",
                "--allow-unrelated-histories",
                &head,
                commit,
            ])
            .status()
            .await?;
        let mut fields = merged.output.split(|&byte| byte == 0);
        let tree = fields
            .next()
            .and_then(|tree| str::from_utf8(tree).ok())
            .filter(|tree| is_commit_id(tree));
        let tree = tree.ok_or_else(|| {
            anyhow::anyhow!("cannot merge, which needs git 2.38: {}", merged.complaint)
        })?;

        let (mut changes, mut conflicts, mut ours) = (repository.changes()?, Vec::new(), None);
        changes.place(b"", "040000", tree)?;
        for field in fields {
            let Some(tab) = memchr::memchr(b'\t', field) else {
                continue;
            };
            let (about, path) = (
                String::from_utf8_lossy(&field[..tab]).into_owned(),
                &field[tab + 1..],
            );
            conflicts.push(String::from_utf8_lossy(path).into_owned());
            match about.split(' ').collect::<Vec<_>>()[..] {
                [_, blob, "2"] => ours = Some((path, blob.to_owned())),
                // What is not text gets no marks, and git keeps only our side of it.
                [mode, blob, "3"]
                    if let Some((_, own)) = ours.as_ref().filter(|(own, _)| *own == path) =>
                {
                    let kept = repository
                        .git(&["cat-file", "--batch-check=%(objectname)", "-z"])
                        .input([tree.as_bytes(), b":", path].concat());
                    if kept.text().await? == *own {
                        changes.place(&beside(path, blob), mode, blob)?;
                    }
                }
                _ => {}
            }
        }
        conflicts.dedup();
        let listed: String = conflicts
            .iter()
            .take(20)
            .map(|path| format!("\n{}", text::shown(path)))
            .collect();
        let message = if conflicts.is_empty() {
            "Merge".into()
        } else {
            format!("Merge, keeping both sides of a conflict\n{listed}")
        };
        self.set_head(
            &repository
                .commit(&[&head, commit], Author::Server, &message, changes)
                .await?,
        )
        .await?;
        Ok(conflicts)
    }
}
