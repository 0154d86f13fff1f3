//! Files that are mostly holes: disks and RAM. The work follows what is allocated, not the size. It all blocks.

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

/// A file system that has no holes keeps the old content.
pub fn punch(file: &File, range: Range<u64>) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = rustix::fs::fallocate(file, flags, range.start, range.end - range.start);
}

/// A reflink where the file system has them, else a copy of the allocated extents. It is not yet durable.
pub fn clone_file(from: &Path, to: &Path) -> io::Result<File> {
    clone_without(from, to, &[])
}

/// The same, leaving out the content of `holes`, which are in order and do not overlap.
pub fn clone_without(from: &Path, to: &Path, holes: &[Range<u64>]) -> io::Result<File> {
    let (mut source, mut target) = (
        File::open(from)?,
        File::options().write(true).create_new(true).open(to)?,
    );
    if rustix::fs::ioctl_ficlone(&target, &source).is_ok() {
        for hole in holes {
            punch(&target, hole.clone());
        }
        return Ok(target);
    }
    target.set_len(source.metadata()?.len())?;
    let mut kept = Vec::new();
    let mut at = 0;
    for hole in holes {
        kept.extend(extents_in(&source, at..hole.start)?);
        at = hole.end;
    }
    kept.extend(extents_in(&source, at..u64::MAX)?);
    for extent in kept {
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

/// Turns the pages that are all zero into holes.
pub fn dig(path: &Path) -> io::Result<()> {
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
fn punch_zeros(file: &File, mut at: u64, content: &[u8]) {
    for pages in content
        .as_chunks::<PAGE>()
        .0
        .chunk_by(|a, b| is_zero(a) == is_zero(b))
    {
        let bytes = pages.as_flattened().len() as u64;
        if is_zero(&pages[0]) {
            punch(file, at..at + bytes);
        }
        at += bytes;
    }
}

/// The checksum of the pages in `range` that are not all zero, and of their places. So it is the same whichever zeros
/// are holes. The range starts at a page, and `buffer` is some whole pages long.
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

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_clone_has_the_same_bytes_and_holes_and_a_checksum_sees_only_bytes(
            writes in prop::collection::vec((0..4_000_000u64, 1..20_000usize), 0..8), flip in 0..4_100_000usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let [first, clone, dense] = ["first", "clone", "dense"].map(|name| folder.path().join(name));
            let file = File::create(&first).unwrap();
            file.set_len(4_100_001).unwrap();
            writes.iter().for_each(|&(at, length)| file.write_all_at(&vec![7; length], at).unwrap());
            prop_assert!(clone_file(&first, &clone).unwrap().metadata().unwrap().blocks() * 512 < 1_000_000);
            let mut bytes = std::fs::read(&first).unwrap();
            prop_assert!(std::fs::read(&clone).unwrap() == bytes);

            let sum = |path| checksum(&File::open(path).unwrap(), 0..4_100_001, &mut [0; 4 * PAGE]).unwrap();
            std::fs::write(&dense, &bytes).unwrap();
            prop_assert_eq!(sum(&dense), sum(&clone));
            let with_a_hole = File::options().write(true).open(&dense).unwrap();
            punch_zeros(&with_a_hole, 0, &bytes[..PAGE]);
            dig(&dense).unwrap();
            prop_assert!(std::fs::read(&dense).unwrap() == bytes && dense.metadata().unwrap().blocks() * 512 < 300_000);
            bytes[flip] ^= 1;
            std::fs::write(&dense, &bytes).unwrap();
            prop_assert_ne!(sum(&dense), sum(&clone));
        }
    }
}
