//! A file that holds disk space for the server's own use, so that it can get out of a full disk.
//!
//! Starting, reloading, cancelling and deleting each write a little. When that fails for lack of
//! room, a slice of the ballast is released and the step is tried again. Guests that wait for room
//! would take a slice within moments, so the database's share goes straight to its write-ahead
//! log. The ballast grows back when there is room.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_store::DATABASE;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::Node;

/// The ballast's name in the home.
pub const FILE: &str = "server.ballast";
const FULL_SIZE: u64 = 32 << 20;
const SLICE: u64 = 256 << 10;
/// The room that the write-ahead log gets beyond its end. It is enough for a request, and for the
/// turn that the request ends.
const LOG_ROOM: u64 = 1 << 20;
/// A disk with less free space than this counts as full. The ballast never grows into this space.
const MIN_FREE: u64 = 8 << 20;
/// What a shutdown leaves of the ballast, for the next start.
const KEPT_AT_SHUTDOWN: u64 = 16 << 20;
const REGROW_INTERVAL: Duration = Duration::from_secs(5);
/// Each failed attempt releases twice as much as the one before.
const MAX_ATTEMPTS: u32 = 6;

pub struct Ballast {
    home: PathBuf,
    /// Held while the file's size changes.
    resizing: Mutex<()>,
}

impl Ballast {
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.to_owned(),
            resizing: Mutex::default(),
        }
    }

    /// Whether the home's disk has next to no free space.
    pub fn is_disk_full(&self) -> bool {
        self.free_bytes() < MIN_FREE
    }

    /// Runs a step of the server's start, and runs it again with more room if it fails on a full
    /// disk. SQLite reports a full disk in several ways, so any failure there counts.
    pub async fn with_room<T, E, F>(&self, step: impl Fn() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        let mut attempt = 0;
        loop {
            let outcome = step().await;
            let lacked_room = outcome.is_err() && self.is_disk_full();
            if !lacked_room || !self.make_room(attempt) {
                return outcome;
            }
            attempt += 1;
        }
    }

    /// Makes room after a failed attempt, counted from 0. Returns whether to make another attempt.
    pub fn make_room(&self, failed_attempt: u32) -> bool {
        let was_last = failed_attempt + 1 >= MAX_ATTEMPTS;
        if was_last || !self.release(SLICE << failed_attempt) {
            return false;
        }
        self.provide_for_database();
        true
    }

    /// Makes sure that the database can commit for a while, whoever takes the rest of the disk.
    pub fn provide_for_database(&self) {
        // Closing a descriptor drops the process's locks on its file. SQLite has none on the log.
        let path = self.home.join(format!("{DATABASE}-wal"));
        let Ok(log) = File::options().write(true).open(path) else {
            return;
        };
        let end = log.metadata().map_or(0, |metadata| metadata.len());
        while fallocate(&log, FallocateFlags::KEEP_SIZE, end, LOG_ROOM) == Err(Errno::NOSPC) {
            if !self.release(SLICE) {
                return;
            }
        }
    }

    /// On a full disk, frees room in which sandboxes can write out their files. Even an idle
    /// sandbox writes to its journal.
    pub fn provide_for_shutdown(&self) {
        if !self.is_disk_full() {
            return;
        }
        self.provide_for_database();
        self.release(self.size().saturating_sub(KEPT_AT_SHUTDOWN));
    }

    fn path(&self) -> PathBuf {
        self.home.join(FILE)
    }

    fn size(&self) -> u64 {
        self.path().metadata().map_or(0, |metadata| metadata.len())
    }

    fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.home).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize)
    }

    /// Grows the ballast towards its full size, as far as the disk has room to spare.
    fn regrow(&self) -> io::Result<()> {
        let _resizing = self.resizing.lock();
        let size = self.size();
        let available = self.free_bytes().saturating_sub(MIN_FREE);
        let wanted = FULL_SIZE.min(size.saturating_add(available));
        if wanted <= size {
            return Ok(());
        }

        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path())?;
        fallocate(file, FallocateFlags::empty(), 0, wanted)?;
        Ok(())
    }

    /// Gives up to `bytes` of the ballast back to the disk. Returns false if none was left.
    fn release(&self, bytes: u64) -> bool {
        let _resizing = self.resizing.lock();
        // A missing file, or one that cannot be shrunk, has nothing to give.
        let size_before = self.shrink(bytes).unwrap_or(0);
        size_before > 0
    }

    /// Shrinks the file, and returns the size that it had before.
    fn shrink(&self, bytes: u64) -> io::Result<u64> {
        let file = File::options().write(true).open(self.path())?;
        let size = file.metadata()?.len();
        file.set_len(size.saturating_sub(bytes))?;
        // A journalling file system hands the blocks out again only once the change is committed.
        file.sync_all()?;
        Ok(size)
    }
}

/// Regrows the ballast whenever there is room, for as long as the server runs.
pub async fn keep_full(node: Arc<Node>) {
    let mut has_warned = false;
    loop {
        let node = node.clone();
        let grown = dormouse_base::blocking(move || node.ballast.regrow()).await;
        if let Err(error) = grown
            && !has_warned
        {
            tracing::warn!(%error, "cannot set room aside for the server's own use on a full disk");
            has_warned = true;
        }
        tokio::time::sleep(REGROW_INTERVAL).await;
    }
}
