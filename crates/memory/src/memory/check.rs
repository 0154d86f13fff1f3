//! Finds broken links and broken conventions. They are only ever warnings.

use std::collections::HashMap;

use dormouse_base::blocking;

use super::Memory;
use crate::error::Result;
use crate::links::{self, NameTable};
use crate::note::{self, Field, Fields, Frontmatter, Link, Note};
use crate::text;

/// Only notes in these folders are held to the conventions, so that an imported vault's own folders
/// are left in peace.
const CHECKED_FOLDERS: [&str; 5] = ["timeline", "entities", "comms", "workstreams", "knowledge"];
const WORKSTREAM_STATUSES: [&str; 3] = ["active", "completed", "someday"];
const SELECT_FILES: &str = "SELECT path, note FROM files ORDER BY path";
const SELECT_CONFLICTS: &str =
    "SELECT path FROM files WHERE conflict IS NOT NULL ORDER BY path LIMIT 20";

#[derive(Debug, Default)]
pub struct Report {
    pub notes: usize,
    pub links: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone)]
pub struct Problem {
    pub path: String,
    pub line: usize,
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProblemKind {
    Frontmatter,
    Id,
    DuplicateId,
    Status,
    Name,
    Conflict,
    BrokenLink,
    BrokenAnchor,
}

impl Memory {
    pub async fn check(&self) -> Result<Report> {
        let select = |mut index| async move {
            Ok(sqlx::query_as(SELECT_FILES).fetch_all(&mut index).await?)
        };
        let rows: Vec<(String, Option<String>)> = self.with_index(select).await?;
        blocking(move || Ok(check_files(rows))).await
    }

    /// Some of the notes that hold both sides of a conflict.
    pub async fn conflicts(&self) -> Result<Vec<String>> {
        let select = |mut index| async move {
            let query = sqlx::query_scalar(SELECT_CONFLICTS);
            Ok(query.fetch_all(&mut index).await?)
        };
        self.with_index(select).await
    }
}

/// Checks the rows of the index's table `files`: each a path, and for a note its JSON.
fn check_files(rows: Vec<(String, Option<String>)>) -> Report {
    let mut paths = Vec::new();
    let mut catalogue = Catalogue::default();
    for (path, note_json) in rows {
        let note = note_json.and_then(|json| serde_json::from_str::<Note>(&json).ok());
        catalogue.add(&path, note);
        paths.push(path);
    }

    let mut report = Report::default();
    let mut paths_by_id = HashMap::new();
    for path in &paths {
        let mut file = FileCheck::new(path);
        file.check_name_for_conflict();
        if let Some(note) = catalogue.notes.get(path) {
            report.notes += 1;
            report.links += note.links.len();
            file.check_frontmatter(note);
            file.check_text_for_conflict(note);
            file.check_id_is_unique(note, &mut paths_by_id);
            for link in &note.links {
                file.check_link(link, &catalogue);
            }
        }
        file.problems.sort_by_key(|problem| problem.line);
        report.problems.extend(file.problems);
    }
    report
}

/// All that links may lead to.
#[derive(Default)]
struct Catalogue {
    names: NameTable,
    /// The notes, by path.
    notes: HashMap<String, Note>,
}

impl Catalogue {
    fn add(&mut self, path: &str, note: Option<Note>) {
        let no_note = Note::default();
        for (key, rank) in links::keys(path, note.as_ref().unwrap_or(&no_note)) {
            self.names.insert(key, path.to_owned(), rank);
        }
        if let Some(note) = note {
            self.notes.insert(path.to_owned(), note);
        }
    }
}

/// Gathers the problems of one file.
struct FileCheck<'a> {
    path: &'a str,
    problems: Vec<Problem>,
}

impl<'a> FileCheck<'a> {
    fn new(path: &'a str) -> Self {
        Self {
            path,
            problems: Vec::new(),
        }
    }

    fn report(&mut self, line: usize, kind: ProblemKind, message: impl Into<String>) {
        self.problems.push(Problem {
            path: self.path.to_owned(),
            line,
            kind,
            message: message.into(),
        });
    }

    fn check_name_for_conflict(&mut self) {
        if links::is_conflict_copy(links::name_of(self.path)) {
            let message = "it is the other side of a conflict; keep one of the two";
            self.report(1, ProblemKind::Conflict, message);
        }
    }

    fn check_text_for_conflict(&mut self, note: &Note) {
        if let Some(line) = note.conflict {
            let message = "two edits have met here, and both are kept";
            self.report(line, ProblemKind::Conflict, message);
        }
    }

    fn check_frontmatter(&mut self, note: &Note) {
        let top_folder = self.path.split_once('/').map(|(folder, _)| folder);
        let has_conventions = top_folder.is_some_and(|folder| CHECKED_FOLDERS.contains(&folder));
        match &note.frontmatter {
            Frontmatter::Broken(reason) => {
                let message = format!("its frontmatter cannot be read: {reason}");
                self.report(1, ProblemKind::Frontmatter, message);
            }
            _ if !has_conventions => {}
            Frontmatter::Missing => {
                let message = "it has no frontmatter with `id`, `type` and `aliases`";
                self.report(1, ProblemKind::Frontmatter, message);
            }
            Frontmatter::Parsed(fields) => {
                self.check_fields(fields);
                self.check_place(fields.status.as_ref());
            }
        }
    }

    fn check_fields(&mut self, fields: &Fields) {
        let required = [
            ("id", fields.id.is_some()),
            ("type", fields.kind.is_some()),
            ("aliases", fields.aliases.is_some()),
        ];
        for (key, is_present) in required {
            if !is_present {
                let message = format!("its frontmatter has no `{key}`");
                self.report(1, ProblemKind::Frontmatter, message);
            }
        }

        let name = links::name_of(self.path);
        if let Some((id, line)) = &fields.id
            && text::fold(id) != text::fold(name)
        {
            let message = format!("its id is `{id}`, and its file is named `{name}`");
            self.report(*line, ProblemKind::Id, message);
        }
    }

    /// Checks the rules for the folders and names of workstreams and threads.
    fn check_place(&mut self, status: Option<&Field>) {
        let path = self.path;
        let parts: Vec<&str> = path.split('/').collect();
        match parts[..] {
            ["workstreams", _] => {
                let statuses = WORKSTREAM_STATUSES.join(", ");
                let message = format!("a workstream belongs in one of {statuses}");
                self.report(1, ProblemKind::Status, message);
            }
            ["workstreams", folder, ..] => {
                let is_main_note = matches!(parts[2..], [_] | [_, "_index.md"]);
                self.check_status_folder(folder, status);
                if is_main_note && status.is_none() && WORKSTREAM_STATUSES.contains(&folder) {
                    let message = format!("it needs `status: {folder}`");
                    self.report(1, ProblemKind::Status, message);
                }
            }
            ["comms", _, _] if links::name_of(path).split("--").count() < 3 => {
                let message = "a thread is named `<who>--<topic>--<date>.md`";
                self.report(1, ProblemKind::Name, message);
            }
            _ => {}
        }
    }

    fn check_status_folder(&mut self, folder: &str, status: Option<&Field>) {
        if !WORKSTREAM_STATUSES.contains(&folder) {
            let message = format!("`{folder}` is none of {}", WORKSTREAM_STATUSES.join(", "));
            self.report(1, ProblemKind::Status, message);
        } else if let Some((status, line)) = status
            && !status.eq_ignore_ascii_case(folder)
        {
            let message = format!("its status is `{status}`, and it is in `{folder}`");
            self.report(*line, ProblemKind::Status, message);
        }
    }

    /// `paths_by_id` holds the folded ids of the notes before this one, and gains this one's.
    fn check_id_is_unique(&mut self, note: &Note, paths_by_id: &mut HashMap<String, &'a str>) {
        let Some((id, line)) = note.fields().and_then(|fields| fields.id.as_ref()) else {
            return;
        };
        if let Some(other) = paths_by_id.insert(text::fold(id), self.path) {
            let message = format!("`{other}` has the id `{id}` too");
            self.report(*line, ProblemKind::DuplicateId, message);
        }
    }

    fn check_link(&mut self, link: &Link, catalogue: &Catalogue) {
        let target = if link.target.is_empty() {
            Some(self.path)
        } else {
            catalogue.names.resolve(self.path, &link.target)
        };
        let Some(target) = target else {
            let message = format!("nothing is named `{}`", link.target);
            self.report(link.line, ProblemKind::BrokenLink, message);
            return;
        };

        if let Some(anchor) = &link.anchor
            && let Some(note) = catalogue.notes.get(target)
            && !note.anchors.contains(&note::anchor(anchor))
        {
            let message = format!("`{target}` has no `#{anchor}`");
            self.report(link.line, ProblemKind::BrokenAnchor, message);
        }
    }
}
