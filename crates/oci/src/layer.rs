//! The bytes of a layer, or of a file within one, which are read where they lie.

use std::fs::File;
use std::io::{self, BufWriter, PipeWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::pipe::{SpliceFlags, splice};

pub const GZIP_MAGIC: &[u8] = b"\x1F\x8B";
pub const ZSTD_MAGIC: &[u8] = b"\x28\xB5\x2F\xFD";
pub const XZ_MAGIC: &[u8] = b"\xFD7zXZ\0";
/// A smaller file is cheaper to copy than to splice.
const MIN_SPLICED: u64 = 32 << 10;

/// A range of bytes that never change. Reading takes from the front of this copy alone.
#[derive(Clone, Debug)]
pub struct Data {
    backing: Backing,
    offset: u64,
    pub size: u64,
}

#[derive(Clone, Debug)]
enum Backing {
    File(Arc<File>),
    Memory(Arc<[u8]>),
}

impl Data {
    /// The first `size` bytes of a file.
    pub(crate) fn in_file(file: impl Into<Arc<File>>, size: u64) -> Self {
        Self {
            backing: Backing::File(file.into()),
            offset: 0,
            size,
        }
    }

    /// A part of these bytes, or `None` if it would reach past their end.
    pub(crate) fn slice(&self, offset: u64, size: u64) -> Option<Self> {
        if offset.checked_add(size)? > self.size {
            return None;
        }
        Some(Self {
            backing: self.backing.clone(),
            offset: self.offset + offset,
            size,
        })
    }

    /// Reads a file that is meant to be small.
    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        if self.size > 16 << 20 {
            return Err(io::Error::other("it is over 16 MiB"));
        }
        let mut bytes = Vec::new();
        self.clone().read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn has_at(&self, offset: u64, magic: &[u8]) -> bool {
        let Some(part) = self.slice(offset, magic.len() as u64) else {
            return false;
        };
        part.to_vec().is_ok_and(|found| found == magic)
    }

    pub fn is_compressed(&self) -> bool {
        let mut magics = [GZIP_MAGIC, ZSTD_MAGIC, XZ_MAGIC].into_iter();
        magics.any(|magic| self.has_at(0, magic)) || self.is_bzip2()
    }

    fn is_bzip2(&self) -> bool {
        self.has_at(0, b"BZh") && self.has_at(4, b"1AY&SY")
    }

    pub fn is_tar(&self) -> bool {
        self.has_at(257, b"ustar")
    }

    pub fn checksum(&self) -> io::Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.clone())?;
        Ok(hasher.finalize())
    }

    /// Writes the bytes to a pipe. A large file's pages are handed over without being copied.
    pub(crate) fn write_to(&self, pipe: &mut BufWriter<PipeWriter>) -> io::Result<()> {
        let mut rest = self.clone();
        if let Backing::File(file) = &self.backing
            && self.size >= MIN_SPLICED
        {
            pipe.flush()?;
            rest.splice_from(file, pipe.get_ref());
        }
        // With no limit, `copy` would zero all of the writer's free buffer for each file.
        let size = rest.size;
        io::copy(&mut rest.take(size), pipe)?;
        Ok(())
    }

    /// Moves as much as the kernel will into `pipe`. What it will not move is left to be read.
    fn splice_from(&mut self, file: &File, pipe: &PipeWriter) {
        while let Ok(wanted @ 1..) = usize::try_from(self.size) {
            let offset = Some(&mut self.offset);
            match splice(file, offset, pipe, None, wanted, SpliceFlags::empty()) {
                Ok(0) | Err(_) => return,
                Ok(sent) => self.size -= sent as u64,
            }
        }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            size: bytes.len() as u64,
            offset: 0,
            backing: Backing::Memory(bytes.into()),
        }
    }
}

impl Read for Data {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let available = usize::try_from(self.size).unwrap_or(usize::MAX);
        let count = buffer.len().min(available);
        let buffer = &mut buffer[..count];
        match &self.backing {
            Backing::File(file) => file.read_exact_at(buffer, self.offset)?,
            Backing::Memory(bytes) => {
                let start = usize::try_from(self.offset).map_err(io::Error::other)?;
                buffer.copy_from_slice(&bytes[start..start + count]);
            }
        }
        self.offset += count as u64;
        self.size -= count as u64;
        Ok(count)
    }
}
