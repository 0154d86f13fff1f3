//! Who changed what, and undoing it.

use super::Memory;
use crate::error::{Error, Result};
use crate::git::{Git, is_object_id};
use crate::repository::{Author, check_path};
use crate::text;

const MAX_COMMITS: u32 = 1000;
const MAX_PATHS_PER_COMMIT: usize = 20;
const MAX_SHOWN_FILES: usize = 1000;
const MAX_PATCH_BYTES: u64 = 512 << 10;
/// An author writes a commit's time, so it is kept to what can be shown as a date.
const MAX_UNIX_SECONDS: i64 = 200_000_000_000;

pub struct Commit {
    pub id: String,
    pub author: String,
    pub by: AuthorKind,
    /// When the commit was written, in Unix milliseconds.
    pub time: i64,
    pub subject: String,
    /// The first few paths that the commit has changed.
    pub paths: Vec<String>,
}

/// What a commit's address says of its author. Authors write that themselves, so it proves nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuthorKind {
    Sandbox,
    Person,
    Server,
}

impl AuthorKind {
    fn of(address: &str) -> Self {
        if address.ends_with("@sandbox.invalid") {
            Self::Sandbox
        } else if address.ends_with("@server.invalid") {
            Self::Server
        } else {
            Self::Person
        }
    }
}

/// Which commits a log lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFilter {
    All,
    /// Leaves out the server's own commits, such as the timeline's.
    WithoutServer,
}

pub struct FileChange {
    pub path: String,
    /// The hunks of a unified diff. It is empty for a file that is not text, and past the limit.
    pub patch: String,
}

impl Memory {
    /// Lists commits, newest first and without merges: all, or only those that change `path`.
    pub async fn log(
        &self,
        path: Option<&str>,
        skip: u32,
        limit: u32,
        filter: LogFilter,
    ) -> Result<Vec<Commit>> {
        if let Some(path) = path {
            check_path(path.as_bytes())?;
        }
        let mut git = self.repository.git(&[
            "log",
            "--no-merges",
            "--full-history",
            "--date-order",
            "--no-renames",
            "--name-only",
            "-z",
            "--format=%x00%H%x00%an%x00%ae%x00%at%x00%s",
            &format!("--skip={skip}"),
            &format!("--max-count={}", limit.min(MAX_COMMITS)),
        ]);
        if filter == LogFilter::WithoutServer {
            git = git.args(&["--perl-regexp", "--author=^(?!dormouse <dormouse@server)"]);
        }
        git = git.args(&[&self.head(), "--"]).args(path.as_slice());
        let log = git.text().await?;

        let mut fields = log.split('\0').skip(1);
        let mut commits = Vec::new();
        while let Some(commit) = read_commit(&mut fields) {
            commits.push(commit);
        }
        Ok(commits)
    }

    /// The whole id of a commit of `main`, given its id or the start of that.
    async fn find_commit(&self, given: &str) -> Result<String> {
        let is_hex = given.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hex && (4..=40).contains(&given.len()) {
            let name = format!("{given}^{{commit}}");
            let git = self.repository.git(&["rev-parse", "-q", "--verify", &name]);
            let commit = git.text().await.unwrap_or_default();
            if self.repository.contains(&commit).await? {
                return Ok(commit);
            }
        }
        let given = text::printable(given);
        Err(Error::Missing(format!(
            "the memory has no commit `{given}`"
        )))
    }

    /// The first thousand files that a commit has changed.
    pub async fn show(&self, commit: &str) -> Result<Vec<FileChange>> {
        let commit = self.find_commit(commit).await?;
        let names = self.diff_commit(&commit, &["-z", "--name-only"]);
        let diff = self.diff_commit(&commit, &["-p", "--no-ext-diff", "--no-textconv"]);
        let (names, diff) = tokio::try_join!(names.text(), diff.output_up_to(MAX_PATCH_BYTES))?;

        let diff = format!("\n{}", String::from_utf8_lossy(&diff.stdout));
        let mut patches = hunks_by_file(&diff).into_iter();
        let mut changes = Vec::new();
        for path in names.split_terminator('\0').take(MAX_SHOWN_FILES) {
            changes.push(FileChange {
                path: path.to_owned(),
                patch: patches.next().unwrap_or_default().to_owned(),
            });
        }
        Ok(changes)
    }

    fn diff_commit(&self, commit: &str, options: &[&str]) -> Git {
        let git = self.repository.git(&[
            "diff-tree",
            "-r",
            "--root",
            "--no-commit-id",
            "--no-renames",
        ]);
        git.args(options).args(&[commit])
    }

    /// Adds a commit that takes back what `commit` did, and keeps what has been done since.
    pub async fn undo(&self, by: &str, commit: &str) -> Result<()> {
        let repository = &self.repository;
        let commit = self.find_commit(commit).await?;
        let head = self.head();
        let git = repository.git(&["log", "-1", "--format=%P%n%s", &commit]);
        let summary = git.text().await?;
        let (parent, subject) = summary.split_once('\n').unwrap_or((&summary, ""));
        if !is_object_id(parent) {
            return Err(Error::Invalid(
                "the first commit, and a merge, cannot be undone".into(),
            ));
        }

        // Two children of the commit, one as things were and one as they are, merge to the result.
        let before = self.child_with_files_of(&commit, parent).await?;
        let now = self.child_with_files_of(&commit, &head).await?;
        let git = repository.git(&["merge-tree", "--write-tree", "--no-messages", &before, &now]);
        let Some(tree) = git.optional_text().await? else {
            return Err(Error::Conflict(
                "the same lines have been changed since; edit the note instead".into(),
            ));
        };

        let mut changes = repository.new_changes()?;
        changes.replace_tree(&tree)?;
        let message = format!("Undo “{}”", text::printable(subject));
        repository
            .commit(&head, Author::Person(by), &message, changes)
            .await?;
        Ok(())
    }

    /// Makes a throwaway child of `parent` that has the files of the commit `source`.
    async fn child_with_files_of(&self, parent: &str, source: &str) -> Result<String> {
        let tree = format!("{source}^{{tree}}");
        let git = self
            .repository
            .git(&["commit-tree", "-p", parent, "-m", "Side", &tree]);
        git.text().await
    }
}

/// Reads one commit of the log: five fields, and then its paths up to an empty field.
fn read_commit<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<Commit> {
    let id = fields.next()?;
    let author = fields.next()?;
    let address = fields.next()?;
    let seconds: i64 = fields.next()?.parse().unwrap_or_default();
    let subject = fields.next()?;

    let mut paths = Vec::new();
    for path in fields.take_while(|path| !path.is_empty()) {
        if paths.len() < MAX_PATHS_PER_COMMIT {
            paths.push(path.trim_start_matches('\n').to_owned());
        }
    }
    Some(Commit {
        id: id.to_owned(),
        author: text::printable(author),
        by: AuthorKind::of(address),
        time: seconds.clamp(0, MAX_UNIX_SECONDS) * 1000,
        subject: text::printable(subject),
        paths,
    })
}

/// The hunks of each file in a diff that starts with a line break.
fn hunks_by_file(diff: &str) -> Vec<&str> {
    let mut sections: Vec<&str> = diff.split("\ndiff --git ").skip(1).collect();
    // A file that becomes a link is given twice, under the same heading.
    sections.dedup_by_key(|section| section.lines().next());
    sections.into_iter().map(hunks_of).collect()
}

fn hunks_of(section: &str) -> &str {
    match section.find("\n@@") {
        Some(line_break) => &section[line_break + 1..],
        None => "",
    }
}
