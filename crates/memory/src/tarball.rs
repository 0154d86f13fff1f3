//! Guards for reading a tar stream that anyone may have made.

use std::cell::Cell;
use std::io::{self, Read};

const MAX_HEADER: u64 = 1 << 20;
const BLOCK: usize = 512;

/// How many more bytes may be read before the next entry must have begun.
///
/// The `tar` crate reads a long name whole, whatever size it claims. This bounds that.
pub struct HeaderLimit {
    bytes_left: Cell<u64>,
}

impl HeaderLimit {
    pub fn new() -> Self {
        Self {
            bytes_left: Cell::new(MAX_HEADER),
        }
    }

    /// Opens `input` as an archive that fails when it reads past this limit.
    pub fn open<R: Read>(&self, input: R) -> tar::Archive<LimitedReader<'_, R>> {
        tar::Archive::new(LimitedReader { input, limit: self })
    }

    /// Allows the content of an entry of `size` bytes, and the header that follows it.
    pub fn allow_entry(&self, size: u64) {
        self.bytes_left.set(size.saturating_add(MAX_HEADER));
    }
}

pub struct LimitedReader<'a, R> {
    input: R,
    limit: &'a HeaderLimit,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let Some(left) = self.limit.bytes_left.get().checked_sub(count as u64) else {
            return Err(io::Error::other("a header is over 1 MiB"));
        };
        self.limit.bytes_left.set(left);
        Ok(count)
    }
}

/// Reads the last block of the end marker, which a stream that was cut between two files lacks.
pub fn read_end_marker(archive: tar::Archive<impl Read>) -> io::Result<()> {
    archive.into_inner().read_exact(&mut [0; BLOCK])
}
