//! Moves just the pages that a guest has written out of a paused QEMU, and into a new one. It all blocks.
//!
//! Guest RAM is a private mapping, so the host's kernel knows which pages those are: the ones that are no longer the
//! file's. A file of pages is a count of runs, each run's first page and length, and then their content, with every
//! number a little-endian `u32`.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;

use crate::image::{BASE, PAGES};
use crate::sparse::{self, CHUNK, PAGE};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
/// Changed pages are copied at every sleep and wake, and a base is only mapped. Past this much, or a quarter of the
/// base if that is more, they are folded into a new base.
const FOLD_AT: u64 = 64 << 20;

/// Page numbers, at most [`CHUNK`] bytes of them.
type Run = Range<usize>;

/// Guest RAM in a QEMU's address space.
#[derive(Clone, Copy)]
pub struct Ram {
    pub pid: u32,
    pub address: usize,
    pub pages: usize,
}

impl Ram {
    /// Yama and some containers bar this.
    pub fn is_reachable(self) -> bool {
        self.transfer(libc::process_vm_readv, std::slice::from_ref(&(0..1)), &mut [0; PAGE]).is_ok()
            && File::open(format!("/proc/{}/pagemap", self.pid)).is_ok()
    }

    /// `base` is the file that it maps, if any.
    pub fn save(self, base: Option<&Path>, into: &Path) -> io::Result<()> {
        let runs = self.changed()?;
        let changed = (runs.iter().map(Run::len).sum::<usize>() * PAGE) as u64;
        let file = match base {
            Some(base) if changed <= FOLD_AT.max(fs_err::metadata(base)?.blocks() * 512 / 4) => {
                fs_err::hard_link(base, into.join(BASE))?;
                return self.write_runs(&runs, File::create(into.join(PAGES))?);
            }
            Some(base) => sparse::clone_file(base, &into.join(BASE))?,
            None => File::create(into.join(BASE))?,
        };
        file.set_len((self.pages * PAGE) as u64)?;
        let mut buffer = vec![0; CHUNK];
        for run in runs {
            let bytes = &mut buffer[..run.len() * PAGE];
            self.transfer(libc::process_vm_readv, std::slice::from_ref(&run), bytes)?;
            let mut at = (run.start * PAGE) as u64;
            for pages in bytes.as_chunks::<PAGE>().0.chunk_by(|a, b| sparse::is_zero(a) == sparse::is_zero(b)) {
                // Zeros must cover what an earlier base had there.
                if base.is_some() || !sparse::is_zero(&pages[0]) {
                    file.write_all_at(pages.as_flattened(), at)?;
                }
                at += pages.as_flattened().len() as u64;
            }
        }
        Ok(())
    }

    fn write_runs(self, runs: &[Run], mut file: File) -> io::Result<()> {
        let numbers = std::iter::once(runs.len()).chain(runs.iter().flat_map(|run| [run.start, run.len()]));
        let numbers = numbers.map(|number| u32::try_from(number).map(u32::to_le_bytes).map_err(io::Error::other));
        file.write_all(numbers.collect::<io::Result<Vec<_>>>()?.as_flattened())?;
        in_batches(runs, |runs, bytes| {
            self.transfer(libc::process_vm_readv, runs, bytes).and_then(|()| file.write_all(bytes))
        })
    }

    pub fn load(self, path: &Path) -> io::Result<()> {
        let mut file = io::BufReader::new(File::open(path)?);
        let mut number = || {
            let mut bytes = [0; 4];
            file.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes) as usize)
        };
        let mut runs = Vec::new();
        for _ in 0..number()?.min(self.pages) {
            let (start, length) = (number()?, number()?);
            if length > CHUNK / PAGE || start + length > self.pages {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "a page lies outside the guest's RAM"));
            }
            runs.push(start..start + length);
        }
        in_batches(&runs, |runs, bytes| {
            file.read_exact(bytes).and_then(|()| self.transfer(libc::process_vm_writev, runs, bytes))
        })
    }

    fn changed(self) -> io::Result<Vec<Run>> {
        let map = File::open(format!("/proc/{}/pagemap", self.pid))?;
        let (mut runs, mut buffer) = (Vec::<Run>::new(), vec![0; PAGE]);
        let step = buffer.len() / 8;
        for first in (0..self.pages).step_by(step) {
            let entries = &mut buffer[..step.min(self.pages - first) * 8];
            map.read_exact_at(entries, ((self.address / PAGE + first) * 8) as u64)?;
            if sparse::is_zero(entries) {
                continue;
            }
            for (page, entry) in (first..).zip(entries.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & SWAPPED != 0 || entry & (PRESENT | FILE_PAGE) == PRESENT {
                    match runs.last_mut() {
                        Some(run) if run.end == page && run.len() < CHUNK / PAGE => run.end += 1,
                        _ => runs.push(page..page + 1),
                    }
                }
            }
        }
        Ok(runs)
    }

    #[expect(unsafe_code)]
    fn transfer(self, call: Transfer, runs: &[Run], bytes: &mut [u8]) -> io::Result<()> {
        let place = |run: &Run| libc::iovec {
            iov_base: std::ptr::without_provenance_mut(self.address + run.start * PAGE),
            iov_len: run.len() * PAGE,
        };
        let theirs: Vec<_> = runs.iter().map(place).collect();
        let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: of our memory the call touches only `bytes`, and reads the two lists, whose lengths it is given.
        let moved =
            unsafe { call(self.pid.cast_signed(), &raw const ours, 1, theirs.as_ptr(), theirs.len() as u64, 0) };
        match usize::try_from(moved) {
            Ok(moved) if moved == bytes.len() => Ok(()),
            Ok(_) => Err(io::Error::other("part of the guest's RAM cannot be reached")),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}

type Transfer = unsafe extern "C" fn(libc::pid_t, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

/// Calls `each` with as many runs as fit one buffer, and that much of the buffer.
fn in_batches(mut runs: &[Run], mut each: impl FnMut(&[Run], &mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    while !runs.is_empty() {
        let totals = runs.iter().take(CHUNK / PAGE).scan(0, |total, run| {
            *total += run.len() * PAGE;
            Some(*total)
        });
        let (last, bytes) = totals.take_while(|&total| total <= CHUNK).enumerate().last().unwrap_or_default();
        each(&runs[..=last], &mut buffer[..bytes])?;
        runs = &runs[last + 1..];
    }
    Ok(())
}
