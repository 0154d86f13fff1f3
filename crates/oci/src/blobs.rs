//! A cache of one user's layers and uploads, decompressed.
//!
//! Each file ends in a checksum, so one that is damaged is just made again.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use tempfile::NamedTempFile;

use crate::layer::{Data, GZIP_MAGIC, XZ_MAGIC, ZSTD_MAGIC};

/// Small enough to stay in the CPU's cache between reading, hashing and writing.
const CHUNK_BYTES: usize = 256 << 10;
/// Well under a chunk, so that reads of plain bytes go past the buffer.
const READ_AHEAD_BYTES: usize = 32 << 10;
/// How many of a stream's first bytes tell how it is compressed.
const MAGIC_BYTES: u64 = 6;
/// How much is written between two looks at the disk's free space.
const SPACE_CHECK_BYTES: u64 = 32 << 20;
/// Even an empty file takes this much of the disk.
const DISK_BLOCK: u64 = 4096;
/// A partial file that has not grown for this long has been abandoned.
const PARTIAL_FILE_LIFETIME: Duration = Duration::from_secs(3600);

type Checksum = [u8; blake3::OUT_LEN];

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most bytes that one layer or upload may have once it is decompressed, and that an
    /// image's layers may have together.
    pub size: u64,
    /// How many bytes must stay free on the disk.
    pub reserve: u64,
}

impl Limits {
    pub fn check(&self, size: u64) -> anyhow::Result<()> {
        ensure!(
            size <= self.size,
            "it expands past the limit of {} MiB, \
             which `templates.max_size` or your disk quota sets",
            self.size >> 20
        );
        Ok(())
    }

    fn check_reserve(&self, file: &File) -> anyhow::Result<()> {
        let disk = rustix::fs::fstatvfs(file)?;
        ensure!(
            disk.f_bavail * disk.f_frsize > self.reserve,
            "the cache's disk is down to its reserve; free some space"
        );
        Ok(())
    }
}

#[derive(Clone)]
pub struct Blobs {
    folder: PathBuf,
    pub limits: Limits,
}

impl Blobs {
    pub fn new(folder: PathBuf, limits: Limits) -> Self {
        Self { folder, limits }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(blake3::hash(key.as_bytes()).to_string())
    }

    /// Opens a blob without checking it, and marks it as used.
    fn open(&self, key: &str) -> Option<(Data, Checksum)> {
        let file = File::open(self.path(key)).ok()?;
        let file_size = file.metadata().ok()?.len();
        let size = file_size.checked_sub(blake3::OUT_LEN as u64)?;

        let mut checksum: Checksum = [0; blake3::OUT_LEN];
        file.read_exact_at(&mut checksum, size).ok()?;
        file.set_modified(SystemTime::now()).ok()?;
        Some((Data::in_file(file, size), checksum))
    }

    /// Returns a blob if it is here and whole, and marks it as used.
    pub fn get(&self, key: &str) -> Option<Data> {
        let (data, expected) = self.open(key)?;
        let actual = data.checksum().ok()?;
        if *actual.as_bytes() != expected {
            return None;
        }
        Some(data)
    }

    /// Takes out a blob that has just been put and is wanted once. Returns its checksum too.
    pub fn take(&self, key: &str) -> Option<(Data, String)> {
        let (data, checksum) = self.open(key)?;
        std::fs::remove_file(self.path(key)).ok()?;
        Some((data, hex::encode(checksum)))
    }

    /// Stores `input`, decompressed if it is gzip or zstd. It is kept under `key` only once it has
    /// been read to its end. Without a key, it lasts for as long as it is in use.
    pub fn put(&self, key: Option<&str>, input: impl Read) -> anyhow::Result<Data> {
        let mut input = BufReader::with_capacity(READ_AHEAD_BYTES, input);
        let mut magic = Vec::new();
        (&mut input).take(MAGIC_BYTES).read_to_end(&mut magic)?;
        let mut input = magic.as_slice().chain(input);
        let stored = self.store(decompress(&magic, &mut input)?);

        // What is wrong with the stream itself, such as its digest, says more than that it cannot
        // be decompressed. So it is read to its end, unless it is over one of our limits.
        let is_over_limit = stored.as_ref().is_err_and(|error| !error.is::<io::Error>());
        if !is_over_limit {
            io::copy(&mut (&mut input).take(self.limits.size), &mut io::sink())?;
            ensure!(input.fill_buf()?.is_empty(), "it goes on past its end");
        }

        let (file, size) = stored?;
        let file = match key {
            Some(key) => file.persist(self.path(key))?,
            None => file.into_file(),
        };
        Ok(Data::in_file(file, size))
    }

    /// Stores bytes as they are, even if they are compressed, for as long as they are in use.
    pub fn put_raw(&self, input: impl Read) -> anyhow::Result<Data> {
        let (file, size) = self.store(input)?;
        Ok(Data::in_file(file.into_file(), size))
    }

    /// Writes `input` and its checksum to a temporary file. Returns that, and the input's size.
    fn store(&self, mut input: impl Read) -> anyhow::Result<(NamedTempFile, u64)> {
        let mut file = self
            .temporary_file()
            .context("cannot use the cache folder (DORMOUSE_CACHE)")?;
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut size = 0;
        let mut next_space_check = 0;
        loop {
            let chunk = read_chunk(&mut input, &mut buffer)?;
            if chunk.is_empty() {
                break;
            }
            size += chunk.len() as u64;
            self.limits.check(size)?;
            if size > next_space_check {
                self.limits.check_reserve(file.as_file())?;
                next_space_check = size + SPACE_CHECK_BYTES;
            }
            hasher.update(chunk);
            file.write_all(chunk)?;
        }
        file.write_all(hasher.finalize().as_bytes())?;
        Ok((file, size))
    }

    fn temporary_file(&self) -> io::Result<NamedTempFile> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)?;
        NamedTempFile::new_in(&self.folder)
    }

    /// The disk space that the blobs with these keys take, as far as they are here.
    pub fn room_of(&self, keys: &HashSet<String>) -> u64 {
        let present = keys.iter().filter_map(|key| self.path(key).metadata().ok());
        present.map(|metadata| disk_usage(&metadata)).sum()
    }

    /// Keeps the most recently used blobs that fit in `room` bytes, and removes the others. Returns
    /// the room that is left.
    ///
    /// The blobs whose keys are `needed` get their room first and are never removed. Nor is one
    /// that is being written.
    pub fn trim(&self, mut room: u64, needed: &HashSet<String>) -> u64 {
        let needed: HashSet<PathBuf> = needed.iter().map(|key| self.path(key)).collect();
        let mut files = Vec::new();
        for path in list_folder(&self.folder) {
            if let Ok(metadata) = path.symlink_metadata() {
                files.push((path, metadata));
            }
        }
        files.sort_by_key(|(path, metadata)| {
            Reverse((needed.contains(path), metadata.modified().ok()))
        });

        for (path, metadata) in files {
            let size = disk_usage(&metadata);
            if size <= room || needed.contains(&path) || is_partial(&path) {
                room = room.saturating_sub(size);
            } else {
                // A build may have just taken it.
                let _ = std::fs::remove_file(path);
            }
        }
        room
    }

    /// Removes the blobs that nobody has used for `unused_for` from each user's folder in `top`,
    /// and returns how many. A build that has one open keeps it.
    pub fn sweep(top: &Path, unused_for: Duration) -> usize {
        let mut removed = 0;
        for folder in list_folder(top) {
            for path in list_folder(&folder) {
                let lifetime = if is_partial(&path) {
                    PARTIAL_FILE_LIFETIME
                } else {
                    unused_for
                };
                let is_expired = idle_time(&path).is_some_and(|idle| idle >= lifetime);
                if is_expired && std::fs::remove_file(&path).is_ok() {
                    removed += 1;
                }
            }
        }
        removed
    }
}

/// Wraps `input`, whose first bytes are `magic`, in the decoder that it needs.
fn decompress<'a>(magic: &[u8], input: impl BufRead + 'a) -> anyhow::Result<Box<dyn Read + 'a>> {
    let is_bzip2 = matches!(magic, [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A']);
    if is_bzip2 || magic == XZ_MAGIC {
        bail!("it is compressed with bzip2 or xz; use gzip, zstd or none");
    }
    if magic.starts_with(GZIP_MAGIC) {
        return Ok(Box::new(flate2::bufread::MultiGzDecoder::new(input)));
    }
    if magic.starts_with(ZSTD_MAGIC) {
        return Ok(Box::new(zstd::Decoder::with_buffer(input)?));
    }
    Ok(Box::new(input))
}

/// Fills `buffer` unless the input ends first, since BLAKE3 is fastest on whole chunks.
fn read_chunk<'a>(input: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(&buffer[..filled])
}

/// The paths in a folder. One that cannot be read counts as empty.
fn list_folder(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(folder) else {
        return Vec::new();
    };
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Whether a file is a temporary one, which may still be written to.
fn is_partial(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn idle_time(path: &Path) -> Option<Duration> {
    let modified = path.metadata().ok()?.modified().ok()?;
    modified.elapsed().ok()
}

fn disk_usage(metadata: &Metadata) -> u64 {
    metadata.len().next_multiple_of(DISK_BLOCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_two_blobs(folder: &Path) -> Blobs {
        let limits = Limits {
            size: u64::MAX,
            reserve: 0,
        };
        let blobs = Blobs::new(folder.to_owned(), limits);
        for key in ["older", "newer"] {
            blobs.put(Some(key), b"content".as_slice()).unwrap();
        }
        blobs
    }

    #[test]
    fn trimming_keeps_what_is_needed_even_without_room() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = with_two_blobs(folder.path());
        let needed = HashSet::from(["older".to_owned()]);
        for room in [DISK_BLOCK, 0] {
            assert_eq!(blobs.trim(room, &needed), 0);
            assert!(blobs.get("older").is_some());
            assert!(blobs.get("newer").is_none());
        }
    }

    #[test]
    fn trimming_to_no_room_removes_what_is_not_needed() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = with_two_blobs(folder.path());
        blobs.trim(0, &HashSet::new());
        assert!(blobs.get("older").is_none());
    }
}
