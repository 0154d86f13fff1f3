//! Reading and editing for a person: folders, notes with their links and backlinks, and promotion.

use std::collections::HashMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::index::MAX_NOTE;
use crate::note::{self, Note};
use crate::repository::check_path;
use crate::{Author, Error, Memory, Result, links, text};

const MAX_BACKLINKS: usize = 500;
const NAMED: &str = "SELECT key, path, rank FROM names JOIN files ON id = file WHERE key IN (SELECT value FROM json_each($1))";
const LINKING: &str = "SELECT path, note FROM files WHERE id IN
    (SELECT file FROM links WHERE key IN (SELECT value FROM json_each($1))) ORDER BY path LIMIT 5000";

pub struct Entry {
    pub name: String,
    pub is_folder: bool,
}

pub struct Page {
    /// An edit names it, so that it is merged with whatever comes meanwhile.
    pub commit: String,
    pub text: String,
    /// Its body, in which each link that leads somewhere is a Markdown link to `memory:PATH`, percent-encoded.
    pub linked: String,
    /// Each with the line of its first link here.
    pub backlinks: Vec<(String, usize)>,
}

/// The files that each key may mean.
struct Names(HashMap<String, Vec<(String, i64)>>);

impl Names {
    fn resolve(&self, from: &str, target: &str) -> Option<&str> {
        links::resolve(
            from,
            target,
            self.0
                .get(&links::key(target))?
                .iter()
                .map(|(path, rank)| (&**path, *rank)),
        )
    }
}

fn missing(path: &str) -> Error {
    Error::Missing(format!("the memory has no `{}`", text::shown(path)))
}

fn linked(path: &str, whole: &str, note: &Note, names: &Names) -> String {
    let (mut shown, mut done) = (String::new(), note::split(whole).1);
    for link in &note.links {
        if let Some(target) = names
            .resolve(path, &link.target)
            .filter(|_| link.place.start >= done)
        {
            let label = if link.label.is_empty() {
                &link.target
            } else {
                &link.label
            }
            .replace(['[', ']', '\\', '|'], " ");
            shown += &format!(
                "{}[{label}](memory:{})",
                &whole[done..link.place.start],
                utf8_percent_encode(target, NON_ALPHANUMERIC)
            );
            done = link.place.end;
        }
    }
    shown + &whole[done..]
}

impl Memory {
    async fn names(&self, keys: &[String]) -> Result<Names> {
        let (keys, mut names) = (&json!(keys).to_string(), HashMap::<_, Vec<_>>::new());
        let rows: Vec<(String, String, i64)> = self
            .with_index(|mut index| async move {
                Ok(sqlx::query_as(NAMED)
                    .bind(keys)
                    .fetch_all(&mut index)
                    .await?)
            })
            .await?;
        rows.into_iter()
            .for_each(|(key, path, rank)| names.entry(key).or_default().push((path, rank)));
        Ok(Names(names))
    }

    /// The path that `[[name]]` would lead to from the root.
    pub async fn locate(&self, name: &str) -> Result<String> {
        self.names(&[links::key(name)])
            .await?
            .resolve("", name)
            .map(Into::into)
            .ok_or_else(|| missing(name))
    }

    /// Folders first. The root is empty.
    pub async fn folder(&self, path: &str) -> Result<Vec<Entry>> {
        (!path.is_empty())
            .then(|| check_path(path.as_bytes()))
            .transpose()?;
        let listed = self
            .repository
            .git(&["ls-tree", "-z", &format!("{}:{path}", self.head())])
            .status()
            .await?;
        let entry = |row: &str| {
            Some(Entry {
                name: row.split_once('\t')?.1.into(),
                is_folder: row.starts_with("040"),
            })
        };
        let mut entries: Vec<_> = String::from_utf8_lossy(&listed.output)
            .split('\0')
            .filter_map(entry)
            .collect();
        entries.sort_by_cached_key(|entry| (!entry.is_folder, text::fold(&entry.name)));
        (listed.code == Some(0))
            .then_some(entries)
            .ok_or_else(|| missing(path))
    }

    pub async fn file(&self, path: &str) -> Result<Vec<u8>> {
        self.repository
            .read(&self.head(), path)
            .await?
            .ok_or_else(|| missing(path))
    }

    pub async fn page(&self, path: &str) -> Result<Page> {
        let commit = self.head();
        let bytes = self
            .repository
            .read(&commit, path)
            .await?
            .ok_or_else(|| missing(path))?;
        let unfit = || {
            Error::Invalid(format!(
                "`{}` is not UTF-8 text of up to {} MiB; open it in a clone",
                text::shown(path),
                MAX_NOTE >> 20
            ))
        };
        let text = String::from_utf8(bytes)
            .ok()
            .filter(|text| text.len() as u64 <= MAX_NOTE)
            .ok_or_else(unfit)?;
        let note = Note::read(&text);
        let own: Vec<_> = links::keys(path, &note)
            .into_iter()
            .map(|(key, _)| key)
            .collect();
        let names = self
            .names(
                &note
                    .links
                    .iter()
                    .map(|link| links::key(&link.target))
                    .chain(own.clone())
                    .collect::<Vec<_>>(),
            )
            .await?;
        let own = &json!(own).to_string();
        let linking: Vec<(String, String)> = self
            .with_index(|mut index| async move {
                Ok(sqlx::query_as(LINKING)
                    .bind(own)
                    .fetch_all(&mut index)
                    .await?)
            })
            .await?;
        let backlink = |(from, note): (String, String)| {
            let mut links = serde_json::from_str::<Note>(&note).ok()?.links.into_iter();
            let line = links
                .find(|link| from != path && names.resolve(&from, &link.target) == Some(path))?
                .line;
            Some((from, line))
        };
        let backlinks = linking
            .into_iter()
            .filter_map(backlink)
            .take(MAX_BACKLINKS)
            .collect();
        Ok(Page {
            linked: linked(path, &text, &note, &names),
            commit,
            text,
            backlinks,
        })
    }

    /// Writes a file, or with `None` removes it. With no `base` it must be new. Returns the paths that conflict.
    pub async fn edit(
        &self,
        by: Author<'_>,
        path: &str,
        content: Option<&str>,
        base: Option<&str>,
    ) -> Result<Vec<String>> {
        let (head, mut changes) = (self.head(), self.repository.changes()?);
        check_path(path.as_bytes())?;
        let from = base
            .filter(|base| crate::git::is_commit_id(base))
            .unwrap_or(&head);
        // Git would silently put a file in a folder's place, or a folder in a file's.
        let places: Vec<_> = path
            .match_indices('/')
            .map(|(slash, _)| &path[..slash])
            .chain([path])
            .map(|part| format!("{from}:{part}\0"))
            .collect();
        let kinds = self
            .repository
            .git(&["cat-file", "-z", "--batch-check=%(objecttype)"])
            .input(places.concat())
            .text()
            .await?;
        let mut kinds = kinds.lines().rev();
        let _room;
        let verb = match (content, kinds.next(), kinds.any(|kind| kind == "blob")) {
            (None, Some("blob"), _) => changes.remove(path).map(|()| "Remove")?,
            (None, ..) => return Err(missing(path)),
            (Some(_), Some("tree"), _) | (Some(_), _, true) => {
                return Err(Error::Conflict(format!(
                    "`{}` is a folder, or is inside a file",
                    text::shown(path)
                )));
            }
            (Some(_), Some("blob"), _) if base.is_none() => {
                return Err(Error::Conflict(format!(
                    "`{}` exists already",
                    text::shown(path)
                )));
            }
            (Some(content), kind, _) => {
                _room = self.take_room(content.len() as u64).await?;
                changes
                    .write(path, content)
                    .map(|()| if kind == Some("blob") { "Edit" } else { "Add" })?
            }
        };
        self.repository
            .change(
                base.unwrap_or(&head),
                by,
                &format!("{verb} {path}"),
                changes,
            )
            .await
    }

    /// Turns `id.md` into `id/_index.md`, and returns that path. Links to it by name go on working.
    pub async fn promote(&self, by: &str, name: &str) -> Result<String> {
        let (path, head) = (self.locate(name).await?, self.head());
        let promoted = format!(
            "{}/_index.md",
            &path[..path.floor_char_boundary(path.len().saturating_sub(3))]
        );
        if !links::is_note(&path)
            || path.ends_with("/_index.md")
            || self.repository.read(&head, &promoted).await?.is_some()
        {
            return Err(Error::Conflict(format!(
                "`{path}` is no note, or has a folder already"
            )));
        }
        let mut changes = self.repository.changes()?;
        changes.write(
            &promoted,
            self.repository
                .read(&head, &path)
                .await?
                .ok_or_else(|| missing(&path))?,
        )?;
        changes.remove(&path)?;
        self.repository
            .change(
                &head,
                Author::Person(by),
                &format!("Promote {path} to a folder"),
                changes,
            )
            .await
            .map(|_| promoted)
    }
}
