//! Moves large files with few copies, page faults and switches of thread, which is where a guest's time goes.
//!
//! Past its first megabytes a file bypasses the page cache. That also keeps it out of the RAM that a sleep must save.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::OFlags;

const BLOCK: usize = 4096;
const BUFFER: usize = 124 * BLOCK;
const CACHED: usize = 8 * BUFFER;

/// Left to itself the allocator hands each large buffer back to the kernel, and faults it in again for the next.
#[expect(unsafe_code)]
pub fn keep_heap() {
    for (setting, bytes) in [
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        // SAFETY: it only sets a number in the allocator.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// The calling thread no longer interrupts the one that wakes it, so each has more to do when its turn comes.
#[expect(unsafe_code)]
pub fn wait_for_turns() {
    // SAFETY: the call only reads the parameter.
    unsafe {
        libc::sched_setscheduler(
            0,
            libc::SCHED_BATCH,
            &libc::sched_param { sched_priority: 0 },
        )
    };
}

/// A file system that cannot do this goes on using the cache.
fn set_direct(file: &File, direct: bool) {
    let _ = rustix::fs::fcntl_setfl(
        file,
        if direct {
            OFlags::DIRECT
        } else {
            OFlags::empty()
        },
    );
}

fn aligned(space: &mut Vec<u8>) -> &mut [u8] {
    *space = vec![0; BUFFER + BLOCK];
    let start = space.as_ptr().addr().wrapping_neg() % BLOCK;
    &mut space[start..start + BUFFER]
}

pub fn read_file(mut file: &File, out: &mut impl Write) -> io::Result<()> {
    if !file
        .metadata()
        .is_ok_and(|about| about.is_file() && about.len() > CACHED as u64)
    {
        let mut out = io::BufWriter::with_capacity(16 * BLOCK, out);
        return io::copy(&mut file, &mut out).and_then(|_| out.flush());
    }
    let mut space = Vec::new();
    let buffer = aligned(&mut space);
    set_direct(file, true);
    loop {
        let length = file.read(buffer).or_else(|_| {
            // After a short read the place is no longer aligned.
            set_direct(file, false);
            file.read(buffer)
        })?;
        if length == 0 {
            return Ok(());
        }
        out.write_all(&buffer[..length])?;
    }
}

pub fn write_file(mut input: impl Read, mut file: &File) -> io::Result<()> {
    let mut start = io::BufReader::with_capacity(16 * BLOCK, (&mut input).take(CACHED as u64));
    if io::copy(&mut start, &mut file)? < CACHED as u64 {
        return Ok(());
    }
    let mut space = Vec::new();
    let buffer = aligned(&mut space);
    set_direct(file, true);
    loop {
        let mut length = 0;
        while length < BUFFER
            && let more @ 1.. = input.read(&mut buffer[length..])?
        {
            length += more;
        }
        if length < BUFFER {
            set_direct(file, false);
            return file.write_all(&buffer[..length]);
        }
        file.write_all(buffer)?;
    }
}
