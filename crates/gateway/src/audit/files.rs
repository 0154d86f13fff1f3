//! The files of one audit log, in bounded space. Everything here blocks.
//!
//! The log is one run of JSON lines, cut into files that are each named for the offset at which
//! they start. When a new file is needed, the two oldest are merged into one, without their
//! refusals. An entry's offset never falls, so a reader that goes on from an offset misses no entry
//! that is kept.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::entry::Entry;

pub const MAX_FILE_BYTES: u64 = 2 << 20;
pub const MAX_FILES: usize = 4;
const PAGE_ENTRIES: usize = 512;
/// Only a refusal's line has this text, since JSON escapes the quotes in a guest's text.
const REFUSED: &[u8] = br#""verdict":"refused""#;

pub const DROPPED: &str = "older entries have been dropped to make room, refusals first";

/// Entries, each with the offset of its end.
pub type Page = Vec<(u64, Entry)>;

pub struct Files {
    folder: PathBuf,
}

impl Files {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// Reads a page of the entries from the offset `after` on.
    pub fn read(&self, after: u64) -> io::Result<Page> {
        let mut page = Page::new();
        let starts = self.starts()?;
        if let Some(&first) = starts.first()
            && after < first
        {
            page.push((first, Entry::gap(DROPPED)));
        }

        for start in starts {
            let mut offset = after.max(start);
            let mut file = BufReader::new(File::open(self.path(start))?);
            // The caller may give any offset, and a seek fails for very large ones.
            file.seek(SeekFrom::Start((offset - start).min(2 * MAX_FILE_BYTES)))?;
            for line in file.split(b'\n') {
                let line = line?;
                offset += line.len() as u64 + 1;
                // A line that a crash has cut short is no entry.
                if let Ok(entry) = serde_json::from_slice::<Entry>(&line) {
                    page.push((offset, entry));
                }
                if page.len() == PAGE_ENTRIES {
                    return Ok(page);
                }
            }
        }
        Ok(page)
    }

    /// Appends whole `lines`, in a new file if the newest has no room for them.
    pub fn append(&self, lines: &[u8]) -> io::Result<()> {
        let starts = self.starts()?;
        if starts.is_empty() {
            fs::create_dir_all(&self.folder)?;
        }
        let start = starts.last().copied().unwrap_or_default();
        let mut file = self.open_for_append(start)?;
        let length = end_torn_line(&mut file)?;
        if length > 0 && length + lines.len() as u64 > MAX_FILE_BYTES {
            self.make_room(&starts)?;
            file = self.open_for_append(start + length)?;
        }
        file.write_all(lines)
    }

    /// See [`super::Log::edit_paths`].
    pub fn edit_paths(&self, mut edit: impl FnMut(&mut String) -> bool) -> io::Result<()> {
        for start in self.starts()? {
            let content = fs::read(self.path(start))?;
            let file = File::options().write(true).open(self.path(start))?;
            let mut offset = 0;
            for line in content.split(|&byte| byte == b'\n') {
                let mut entry: Value = serde_json::from_slice(line).unwrap_or_default();
                if let Some(Value::String(path)) = entry.get_mut("path")
                    && edit(path)
                {
                    file.write_all_at(&padded_json(&entry, line.len())?, offset)?;
                    file.sync_data()?;
                }
                offset += line.len() as u64 + 1;
            }
        }
        Ok(())
    }

    pub fn remove(&self) -> io::Result<()> {
        if self.folder.exists() {
            fs::remove_dir_all(&self.folder)?;
        }
        Ok(())
    }

    /// Makes room for one more file, by merging the oldest files into one.
    fn make_room(&self, starts: &[u64]) -> io::Result<()> {
        if starts.len() < MAX_FILES {
            return Ok(());
        }
        let (oldest, newer) = starts.split_at(starts.len() - (MAX_FILES - 2));
        let mut content = Vec::new();
        for &start in oldest {
            content.extend(fs::read(self.path(start))?);
        }
        let kept = newest_without_refusals(&content);

        // The old files are removed first, so that a full disk has room for what is kept.
        for &start in oldest {
            fs::remove_file(self.path(start))?;
        }
        if kept.is_empty() {
            return Ok(());
        }
        let start = newer[0].saturating_sub(kept.len() as u64);
        fs::write(self.path(start), kept)
    }

    fn open_for_append(&self, start: u64) -> io::Result<File> {
        File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(self.path(start))
    }

    fn path(&self, start: u64) -> PathBuf {
        self.folder.join(format!("{start}.log"))
    }

    /// The offsets at which the files start, in order.
    fn starts(&self) -> io::Result<Vec<u64>> {
        let files = match fs::read_dir(&self.folder) {
            Ok(files) => files,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => return Err(error),
        };
        let mut starts = Vec::new();
        for file in files {
            starts.extend(start_of(&file?.path()));
        }
        starts.sort_unstable();
        Ok(starts)
    }
}

/// The offset that a file is named for, if it is one of the log's.
fn start_of(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    name.strip_suffix(".log")?.parse().ok()
}

/// Ends the file's last line, if a crash has cut it short. Returns the file's length.
fn end_torn_line(file: &mut File) -> io::Result<u64> {
    let mut length = file.metadata()?.len();
    // An empty file leaves this as it is.
    let mut last_byte = [b'\n'];
    file.read_at(&mut last_byte, length.saturating_sub(1))?;
    if last_byte != *b"\n" {
        length += file.write(b"\n")? as u64;
    }
    Ok(length)
}

/// As many of the newest `lines` as fit in one file, leaving out refusals.
fn newest_without_refusals(lines: &[u8]) -> Vec<u8> {
    let refused = memchr::memmem::Finder::new(REFUSED);
    let mut kept: Vec<&[u8]> = Vec::new();
    let mut length = 0;
    for line in lines.split_inclusive(|&byte| byte == b'\n').rev() {
        if refused.find(line).is_some() {
            continue;
        }
        length += line.len() as u64;
        if length > MAX_FILE_BYTES {
            break;
        }
        kept.push(line);
    }
    kept.reverse();
    kept.concat()
}

/// `entry` as JSON of exactly `length` bytes.
fn padded_json(entry: &Value, length: usize) -> io::Result<Vec<u8>> {
    let mut json = serde_json::to_vec(entry)?;
    if json.len() > length {
        return Err(io::Error::other("an entry of the audit log cannot grow"));
    }
    json.resize(length, b' ');
    Ok(json)
}
