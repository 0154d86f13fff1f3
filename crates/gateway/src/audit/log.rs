//! One sandbox's audit log. Entries gather in memory, and are written to its files in batches.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::blocking;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::dirty;
use super::entry::{Entry, Verdict};
use super::files::{Files, Page};

/// Entries gather for this long, so that a busy sandbox costs few writes.
const FLUSH_DELAY: Duration = Duration::from_millis(50);
/// The most bytes that wait for a disk that cannot keep up. Further entries are only counted.
const MAX_BUFFERED: usize = 1 << 20;

const INTERRUPTED: &str =
    "entries may be missing, since the server ended while connections were under way";

/// The locks are taken in the order of the fields.
pub struct Log {
    folder: PathBuf,
    files: Mutex<Files>,
    buffer: Mutex<Buffer>,
    /// Tells readers of new entries. It is `None` once the log has been removed.
    appended: Mutex<Option<watch::Sender<()>>>,
}

#[derive(Default)]
struct Buffer {
    lines: Vec<u8>,
    /// How many entries have been dropped, with no entry yet to say so.
    lost: usize,
    is_flush_scheduled: bool,
    /// Connections and requests whose last entry is still to come.
    open_records: usize,
    /// Whether the flag on disk is set.
    is_dirty: bool,
    /// Whether the last server left that flag set, with no entry yet to say so.
    was_interrupted: bool,
}

/// Lines that are ready to be written.
struct Batch {
    lines: Vec<u8>,
    /// How many entries are lost if the write fails.
    entries: usize,
}

impl Buffer {
    fn take_batch(&mut self) -> Batch {
        self.is_flush_scheduled = false;
        let mut lines = std::mem::take(&mut self.lines);
        let lost = std::mem::take(&mut self.lost);
        if std::mem::take(&mut self.was_interrupted) {
            append_line(&mut lines, &Entry::gap(INTERRUPTED));
        }

        let entries = lost + memchr::memchr_iter(b'\n', &lines).count();
        if lost > 0 {
            let reason =
                format!("{lost} entries are missing, since the host's disk was full or slow");
            append_line(&mut lines, &Entry::gap(&reason));
        }
        Batch { lines, entries }
    }

    /// Whether a crash now would lose nothing.
    fn is_settled(&self) -> bool {
        self.lines.is_empty() && self.lost == 0 && !self.was_interrupted && self.open_records == 0
    }
}

fn append_line(lines: &mut Vec<u8>, entry: &Entry) {
    serde_json::to_writer(&mut *lines, entry).expect("an entry is plain data");
    lines.push(b'\n');
}

impl Log {
    /// Opens the log in `folder`, which is made when it is first needed.
    pub fn new(folder: PathBuf) -> Arc<Self> {
        let is_dirty = dirty::is_set(&folder);
        let buffer = Buffer {
            is_dirty,
            was_interrupted: is_dirty,
            ..Buffer::default()
        };
        Arc::new(Self {
            files: Mutex::new(Files::new(folder.clone())),
            folder,
            buffer: Mutex::new(buffer),
            appended: Mutex::new(Some(watch::Sender::new(()))),
        })
    }

    /// Writes the entries that are waiting. Those that cannot be written are counted as lost.
    pub async fn flush(self: &Arc<Self>) {
        let is_scheduled = self.buffer.lock().is_flush_scheduled;
        if is_scheduled && let Err(error) = self.flush_then(|_| Ok(())).await {
            tracing::warn!(%error, "cannot flush an audit log");
        }
    }

    /// A channel that changes when entries have been written, and closes when the log is removed.
    /// Take it before reading.
    pub fn watch(&self) -> watch::Receiver<()> {
        let sender = self.appended.lock().clone();
        sender.unwrap_or_default().subscribe()
    }

    /// Reads some of the entries from the offset `after` on. An empty page means there are none.
    pub async fn read(self: &Arc<Self>, after: u64) -> io::Result<Page> {
        self.flush_then(move |files| files.read(after)).await
    }

    /// Passes the path of each written entry to `edit`, and stores it if that returns true. This
    /// blocks.
    ///
    /// Offsets must stay as they are, so a shorter entry is filled up with spaces, and a longer one
    /// is an error.
    pub fn edit_paths(&self, edit: impl FnMut(&mut String) -> bool) -> io::Result<()> {
        self.files.lock().edit_paths(edit)
    }

    /// Deletes the log. Later entries are dropped.
    pub async fn remove(self: &Arc<Self>) -> io::Result<()> {
        let log = self.clone();
        blocking(move || {
            let files = log.files.lock();
            // A record that begins holds this lock, so none can make the folder again afterwards.
            let buffer = log.buffer.lock();
            *log.appended.lock() = None;
            drop(buffer);
            files.remove()
        })
        .await
    }

    /// Sets the flag on disk before any traffic passes, so that a kill from now on leaves a trace.
    pub(super) fn begin_record(&self) {
        let mut buffer = self.buffer.lock();
        buffer.open_records += 1;
        if !buffer.is_dirty && self.appended.lock().is_some() {
            buffer.is_dirty = dirty::set(&self.folder).is_ok();
        }
    }

    /// Called after a record's last entry has been added.
    pub(super) fn end_record(self: &Arc<Self>) {
        let mut buffer = self.buffer.lock();
        buffer.open_records -= 1;
        self.schedule_flush(&mut buffer);
    }

    pub(super) fn add(self: &Arc<Self>, entry: &Entry) {
        // Refusals leave room for the entries of what was let through.
        let is_refusal = entry.verdict == Verdict::Refused.as_str();
        let limit = if is_refusal {
            MAX_BUFFERED / 2
        } else {
            MAX_BUFFERED
        };

        let mut buffer = self.buffer.lock();
        if buffer.lines.len() < limit {
            append_line(&mut buffer.lines, entry);
        } else {
            buffer.lost += 1;
        }
        self.schedule_flush(&mut buffer);
    }

    fn schedule_flush(self: &Arc<Self>, buffer: &mut Buffer) {
        if buffer.is_flush_scheduled {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        buffer.is_flush_scheduled = true;
        let log = self.clone();
        runtime.spawn(async move {
            tokio::time::sleep(FLUSH_DELAY).await;
            log.flush().await;
        });
    }

    /// Writes the entries that are waiting, and then does `work`, both off the async threads.
    async fn flush_then<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let log = self.clone();
        blocking(move || {
            let files = log.files.lock();
            log.write_buffer(&files);
            work(&files)
        })
        .await
    }

    fn write_buffer(&self, files: &Files) {
        let batch = self.buffer.lock().take_batch();
        let Some(appended) = self.appended.lock().clone() else {
            return;
        };
        if batch.entries > 0 {
            match files.append(&batch.lines) {
                Ok(()) => appended.send_replace(()),
                Err(error) => {
                    tracing::warn!(%error, entries = batch.entries, "cannot write an audit log");
                    self.buffer.lock().lost += batch.entries;
                }
            }
        }

        let mut buffer = self.buffer.lock();
        if buffer.is_dirty && buffer.is_settled() {
            buffer.is_dirty = dirty::clear(&self.folder).is_err();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use tempfile::TempDir;

    use super::*;
    use crate::audit::files::{DROPPED, MAX_FILE_BYTES, MAX_FILES};
    use crate::audit::{Kind, Record};

    fn open(folder: &TempDir) -> Arc<Log> {
        Log::new(folder.path().join("log"))
    }

    /// Adds more entries than the log has room for, numbered by their `sent`.
    async fn overfill(log: &Arc<Log>) {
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
        log.flush().await;
    }

    async fn read_all(log: &Arc<Log>, mut after: u64) -> Page {
        let mut all = Page::new();
        while let page @ [.., (end, _)] = &log.read(after).await.unwrap()[..] {
            after = *end;
            all.extend_from_slice(page);
        }
        all
    }

    #[tokio::test]
    async fn the_newest_entries_are_kept_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        overfill(&log).await;

        let entries = read_all(&log, 0).await;
        assert_eq!(entries[0].1.reason.as_deref(), Some(DROPPED));
        let kept: Vec<u64> = entries[1..].iter().map(|(_, entry)| entry.sent).collect();
        let newest: Vec<u64> = (3000 - kept.len() as u64..3000).collect();
        assert!(kept.len() > 1000);
        assert_eq!(kept, newest);
    }

    #[tokio::test]
    async fn a_log_takes_bounded_space() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        overfill(&log).await;

        // Holding the lock keeps a scheduled flush from changing the files meanwhile.
        let _files = log.files.lock();
        let listing = fs::read_dir(&log.folder).unwrap();
        let size: u64 = listing
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        assert!(size <= MAX_FILE_BYTES * MAX_FILES as u64);
    }

    #[tokio::test]
    async fn a_removed_log_takes_no_more_entries() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        log.add(&Entry::default());
        log.flush().await;

        log.remove().await.unwrap();
        log.add(&Entry::default());

        assert!(read_all(&log, 0).await.is_empty());
        assert!(!log.folder.exists());
    }

    #[tokio::test]
    async fn a_flood_of_refusals_pushes_out_no_allowed_connection() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        drop(Record::new(&log, Kind::Connection, "allowed.test", 443));
        for _ in 0..30 {
            for _ in 0..100 {
                log.add(&Entry {
                    host: "x".repeat(4000),
                    ..Entry::new(Kind::Connection, Verdict::Refused)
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
        let log = open(&folder);
        drop(Record::new(&log, Kind::Connection, "ended.test", 443));
        assert_eq!(read_all(&log, 0).await.len(), 1);
        assert_eq!(read_all(&open(&folder), 0).await.len(), 1);

        let _under_way = Record::new(&log, Kind::Connection, "open.test", 443);

        let entries = read_all(&open(&folder), 0).await;
        assert_eq!(entries[1].1.reason.as_deref(), Some(INTERRUPTED));
        assert_eq!(read_all(&open(&folder), 0).await.len(), 2);
    }

    #[tokio::test]
    async fn editing_a_path_leaves_every_offset_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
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
    async fn a_failed_write_leaves_a_gap_that_counts_its_entries() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        fs::write(&log.folder, "in the way").unwrap();
        log.add(&Entry::default());
        log.flush().await;
        fs::remove_file(&log.folder).unwrap();

        let entries = read_all(&log, 0).await;
        assert_eq!(entries.len(), 1);
        let reason = entries[0].1.reason.as_deref().unwrap();
        assert!(reason.starts_with("1 entries are missing"));
    }

    #[tokio::test]
    async fn a_torn_line_costs_only_its_own_entry() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        log.add(&Entry {
            sent: 6,
            ..Entry::default()
        });
        log.flush().await;
        let path = log.folder.join("0.log");
        let mut file = File::options().append(true).open(path).unwrap();
        file.write_all(b"{\"time\":").unwrap();

        log.add(&Entry {
            sent: 7,
            ..Entry::default()
        });

        let entries = read_all(&log, 0).await;
        let sent: Vec<u64> = entries.iter().map(|(_, entry)| entry.sent).collect();
        assert_eq!(sent, [6, 7]);
    }
}
