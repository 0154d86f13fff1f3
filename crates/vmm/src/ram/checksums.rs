//! The checksums of an image's files, one for each chunk, so that changing a few pages costs only
//! their chunks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err::File;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::BASE;
use crate::sparse;

pub const CHUNK_BYTES: u64 = 4 << 20;
const MAX_REMEMBERED: usize = 4096;

/// The checksums of one file. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksums {
    pub bytes: u64,
    chunk_bytes: u64,
    /// Each chunk's checksum, by the chunk's number. A chunk of zeros sums to 0, and is left out.
    crc32: BTreeMap<u64, u32>,
}

/// Identifies a file's content, and the size of the chunks that it was summed in.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CacheKey {
    device: u64,
    inode: u64,
    modified_seconds: i64,
    modified_nanos: i64,
    chunk_bytes: u64,
}

/// A base is large and serves many machines, so it is read again only if it has been written to.
static KNOWN_BASES: Mutex<BTreeMap<CacheKey, Checksums>> = Mutex::new(BTreeMap::new());

impl CacheKey {
    fn of(file: &File, chunk_bytes: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            modified_seconds: metadata.mtime(),
            modified_nanos: metadata.mtime_nsec(),
            chunk_bytes,
        })
    }
}

impl Checksums {
    /// The checksums of a file that was summed as a whole, as in format 1.
    pub fn of_one_chunk(bytes: u64, crc32: u32) -> Self {
        let mut checksums = Self {
            bytes,
            chunk_bytes: bytes.max(1),
            crc32: BTreeMap::new(),
        };
        checksums.set(0, crc32);
        checksums
    }

    pub fn of(path: &Path) -> io::Result<Self> {
        Self::in_chunks_of(path, CHUNK_BYTES)
    }

    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        Ok(self.chunk_bytes > 0 && Self::in_chunks_of(path, self.chunk_bytes)? == *self)
    }

    /// Works out the checksums of the base `copy`, which differs from `original` only in the chunks
    /// that are `changed`. They are remembered, so sealing its image reads none of the other
    /// chunks.
    pub fn carry_over(original: &Path, copy: &Path, changed: &BTreeSet<u64>) -> io::Result<()> {
        let mut checksums = Self::of(original)?;
        let file = File::open(copy)?;
        checksums.read_chunks(&file, changed)?;
        checksums.remember(CacheKey::of(&file, CHUNK_BYTES)?);
        Ok(())
    }

    fn in_chunks_of(path: &Path, chunk_bytes: u64) -> io::Result<Self> {
        let file = File::open(path)?;
        let key = CacheKey::of(&file, chunk_bytes)?;
        let is_base = path.ends_with(BASE);
        if is_base && let Some(known) = KNOWN_BASES.lock().get(&key) {
            return Ok(known.clone());
        }

        let mut allocated_chunks = BTreeSet::new();
        for extent in sparse::extents(&file)? {
            allocated_chunks.extend(extent.start / chunk_bytes..extent.end.div_ceil(chunk_bytes));
        }
        let mut checksums = Self {
            bytes: file.metadata()?.len(),
            chunk_bytes,
            crc32: BTreeMap::new(),
        };
        checksums.read_chunks(&file, &allocated_chunks)?;
        if is_base {
            checksums.clone().remember(key);
        }
        Ok(checksums)
    }

    fn read_chunks(&mut self, file: &File, chunks: &BTreeSet<u64>) -> io::Result<()> {
        let mut buffer = vec![0; sparse::BUFFER];
        for &chunk in chunks {
            let start = chunk * self.chunk_bytes;
            let end = self.bytes.min(start + self.chunk_bytes);
            self.set(chunk, sparse::checksum(file, start..end, &mut buffer)?);
        }
        Ok(())
    }

    fn set(&mut self, chunk: u64, crc32: u32) {
        if crc32 == 0 {
            self.crc32.remove(&chunk);
        } else {
            self.crc32.insert(chunk, crc32);
        }
    }

    fn remember(self, key: CacheKey) {
        let mut known = KNOWN_BASES.lock();
        if known.len() == MAX_REMEMBERED {
            known.clear();
        }
        known.insert(key, self);
    }
}
