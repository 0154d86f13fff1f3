//! Keeps the writable disk within its owner's quota, and tells the host which of its blocks are
//! free.
//!
//! The limit is ext4's own `reserved_clusters`: blocks that nobody may take, root included. A write
//! past it gets a clean "no space", and reading and deleting go on.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use dormouse_link::container::DISK;
use dormouse_link::message::{Extent, MAX_EXTENTS};
use parking_lot::Mutex;

/// How many records one `FS_IOC_GETFSMAP` request returns at most.
const BATCH: usize = 256;

static LIMITER: Mutex<Option<Limiter>> = Mutex::new(None);

struct Limiter {
    reserved_clusters: File,
    block_size: u64,
    /// The blocks that files may take when there is no limit.
    usable_blocks: u64,
    /// The blocks that ext4 reserves for itself when there is no limit.
    default_reserve: u64,
    limit: Option<u64>,
}

/// Opens the kernel's `reserved_clusters` setting for the ext4 on `device`.
pub fn open_reserved_clusters(device: &str) -> io::Result<File> {
    let name = device.trim_start_matches("/dev/");
    let path = format!("/sys/fs/ext4/{name}/reserved_clusters");
    File::options().read(true).write(true).open(path)
}

/// Makes [`limit`] work. Call it once the disk is mounted.
pub fn prepare(reserved_clusters: File) -> io::Result<()> {
    let disk = rustix::fs::statvfs(DISK)?;
    // This leaves out the blocks that a disk may keep for root, which nobody in the workload can
    // take.
    let usable_blocks = disk.f_blocks - disk.f_bfree + disk.f_bavail;
    // The default differs between kernels. Ext4 needs it in order to finish writes that it has
    // accepted.
    let setting = io::read_to_string(&reserved_clusters)?;
    let default_reserve = setting.trim().parse().map_err(io::Error::other)?;

    *LIMITER.lock() = Some(Limiter {
        reserved_clusters,
        block_size: disk.f_frsize,
        usable_blocks,
        default_reserve,
        limit: None,
    });
    Ok(())
}

/// Lets the disk's files take this many bytes in all. It touches no block, so it works on a frozen
/// disk too.
pub fn limit(bytes: Option<u64>) -> io::Result<()> {
    let mut limiter = LIMITER.lock();
    let Some(limiter) = limiter.as_mut() else {
        return Ok(());
    };
    if bytes.is_none() && limiter.limit.is_none() {
        return Ok(());
    }

    let allowed_blocks = bytes.map_or(u64::MAX, |bytes| bytes / limiter.block_size);
    // The kernel refuses to reserve the whole disk.
    let barred_blocks = limiter.usable_blocks.saturating_sub(allowed_blocks.max(1));
    let reserve = (limiter.default_reserve + barred_blocks).to_string();
    limiter
        .reserved_clusters
        .write_all_at(reserve.as_bytes(), 0)?;
    limiter.limit = bytes;
    Ok(())
}

/// The bytes that the disk's files take.
pub fn used() -> io::Result<u64> {
    let disk = rustix::fs::statvfs(DISK)?;
    Ok((disk.f_blocks - disk.f_bfree) * disk.f_frsize)
}

/// The kernel's `struct fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Mapping {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `struct fsmap_head`, with room for its answer.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    count: u32,
    entries: u32,
    reserved: [u64; 6],
    low_key: Mapping,
    high_key: Mapping,
    records: [Mapping; BATCH],
}

/// The largest runs of free blocks. The disk must be frozen, or they could be taken again at once.
#[expect(unsafe_code)]
pub fn free_extents() -> io::Result<Vec<Extent>> {
    const FS_IOC_GETFSMAP: libc::Ioctl = 0xC0C0_583B;
    const FMR_OWN_FREE: u64 = 1;
    const FMR_OF_SPECIAL_OWNER: u32 = 0x10;
    const FMR_OF_LAST: u32 = 0x20;

    let disk = File::open(DISK)?;
    let highest_key = Mapping {
        device: u32::MAX,
        flags: u32::MAX,
        physical: u64::MAX,
        owner: u64::MAX,
        offset: u64::MAX,
        ..Mapping::default()
    };
    let mut query = Query {
        flags: [0; 2],
        count: u32::try_from(BATCH).expect("the batch is small"),
        entries: 0,
        reserved: [0; 6],
        low_key: Mapping::default(),
        high_key: highest_key,
        records: [Mapping::default(); BATCH],
    };

    let mut free = Vec::new();
    loop {
        // SAFETY: the request reads a `fsmap_head`, and writes at most `count` records after it.
        if unsafe { libc::ioctl(disk.as_raw_fd(), FS_IOC_GETFSMAP, &raw mut query) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let records = &query.records[..query.entries as usize];
        for record in records {
            if record.flags & FMR_OF_SPECIAL_OWNER != 0 && record.owner == FMR_OWN_FREE {
                free.push(Extent {
                    offset: record.physical,
                    length: record.length,
                });
            }
        }
        match records.last() {
            Some(last) if last.flags & FMR_OF_LAST == 0 => query.low_key = *last,
            _ => break,
        }
    }

    free.sort_by_key(|extent| std::cmp::Reverse(extent.length));
    free.truncate(MAX_EXTENTS);
    Ok(free)
}
