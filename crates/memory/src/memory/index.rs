//! A SQLite file of what the notes say, for search, links and checks.
//!
//! The index follows the repository, and one that is missing or damaged is made again.

use std::time::Duration;

use dormouse_base::blocking;
use dormouse_base::text::prefix;
use serde_json::{Value, json};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection};

use super::Memory;
use crate::error::{Error, Result};
use crate::note::Note;
use crate::repository::{ChangedPath, EMPTY_TREE, MAX_FILE, MAX_FILES, TreeFile};
use crate::{links, text};

/// The start of the names of the index, of its journal, and of indexes in other formats.
pub const INDEX_PREFIX: &str = "index-";
/// A change to the tables, or to how a note is parsed, needs another name.
const INDEX_FILE: &str = "index-2.db";
const EARLIER_INDEX_FILE: &str = "index-1.db";
/// The most bytes of a note that are parsed and kept for snippets. All the words of a longer note
/// are still searched.
pub(super) const MAX_NOTE: usize = 4 << 20;
const BATCH_FILES: usize = 2000;
const BATCH_BYTES: usize = 64 << 20;

const CREATE_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS state (head TEXT NOT NULL);

    CREATE TABLE IF NOT EXISTS files (
        id INTEGER PRIMARY KEY, path TEXT NOT NULL UNIQUE, note TEXT, conflict INTEGER
    );
    CREATE INDEX IF NOT EXISTS conflicts ON files (path) WHERE conflict IS NOT NULL;

    CREATE TABLE IF NOT EXISTS texts (file INTEGER PRIMARY KEY, text TEXT NOT NULL);

    CREATE TABLE IF NOT EXISTS names (
        file INTEGER NOT NULL, key TEXT NOT NULL, rank INTEGER NOT NULL,
        PRIMARY KEY (file, key, rank)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS names_by_key ON names (key);

    CREATE TABLE IF NOT EXISTS links (
        file INTEGER NOT NULL, key TEXT NOT NULL, PRIMARY KEY (file, key)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS links_by_key ON links (key);

    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
        names, body, content = '', contentless_delete = 1, tokenize = 'porter ascii'
    );";

/// Each of these takes a JSON array of paths.
const DELETE_FILES: [&str; 5] = [
    "DELETE FROM words WHERE rowid IN
        (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM texts WHERE file IN
        (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM names WHERE file IN
        (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM links WHERE file IN
        (SELECT id FROM files WHERE path IN (SELECT value FROM json_each($1)))",
    "DELETE FROM files WHERE path IN (SELECT value FROM json_each($1))",
];

// Each insert takes a JSON array of rows, and each row is an array.
const INSERT_FILES: &str = "INSERT OR IGNORE INTO files
    SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each($1)";
const INSERT_TEXTS: &str = "INSERT INTO texts
    SELECT value ->> 0, value ->> 1 FROM json_each($1)";
const INSERT_NAMES: &str = "INSERT OR IGNORE INTO names
    SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1)";
const INSERT_LINKS: &str = "INSERT OR IGNORE INTO links
    SELECT value ->> 0, value ->> 1 FROM json_each($1)";
const INSERT_WORDS: &str = "INSERT INTO words (rowid, names, body)
    SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1)";

/// The highest id of a file, the number of files, and the index's size in bytes.
const SELECT_TOTALS: &str = "SELECT
    COALESCE(MAX(id), 0),
    (SELECT COUNT(*) FROM files),
    (SELECT page_count * page_size FROM pragma_page_count, pragma_page_size)
    FROM files";

impl Memory {
    /// Runs a query on the index as it is for the current `main`. If the index is damaged, it is
    /// made again and the query runs once more.
    pub(super) async fn with_index<T, F: Future<Output = Result<T>>>(
        &self,
        query: impl Fn(SqliteConnection) -> F,
    ) -> Result<T> {
        let first_try = match self.current_index().await {
            Ok(index) => query(index).await,
            Err(error) => Err(error),
        };
        let Err(Error::Index(error)) = first_try else {
            return first_try;
        };

        tracing::warn!(memory = %self.id, %error, "rebuilding a memory's index");
        self.remove_index().await?;
        query(self.current_index().await?).await
    }

    /// Makes the index from nothing.
    pub async fn reindex(&self) -> Result<()> {
        self.remove_index().await?;
        self.update_index().await
    }

    pub(super) async fn update_index(&self) -> Result<()> {
        self.current_index().await?;
        Ok(())
    }

    pub(super) async fn remove_index(&self) -> Result<()> {
        let mut indexed_head = self.indexed_head.lock().await;
        indexed_head.clear();
        for file in fs_err::read_dir(&self.folder)?.flatten() {
            if file.file_name().to_string_lossy().starts_with(INDEX_PREFIX) {
                fs_err::remove_file(file.path())?;
            }
        }
        Ok(())
    }

    async fn connect_to_index(&self) -> Result<SqliteConnection> {
        let options = SqliteConnectOptions::new()
            .filename(self.folder.join(INDEX_FILE))
            .create_if_missing(true)
            .disable_statement_logging()
            .journal_mode(SqliteJournalMode::Truncate)
            .synchronous(SqliteSynchronous::Normal)
            .pragma("temp_store", "memory")
            .busy_timeout(Duration::from_secs(120));
        Ok(options.connect().await?)
    }

    /// Connects to the index, and first brings it up to `main`.
    async fn current_index(&self) -> Result<SqliteConnection> {
        let mut indexed_head = self.indexed_head.lock().await;
        let head = self.head();
        let mut index = self.connect_to_index().await?;
        if *indexed_head == head {
            return Ok(index);
        }

        let mut tx = index.begin().await?;
        sqlx::raw_sql(CREATE_TABLES).execute(&mut *tx).await?;
        let stored_head: Option<String> = sqlx::query_scalar("SELECT head FROM state")
            .fetch_optional(&mut *tx)
            .await?;
        let changes = self.changes_since(stored_head.as_deref(), &head).await?;
        self.apply_changes(&mut tx, changes).await?;
        sqlx::query("DELETE FROM state; INSERT INTO state VALUES ($1)")
            .bind(&head)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;

        if stored_head.is_none() {
            // Most memories have no such file.
            let _ = std::fs::remove_file(self.folder.join(EARLIER_INDEX_FILE));
        }
        *indexed_head = head;
        Ok(index)
    }

    async fn changes_since(&self, indexed: Option<&str>, head: &str) -> Result<Vec<ChangedPath>> {
        let Some(indexed) = indexed else {
            return self.repository.diff(EMPTY_TREE, head, &[]).await;
        };
        let changes = self.repository.diff(indexed, head, &[]).await;
        // An index's own error is what has it made again.
        changes.map_err(|_| Error::Index(sqlx::Error::Protocol("it is of another history".into())))
    }

    async fn apply_changes(
        &self,
        index: &mut SqliteConnection,
        changes: Vec<ChangedPath>,
    ) -> Result<()> {
        let mut changed_paths = Vec::new();
        let mut new_files = Vec::new();
        for change in changes {
            let path = String::from_utf8_lossy(&change.path).into_owned();
            if is_hidden(&path) {
                continue;
            }
            changed_paths.push(path.clone());
            if let Some(blob) = change.blob {
                new_files.push(TreeFile { path, blob });
            }
        }

        let changed_paths = json!(changed_paths).to_string();
        for statement in DELETE_FILES {
            sqlx::query(statement)
                .bind(&changed_paths)
                .execute(&mut *index)
                .await?;
        }

        let mut indexed = 0;
        while indexed < new_files.len() {
            let batch = self.read_batch(&new_files[indexed..]).await?;
            indexed += batch.len();
            self.insert_batch(index, batch).await?;
        }
        Ok(())
    }

    /// Reads as many of the first `files` as make one batch.
    async fn read_batch(&self, files: &[TreeFile]) -> Result<Vec<FileContent>> {
        let files = &files[..files.len().min(BATCH_FILES)];
        let text_blobs: Vec<&str> = files
            .iter()
            .filter(|file| links::is_text(&file.path))
            .map(|file| file.blob.as_str())
            .collect();
        let mut reader = self.repository.read_blobs(&text_blobs)?;

        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        for file in files {
            let mut bytes = Vec::new();
            if links::is_text(&file.path) {
                bytes = reader.read_next(MAX_FILE).await?;
            }
            batch_bytes += bytes.len();
            let path = file.path.clone();
            batch.push(FileContent { path, bytes });
            if batch_bytes >= BATCH_BYTES {
                break;
            }
        }
        Ok(batch)
    }

    async fn insert_batch(
        &self,
        index: &mut SqliteConnection,
        batch: Vec<FileContent>,
    ) -> Result<()> {
        let totals = sqlx::query_as(SELECT_TOTALS).fetch_one(&mut *index).await?;
        let (last_id, file_count, index_bytes): (i64, i64, i64) = totals;
        let has_too_many = file_count.unsigned_abs() + batch.len() as u64 > MAX_FILES as u64;
        if has_too_many || index_bytes.unsigned_abs() > 4 * self.repository.max_size {
            return Err(Error::TooLarge(format!(
                "the memory has over {MAX_FILES} files, or too much text to index; \
                 remove some in a clone"
            )));
        }

        let inserts = blocking(move || Ok::<_, Error>(inserts_for(last_id + 1, batch))).await?;
        for (statement, rows) in inserts {
            sqlx::query(statement)
                .bind(rows)
                .execute(&mut *index)
                .await?;
        }
        Ok(())
    }
}

/// As Obsidian does, the index passes over `.obsidian`, `.trash` and their like.
fn is_hidden(path: &str) -> bool {
    path.split('/').any(|name| name.starts_with('.'))
}

struct FileContent {
    path: String,
    /// The file's content. It is empty for a file that is not text, of which only the name counts.
    bytes: Vec<u8>,
}

/// Each insert statement for a batch, with its JSON argument.
fn inserts_for(first_id: i64, batch: Vec<FileContent>) -> [(&'static str, String); 5] {
    let mut rows = Rows::default();
    for (id, file) in (first_id..).zip(batch) {
        rows.add(id, &file);
    }
    let inserts = [
        (INSERT_FILES, rows.files),
        (INSERT_TEXTS, rows.texts),
        (INSERT_NAMES, rows.names),
        (INSERT_LINKS, rows.links),
        (INSERT_WORDS, rows.words),
    ];
    inserts.map(|(statement, rows)| (statement, Value::Array(rows).to_string()))
}

/// The new rows of each table.
#[derive(Default)]
struct Rows {
    files: Vec<Value>,
    texts: Vec<Value>,
    names: Vec<Value>,
    links: Vec<Value>,
    words: Vec<Value>,
}

impl Rows {
    fn add(&mut self, id: i64, file: &FileContent) {
        let path = file.path.as_str();
        let body = String::from_utf8_lossy(&file.bytes).replace('\0', " ");
        let start = prefix(&body, MAX_NOTE);

        let mut note = Note::default();
        let mut note_json = None;
        if links::is_note(path) {
            note = Note::parse(start);
            note_json = Some(json!(note).to_string());
        }
        let conflict_line = match note.conflict {
            None if links::is_conflict_copy(path) => Some(1),
            line => line,
        };
        self.files.push(json!([id, path, note_json, conflict_line]));
        self.texts.push(json!([id, start]));

        for (key, rank) in links::keys(path, &note) {
            self.names.push(json!([id, key, rank]));
        }
        for link in &note.links {
            self.links.push(json!([id, links::key(&link.target)]));
        }

        let mut names = vec![links::name_of(path)];
        names.extend(note.id());
        names.extend(note.title.as_deref());
        names.extend(note.aliases().iter().map(String::as_str));
        let name_words = text::plain_words(&names.join(" "));
        let body_words = text::plain_words(&body);
        self.words.push(json!([id, name_words, body_words]));
    }
}
