//! The raw stream of events, as batches of JSON lines in the storage.
//!
//! Batches wait in the memory's folder until they are sent.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_base::{blocking, clip, write_private};
use fs_err as fs;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::Memory;
use crate::erase::{Pass, Plan, Survey, erase_in_batch};
use crate::error::{Error, Result};
use crate::text;

/// The type of the line that stands for events of a turn that were left out. A stored format.
pub const OUTPUT_OMITTED: &str = "output_omitted";

const UNSENT_FOLDER: &str = "observations";
/// Unsent files are joined until a batch has this many bytes.
const BATCH_BYTES: usize = 8 << 20;
/// A sandbox may have added a larger batch, which a search passes over.
const MAX_SEARCHED_BATCH: u64 = 64 << 20;
const MAX_SEARCHED_BYTES: u64 = 1 << 30;
const MAX_RESULTS: usize = 1000;
const MAX_RESULT_BYTES: usize = 256 << 10;

impl Memory {
    /// The files that wait to be sent, oldest first.
    fn unsent_observations(&self) -> Vec<PathBuf> {
        let Ok(entries) = std::fs::read_dir(self.folder.join(UNSENT_FOLDER)) else {
            return Vec::new();
        };
        let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
        files.retain(|path| path.extension().is_some_and(|ending| ending == "jsonl"));
        files.sort();
        files
    }

    pub(super) fn has_unsent_observations(&self) -> bool {
        !self.unsent_observations().is_empty()
    }

    /// The batches in the storage, newest first.
    async fn sent_observations(&self) -> Result<Vec<ObjectMeta>> {
        let mut batches = self.storage().list(&self.observations_prefix()).await?;
        batches.sort_by(|a, b| (b.last_modified, &b.location).cmp(&(a.last_modified, &a.location)));
        Ok(batches)
    }

    /// Stores lines durably, to be sent later. The same `time` and `name` again replace them.
    pub(super) async fn queue_observations(
        &self,
        time: i64,
        name: &str,
        lines: String,
    ) -> Result<()> {
        let time = jiff::Timestamp::from_millisecond(time).unwrap_or_default();
        let name = format!("{}-{name}.jsonl", time.strftime("%Y-%m-%dT%H%M%SZ"));
        let folder = self.folder.join(UNSENT_FOLDER);
        blocking(move || -> Result<()> {
            if !folder.exists() {
                fs::create_dir(&folder)?;
            }
            write_private(&folder.join(name), lines.as_bytes())?;
            Ok(())
        })
        .await
    }

    /// Moves the unsent files into the storage, joined into batches.
    pub(super) async fn send_observations(&self) -> Result<()> {
        let unsent = self.unsent_observations();
        let mut remaining = unsent.as_slice();
        while let Some(first) = remaining.first() {
            let mut batch = Vec::new();
            let mut files = 0;
            while files < remaining.len() && batch.len() < BATCH_BYTES {
                batch.extend(fs::read(&remaining[files])?);
                files += 1;
            }
            let bytes = batch.len();
            let key = self.batch_key(first, &batch);
            let objects = &self.storage().objects;
            objects.put(&key.into(), batch.into()).await?;

            let (sent, rest) = remaining.split_at(files);
            for file in sent {
                fs::remove_file(file)?;
            }
            remaining = rest;
            tracing::debug!(memory = %self.id, files, bytes, "observations sent");
        }
        Ok(())
    }

    /// A batch's key has the time of its first file and a hash of its content. So after a crash
    /// some lines may be sent twice, but no batch is replaced.
    fn batch_key(&self, first_file: &Path, batch: &[u8]) -> String {
        let name = file_name(first_file);
        let timestamp = name.get(.."2026-01-01T000000Z".len()).unwrap_or_default();
        let (day, time) = timestamp.split_once('T').unwrap_or_default();
        let hash = blake3::hash(batch).to_hex();
        let prefix = self.observations_prefix();
        format!("{prefix}/{day}/{time}-{}.jsonl", &hash[..16])
    }

    /// Copies a batch into a temporary file. A sandbox may add one of any size, so none is held in
    /// RAM.
    async fn download_batch(&self, batch: &ObjectMeta) -> Result<File> {
        let file = self.repository.temporary_file()?;
        self.storage().download(&batch.location, file).await
    }

    /// Calls `each` with the name and content of every batch, however large.
    pub async fn export_observations(
        &self,
        mut each: impl FnMut(&str, File) -> io::Result<()>,
    ) -> Result<()> {
        let _storage = self.storage_lock.lock().await;
        for file in self.unsent_observations() {
            each(&file_name(&file), File::open(&file)?)?;
        }
        for batch in self.sent_observations().await? {
            let content = self.download_batch(&batch).await?;
            each(batch_name(&batch), content)?;
        }
        Ok(())
    }

    /// Forgets in the batches that wait in the memory's folder.
    pub(super) async fn erase_in_unsent(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let plan = plan.clone();
        let files = self.unsent_observations();
        blocking(move || erase_in_files(&plan, pass, &files)).await
    }

    /// Forgets in the batches that are in the storage.
    pub(super) async fn erase_in_sent(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let mut survey = Survey::default();
        for batch in self.sent_observations().await? {
            let input = BufReader::new(self.download_batch(&batch).await?);
            let mut erased = self.repository.temporary_file()?;
            let output = BufWriter::new(erased.try_clone()?);
            let plan = plan.clone();
            let found = blocking(move || erase_in_batch(&plan.in_messages, input, output)).await?;

            if found.places > 0 && pass == Pass::Apply {
                erased.rewind()?;
                let location = batch.location.clone();
                self.storage().upload(location, erased).await?;
            }
            survey.add("observations", batch_name(&batch), found);
        }
        Ok(survey)
    }

    /// The newest lines that have every word of `query`. If batches were left unread or have gaps,
    /// a last line says so.
    pub async fn search_observations(&self, query: &str, limit: usize) -> Result<Vec<String>> {
        if !(1..=MAX_RESULTS).contains(&limit) {
            return Err(Error::Invalid(format!(
                "a search gives from 1 to {MAX_RESULTS} observations"
            )));
        }
        let mut search = Search::new(query, limit);
        let _storage = self.storage_lock.lock().await;

        for file in self.unsent_observations().iter().rev() {
            search.scan(&fs::read(file)?);
            if search.is_full() {
                return Ok(search.matches);
            }
        }

        let mut searched_bytes = 0;
        for batch in self.sent_observations().await? {
            if search.is_full() {
                break;
            }
            if batch.size > MAX_SEARCHED_BATCH || searched_bytes >= MAX_SEARCHED_BYTES {
                search.unread_batches += 1;
                continue;
            }
            let content = self.storage().read(&batch.location).await?;
            searched_bytes += batch.size;
            search.scan(&content.unwrap_or_default());
        }
        Ok(search.finish())
    }
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// The name of a batch below its memory's prefix.
fn batch_name(batch: &ObjectMeta) -> &str {
    let location: &str = batch.location.as_ref();
    location.splitn(3, '/').last().unwrap_or_default()
}

fn erase_in_files(plan: &Plan, pass: Pass, files: &[PathBuf]) -> Result<Survey> {
    let mut survey = Survey::default();
    for file in files {
        let input = BufReader::new(File::open(file)?);
        let mut erased = Vec::new();
        let found = erase_in_batch(&plan.in_messages, input, &mut erased)?;
        if found.places > 0 && pass == Pass::Apply {
            write_private(file, &erased)?;
        }
        survey.add("observations", &file_name(file), found);
    }
    Ok(survey)
}

/// A search through batches, from the newest to the oldest.
struct Search {
    words: Vec<String>,
    limit: usize,
    matches: Vec<String>,
    unread_batches: usize,
    cut_turns: usize,
}

impl Search {
    fn new(query: &str, limit: usize) -> Self {
        Self {
            words: query.split_whitespace().map(text::fold).collect(),
            limit,
            matches: Vec::new(),
            unread_batches: 0,
            cut_turns: 0,
        }
    }

    fn is_full(&self) -> bool {
        self.matches.len() == self.limit
    }

    /// Adds the lines of a batch that have all the words, newest first.
    fn scan(&mut self, batch: &[u8]) {
        self.cut_turns += count_cut_turns(batch);
        for line in String::from_utf8_lossy(batch).lines().rev() {
            if self.is_full() {
                break;
            }
            let folded = text::fold(line);
            if self.words.iter().all(|word| folded.contains(word.as_str())) {
                self.matches.push(clip(line, MAX_RESULT_BYTES));
            }
        }
    }

    fn finish(mut self) -> Vec<String> {
        if self.unread_batches > 0 || (self.cut_turns > 0 && !self.is_full()) {
            let notice = self.incomplete_notice();
            self.matches.push(notice);
        }
        self.matches
    }

    /// The line that ends a search which has left batches out, or has met turns that are recorded
    /// in part.
    fn incomplete_notice(&self) -> String {
        let mut explanation = String::from("There may be more matches.");
        if self.unread_batches > 0 {
            explanation.push_str(&format!(
                " A search reads the newest {} GiB, and no batch of over {} MiB.",
                MAX_SEARCHED_BYTES >> 30,
                MAX_SEARCHED_BATCH >> 20
            ));
        }
        if self.cut_turns > 0 {
            explanation.push_str(&format!(
                " Some turns had too much output to record. Their chats have all of it; \
                 search for {OUTPUT_OMITTED} to list them."
            ));
        }
        let notice = serde_json::json!({
            "type": "search_incomplete",
            "unread_batches": self.unread_batches,
            "cut_turns": self.cut_turns,
            "text": explanation,
        });
        notice.to_string()
    }
}

/// Counts the turns in a batch that had too much output to be recorded whole.
fn count_cut_turns(batch: &[u8]) -> usize {
    let marker = format!(r#""type":"{OUTPUT_OMITTED}""#);
    memchr::memmem::find_iter(batch, marker.as_bytes()).count()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn gap() -> String {
        json!({"type": OUTPUT_OMITTED, "events": 3}).to_string()
    }

    #[test]
    fn a_gap_is_counted() {
        assert_eq!(count_cut_turns(gap().as_bytes()), 1);
    }

    #[test]
    fn a_mention_of_a_gap_is_not_counted() {
        let mention = json!({"type": "agent_text", "text": gap()}).to_string();
        assert_eq!(count_cut_turns(mention.as_bytes()), 0);
    }
}
