//! Reading and editing for a person: folders, notes with their links and backlinks, and promotion.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::Memory;
use super::index::MAX_NOTE;
use crate::error::{Error, Result};
use crate::git::is_object_id;
use crate::links::{self, NameTable, Rank};
use crate::note::{self, Note};
use crate::repository::{Author, check_path};
use crate::text;

const MAX_BACKLINKS: usize = 500;
// Both queries take a JSON array of keys.
const SELECT_NAMED: &str = "SELECT key, path, rank FROM names JOIN files ON id = file
    WHERE key IN (SELECT value FROM json_each($1))";
const SELECT_LINKING: &str = "SELECT path, note FROM files
    WHERE id IN (SELECT file FROM links WHERE key IN (SELECT value FROM json_each($1)))
    ORDER BY path LIMIT 5000";

/// A file or a folder in a folder.
pub struct Entry {
    pub name: String,
    pub is_folder: bool,
}

/// A note as it is shown.
pub struct Page {
    /// The commit that the note was read from. An edit names it, so that the edit is merged with
    /// whatever comes meanwhile.
    pub commit: String,
    pub text: String,
    /// The note's body, in which each link that leads somewhere is a Markdown link to
    /// `memory:PATH`, percent-encoded.
    pub linked: String,
    /// The path of each note that links to this one, with the line of its first such link.
    pub backlinks: Vec<(String, usize)>,
}

/// What stands at a path in a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occupant {
    Nothing,
    File,
    /// The path is a folder, or one of its parents is a file.
    Obstacle,
}

fn missing(path: &str) -> Error {
    Error::Missing(format!("the memory has no `{}`", text::printable(path)))
}

impl Memory {
    /// Lists a folder, with its own folders first. The root's path is empty.
    pub async fn folder(&self, path: &str) -> Result<Vec<Entry>> {
        if !path.is_empty() {
            check_path(path.as_bytes())?;
        }
        let tree = format!("{}:{path}", self.head());
        let git = self.repository.git(&["ls-tree", "-z", &tree]);
        let output = git.output().await?;
        if !output.succeeded() {
            return Err(missing(path));
        }

        let listing = String::from_utf8_lossy(&output.stdout);
        let mut entries: Vec<Entry> = listing.split('\0').filter_map(parse_entry).collect();
        entries.sort_by_cached_key(|entry| (!entry.is_folder, text::fold(&entry.name)));
        Ok(entries)
    }

    pub async fn file(&self, path: &str) -> Result<Vec<u8>> {
        self.file_at(&self.head(), path).await
    }

    async fn file_at(&self, commit: &str, path: &str) -> Result<Vec<u8>> {
        let content = self.repository.read(commit, path).await?;
        content.ok_or_else(|| missing(path))
    }

    /// The path that `[[name]]` would lead to from the root.
    pub async fn locate(&self, name: &str) -> Result<String> {
        let names = self.names_for(&[links::key(name)]).await?;
        match names.resolve("", name) {
            Some(path) => Ok(path.to_owned()),
            None => Err(missing(name)),
        }
    }

    pub async fn page(&self, path: &str) -> Result<Page> {
        let commit = self.head();
        let text = match String::from_utf8(self.file_at(&commit, path).await?) {
            Ok(text) if text.len() <= MAX_NOTE => text,
            _ => {
                return Err(Error::Invalid(format!(
                    "`{}` is not UTF-8 text of up to {} MiB; open it in a clone",
                    text::printable(path),
                    MAX_NOTE >> 20
                )));
            }
        };
        let note = Note::parse(&text);

        let own_keys: Vec<String> = links::keys(path, &note)
            .into_iter()
            .map(|(key, _rank)| key)
            .collect();
        let mut keys = own_keys.clone();
        keys.extend(note.links.iter().map(|link| links::key(&link.target)));
        let names = self.names_for(&keys).await?;

        let backlinks = self.backlinks(path, &own_keys, &names).await?;
        let linked = with_resolved_links(path, &text, &note, &names);
        Ok(Page {
            commit,
            text,
            linked,
            backlinks,
        })
    }

    /// Looks up the files that have these keys.
    async fn names_for(&self, keys: &[String]) -> Result<NameTable> {
        let keys = &json!(keys).to_string();
        let select = |mut index| async move {
            let query = sqlx::query_as(SELECT_NAMED).bind(keys);
            Ok(query.fetch_all(&mut index).await?)
        };
        let rows: Vec<(String, String, Rank)> = self.with_index(select).await?;

        let mut names = NameTable::default();
        for (key, path, rank) in rows {
            names.insert(key, path, rank);
        }
        Ok(names)
    }

    /// The notes that link to `path`, which has `keys`. `names` must know those keys.
    async fn backlinks(
        &self,
        path: &str,
        keys: &[String],
        names: &NameTable,
    ) -> Result<Vec<(String, usize)>> {
        let keys = &json!(keys).to_string();
        let select = |mut index| async move {
            let query = sqlx::query_as(SELECT_LINKING).bind(keys);
            Ok(query.fetch_all(&mut index).await?)
        };
        let candidates: Vec<(String, String)> = self.with_index(select).await?;

        let mut backlinks = Vec::new();
        for (from, note_json) in candidates {
            if from != path
                && let Some(line) = first_link_to(path, &from, &note_json, names)
            {
                backlinks.push((from, line));
            }
            if backlinks.len() == MAX_BACKLINKS {
                break;
            }
        }
        Ok(backlinks)
    }

    /// Writes a file, or removes it if `content` is `None`. `base` is the commit that the editor
    /// saw, and without one the file must be new. Returns the paths that conflict.
    pub async fn edit(
        &self,
        by: Author<'_>,
        path: &str,
        content: Option<&str>,
        base: Option<&str>,
    ) -> Result<Vec<String>> {
        let head = self.head();
        let mut changes = self.repository.new_changes()?;
        check_path(path.as_bytes())?;
        let parent = base.unwrap_or(&head);
        // A base that is no commit id never reaches git, and the commit below refuses it.
        let inspected = if is_object_id(parent) { parent } else { &head };
        let occupant = self.occupant(inspected, path).await?;

        let Some(content) = content else {
            if occupant != Occupant::File {
                return Err(missing(path));
            }
            changes.remove(path)?;
            let message = format!("Remove {path}");
            return self.repository.commit(parent, by, &message, changes).await;
        };

        let message = match occupant {
            Occupant::Nothing => format!("Add {path}"),
            Occupant::File if base.is_some() => format!("Edit {path}"),
            Occupant::File => {
                let path = text::printable(path);
                return Err(Error::Conflict(format!("`{path}` exists already")));
            }
            // Git would silently put a file in a folder's place, or a folder in a file's.
            Occupant::Obstacle => {
                return Err(Error::Conflict(format!(
                    "`{}` is a folder, or is inside a file",
                    text::printable(path)
                )));
            }
        };
        let _reservation = self.reserve(content.len() as u64).await?;
        changes.write(path, content)?;
        self.repository.commit(parent, by, &message, changes).await
    }

    async fn occupant(&self, commit: &str, path: &str) -> Result<Occupant> {
        let mut objects = String::new();
        for (slash, _) in path.match_indices('/') {
            objects.push_str(&format!("{commit}:{}\0", &path[..slash]));
        }
        objects.push_str(&format!("{commit}:{path}\0"));
        let git = self
            .repository
            .git(&["cat-file", "-z", "--batch-check=%(objecttype)"]);
        let types = git.input(objects).text().await?;

        let mut types = types.lines();
        let own_type = types.next_back();
        let is_inside_file = types.any(|parent_type| parent_type == "blob");
        if is_inside_file || own_type == Some("tree") {
            Ok(Occupant::Obstacle)
        } else if own_type == Some("blob") {
            Ok(Occupant::File)
        } else {
            Ok(Occupant::Nothing)
        }
    }

    /// Turns `id.md` into `id/_index.md`, and returns that path. Links to it by name go on working.
    pub async fn promote(&self, by: &str, name: &str) -> Result<String> {
        let path = self.locate(name).await?;
        let head = self.head();
        let refusal = Error::Conflict(format!("`{path}` is no note, or has a folder already"));
        if !links::is_note(&path) || path.ends_with("/_index.md") {
            return Err(refusal);
        }
        let folder = &path[..path.len() - ".md".len()];
        let promoted = format!("{folder}/_index.md");
        if self.repository.read(&head, &promoted).await?.is_some() {
            return Err(refusal);
        }

        let mut changes = self.repository.new_changes()?;
        let content = self.file_at(&head, &path).await?;
        changes.write(&promoted, content)?;
        changes.remove(&path)?;
        let message = format!("Promote {path} to a folder");
        self.repository
            .commit(&head, Author::Person(by), &message, changes)
            .await?;
        Ok(promoted)
    }
}

/// Parses a row of `git ls-tree`.
fn parse_entry(row: &str) -> Option<Entry> {
    let (mode_and_id, name) = row.split_once('\t')?;
    Some(Entry {
        name: name.to_owned(),
        is_folder: mode_and_id.starts_with("040"),
    })
}

/// The line of the first link to `path` in the note at `from`.
fn first_link_to(path: &str, from: &str, note_json: &str, names: &NameTable) -> Option<usize> {
    let note: Note = serde_json::from_str(note_json).ok()?;
    let mut links = note.links.iter();
    let link = links.find(|link| names.resolve(from, &link.target) == Some(path))?;
    Some(link.line)
}

/// Makes [`Page::linked`].
fn with_resolved_links(path: &str, text: &str, note: &Note, names: &NameTable) -> String {
    let mut linked = String::new();
    let mut copied_up_to = note::body_start(text);
    for link in &note.links {
        if link.range.start < copied_up_to {
            continue;
        }
        let Some(target) = names.resolve(path, &link.target) else {
            continue;
        };
        let label = if link.label.is_empty() {
            &link.target
        } else {
            &link.label
        };
        let label = label.replace(['[', ']', '\\', '|'], " ");
        let target = utf8_percent_encode(target, NON_ALPHANUMERIC);

        linked.push_str(&text[copied_up_to..link.range.start]);
        linked.push_str(&format!("[{label}](memory:{target})"));
        copied_up_to = link.range.end;
    }
    linked.push_str(&text[copied_up_to..]);
    linked
}
