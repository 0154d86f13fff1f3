//! Who changed what, and undoing it.

use crate::git::is_commit_id;
use crate::repository::check_path;
use crate::{Author, Error, Memory, Result, text};

const MAX_SHOWN: usize = 20;
const MAX_PATCH: u64 = 512 << 10;

pub struct Commit {
    pub id: String,
    pub author: String,
    /// `sandbox`, `person` or `server`, by its address. An author writes that themselves.
    pub by: &'static str,
    /// In Unix milliseconds.
    pub time: i64,
    pub subject: String,
    /// The first few.
    pub paths: Vec<String>,
}

pub struct FileChange {
    pub path: String,
    /// The hunks of a unified diff. Empty for what is not text, and past the limit.
    pub patch: String,
}

impl Memory {
    /// Newest first, without merges. With `is_brief`, without the server's own.
    pub async fn log(
        &self,
        path: Option<&str>,
        skip: u32,
        limit: u32,
        is_brief: bool,
    ) -> Result<Vec<Commit>> {
        path.iter()
            .try_for_each(|path| check_path(path.as_bytes()))?;
        let (skip, limit, head) = (
            format!("--skip={skip}"),
            format!("--max-count={}", limit.min(1000)),
            self.head(),
        );
        let mut words = vec![
            "log",
            "--no-merges",
            "--full-history",
            "--date-order",
            "--no-renames",
            "--name-only",
            "-z",
            "--format=%x00%H%x00%an%x00%ae%x00%at%x00%s",
            &skip,
            &limit,
        ];
        words.extend(
            is_brief
                .then_some(["--perl-regexp", "--author=^(?!dormouse <dormouse@server)"])
                .into_iter()
                .flatten(),
        );
        words.extend([&*head, "--"].into_iter().chain(path));
        let listed = self.repository.git(&words).text().await?;
        let (mut fields, mut commits) = (listed.split('\0').skip(1), Vec::new());
        while let [
            Some(id),
            Some(author),
            Some(address),
            Some(time),
            Some(subject),
        ] = [(); 5].map(|()| fields.next())
        {
            let paths: Vec<_> = fields
                .by_ref()
                .take_while(|path| !path.is_empty())
                .collect();
            commits.push(Commit {
                id: id.into(),
                author: text::shown(author),
                by: ["sandbox", "server"]
                    .into_iter()
                    .find(|kind| address.ends_with(&format!("@{kind}.invalid")))
                    .unwrap_or("person"),
                time: time
                    .parse::<i64>()
                    .unwrap_or_default()
                    .clamp(0, 200_000_000_000)
                    * 1000,
                subject: text::shown(subject),
                paths: paths
                    .iter()
                    .take(MAX_SHOWN)
                    .map(|path| path.trim_start_matches('\n').into())
                    .collect(),
            });
        }
        Ok(commits)
    }

    /// From all of its id, or the start.
    async fn find_commit(&self, given: &str) -> Result<String> {
        let is_hex =
            (4..=40).contains(&given.len()) && given.bytes().all(|byte| byte.is_ascii_hexdigit());
        let name = format!("{}^{{commit}}", if is_hex { given } else { "none" });
        let found = self
            .repository
            .git(&["rev-parse", "-q", "--verify", &name])
            .text()
            .await
            .unwrap_or_default();
        let is_there = is_commit_id(&found) && self.repository.has(&found).await?;
        is_there.then_some(found).ok_or_else(|| {
            Error::Missing(format!("the memory has no commit `{}`", text::shown(given)))
        })
    }

    /// The first thousand files that a commit has changed.
    pub async fn show(&self, commit: &str) -> Result<Vec<FileChange>> {
        let commit = self.find_commit(commit).await?;
        let diff = |how: &[&str]| {
            self.repository.git(
                &[
                    &[
                        "diff-tree",
                        "-r",
                        "--root",
                        "--no-commit-id",
                        "--no-renames",
                    ],
                    how,
                    &[&commit],
                ]
                .concat(),
            )
        };
        let (names, patch) = tokio::try_join!(
            diff(&["-z", "--name-only"]).text(),
            diff(&["-p", "--no-ext-diff", "--no-textconv"]).up_to(MAX_PATCH)
        )?;
        let patch = format!("\n{}", String::from_utf8_lossy(&patch.output));
        // A file that becomes a link is given twice, under the same heading.
        let mut parts: Vec<_> = patch.split("\ndiff --git ").skip(1).collect();
        parts.dedup_by_key(|part| part.lines().next());
        let hunks = parts
            .into_iter()
            .map(|part| part.find("\n@@").map_or("", |start| &part[start + 1..]))
            .chain(std::iter::repeat(""));
        Ok(names
            .split_terminator('\0')
            .zip(hunks)
            .take(1000)
            .map(|(path, patch)| FileChange {
                path: path.into(),
                patch: patch.into(),
            })
            .collect())
    }

    /// Adds a commit that takes back what this one did, and keeps what has been done since.
    pub async fn undo(&self, by: &str, commit: &str) -> Result<()> {
        let (commit, head, repository) = (
            self.find_commit(commit).await?,
            self.head(),
            &self.repository,
        );
        let about = repository
            .git(&["log", "-1", "--format=%P%n%s", &commit])
            .text()
            .await?;
        let Some((parent, subject)) = about
            .split_once('\n')
            .or(Some((&about, "")))
            .filter(|(parent, _)| is_commit_id(parent))
        else {
            return Err(Error::Invalid(
                "the first commit, and a merge, cannot be undone".into(),
            ));
        };
        // Two children of the commit, one as things were and one as they are, merge to the result.
        let mut sides = Vec::new();
        for state in [parent, &head] {
            sides.push(
                repository
                    .git(&[
                        "commit-tree",
                        "-p",
                        &commit,
                        "-m",
                        "Side",
                        &format!("{state}^{{tree}}"),
                    ])
                    .text()
                    .await?,
            );
        }
        let merged = repository
            .git(&[
                "merge-tree",
                "--write-tree",
                "--no-messages",
                &sides[0],
                &sides[1],
            ])
            .maybe()
            .await?;
        let tree = merged.ok_or_else(|| {
            Error::Conflict("the same lines have been changed since; edit the note instead".into())
        })?;
        let mut changes = repository.changes()?;
        changes.place(b"", "040000", &tree)?;
        repository
            .change(
                &head,
                Author::Person(by),
                &format!("Undo “{}”", text::shown(subject)),
                changes,
            )
            .await
            .map(drop)
    }
}
