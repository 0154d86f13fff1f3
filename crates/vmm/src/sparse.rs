//! Files that are mostly holes: disks and RAM. The work follows what is allocated, not the size. It all blocks.

use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

pub const PAGE: usize = 4096;
pub const CHUNK: usize = 256 * PAGE;

pub fn is_zero(page: &[u8]) -> bool {
    page == &[0; PAGE][..page.len()]
}

fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut found: Vec<Range<u64>> = Vec::new();
    loop {
        match rustix::fs::seek(file, SeekFrom::Data(found.last().map_or(0, |last| last.end))) {
            Ok(start) => found.push(start..rustix::fs::seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => return Ok(found),
            Err(error) => return Err(error.into()),
        }
    }
}

/// A reflink where the file system has them, else a copy of the allocated extents. It is not yet durable.
pub fn clone_file(from: &Path, to: &Path) -> io::Result<File> {
    let (mut source, mut target) = (File::open(from)?, File::options().write(true).create_new(true).open(to)?);
    if rustix::fs::ioctl_ficlone(&target, &source).is_ok() {
        return Ok(target);
    }
    target.set_len(source.metadata()?.len())?;
    for extent in extents(&source)? {
        source.seek(io::SeekFrom::Start(extent.start))?;
        target.seek(io::SeekFrom::Start(extent.start))?;
        // Between plain files the kernel does the copying.
        io::copy(&mut source.file().take(extent.end - extent.start), target.file_mut())?;
    }
    Ok(target)
}

/// Turns the pages that are all zero into holes, in a file that has none.
pub fn dig(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let (length, mut buffer) = (file.metadata()?.len(), vec![0; CHUNK]);
    if extents(&file)?.first() != Some(&(0..length)) {
        return Ok(());
    }
    for mut at in (0..length / CHUNK as u64).map(|chunk| chunk * CHUNK as u64) {
        file.read_exact_at(&mut buffer, at)?;
        for pages in buffer.as_chunks::<PAGE>().0.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
            let bytes = pages.as_flattened().len() as u64;
            // A file system that has no holes keeps the zeros.
            if is_zero(&pages[0]) {
                let _ = rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, bytes);
            }
            at += bytes;
        }
    }
    Ok(())
}

/// Covers the pages that are not all zero, and their places, so it is the same whichever zeros are holes.
pub fn checksum(file: &File) -> io::Result<u32> {
    let (mut sum, mut buffer) = (crc32fast::Hasher::new(), vec![0; CHUNK]);
    let (length, page, mut at) = (file.metadata()?.len(), PAGE as u64, 0);
    for extent in extents(file)? {
        at = at.max(extent.start / page * page);
        let end = extent.end.next_multiple_of(page).min(length);
        while at < end {
            let chunk = &mut buffer[..usize::try_from(end - at).unwrap_or(CHUNK).min(CHUNK)];
            file.read_exact_at(chunk, at)?;
            for bytes in chunk.chunks(PAGE) {
                if !is_zero(bytes) {
                    sum.update(&at.to_le_bytes());
                    sum.update(bytes);
                }
                at += bytes.len() as u64;
            }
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

            let sum = |path| checksum(&File::open(path).unwrap()).unwrap();
            std::fs::write(&dense, &bytes).unwrap();
            prop_assert_eq!(sum(&dense), sum(&clone));
            dig(&dense).unwrap();
            prop_assert!(std::fs::read(&dense).unwrap() == bytes && dense.metadata().unwrap().blocks() * 512 < 1_300_000);
            bytes[flip] ^= 1;
            std::fs::write(&dense, &bytes).unwrap();
            prop_assert_ne!(sum(&dense), sum(&clone));
        }
    }
}
