//! Saves the pages that a guest has written, and puts them back.
//!
//! A file of pages is a count of runs, each run's first page and length, and then their content.
//! Every number is a little-endian `u32`.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;

use super::checksums::{CHUNK_BYTES, Checksums};
use super::mapping::{MAX_RUN, Mapping, Run};
use super::{BASE, PAGES};
use crate::sparse::{self, PAGE};

/// A machine's own pages are copied at every sleep and wake, and a base is only mapped. Past this
/// much, or half of the base if that is more, they are folded into a new base.
const FOLD_AT: u64 = 64 << 20;

/// Writes the RAM of a paused machine into the image `into`. `base` is the file that it maps, if
/// any.
pub fn save(ram: &Mapping, base: Option<&Path>, into: &Path) -> io::Result<()> {
    let runs = ram.written()?;
    let Some(base) = base else {
        return write_first_base(ram, &runs, &into.join(BASE));
    };
    let own_bytes: u64 = runs.iter().map(|run| offset_of(run.len())).sum();
    if is_worth_folding(own_bytes, base)? {
        return fold(ram, &runs, base, &into.join(BASE));
    }
    fs_err::hard_link(base, into.join(BASE))?;
    write_pages(ram, &runs, &into.join(PAGES))
}

/// Does as [`save`], for a machine that shares its base with no other. A base that is mostly freed
/// RAM is replaced.
pub fn save_with_own_base(ram: &Mapping, base: &Path, into: &Path) -> io::Result<()> {
    let file = File::open(base)?;
    let mut freed_bytes = 0;
    for run in ram.freed()? {
        freed_bytes += sparse::allocated_in(&file, bytes_of(&run))?;
    }
    if is_worth_folding(freed_bytes, base)? {
        return fold(ram, &ram.written()?, base, &into.join(BASE));
    }
    save(ram, Some(base), into)
}

fn is_worth_folding(changed_bytes: u64, base: &Path) -> io::Result<bool> {
    let base_bytes = fs_err::metadata(base)?.blocks() * 512;
    Ok(changed_bytes > FOLD_AT.max(base_bytes / 2))
}

/// Writes a file of pages into a paused machine that has mapped its base.
pub fn load(ram: &Mapping, pages: &Path) -> io::Result<()> {
    read_pages(pages, |runs, bytes| ram.write(runs, bytes))
}

/// Makes `to` a copy of `base` with a file of pages laid over it, for a VMM whose memory cannot be
/// written to.
pub fn merge(base: &Path, pages: &Path, to: &Path) -> io::Result<()> {
    let file = sparse::clone_file(base, to)?;
    read_pages(pages, |runs, bytes| write_in_place(&file, runs, bytes))
}

fn offset_of(page: usize) -> u64 {
    page as u64 * PAGE as u64
}

/// The numbers of the checksummed chunks that a run lies in.
fn chunks_of(run: &Run) -> Range<u64> {
    offset_of(run.start) / CHUNK_BYTES..offset_of(run.end).div_ceil(CHUNK_BYTES)
}

fn bytes_of(run: &Run) -> Range<u64> {
    offset_of(run.start)..offset_of(run.end)
}

/// Writes the base of a machine that maps none. Pages of zeros stay holes.
fn write_first_base(ram: &Mapping, runs: &[Run], path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    file.set_len(ram.bytes())?;
    let mut buffer = vec![0; MAX_RUN * PAGE];
    for run in runs {
        let bytes = &mut buffer[..run.len() * PAGE];
        ram.read(std::slice::from_ref(run), bytes)?;
        for span in sparse::spans(bytes, offset_of(run.start)) {
            if !span.is_zero {
                file.write_all_at(span.bytes, span.offset)?;
            }
        }
    }
    Ok(())
}

/// Makes `to` a new base: a clone of `base` with the written `runs` in it, and without the pages
/// that the guest has freed.
fn fold(ram: &Mapping, runs: &[Run], base: &Path, to: &Path) -> io::Result<()> {
    let freed = ram.freed()?;
    let holes: Vec<_> = freed.iter().map(bytes_of).collect();
    let file = sparse::clone_without(base, to, &holes)?;
    in_batches(runs, |runs, bytes| {
        ram.read(runs, bytes)?;
        write_in_place(&file, runs, bytes)
    })?;

    let changed: BTreeSet<_> = runs.iter().chain(&freed).flat_map(chunks_of).collect();
    Checksums::carry_over(base, to, &changed)
}

fn write_in_place(base: &File, runs: &[Run], mut bytes: &[u8]) -> io::Result<()> {
    for run in runs {
        let (content, rest) = bytes.split_at(run.len() * PAGE);
        base.write_all_at(content, offset_of(run.start))?;
        bytes = rest;
    }
    Ok(())
}

fn write_pages(ram: &Mapping, runs: &[Run], path: &Path) -> io::Result<()> {
    let mut header = Vec::new();
    push_number(&mut header, runs.len())?;
    for run in runs {
        push_number(&mut header, run.start)?;
        push_number(&mut header, run.len())?;
    }

    let mut file = File::create(path)?;
    file.write_all(&header)?;
    in_batches(runs, |runs, bytes| {
        ram.read(runs, bytes)?;
        file.write_all(bytes)
    })
}

fn push_number(header: &mut Vec<u8>, number: usize) -> io::Result<()> {
    let number = u32::try_from(number).map_err(io::Error::other)?;
    header.extend(number.to_le_bytes());
    Ok(())
}

fn read_number(file: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    file.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

/// Calls `each` with some runs and their content, until all have been read.
fn read_pages(
    path: &Path,
    mut each: impl FnMut(&[Run], &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = io::BufReader::new(File::open(path)?);
    let mut runs = Vec::new();
    for _ in 0..read_number(&mut file)? {
        let start = read_number(&mut file)?;
        let length = read_number(&mut file)?;
        if !(1..=MAX_RUN).contains(&length) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a run has {length} pages"),
            ));
        }
        runs.push(start..start + length);
    }
    in_batches(&runs, |runs, bytes| {
        file.read_exact(bytes)?;
        each(runs, bytes)
    })
}

/// Calls `each` with as many runs as fit one buffer, and that much of the buffer.
fn in_batches(
    mut runs: &[Run],
    mut each: impl FnMut(&[Run], &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; MAX_RUN * PAGE];
    while !runs.is_empty() {
        let mut count = 0;
        let mut pages = 0;
        while count < runs.len() && pages + runs[count].len() <= MAX_RUN {
            pages += runs[count].len();
            count += 1;
        }
        let (batch, rest) = runs.split_at(count);
        each(batch, &mut buffer[..pages * PAGE])?;
        runs = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const RAM_MIB: u64 = 12;
    const RAM_PAGES: usize = 12 * 256;
    const FIRST_REGION_PAGES: usize = 8 * 256;

    /// A base that this process has mapped as Firecracker does, in two regions.
    struct Guest {
        ram: Mapping,
        regions: [(*mut libc::c_void, usize); 2],
    }

    impl Guest {
        #[expect(unsafe_code)]
        fn map(base: &Path) -> Self {
            let file = std::fs::File::open(base).unwrap();
            let regions = [(0, 8 << 20), (8 << 20, 4 << 20)].map(|(offset, length)| {
                let access = libc::PROT_READ | libc::PROT_WRITE;
                // SAFETY: the kernel picks an address that is not in use.
                let address = unsafe {
                    libc::mmap(
                        std::ptr::null_mut(),
                        length,
                        access,
                        libc::MAP_PRIVATE,
                        file.as_raw_fd(),
                        offset,
                    )
                };
                (address, length)
            });
            Self {
                ram: Mapping::of_base(std::process::id(), base, RAM_MIB).unwrap(),
                regions,
            }
        }

        /// Maps fresh memory over pages of one region, as Firecracker does for a guest's free
        /// pages.
        #[expect(unsafe_code)]
        fn free(&self, pages: Run) {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_FIXED | libc::MAP_ANONYMOUS | libc::MAP_PRIVATE;
            let index = pages.start / FIRST_REGION_PAGES;
            let first_page = index * FIRST_REGION_PAGES;
            let (region, length) = self.regions[index];
            assert!((pages.end - first_page) * PAGE <= length);
            let place = region.wrapping_byte_add((pages.start - first_page) * PAGE);
            // SAFETY: the pages lie in a region that `map` mapped, and nothing holds a reference
            // into it.
            let mapped = unsafe { libc::mmap(place, pages.len() * PAGE, access, flags, -1, 0) };
            assert_eq!(mapped, place);
        }

        fn content(&self) -> Vec<u8> {
            let mut bytes = vec![0; RAM_PAGES * PAGE];
            self.ram
                .read(
                    &[0..FIRST_REGION_PAGES, FIRST_REGION_PAGES..RAM_PAGES],
                    &mut bytes,
                )
                .unwrap();
            bytes
        }
    }

    impl Drop for Guest {
        #[expect(unsafe_code)]
        fn drop(&mut self) {
            for (address, length) in self.regions {
                // SAFETY: `map` mapped it, and nothing holds a reference into it.
                unsafe { libc::munmap(address, length) };
            }
        }
    }

    #[test]
    fn a_fold_drops_the_freed_pages_that_have_not_been_written_since() {
        let root = tempfile::tempdir().unwrap();
        let base = root.path().join(BASE);
        std::fs::write(&base, vec![9; RAM_PAGES * PAGE]).unwrap();
        let guest = Guest::map(&base);
        guest.free(0..300);
        guest.free(1500..2048);
        guest.free(2900..RAM_PAGES);
        guest
            .ram
            .write(&[7..8, 2500..2501], &mut [1; 2 * PAGE])
            .unwrap();

        let folded = root.path().join("folded");
        fold(&guest.ram, &guest.ram.written().unwrap(), &base, &folded).unwrap();
        assert!(std::fs::read(&folded).unwrap() == guest.content());
        let allocated =
            |pages| sparse::allocated_in(&File::open(&folded).unwrap(), bytes_of(&pages)).unwrap();
        assert_eq!(allocated(0..300), offset_of(1));
        assert_eq!(allocated(300..1500), offset_of(1200));
        assert_eq!(allocated(1400..2100), offset_of(152));
        assert_eq!(allocated(2048..RAM_PAGES), offset_of(852));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 12,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn written_pages_come_back_whether_they_are_loaded_merged_or_folded(
            writes in prop::collection::vec((0..RAM_PAGES, 1..600usize, 0..3u8), 0..6),
        ) {
            let root = tempfile::tempdir().unwrap();
            let [first, second, third] = ["first", "second", "third"].map(|name| {
                std::fs::create_dir(root.path().join(name)).unwrap();
                root.path().join(name)
            });
            let base = first.join(BASE);
            let file = File::create(&base).unwrap();
            file.set_len(RAM_MIB << 20).unwrap();
            file.write_all_at(&vec![9; 6 << 20], 3 << 20).unwrap();

            let guest = Guest::map(&base);
            let mut written = BTreeSet::new();
            for (start, length, byte) in writes {
                for page in start..RAM_PAGES.min(start + length) {
                    let run = page..page + 1;
                    guest.ram.write(std::slice::from_ref(&run), &mut [byte; PAGE]).unwrap();
                    written.insert(page);
                }
            }
            let expected = guest.content();
            let runs = guest.ram.written().unwrap();
            prop_assert_eq!(runs.iter().cloned().flatten().collect::<BTreeSet<_>>(), written);
            save(&guest.ram, Some(&base), &second).unwrap();
            fold(&guest.ram, &runs, &base, &third.join(BASE)).unwrap();
            drop(guest);

            let woken = Guest::map(&second.join(BASE));
            load(&woken.ram, &second.join(PAGES)).unwrap();
            prop_assert!(woken.content() == expected);

            let merged = root.path().join("merged");
            merge(&base, &second.join(PAGES), &merged).unwrap();
            prop_assert!(std::fs::read(&merged).unwrap() == expected);
            prop_assert!(std::fs::read(third.join(BASE)).unwrap() == expected);
            let carried_over = Checksums::of(&third.join(BASE)).unwrap();
            prop_assert_eq!(carried_over, Checksums::of(&merged).unwrap());
        }
    }
}
