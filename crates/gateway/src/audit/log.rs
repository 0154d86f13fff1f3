//! One sandbox's entries on disk, in bounded space.
//!
//! The log is one run of JSON lines, cut into files that are each named for the offset at which they start. When a new
//! file is needed, the two oldest are merged into one, without their refusals. An entry's offset never falls, so a reader
//! that goes on from an offset misses no entry that is kept.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use super::{Entry, busy};
use crate::lock;

const FILE_BYTES: u64 = 2 << 20;
const FILES: usize = 4;
/// Entries gather for this long, so that a busy sandbox costs few writes.
const GATHER: Duration = Duration::from_millis(50);
/// Past this, with a disk that cannot keep up, entries are counted and dropped.
const MAX_WAITING: usize = 1 << 20;
const PAGE: usize = 512;
/// Only a refusal's line has this, since JSON escapes the quotes in a guest's text.
const REFUSED: &[u8] = br#""verdict":"refused""#;

const INTERRUPTED: &str =
    "entries may be missing, since the server ended while connections were under way";
const DROPPED: &str = "older entries have been dropped to make room, refusals first";

/// Entries, each with the offset of its end.
pub type Page = Vec<(u64, Entry)>;

pub struct Log {
    folder: PathBuf,
    waiting: Mutex<Waiting>,
    /// Held while the files are in use.
    files: Mutex<()>,
    /// `None` once the log has been removed.
    grown: Mutex<Option<watch::Sender<()>>>,
}

#[derive(Default)]
struct Waiting {
    lines: Vec<u8>,
    lost: usize,
    is_due: bool,
    /// Connections and requests whose last entry is still to come.
    open_records: usize,
    /// Whether the flag on disk is set.
    is_busy: bool,
    /// The last server left that flag set, and no entry says so yet.
    was_interrupted: bool,
}

fn append(lines: &mut Vec<u8>, entry: &Entry) {
    serde_json::to_writer(&mut *lines, entry).expect("an entry is plain data");
    lines.push(b'\n');
}

impl Log {
    /// The folder is made for the first entry.
    pub fn new(folder: PathBuf) -> Arc<Self> {
        let grown = Mutex::new(Some(watch::Sender::new(())));
        let is_busy = busy::is_set(&folder);
        let waiting = Mutex::new(Waiting {
            is_busy,
            was_interrupted: is_busy,
            ..Waiting::default()
        });
        Arc::new(Self {
            folder,
            waiting,
            files: Mutex::default(),
            grown,
        })
    }

    /// Sets the flag on disk before any traffic passes, so that a kill from now on leaves a trace.
    pub(super) fn begin_record(&self) {
        let mut waiting = lock(&self.waiting);
        waiting.open_records += 1;
        if !waiting.is_busy && lock(&self.grown).is_some() {
            waiting.is_busy = busy::store(&self.folder, true).is_ok();
        }
    }

    /// Follows the record's last entry.
    pub(super) fn end_record(self: &Arc<Self>) {
        let mut waiting = lock(&self.waiting);
        waiting.open_records -= 1;
        self.flush_soon(&mut waiting);
    }

    /// Clears the flag on disk if every entry has been written.
    fn settle(&self) {
        let mut waiting = lock(&self.waiting);
        let is_written = waiting.lines.is_empty() && waiting.lost == 0 && !waiting.was_interrupted;
        if waiting.is_busy && is_written && waiting.open_records == 0 {
            waiting.is_busy = busy::store(&self.folder, false).is_err();
        }
    }

    pub(super) fn add(self: &Arc<Self>, entry: &Entry) {
        let mut waiting = lock(&self.waiting);
        // Refusals leave room for the entries of what was let through.
        let room = if entry.verdict == "refused" {
            MAX_WAITING / 2
        } else {
            MAX_WAITING
        };
        if waiting.lines.len() < room {
            append(&mut waiting.lines, entry);
        } else {
            waiting.lost += 1;
        }
        self.flush_soon(&mut waiting);
    }

    fn flush_soon(self: &Arc<Self>, waiting: &mut Waiting) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !std::mem::replace(&mut waiting.is_due, true)
        {
            let log = self.clone();
            runtime.spawn(async move {
                tokio::time::sleep(GATHER).await;
                log.flush().await;
            });
        }
    }

    pub async fn flush(self: &Arc<Self>) {
        if lock(&self.waiting).is_due {
            let _ = self.with_files(|_| Ok(())).await; // What could not be written has been counted.
        }
    }

    /// Changes when entries have been written, and closes when the log is removed. Take it before reading.
    pub fn watch(&self) -> watch::Receiver<()> {
        lock(&self.grown).clone().unwrap_or_default().subscribe()
    }

    /// Some of the entries from the offset `after` on; none only if there are none.
    pub async fn read(self: &Arc<Self>, after: u64) -> io::Result<Page> {
        self.with_files(move |log| {
            let mut page = Page::new();
            let starts = log.starts()?;
            if let Some(&first) = starts.first().filter(|&&first| after < first) {
                page.push((first, Entry::gap(DROPPED)));
            }
            for start in starts {
                let mut offset = after.max(start);
                let mut file = BufReader::new(File::open(log.path(start))?);
                file.seek(SeekFrom::Start((offset - start).min(2 * FILE_BYTES)))?;
                for line in file.split(b'\n') {
                    let line = line?;
                    offset += line.len() as u64 + 1;
                    // A line that a crash cut short is no entry.
                    page.extend(serde_json::from_slice(&line).map(|entry| (offset, entry)));
                    if page.len() == PAGE {
                        return Ok(page);
                    }
                }
            }
            Ok(page)
        })
        .await
    }

    /// Passes the path of each written entry to `edit`, and stores it if that returns true. It blocks.
    ///
    /// Offsets must stay as they are, so a shorter entry is filled up with spaces, and a longer one is an error.
    pub fn edit_paths(&self, mut edit: impl FnMut(&mut String) -> bool) -> io::Result<()> {
        let _files = lock(&self.files);
        for start in self.starts()? {
            let content = fs::read(self.path(start))?;
            let file = File::options().write(true).open(self.path(start))?;
            let mut offset = 0;
            for line in content.split(|&byte| byte == b'\n') {
                let mut entry: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
                if let Some(serde_json::Value::String(path)) = entry.get_mut("path")
                    && edit(path)
                {
                    let mut edited = serde_json::to_vec(&entry)?;
                    if edited.len() > line.len() {
                        return Err(io::Error::other("an entry of the audit log cannot grow"));
                    }
                    edited.resize(line.len(), b' ');
                    file.write_all_at(&edited, offset)?;
                    file.sync_data()?;
                }
                offset += line.len() as u64 + 1;
            }
        }
        Ok(())
    }

    /// Later entries are dropped.
    pub async fn remove(self: &Arc<Self>) -> io::Result<()> {
        let log = self.clone();
        let remove = move || {
            let _files = lock(&log.files);
            // A record that begins holds this lock, so none can make the folder again after it is removed.
            let waiting = lock(&log.waiting);
            lock(&log.grown).take();
            drop(waiting);
            if log.folder.exists() {
                fs::remove_dir_all(&log.folder)
            } else {
                Ok(())
            }
        };
        tokio::task::spawn_blocking(remove).await?
    }

    /// Writes what is waiting, and then does `work`.
    async fn with_files<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let log = self.clone();
        let both = move || {
            let _files = lock(&log.files);
            let grown = lock(&log.grown).clone();
            let mut waiting = lock(&log.waiting);
            waiting.is_due = false;
            let mut lines = std::mem::take(&mut waiting.lines);
            let lost = std::mem::take(&mut waiting.lost);
            if std::mem::take(&mut waiting.was_interrupted) {
                append(&mut lines, &Entry::gap(INTERRUPTED));
            }
            drop(waiting);

            let count = lost + memchr::memchr_iter(b'\n', &lines).count();
            if lost > 0 {
                let reason =
                    format!("{lost} entries are missing, since the host's disk was full or slow");
                append(&mut lines, &Entry::gap(&reason));
            }
            if let Some(grown) = grown {
                if count > 0 {
                    match log.write(&lines) {
                        Ok(()) => grown.send_replace(()),
                        Err(_) => lock(&log.waiting).lost += count,
                    }
                }
                log.settle();
            }
            work(&log)
        };
        tokio::task::spawn_blocking(both).await?
    }

    fn write(&self, lines: &[u8]) -> io::Result<()> {
        let starts = self.starts()?;
        let open = |start| {
            File::options()
                .create(true)
                .read(true)
                .append(true)
                .open(self.path(start))
        };
        if starts.is_empty() {
            fs::create_dir_all(&self.folder)?;
        }
        let start = starts.last().copied().unwrap_or_default();
        let mut file = open(start)?;
        let (mut length, mut last) = (file.metadata()?.len(), [b'\n']);
        file.read_at(&mut last, length.saturating_sub(1))?;
        if last != *b"\n" {
            length += file.write(b"\n")? as u64;
        }
        if length > 0 && length + lines.len() as u64 > FILE_BYTES {
            self.make_room(&starts)?;
            file = open(start + length)?;
        }
        file.write_all(lines)
    }

    /// Makes room for one more file by merging the oldest into one, which has their newest entries that are no refusals.
    fn make_room(&self, starts: &[u64]) -> io::Result<()> {
        if starts.len() < FILES {
            return Ok(());
        }
        let (oldest, newer) = starts.split_at(starts.len() - (FILES - 2));
        let mut content = Vec::new();
        for &start in oldest {
            content.extend(fs::read(self.path(start))?);
        }

        let refused = memchr::memmem::Finder::new(REFUSED);
        let mut kept: Vec<&[u8]> = Vec::new();
        let mut length = 0;
        for line in content.split_inclusive(|&byte| byte == b'\n').rev() {
            if refused.find(line).is_some() {
                continue;
            }
            if length + line.len() as u64 > FILE_BYTES {
                break;
            }
            length += line.len() as u64;
            kept.push(line);
        }
        kept.reverse();

        // They are removed first, so that a full disk has room for what is kept.
        for &start in oldest {
            fs::remove_file(self.path(start))?;
        }
        if kept.is_empty() {
            return Ok(());
        }
        fs::write(self.path(newer[0].saturating_sub(length)), kept.concat())
    }

    fn path(&self, start: u64) -> PathBuf {
        self.folder.join(format!("{start}.log"))
    }

    fn starts(&self) -> io::Result<Vec<u64>> {
        let files = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?.collect::<io::Result<Vec<_>>>()?,
        };
        let start = |file: &fs::DirEntry| {
            file.file_name()
                .to_str()?
                .strip_suffix(".log")?
                .parse()
                .ok()
        };
        let mut starts: Vec<u64> = files.iter().filter_map(start).collect();
        starts.sort_unstable();
        Ok(starts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Record;

    async fn read_all(log: &Arc<Log>, mut after: u64) -> Page {
        let mut all = Page::new();
        while let page @ [.., (end, _)] = &log.read(after).await.unwrap()[..] {
            after = *end;
            all.extend_from_slice(page);
        }
        all
    }

    #[tokio::test]
    async fn the_newest_entries_are_kept_in_order_and_in_bounded_space() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().join("log"));
        for sent in 0..3000 {
            log.add(&Entry {
                sent,
                host: "x".repeat(4000),
                ..Entry::default()
            });
            if sent % 100 == 0 {
                log.flush().await;
            }
        }
        let entries = read_all(&log, 0).await;
        assert_eq!(entries[0].1.reason.as_deref(), Some(DROPPED));
        let kept: Vec<_> = entries[1..].iter().map(|(_, entry)| entry.sent).collect();
        assert!(kept.len() > 1000 && kept.iter().copied().eq(3000 - kept.len() as u64..3000));
        let sizes = log
            .starts()
            .unwrap()
            .into_iter()
            .map(|start| log.path(start).metadata().unwrap().len());
        assert!(sizes.sum::<u64>() <= FILE_BYTES * FILES as u64);

        log.remove().await.unwrap();
        log.add(&Entry::default());
        assert!(read_all(&log, 0).await.is_empty() && !log.folder.exists());
    }

    #[tokio::test]
    async fn a_flood_of_refusals_pushes_out_no_allowed_connection() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().join("log"));
        drop(Record::new(&log, "connection", "allowed.test", 443));
        for _ in 0..30 {
            for _ in 0..100 {
                log.add(&Entry {
                    host: "x".repeat(4000),
                    ..Entry::new("connection", "refused")
                });
            }
            log.flush().await;
        }

        let entries = read_all(&log, 0).await;

        assert_eq!(entries[0].1.reason.as_deref(), Some(DROPPED));
        assert_eq!(entries[1].1.host, "allowed.test");
        assert!(entries.is_sorted_by(|a, b| a.0 < b.0));
    }

    #[tokio::test]
    async fn the_next_server_notes_a_gap_only_if_a_connection_was_under_way() {
        let folder = tempfile::tempdir().unwrap();
        let reopen = || Log::new(folder.path().join("log"));
        let log = reopen();
        drop(Record::new(&log, "connection", "ended.test", 443));
        assert_eq!(read_all(&log, 0).await.len(), 1);
        assert_eq!(read_all(&reopen(), 0).await.len(), 1);

        let _under_way = Record::new(&log, "connection", "open.test", 443);

        let entries = read_all(&reopen(), 0).await;
        assert_eq!(entries[1].1.reason.as_deref(), Some(INTERRUPTED));
        assert_eq!(read_all(&reopen(), 0).await.len(), 2);
    }

    #[tokio::test]
    async fn editing_a_path_leaves_every_offset_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().join("log"));
        for path in ["/people/tom", "/other"] {
            log.add(&Entry {
                path: Some(path.into()),
                ..Entry::default()
            });
        }
        let before = read_all(&log, 0).await;

        let edit = |path: &mut String| {
            *path = path.replace("tom", "*");
            true
        };
        log.edit_paths(edit).unwrap();

        let after = read_all(&log, 0).await;
        let after: Vec<_> = after
            .iter()
            .map(|(end, entry)| (*end, entry.path.as_deref()))
            .collect();
        assert_eq!(
            after,
            [
                (before[0].0, Some("/people/*")),
                (before[1].0, Some("/other"))
            ]
        );
    }

    #[tokio::test]
    async fn a_torn_line_and_a_failed_write_cost_only_their_own_entries() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().join("log"));
        fs::write(&log.folder, "in the way").unwrap();
        log.add(&Entry::default());
        log.flush().await;
        fs::remove_file(&log.folder).unwrap();
        let [(end, gap)] = &read_all(&log, 0).await[..] else {
            panic!()
        };
        assert!(
            gap.reason
                .as_ref()
                .unwrap()
                .starts_with("1 entries are missing")
        );

        File::options()
            .append(true)
            .open(log.path(0))
            .unwrap()
            .write_all(b"{\"time\":")
            .unwrap();
        log.add(&Entry {
            sent: 7,
            ..Entry::default()
        });
        assert!(matches!(
            &read_all(&log, *end).await[..],
            [(_, Entry { sent: 7, .. })]
        ));
    }
}
