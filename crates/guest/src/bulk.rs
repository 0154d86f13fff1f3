//! Moves large files with few copies, page faults and switches of thread, which is where a guest's
//! time goes.
//!
//! Past its first megabytes a file bypasses the page cache. That also keeps it out of the RAM that
//! a sleep must save.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::OFlags;

const BLOCK: usize = 4096;
const BUFFER: usize = 124 * BLOCK;
/// How much of a file that is written goes through the page cache. A file that is no larger is also
/// read through it.
const CACHED: u64 = 8 * BUFFER as u64;
const CACHED_BUFFER: usize = 16 * BLOCK;

/// Has the allocator keep large buffers. Left to itself it hands each back to the kernel, and
/// faults it in again for the next.
#[expect(unsafe_code)]
pub fn tune_allocator() {
    for (setting, bytes) in [
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        // SAFETY: it only sets a number in the allocator.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Keeps the calling thread from preempting the one that wakes it, so that each has more to do when
/// it runs.
#[expect(unsafe_code)]
pub fn use_batch_scheduling() {
    let parameter = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads the parameter.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &raw const parameter) };
}

/// Switches the file to direct I/O. A file system that cannot do that goes on using the cache.
fn bypass_cache(file: &File) {
    let _ = rustix::fs::fcntl_setfl(file, OFlags::DIRECT);
}

fn use_cache(file: &File) {
    let _ = rustix::fs::fcntl_setfl(file, OFlags::empty());
}

/// The [`BUFFER`] bytes of `space` that start at a block's boundary, as direct I/O demands.
fn aligned(space: &mut [u8]) -> &mut [u8] {
    let start = space.as_ptr().addr().wrapping_neg() % BLOCK;
    &mut space[start..start + BUFFER]
}

/// Copies the rest of `file` to `out`.
pub fn read_file(mut file: &File, out: &mut impl Write) -> io::Result<()> {
    let is_large = file
        .metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.len() > CACHED);
    if !is_large {
        let mut out = io::BufWriter::with_capacity(CACHED_BUFFER, out);
        io::copy(&mut file, &mut out)?;
        return out.flush();
    }

    let mut space = vec![0; BUFFER + BLOCK];
    let buffer = aligned(&mut space);
    bypass_cache(file);
    loop {
        let length = match file.read(buffer) {
            Ok(length) => length,
            Err(_) => {
                // After a short read the position is no longer aligned.
                use_cache(file);
                file.read(buffer)?
            }
        };
        if length == 0 {
            return Ok(());
        }
        out.write_all(&buffer[..length])?;
    }
}

/// Copies all of `input` to `file`.
pub fn write_file(mut input: impl Read, mut file: &File) -> io::Result<()> {
    let mut start = io::BufReader::with_capacity(CACHED_BUFFER, (&mut input).take(CACHED));
    if io::copy(&mut start, &mut file)? < CACHED {
        return Ok(());
    }

    let mut space = vec![0; BUFFER + BLOCK];
    let buffer = aligned(&mut space);
    bypass_cache(file);
    loop {
        let length = fill(&mut input, buffer)?;
        if length < BUFFER {
            // The last piece need not be whole blocks.
            use_cache(file);
            return file.write_all(&buffer[..length]);
        }
        file.write_all(buffer)?;
    }
}

/// Reads until `buffer` is full or `input` ends, and returns the number of bytes.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match input.read(&mut buffer[length..])? {
            0 => break,
            more => length += more,
        }
    }
    Ok(length)
}
