//! The checksums of an image's files, one for each chunk, so that changing a few pages costs only their chunks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err::File;
use serde::{Deserialize, Serialize};

use super::BASE;
use crate::sparse;

pub const CHUNK_BYTES: u64 = 4 << 20;
const MAX_REMEMBERED: usize = 4096;

/// A stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksums {
    pub bytes: u64,
    chunk_bytes: u64,
    /// By the chunk's number. A chunk of zeros sums to 0, and is left out.
    crc32: BTreeMap<u64, u32>,
}

/// A file's device, inode and time of last change, and the size of the chunks that it was summed in.
type Version = (u64, u64, i64, i64, u64);

/// A base is large and serves many machines, so it is read again only if it has been written to.
fn known_bases() -> MutexGuard<'static, BTreeMap<Version, Checksums>> {
    static KNOWN: Mutex<BTreeMap<Version, Checksums>> = Mutex::new(BTreeMap::new());
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn version(file: &File, chunk_bytes: u64) -> io::Result<Version> {
    let about = file.metadata()?;
    Ok((
        about.dev(),
        about.ino(),
        about.mtime(),
        about.mtime_nsec(),
        chunk_bytes,
    ))
}

impl Checksums {
    /// For a file that was summed as a whole, as in format 1.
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

    /// Works out the checksums of the base `copy`, which differs from `original` only in the chunks that are `changed`.
    /// They are remembered, so sealing its image reads none of the other chunks.
    pub fn carry_over(original: &Path, copy: &Path, changed: &BTreeSet<u64>) -> io::Result<()> {
        let mut checksums = Self::of(original)?;
        let file = File::open(copy)?;
        checksums.read_chunks(&file, changed)?;
        checksums.remember(version(&file, CHUNK_BYTES)?);
        Ok(())
    }

    fn in_chunks_of(path: &Path, chunk_bytes: u64) -> io::Result<Self> {
        let file = File::open(path)?;
        let version = version(&file, chunk_bytes)?;
        let is_base = path.ends_with(BASE);
        if is_base && let Some(known) = known_bases().get(&version) {
            return Ok(known.clone());
        }

        let extents = sparse::extents(&file)?;
        let allocated = extents
            .iter()
            .flat_map(|extent| extent.start / chunk_bytes..extent.end.div_ceil(chunk_bytes));
        let mut checksums = Self {
            bytes: file.metadata()?.len(),
            chunk_bytes,
            crc32: BTreeMap::new(),
        };
        checksums.read_chunks(&file, &allocated.collect())?;
        if is_base {
            checksums.clone().remember(version);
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
        match crc32 {
            0 => self.crc32.remove(&chunk),
            _ => self.crc32.insert(chunk, crc32),
        };
    }

    fn remember(self, version: Version) {
        let mut known = known_bases();
        if known.len() == MAX_REMEMBERED {
            known.clear();
        }
        known.insert(version, self);
    }
}
