//! Serves a container's writable disk to the host's kernel, and holds each write back while the
//! host's disk is full.
//!
//! This is the one part of init's program that runs on the host. A loop device straight on the
//! sparse disk file would pass "no space" up to the container's ext4 as a failed write, which
//! damages it. So the loop device is put on a FUSE file instead, and this process does the real
//! I/O. It does for a container what `werror=enospc` does in QEMU.
//!
//! | Descriptor | Is |
//! |---|---|
//! | stdin | The disk file, locked. The lock lasts until this process has exited |
//! | stdout | The FUSE device, already mounted |
//! | stderr | A FIFO that never blocks, from which the server learns of failed writes |
//!
//! Invariant: no error reaches the container's ext4 while this process lives. If it cannot go on it
//! exits, which leaves the disk as a power cut would.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use fuser::{
    Config, Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyStatfs, ReplyWrite,
    Request, Session, SessionACL, WriteFlags,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const BLOCK_SIZE: u32 = 4096;
/// With a second thread, reads go on during a slow sync.
const THREADS: usize = 2;

struct Disk {
    file: File,
    size: u64,
}

/// Serves the disk, and returns when it has been unmounted.
pub fn main() -> io::Result<()> {
    detach()?;
    let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let size = file.metadata()?.len();
    let device = io::stdout().as_fd().try_clone_to_owned()?;

    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    Session::from_fd(Disk { file, size }, device, SessionACL::All, config)?.run()
}

/// Lets the process that the server started exit, and goes on in a child that outlives the server.
#[expect(unsafe_code)]
fn detach() -> io::Result<()> {
    // SAFETY: the process has a single thread so far.
    if unsafe { libc::daemon(0, 1) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // When the host shuts down, the container needs its disk until it has flushed.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };

    // The kernel may wait for this process when it is short of RAM, so this process must not wait
    // for the kernel's writeback, nor be killed to free RAM. Both settings need a capability that a
    // nested host may withhold.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    Ok(())
}

/// Repeats `operation` for as long as it fails for want of room.
fn retry_while_full(operation: impl Fn() -> io::Result<()>) -> io::Result<()> {
    loop {
        match operation() {
            Err(error) if is_out_of_space(&error) => report("Out", &error),
            done => return done,
        }
        if is_abandoned() {
            std::process::exit(1);
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

/// The server removes the FIFO when it kills the container, which could not end while its disk
/// waited for room.
fn is_abandoned() -> bool {
    rustix::fs::fstat(io::stderr()).is_ok_and(|log| log.st_nlink == 0)
}

/// Logs a failed request. The line has the form of Firecracker's, with virtio's names for requests,
/// so that the server reads both alike.
fn report(request: &str, error: &io::Error) {
    let line = format!("Failed to execute {request} block request: {error:?}\n");
    // The FIFO fills up while no server is running.
    let _ = io::stderr().write_all(line.as_bytes());
}

fn report_fatal(request: &str, error: &io::Error) -> ! {
    report(request, error);
    std::process::exit(1);
}

impl Filesystem for Disk {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let attributes = FileAttr {
            ino,
            size: self.size,
            blocks: 0,
            atime: SystemTime::UNIX_EPOCH,
            mtime: SystemTime::UNIX_EPOCH,
            ctime: SystemTime::UNIX_EPOCH,
            crtime: SystemTime::UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: BLOCK_SIZE,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(u32::MAX.into()), &attributes);
    }

    /// The loop device discards in blocks of the size that this reports.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply.statfs(0, 0, 0, 0, 0, BLOCK_SIZE, 255, BLOCK_SIZE);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // The host caches the disk file already.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut data = vec![0; size as usize];
        match self.file.read_exact_at(&mut data, offset) {
            Ok(()) => reply.data(&data),
            Err(error) => report_fatal("In", &error),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match retry_while_full(|| self.file.write_all_at(data, offset)) {
            Ok(()) => {
                reply.written(u32::try_from(data.len()).expect("a FUSE request has a 32-bit size"))
            }
            Err(error) => report_fatal("Out", &error),
        }
    }

    /// A sync is never tried again: the kernel drops the pages that it could not write, so a second
    /// one would succeed.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        match self.file.sync_data() {
            Ok(()) => reply.ok(),
            Err(error) => report_fatal("Flush", &error),
        }
    }

    /// The loop device sends this to discard blocks and to zero them.
    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        _: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let hole = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
        match retry_while_full(|| Ok(rustix::fs::fallocate(&self.file, hole, offset, length)?)) {
            Ok(()) => reply.ok(),
            // The kernel then does without discards, and writes zeros itself.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                reply.error(Errno::EOPNOTSUPP)
            }
            Err(error) => report_fatal("Discard", &error),
        }
    }
}
