//! A SQLite file of what the notes say. It follows the repository, and one that is missing or damaged is made again.

use std::collections::HashMap;

use serde_json::{Value, json};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection};

use crate::note::Note;
use crate::repository::{Changed, EMPTY_TREE, MAX_FILE, MAX_FILES};
use crate::{Error, Memory, Result, blocking, links, text};

/// A change to the tables, or to how a note is read, needs another name.
const FILE: &str = "index-2.db";
const EARLIER_FILE: &str = "index-1.db";
/// Of a longer note, only this much is read for links and kept for snippets. All of its words are searched.
pub const MAX_NOTE: u64 = 4 << 20;
const BATCH: usize = 2000;
const BATCH_BYTES: u64 = 64 << 20;
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS state (head TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, path TEXT NOT NULL UNIQUE, note TEXT, conflict INTEGER);
    CREATE INDEX IF NOT EXISTS conflicts ON files (path) WHERE conflict IS NOT NULL;
    CREATE TABLE IF NOT EXISTS texts (file INTEGER PRIMARY KEY, text TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS names (file INTEGER NOT NULL, key TEXT NOT NULL, rank INTEGER NOT NULL, PRIMARY KEY (file, key, rank)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS names_by_key ON names (key);
    CREATE TABLE IF NOT EXISTS links (file INTEGER NOT NULL, key TEXT NOT NULL, PRIMARY KEY (file, key)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS links_by_key ON links (key);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (names, body, content = '', contentless_delete = 1, tokenize = 'porter ascii');";
const REMOVE: [&str; 5] = [
    "DELETE FROM words WHERE rowid IN (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM texts WHERE file IN (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM names WHERE file IN (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM links WHERE file IN (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM files WHERE path IN (SELECT value FROM json_each($1))",
];
const ADD: [&str; 5] = [
    "INSERT OR IGNORE INTO files SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each($1)",
    "INSERT INTO texts SELECT value ->> 0, value ->> 1 FROM json_each($1)",
    "INSERT OR IGNORE INTO names SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1)",
    "INSERT OR IGNORE INTO links SELECT value ->> 0, value ->> 1 FROM json_each($1)",
    "INSERT INTO words (rowid, names, body) SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1)",
];

/// As Obsidian does, it passes over `.obsidian`, `.trash` and their like.
fn is_hidden(path: &str) -> bool {
    path.split('/').any(|part| part.starts_with('.'))
}

pub fn is_text(path: &str) -> bool {
    links::is_note(path)
        || [".txt", ".canvas"]
            .iter()
            .any(|ending| path.ends_with(ending))
}

/// One JSON array for each statement of [`ADD`].
fn rows(first_id: i64, files: Vec<(String, Vec<u8>)>) -> [String; 5] {
    let mut rows: [Vec<Value>; 5] = Default::default();
    for (id, (path, bytes)) in (first_id..).zip(files) {
        let body = String::from_utf8_lossy(&bytes).replace('\0', " ");
        let start =
            &body[..body.floor_char_boundary(usize::try_from(MAX_NOTE).unwrap_or(usize::MAX))];
        let note = links::is_note(&path).then(|| Note::read(start));
        rows[0].push(json!([
            id,
            path,
            note.as_ref().map(|note| json!(note).to_string()),
            note.as_ref()
                .and_then(|note| note.conflict)
                .or(path.contains(" (conflict ").then_some(1))
        ]));
        let note = note.unwrap_or_default();
        let names = [links::name_of(&path)]
            .into_iter()
            .chain(note.id())
            .chain(note.title.as_deref())
            .chain(note.aliases().iter().map(|alias| &**alias));
        rows[2].extend(
            links::keys(&path, &note)
                .into_iter()
                .map(|(key, rank)| json!([id, key, rank])),
        );
        rows[3].extend(
            note.links
                .iter()
                .map(|link| json!([id, links::key(&link.target)])),
        );
        rows[4].push(json!([
            id,
            text::words(&names.collect::<Vec<_>>().join(" ")),
            text::words(&body)
        ]));
        rows[1].push(json!([id, start]));
    }
    rows.map(|rows| Value::from(rows).to_string())
}

impl Memory {
    async fn connect(&self) -> Result<SqliteConnection> {
        let options = SqliteConnectOptions::new()
            .filename(self.folder.join(FILE))
            .create_if_missing(true)
            .disable_statement_logging();
        let options = options
            .journal_mode(SqliteJournalMode::Truncate)
            .synchronous(SqliteSynchronous::Normal)
            .pragma("temp_store", "memory");
        Ok(options
            .busy_timeout(std::time::Duration::from_secs(120))
            .connect()
            .await?)
    }

    /// Asks the index as it is for today's `main`. If it is damaged it is made again, and asked once more.
    pub(crate) async fn with_index<T, F: Future<Output = Result<T>>>(
        &self,
        ask: impl Fn(SqliteConnection) -> F,
    ) -> Result<T> {
        let first = match self.current_index().await {
            Ok(index) => ask(index).await,
            Err(error) => Err(error),
        };
        let Err(Error::Index(error)) = first else {
            return first;
        };
        tracing::warn!("the index of memory {} is made again: {error}", self.id);
        self.drop_index().await?;
        ask(self.current_index().await?).await
    }

    pub(crate) async fn drop_index(&self) -> Result<()> {
        let mut indexed = self.indexed.lock().await;
        indexed.clear();
        let files = fs_err::read_dir(&self.folder)?.flatten();
        Ok(files
            .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"index-"))
            .try_for_each(|file| fs_err::remove_file(file.path()))?)
    }

    /// Makes the index from nothing.
    pub async fn reindex(&self) -> Result<()> {
        self.drop_index().await?;
        self.current_index().await.map(drop)
    }

    pub(crate) async fn current_index(&self) -> Result<SqliteConnection> {
        let mut indexed = self.indexed.lock().await;
        let (head, mut index) = (self.head(), self.connect().await?);
        if *indexed == head {
            return Ok(index);
        }
        let mut tx = index.begin().await?;
        sqlx::raw_sql(TABLES).execute(&mut *tx).await?;
        let from: Option<String> = sqlx::query_scalar("SELECT head FROM state")
            .fetch_optional(&mut *tx)
            .await?;
        let changes = match self
            .repository
            .changed(from.as_deref().unwrap_or(EMPTY_TREE), &head, &[])
            .await
        {
            Err(_) if from.is_some() => {
                return Err(sqlx::Error::Protocol("it is of another history".into()).into());
            }
            changes => changes?,
        };
        self.apply(&mut tx, changes).await?;
        sqlx::query("DELETE FROM state; INSERT INTO state VALUES ($1)")
            .bind(&head)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;
        if from.is_none() {
            let _ = std::fs::remove_file(self.folder.join(EARLIER_FILE)); // Most memories have none.
        }
        *indexed = head;
        Ok(index)
    }

    async fn apply(&self, index: &mut SqliteConnection, changes: Vec<Changed>) -> Result<()> {
        let named = changes.into_iter().map(|change| {
            (
                String::from_utf8_lossy(&change.path).into_owned(),
                change.blob,
            )
        });
        let mut changes: Vec<_> = named.filter(|(path, _)| !is_hidden(path)).collect();
        let paths = json!(changes.iter().map(|(path, _)| path).collect::<Vec<_>>()).to_string();
        for statement in REMOVE {
            sqlx::query(statement)
                .bind(&paths)
                .execute(&mut *index)
                .await?;
        }
        changes.retain(|(_, blob)| blob.is_some());
        let mut rest = &changes[..];
        while !rest.is_empty() {
            let texts = rest
                .iter()
                .take(BATCH)
                .enumerate()
                .filter(|(_, (path, _))| is_text(path));
            let (places, blobs): (Vec<_>, Vec<_>) = texts
                .map(|(place, (_, blob))| (place, blob.as_deref().unwrap_or_default()))
                .unzip();
            let (mut read, mut bytes, mut count) = (HashMap::new(), 0, rest.len().min(BATCH));
            let keep = |which: usize, content: Vec<u8>| {
                bytes += content.len() as u64;
                read.insert(places[which], content);
                count = if bytes < BATCH_BYTES {
                    count
                } else {
                    places[which] + 1
                };
                bytes < BATCH_BYTES
            };
            self.repository.read_blobs(&blobs, MAX_FILE, keep).await?;
            let files = rest[..count]
                .iter()
                .enumerate()
                .map(|(place, (path, _))| (path.clone(), read.remove(&place).unwrap_or_default()))
                .collect();
            rest = &rest[count..];
            let about = "SELECT COALESCE(MAX(id), 0), (SELECT COUNT(*) FROM files), (SELECT page_count * page_size FROM pragma_page_count, pragma_page_size) FROM files";
            let (last_id, had, size): (i64, i64, i64) =
                sqlx::query_as(about).fetch_one(&mut *index).await?;
            if had.unsigned_abs() + count as u64 > MAX_FILES as u64
                || size.unsigned_abs() > 4 * self.repository.max_size
            {
                return Err(Error::TooLarge(format!(
                    "the memory has over {MAX_FILES} files, or too much text to index; remove some in a clone"
                )));
            }
            for (statement, rows) in ADD
                .into_iter()
                .zip(blocking(move || Ok(rows(last_id + 1, files))).await?)
            {
                sqlx::query(statement)
                    .bind(rows)
                    .execute(&mut *index)
                    .await?;
            }
        }
        Ok(())
    }
}
