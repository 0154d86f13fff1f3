//! A guest's RAM in its VMM's address space: which pages have been written, and copying pages out
//! and in.
//!
//! The RAM is mapped privately, so the host's kernel knows the written pages: they are no longer
//! the file's. Firecracker maps fresh memory over the ranges that a guest reports as free. A save
//! may keep the base's old content for those, which does no harm, since a guest expects nothing of
//! a free page.

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use serde::{Deserialize, Serialize};

use super::BASE;
use crate::sparse::{self, PAGE};

/// The most pages in a run, and in all the runs of one copy. The kernel takes 1024 pieces in one
/// call.
pub const MAX_RUN: usize = 256;

/// The bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const ENTRY_BYTES: usize = 8;
const ENTRIES_AT_ONCE: usize = 16 * 1024;

/// A seccomp filter or a security module can bar writing into a VMM, and only an attempt shows
/// that.
static IS_WRITING_BARRED: AtomicBool = AtomicBool::new(false);

/// The numbers of consecutive pages of the guest's RAM.
pub type Run = Range<usize>;

/// Where a VMM has mapped its guest's RAM. For Firecracker this is a stored format.
#[derive(Serialize, Deserialize, Clone)]
pub struct Mapping {
    pid: u32,
    /// The regions, in order and with no page left out.
    regions: Vec<Region>,
}

/// Pages that lie together in the VMM's memory. Firecracker maps the RAM on each side of the
/// guest's hole for devices separately.
#[derive(Serialize, Deserialize, Clone)]
struct Region {
    pages: Run,
    address: usize,
}

/// A private and writable mapping, as a line of `/proc/PID/maps` gives it.
struct Area {
    addresses: Range<usize>,
    offset: usize,
    /// The inode of the mapped file, or 0 for anonymous memory.
    inode: u64,
    is_named_as_base: bool,
}

/// Whether this process can read and write the memory of the VMMs that it starts, page by page.
pub fn can_access_vmm_memory() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_allowed = match scope.trim() {
        "2" => rustix::process::geteuid().is_root(),
        "3" => false,
        _ => true,
    };
    is_allowed && rustix::param::page_size() == PAGE && !IS_WRITING_BARRED.load(Ordering::Relaxed)
}

impl Mapping {
    /// RAM that the process has mapped in one piece, at `address`.
    pub fn at(pid: u32, address: usize, ram_mib: u64) -> io::Result<Self> {
        let pages = 0..pages_in(ram_mib)?;
        Self::of(pid, vec![Region { pages, address }], ram_mib)
    }

    /// Finds where the process has mapped the whole of `base`. That can be seen only until its
    /// guest runs.
    pub fn of_base(pid: u32, base: &Path, ram_mib: u64) -> io::Result<Self> {
        let inode = fs_err::metadata(base)?.ino();
        let areas = Area::all_of(pid)?;
        // The device is not compared, since Btrfs gives another one there than `stat` does.
        let of_base = areas
            .iter()
            .filter(|area| area.inode == inode && area.is_named_as_base);
        let mut regions: Vec<_> = of_base.map(Region::of).collect();
        regions.sort_by_key(|region| region.pages.start);
        Self::of(pid, regions, ram_mib)
    }

    fn of(pid: u32, regions: Vec<Region>, ram_mib: u64) -> io::Result<Self> {
        if rustix::param::page_size() != PAGE {
            return Err(io::Error::other("the host's pages are not of 4 KiB"));
        }
        if !covers_exactly(&regions, pages_in(ram_mib)?) {
            return Err(io::Error::other("the guest's RAM was not found in its VMM"));
        }
        Ok(Self { pid, regions })
    }

    pub fn bytes(&self) -> u64 {
        self.regions
            .iter()
            .map(|region| (region.pages.len() * PAGE) as u64)
            .sum()
    }

    /// Whether the RAM can be read. Yama and some containers bar that.
    pub fn is_accessible(&self) -> bool {
        let first_page = 0..1;
        self.read(&[first_page], &mut [0; PAGE]).is_ok() && self.pagemap().is_ok()
    }

    fn pagemap(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/pagemap", self.pid))
    }

    /// The pages that have been written since they were mapped. No run crosses from one region to
    /// the next.
    pub fn written(&self) -> io::Result<Vec<Run>> {
        let pagemap = self.pagemap()?;
        let mut runs = Vec::new();
        for region in &self.regions {
            runs.extend(region.written(&pagemap)?);
        }
        Ok(runs)
    }

    /// The pages that are no longer mapped from the base, in order. The guest has freed them at
    /// some time. They are zeros, unless they have been written since.
    pub fn freed(&self) -> io::Result<Vec<Run>> {
        let mut runs = Vec::new();
        for area in Area::all_of(self.pid)? {
            if !area.is_anonymous() {
                continue;
            }
            for region in &self.regions {
                if let Some(run) = region.pages_at(&area.addresses) {
                    runs.push(run);
                }
            }
        }
        runs.sort_by_key(|run| run.start);
        Ok(runs)
    }

    /// Copies the pages of `runs` into `bytes`, which is as long as the runs together.
    pub fn read(&self, runs: &[Run], bytes: &mut [u8]) -> io::Result<()> {
        self.copy(libc::process_vm_readv, runs, bytes)
    }

    /// Copies `bytes` into the pages of `runs`.
    pub fn write(&self, runs: &[Run], bytes: &mut [u8]) -> io::Result<()> {
        let written = self.copy(libc::process_vm_writev, runs, bytes);
        if let Err(error) = &written
            && matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS))
        {
            tracing::warn!(%error, "this host bars writing into a VMM's memory");
            IS_WRITING_BARRED.store(true, Ordering::Relaxed);
        }
        written
    }

    #[expect(unsafe_code)]
    fn copy(&self, call: CopyCall, runs: &[Run], bytes: &mut [u8]) -> io::Result<()> {
        let theirs = runs
            .iter()
            .map(|run| self.iovec_of(run))
            .collect::<io::Result<Vec<_>>>()?;
        let ours = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: of our memory the call touches only `bytes`, and reads the two lists, whose
        // lengths it is given.
        let copied = unsafe {
            call(
                self.pid.cast_signed(),
                &raw const ours,
                1,
                theirs.as_ptr(),
                theirs.len() as u64,
                0,
            )
        };
        match usize::try_from(copied) {
            Ok(copied) if copied == bytes.len() => Ok(()),
            Ok(_) => Err(io::Error::other(
                "part of the guest's RAM cannot be reached",
            )),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }

    fn iovec_of(&self, run: &Run) -> io::Result<libc::iovec> {
        let holds =
            |region: &&Region| region.pages.start <= run.start && run.end <= region.pages.end;
        let Some(region) = self.regions.iter().find(holds) else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a page lies outside the guest's RAM",
            ));
        };
        let iov_base = std::ptr::without_provenance_mut(region.address_of(run.start));
        Ok(libc::iovec {
            iov_base,
            iov_len: run.len() * PAGE,
        })
    }
}

/// `process_vm_readv` or `process_vm_writev`.
type CopyCall = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    u64,
    *const libc::iovec,
    u64,
    u64,
) -> isize;

/// Whether the regions follow one another from page 0, and end after `pages` pages.
fn covers_exactly(regions: &[Region], pages: usize) -> bool {
    let mut next_page = 0;
    for region in regions {
        if region.pages.start != next_page {
            return false;
        }
        next_page = region.pages.end;
    }
    next_page == pages
}

fn pages_in(ram_mib: u64) -> io::Result<usize> {
    usize::try_from((ram_mib << 20) / PAGE as u64).map_err(io::Error::other)
}

impl Area {
    fn all_of(pid: u32) -> io::Result<Vec<Self>> {
        let maps = fs_err::read(format!("/proc/{pid}/maps"))?;
        Ok(String::from_utf8_lossy(&maps)
            .lines()
            .filter_map(Self::parse)
            .collect())
    }

    fn is_anonymous(&self) -> bool {
        self.inode == 0
    }

    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().take(5).collect();
        let [addresses, "rw-p", offset, _device, inode] = fields[..] else {
            return None;
        };
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let (start, end) = addresses.split_once('-')?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset: hex(offset)?,
            inode: inode.parse().ok()?,
            is_named_as_base: line.contains(BASE),
        })
    }
}

impl Region {
    fn of(area: &Area) -> Self {
        let first = area.offset / PAGE;
        Self {
            pages: first..first + area.addresses.len() / PAGE,
            address: area.addresses.start,
        }
    }

    /// The region's pages that lie at these addresses, if any do.
    fn pages_at(&self, addresses: &Range<usize>) -> Option<Run> {
        let start = addresses.start.max(self.address);
        let end = addresses.end.min(self.address_of(self.pages.end));
        if start >= end {
            return None;
        }
        Some(self.page_at(start)..self.page_at(end))
    }

    fn page_at(&self, address: usize) -> usize {
        self.pages.start + (address - self.address) / PAGE
    }

    fn address_of(&self, page: usize) -> usize {
        self.address + (page - self.pages.start) * PAGE
    }

    fn written(&self, pagemap: &File) -> io::Result<Vec<Run>> {
        let mut runs = Vec::new();
        let mut buffer = vec![0; ENTRIES_AT_ONCE * ENTRY_BYTES];
        for first in self.pages.clone().step_by(ENTRIES_AT_ONCE) {
            let count = ENTRIES_AT_ONCE.min(self.pages.end - first);
            let entries = &mut buffer[..count * ENTRY_BYTES];
            let offset = self.address_of(first) / PAGE * ENTRY_BYTES;
            pagemap.read_exact_at(entries, offset as u64)?;

            // Most of a guest's RAM is never touched, and its entries are zeros.
            for (index, block) in entries.chunks(PAGE).enumerate() {
                if !sparse::is_zero(block) {
                    add_written(&mut runs, first + index * (PAGE / ENTRY_BYTES), block);
                }
            }
        }
        Ok(runs)
    }
}

/// Adds the written pages to `runs`, given the pagemap's `entries` for the pages from `first` on.
fn add_written(runs: &mut Vec<Run>, first: usize, entries: &[u8]) {
    for (page, entry) in (first..).zip(entries.as_chunks().0) {
        let entry = u64::from_ne_bytes(*entry);
        let is_written = entry & SWAPPED != 0 || entry & (PRESENT | FILE_PAGE) == PRESENT;
        if !is_written {
            continue;
        }
        match runs.last_mut() {
            Some(run) if run.end == page && run.len() < MAX_RUN => run.end += 1,
            _ => runs.push(page..page + 1),
        }
    }
}
