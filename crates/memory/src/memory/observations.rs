//! The raw stream of events, as batches of JSON lines in the storage. They wait in the memory's folder until they are sent.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use object_store::{ObjectMeta, ObjectStoreExt};
use serde_json::Value;

use crate::eraser::is_binary;
use crate::forget::Plan;
use crate::{Eraser, Error, Found, Memory, Pass, Result, Survey, blocking, text};

const WAITING: &str = "observations";
const BATCH: u64 = 8 << 20;
/// A sandbox may have added a larger one, which a search passes over.
const MAX_OBJECT: u64 = 64 << 20;
const MAX_SEARCHED: u64 = 1 << 30;
/// The type of the line that stands for events of a turn that were left out. A stored format.
pub const OUTPUT_OMITTED: &str = "output_omitted";
/// The fields that say which event a line is. Forgetting leaves them.
const LABELS: [&str; 6] = ["type", "chat", "agent", "seq", "time", "turn"];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    all.retain(|path| path.extension().is_some_and(|ending| ending == "jsonl"));
    all.sort();
    all
}

/// The name of an object below its memory's prefix.
fn name_of(object: &ObjectMeta) -> &str {
    let location: &str = object.location.as_ref();
    location.splitn(3, '/').last().unwrap_or_default()
}

/// Copies a batch without what is to be forgotten. If it returns no places, the copy is not to be used.
fn erase_in_batch(
    eraser: &Eraser,
    mut from: impl BufRead,
    mut to: impl Write,
) -> io::Result<Found> {
    let mut found = Found::default();
    // Lines that are no JSON gather here, since a text may wrap over them.
    let mut plain = Vec::new();
    loop {
        let mut line = Vec::new();
        from.by_ref()
            .take(MAX_OBJECT)
            .read_until(b'\n', &mut line)?;
        if is_binary(&line) {
            return Ok(Found {
                is_left_in_binary: true,
                ..Found::default()
            });
        }
        let event = serde_json::from_slice::<serde_json::Map<String, Value>>(&line).ok();
        if line.is_empty() || event.is_some() || plain.len() as u64 > BATCH {
            found += eraser.bytes(&mut plain);
            to.write_all(&std::mem::take(&mut plain))?;
        }
        if line.is_empty() {
            to.flush()?;
            return Ok(found);
        }
        // An event that names a file which is to go most likely holds its text.
        if eraser.mentions_a_path(&line) {
            found += Found::whole();
            continue;
        }
        let Some(mut event) = event else {
            plain.extend(line);
            continue;
        };
        let fields = event
            .iter_mut()
            .filter(|(name, _)| !LABELS.contains(&name.as_str()));
        let places_before = found.places;
        for (_, field) in fields {
            found += eraser.json(field);
        }
        if found.places == places_before {
            to.write_all(&line)?;
        } else {
            writeln!(to, "{}", Value::Object(event))?;
        }
    }
}

impl Memory {
    pub(crate) fn observations_prefix(&self) -> String {
        format!("observations/{}", self.id)
    }

    /// Oldest first.
    pub(crate) fn unsent(&self) -> Vec<PathBuf> {
        files_in(&self.folder.join(WAITING))
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.unsent().is_empty()
    }

    /// Durable once it returns. The same `name` again replaces them.
    pub(crate) async fn observe(&self, time: i64, name: &str, lines: String) -> Result<()> {
        let time = jiff::Timestamp::from_millisecond(time)
            .unwrap_or_default()
            .strftime("%Y-%m-%dT%H%M%SZ");
        let (folder, name) = (self.folder.join(WAITING), format!("{time}-{name}.jsonl"));
        blocking(move || {
            (!folder.exists())
                .then(|| fs::create_dir(&folder))
                .transpose()?;
            Ok(dormouse_base::write_private(
                &folder.join(name),
                lines.as_bytes(),
            )?)
        })
        .await
    }

    /// A batch's name has its hash, so after a crash some may be sent twice but none is replaced.
    pub(crate) async fn send_observations(&self) -> Result<()> {
        let mut unsent = self.unsent().into_iter().peekable();
        while let Some(first) = unsent.peek().map(|path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        }) {
            let (mut files, mut batch) = (Vec::new(), Vec::new());
            while let Some(file) = unsent.next_if(|_| (batch.len() as u64) < BATCH) {
                batch.extend(fs::read(&file)?);
                files.push(file);
            }
            let (day, time) = first
                .get(..18)
                .and_then(|start| start.split_once('T'))
                .unwrap_or_default();
            let key = format!(
                "{}/{day}/{time}-{}.jsonl",
                self.observations_prefix(),
                &blake3::hash(&batch).to_hex()[..16]
            );
            self.settings
                .storage
                .objects
                .put(&key.into(), batch.into())
                .await?;
            files.iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    }

    /// Newest first.
    pub(crate) async fn observation_objects(&self) -> Result<Vec<ObjectMeta>> {
        let mut all = self
            .settings
            .storage
            .list(&self.observations_prefix())
            .await?;
        all.sort_by(|a, b| (b.last_modified, &b.location).cmp(&(a.last_modified, &a.location)));
        Ok(all)
    }

    /// Calls `each` with the name and content of every batch, however large.
    pub async fn export_observations(
        &self,
        mut each: impl FnMut(&str, File) -> io::Result<()>,
    ) -> Result<()> {
        let _storing = self.storing.lock().await;
        for file in self.unsent() {
            each(
                &file.file_name().unwrap_or_default().to_string_lossy(),
                File::open(&file)?,
            )?;
        }
        for object in self.observation_objects().await? {
            let content = self
                .settings
                .storage
                .download(&object.location, self.repository.scratch()?)
                .await?;
            each(name_of(&object), content)?;
        }
        Ok(())
    }

    /// Forgets in the batches that wait in the memory's folder.
    pub(crate) async fn erase_in_unsent(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let plan = plan.clone();
        let files = self.unsent();
        blocking(move || {
            let mut survey = Survey::default();
            for file in files {
                let mut kept = Vec::new();
                let found = erase_in_batch(
                    &plan.in_messages,
                    BufReader::new(File::open(&file)?),
                    &mut kept,
                )?;
                if found.places > 0 && pass == Pass::Change {
                    dormouse_base::write_private(&file, &kept)?;
                }
                survey.add(
                    "observations",
                    &file.file_name().unwrap_or_default().to_string_lossy(),
                    found,
                );
            }
            Ok(survey)
        })
        .await
    }

    /// Forgets in the batches that are in the storage. None is held in RAM, since a sandbox may add one of any size.
    pub(crate) async fn erase_in_sent(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let storage = &self.settings.storage;
        let mut survey = Survey::default();
        for object in self.observation_objects().await? {
            let batch = storage
                .download(&object.location, self.repository.scratch()?)
                .await?;
            let mut kept = self.repository.scratch()?;
            let copy = BufWriter::new(kept.try_clone()?);
            let plan = plan.clone();
            let found = blocking(move || {
                Ok(erase_in_batch(
                    &plan.in_messages,
                    BufReader::new(batch),
                    copy,
                )?)
            })
            .await?;
            if found.places > 0 && pass == Pass::Change {
                kept.rewind()?;
                storage.upload(object.location.clone(), kept).await?;
            }
            survey.add("observations", name_of(&object), found);
        }
        Ok(survey)
    }

    /// The newest lines that have every word of `query`. If batches were left unread or have gaps, a last line says so.
    pub async fn search_observations(&self, query: &str, limit: usize) -> Result<Vec<String>> {
        if !(1..=1000).contains(&limit) {
            return Err(Error::Invalid(
                "a search gives from 1 to 1000 observations".into(),
            ));
        }
        let words: Vec<String> = query.split_whitespace().map(text::fold).collect();
        let mut found = Vec::new();
        let mut cut_turns = 0;
        let _storing = self.storing.lock().await;

        for file in self.unsent().iter().rev() {
            let batch = fs::read(file)?;
            cut_turns += count_cut_turns(&batch);
            found.extend(newest_matches(&batch, &words, limit - found.len()));
            if found.len() == limit {
                return Ok(found);
            }
        }

        let mut searched = 0;
        let mut unread = 0;
        for object in self.observation_objects().await? {
            if found.len() == limit {
                break;
            }
            if object.size > MAX_OBJECT || searched >= MAX_SEARCHED {
                unread += 1;
                continue;
            }
            let batch = self
                .settings
                .storage
                .read(&object.location)
                .await?
                .unwrap_or_default();
            searched += object.size;
            cut_turns += count_cut_turns(&batch);
            found.extend(newest_matches(&batch, &words, limit - found.len()));
        }
        if unread > 0 || (cut_turns > 0 && found.len() < limit) {
            found.push(incomplete_search(unread, cut_turns));
        }
        Ok(found)
    }
}

/// The last `limit` lines of a batch that have all of `words`, newest first.
fn newest_matches(batch: &[u8], words: &[String], limit: usize) -> Vec<String> {
    let has_all = |line: &&str| {
        let line = text::fold(line);
        words.iter().all(|word| line.contains(word.as_str()))
    };
    let batch = String::from_utf8_lossy(batch);
    batch
        .lines()
        .rev()
        .filter(has_all)
        .take(limit)
        .map(|line| text::clip(line, 256 << 10))
        .collect()
}

/// Counts the turns in a batch that had too much output to be recorded whole.
fn count_cut_turns(batch: &[u8]) -> usize {
    let mark = format!(r#""type":"{OUTPUT_OMITTED}""#);
    memchr::memmem::find_iter(batch, mark.as_bytes()).count()
}

/// The line that ends a search which has left `unread` batches out, or has met turns that are recorded in part.
fn incomplete_search(unread: usize, cut_turns: usize) -> String {
    let mut why = String::from("There may be more matches.");
    if unread > 0 {
        let (gib, mib) = (MAX_SEARCHED >> 30, MAX_OBJECT >> 20);
        why.push_str(&format!(
            " A search reads the newest {gib} GiB, and no batch of over {mib} MiB."
        ));
    }
    if cut_turns > 0 {
        why.push_str(&format!(
            " Some turns had too much output to record. Their chats have all of it; search for {OUTPUT_OMITTED} to list them."
        ));
    }
    serde_json::json!({"type": "search_incomplete", "unread_batches": unread, "cut_turns": cut_turns, "text": why})
        .to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_gap_is_counted_and_a_mention_of_one_is_not() {
        let gap = json!({"type": OUTPUT_OMITTED, "events": 3}).to_string();
        let mention = json!({"type": "agent_text", "text": gap});
        assert_eq!(count_cut_turns(format!("{gap}\n{mention}\n").as_bytes()), 1);
    }
}
