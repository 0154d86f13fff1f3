//! Finds broken links and broken conventions. They are only ever warnings.

use std::collections::HashMap;

use crate::note::{self, Frontmatter, Note};
use crate::{Memory, Result, blocking, links, text};

/// Only notes in these are held to the conventions, so that an imported vault's own folders are left in peace.
const OURS: [&str; 5] = ["timeline", "entities", "comms", "workstreams", "knowledge"];
const STATUSES: [&str; 3] = ["active", "completed", "someday"];

#[derive(Debug, Clone)]
pub struct Problem {
    pub path: String,
    pub line: usize,
    pub kind: &'static str,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct Report {
    pub notes: usize,
    pub links: usize,
    pub problems: Vec<Problem>,
}

type Found = (usize, &'static str, String);

fn conventions(path: &str, note: &Note) -> Vec<Found> {
    let parts: Vec<_> = path.split('/').collect();
    let (is_ours, name) = (
        parts.len() > 1 && OURS.contains(&parts[0]),
        links::name_of(path),
    );
    let (id, kind, status, aliases) = match &note.frontmatter {
        Frontmatter::Broken(why) => {
            return vec![(
                1,
                "frontmatter",
                format!("its frontmatter cannot be read: {why}"),
            )];
        }
        _ if !is_ours => return Vec::new(),
        Frontmatter::Missing => {
            return vec![(
                1,
                "frontmatter",
                "it has no frontmatter with `id`, `type` and `aliases`".into(),
            )];
        }
        Frontmatter::Read {
            id,
            kind,
            status,
            aliases,
        } => (id, kind, status, aliases),
    };
    let absent = [
        ("id", id.is_none()),
        ("type", kind.is_none()),
        ("aliases", aliases.is_none()),
    ]
    .into_iter()
    .filter(|field| field.1);
    let mut found: Vec<_> = absent
        .map(|(key, _)| (1, "frontmatter", format!("its frontmatter has no `{key}`")))
        .collect();
    if let Some((id, line)) = id
        .as_ref()
        .filter(|(id, _)| text::fold(id) != text::fold(name))
    {
        found.push((
            *line,
            "id",
            format!("its id is `{id}`, and its file is named `{name}`"),
        ));
    }
    match (&parts[..], status) {
        (["workstreams", folder, _, ..], _) if !STATUSES.contains(folder) => found.push((
            1,
            "status",
            format!("`{folder}` is none of {}", STATUSES.join(", ")),
        )),
        (["workstreams", _], _) => found.push((
            1,
            "status",
            format!("a workstream belongs in one of {}", STATUSES.join(", ")),
        )),
        (["workstreams", folder, ..], Some((status, line)))
            if !status.eq_ignore_ascii_case(folder) =>
        {
            found.push((
                *line,
                "status",
                format!("its status is `{status}`, and it is in `{folder}`"),
            ))
        }
        (["workstreams", folder, _] | ["workstreams", folder, _, "_index.md"], None) => {
            found.push((1, "status", format!("it needs `status: {folder}`")))
        }
        (["comms", _, _], _) if name.split("--").count() < 3 => found.push((
            1,
            "name",
            "a thread is named `<who>--<topic>--<date>.md`".into(),
        )),
        _ => {}
    }
    found
}

fn report(files: Vec<(String, Option<String>)>) -> Report {
    let read = |(path, note): (String, Option<String>)| {
        (
            path,
            note.and_then(|note| serde_json::from_str::<Note>(&note).ok()),
        )
    };
    let (files, plain): (Vec<_>, _) = (files.into_iter().map(read).collect(), Note::default());
    let (mut names, mut ids, mut report) = (
        HashMap::<_, Vec<_>>::new(),
        HashMap::new(),
        Report::default(),
    );
    for (path, note) in &files {
        for (key, rank) in links::keys(path, note.as_ref().unwrap_or(&plain)) {
            names.entry(key).or_default().push((&**path, rank));
        }
    }
    let notes: HashMap<_, _> = files
        .iter()
        .filter_map(|(path, note)| Some((&**path, note.as_ref()?)))
        .collect();
    for (path, note) in &files {
        let mut found = Vec::new();
        if links::name_of(path).contains(" (conflict ") {
            found.push((
                1,
                "conflict",
                "it is the other side of a conflict; keep one of the two".into(),
            ));
        }
        if let Some(note) = note {
            (report.notes, report.links) = (report.notes + 1, report.links + note.links.len());
            found.extend(conventions(path, note));
            found.extend(note.conflict.map(|line| {
                (
                    line,
                    "conflict",
                    "two edits have met here, and both are kept".into(),
                )
            }));
            if let Frontmatter::Read {
                id: Some((id, line)),
                ..
            } = &note.frontmatter
                && let Some(other) = ids.insert(text::fold(id), path)
            {
                found.push((
                    *line,
                    "duplicate_id",
                    format!("`{other}` has the id `{id}` too"),
                ));
            }
        }
        for link in note.iter().flat_map(|note| &note.links) {
            let candidates = names
                .get(&links::key(&link.target))
                .into_iter()
                .flatten()
                .copied();
            let target = if link.target.is_empty() {
                Some(&**path)
            } else {
                links::resolve(path, &link.target, candidates)
            };
            match (
                target,
                target
                    .and_then(|target| notes.get(target))
                    .zip(link.anchor.as_ref()),
            ) {
                (None, _) => found.push((
                    link.line,
                    "broken_link",
                    format!("nothing is named `{}`", link.target),
                )),
                (Some(target), Some((note, anchor)))
                    if !note.anchors.contains(&note::anchor(anchor)) =>
                {
                    found.push((
                        link.line,
                        "broken_anchor",
                        format!("`{target}` has no `#{anchor}`"),
                    ))
                }
                _ => {}
            }
        }
        found.sort_by_key(|(line, ..)| *line);
        report
            .problems
            .extend(found.into_iter().map(|(line, kind, message)| Problem {
                path: path.clone(),
                line,
                kind,
                message,
            }));
    }
    report
}

impl Memory {
    pub async fn check(&self) -> Result<Report> {
        let ask = |mut index| async move {
            Ok(sqlx::query_as("SELECT path, note FROM files ORDER BY path")
                .fetch_all(&mut index)
                .await?)
        };
        let files = self.with_index(ask).await?;
        blocking(move || Ok(report(files))).await
    }

    /// Some of the notes that hold both sides of a conflict.
    pub async fn conflicts(&self) -> Result<Vec<String>> {
        const QUERY: &str =
            "SELECT path FROM files WHERE conflict IS NOT NULL ORDER BY path LIMIT 20";
        self.with_index(|mut index| async move {
            Ok(sqlx::query_scalar(QUERY).fetch_all(&mut index).await?)
        })
        .await
    }
}
