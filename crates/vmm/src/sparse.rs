//! Files that are mostly holes: disks and RAM. The work follows what is allocated, not the size. It
//! all blocks.

use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

pub const PAGE: usize = 4096;
pub const BUFFER: usize = 256 * PAGE;

pub fn is_zero(page: &[u8]) -> bool {
    page == &[0; PAGE][..page.len()]
}

/// The ranges of `file` that are not holes.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    extents_in(file, 0..u64::MAX)
}

fn extents_in(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    let mut at = range.start;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(at)) {
            Ok(start) if start < range.end => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(found),
            Err(error) => return Err(error.into()),
        };
        at = rustix::fs::seek(file, SeekFrom::Hole(start))?.min(range.end);
        found.push(start..at);
    }
}

/// How many bytes of `range` are not holes.
pub fn allocated_in(file: &File, range: Range<u64>) -> io::Result<u64> {
    Ok(extents_in(file, range)?
        .iter()
        .map(|extent| extent.end - extent.start)
        .sum())
}

/// Makes `range` a hole. A file system that has no holes keeps the old content.
pub fn punch_hole(file: &File, range: Range<u64>) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = rustix::fs::fallocate(file, flags, range.start, range.end - range.start);
}

/// Makes `to` a reflink of `from` where the file system has them, or else a copy of its allocated
/// extents. The new file is not yet durable.
pub fn clone_file(from: &Path, to: &Path) -> io::Result<File> {
    clone_without(from, to, &[])
}

/// Does as [`clone_file`], and leaves out the content of `holes`, which are in order and do not
/// overlap.
pub fn clone_without(from: &Path, to: &Path, holes: &[Range<u64>]) -> io::Result<File> {
    let mut source = File::open(from)?;
    let mut target = File::options().write(true).create_new(true).open(to)?;
    if rustix::fs::ioctl_ficlone(&target, &source).is_ok() {
        for hole in holes {
            punch_hole(&target, hole.clone());
        }
        return Ok(target);
    }

    target.set_len(source.metadata()?.len())?;
    for extent in extents_outside(&source, holes)? {
        source.seek(io::SeekFrom::Start(extent.start))?;
        target.seek(io::SeekFrom::Start(extent.start))?;
        // Between plain files the kernel does the copying.
        io::copy(
            &mut source.file().take(extent.end - extent.start),
            target.file_mut(),
        )?;
    }
    Ok(target)
}

fn extents_outside(file: &File, holes: &[Range<u64>]) -> io::Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    let mut at = 0;
    for hole in holes {
        found.extend(extents_in(file, at..hole.start)?);
        at = hole.end;
    }
    found.extend(extents_in(file, at..u64::MAX)?);
    Ok(found)
}

/// Consecutive whole pages, of which either all are zero or none is.
pub struct Span<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
    pub is_zero: bool,
}

/// Splits the whole pages of `content`, which starts at `offset` in some file, into spans.
pub fn spans(content: &[u8], mut offset: u64) -> impl Iterator<Item = Span<'_>> {
    let (pages, _partial_page) = content.as_chunks::<PAGE>();
    let groups = pages.chunk_by(|a, b| is_zero(a) == is_zero(b));
    groups.map(move |pages| {
        let span = Span {
            offset,
            bytes: pages.as_flattened(),
            is_zero: is_zero(&pages[0]),
        };
        offset += span.bytes.len() as u64;
        span
    })
}

/// Turns the pages that are all zero into holes.
pub fn dig_holes(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut buffer = vec![0; BUFFER];
    for extent in extents(&file)? {
        for at in extent.clone().step_by(BUFFER) {
            let length = usize::try_from(extent.end - at)
                .unwrap_or(BUFFER)
                .min(BUFFER);
            file.read_exact_at(&mut buffer[..length], at)?;
            punch_zeros(&file, at, &buffer[..length]);
        }
    }
    Ok(())
}

/// `content` is what the file holds from `at` on.
fn punch_zeros(file: &File, at: u64, content: &[u8]) {
    for span in spans(content, at) {
        if span.is_zero {
            punch_hole(file, span.offset..span.offset + span.bytes.len() as u64);
        }
    }
}

/// The checksum of the pages in `range` that are not all zero, and of their places. So it is the
/// same whichever zeros are holes. The range starts at a page, and `buffer` is some whole pages
/// long.
pub fn checksum(file: &File, range: Range<u64>, buffer: &mut [u8]) -> io::Result<u32> {
    let mut sum = crc32fast::Hasher::new();
    let mut at = range.start;
    while at < range.end {
        at = match rustix::fs::seek(file, SeekFrom::Data(at)) {
            Ok(data) => data - data % PAGE as u64,
            Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        let left = usize::try_from(range.end.saturating_sub(at)).unwrap_or(usize::MAX);
        let length = left.min(buffer.len());
        file.read_exact_at(&mut buffer[..length], at)?;
        for page in buffer[..length].chunks(PAGE) {
            if !is_zero(page) {
                sum.update(&at.to_le_bytes());
                sum.update(page);
            }
            at += page.len() as u64;
        }
    }
    Ok(sum.finalize())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: u64 = 4_100_001;

    /// The offsets and lengths of a few writes.
    fn some_writes() -> impl Strategy<Value = Vec<(u64, usize)>> {
        prop::collection::vec((0..4_000_000u64, 1..20_000usize), 0..8)
    }

    /// Makes a file that is a hole but for `writes`, and returns its content.
    fn write_sparse(path: &Path, writes: &[(u64, usize)]) -> Vec<u8> {
        let file = File::create(path).unwrap();
        file.set_len(SIZE).unwrap();
        for &(at, length) in writes {
            file.write_all_at(&vec![7; length], at).unwrap();
        }
        std::fs::read(path).unwrap()
    }

    fn allocated(path: &Path) -> u64 {
        path.metadata().unwrap().blocks() * 512
    }

    fn checksum_of(path: &Path) -> u32 {
        checksum(&File::open(path).unwrap(), 0..SIZE, &mut [0; 4 * PAGE]).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_clone_is_a_sparse_copy(writes in some_writes()) {
            let folder = tempfile::tempdir().unwrap();
            let [original, clone] = ["original", "clone"].map(|name| folder.path().join(name));
            let content = write_sparse(&original, &writes);

            clone_file(&original, &clone).unwrap();
            prop_assert!(std::fs::read(&clone).unwrap() == content);
            prop_assert!(allocated(&clone) < 1_000_000);
        }

        #[test]
        fn digging_holes_frees_only_zeros(writes in some_writes()) {
            let folder = tempfile::tempdir().unwrap();
            let [sparse, dense] = ["sparse", "dense"].map(|name| folder.path().join(name));
            let content = write_sparse(&sparse, &writes);
            std::fs::write(&dense, &content).unwrap();
            let with_a_hole = File::options().write(true).open(&dense).unwrap();
            punch_zeros(&with_a_hole, 0, &content[..PAGE]);

            dig_holes(&dense).unwrap();
            prop_assert!(std::fs::read(&dense).unwrap() == content);
            prop_assert!(allocated(&dense) < 300_000);
        }

        #[test]
        fn a_checksum_depends_only_on_the_bytes(
            writes in some_writes(),
            flip in 0..4_100_000usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let [sparse, dense] = ["sparse", "dense"].map(|name| folder.path().join(name));
            let mut content = write_sparse(&sparse, &writes);
            std::fs::write(&dense, &content).unwrap();
            prop_assert_eq!(checksum_of(&dense), checksum_of(&sparse));

            content[flip] ^= 1;
            std::fs::write(&dense, &content).unwrap();
            prop_assert_ne!(checksum_of(&dense), checksum_of(&sparse));
        }
    }
}
