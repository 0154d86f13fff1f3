//! The host's RAM and disk: what is left of each, and who must sleep when RAM runs short.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dormouse_vmm::Cgroups;
use tokio::sync::watch;

use crate::plan::Request;
use crate::registry::Shared;
use crate::{Error, Sandbox, State};

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// What a machine takes soon after it starts. Guests take the rest of their RAM only as they use it.
const START_BYTES: u64 = 256 << 20;
/// The bounds of the part of the reserve that no request may take.
const MIN_LAST_ROOM: u64 = 4 << 20;
const MAX_LAST_ROOM: u64 = 64 << 20;

/// `None` is the default.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    /// The sizes of all running machines together. By default there is no limit, since few use all that they may.
    pub ram_mib: Option<u64>,
    pub ram_reserve_mib: Option<u64>,
    pub disk_reserve_mib: Option<u64>,
}

pub struct Capacity {
    folder: PathBuf,
    budget_mib: u64,
    ram_reserve: u64,
    disk_reserve: u64,
    reflinks: bool,
    cgroups: Option<Arc<Cgroups>>,
    taken_mib: Arc<AtomicU64>,
    claimed_disk: Arc<AtomicU64>,
    low_disk: watch::Sender<bool>,
}

#[derive(Clone)]
pub struct DiskWatch {
    /// True while the host's free disk is below its reserve.
    pub low: watch::Receiver<bool>,
    /// A disk then takes more room whenever a shared block is overwritten, and its size does not show it.
    pub reflinks: bool,
}

/// A running machine's share of the host's RAM, or the room on its disk that a save is about to fill.
pub struct Place(Arc<AtomicU64>, u64);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::SeqCst);
    }
}

impl Capacity {
    /// `folder` is one that may be written to, on the home's disk.
    pub fn new(limits: Limits, folder: PathBuf, cgroups: Option<Arc<Cgroups>>) -> Self {
        let disk = rustix::fs::statvfs(&folder).map_or(0, |disk| disk.f_blocks * disk.f_frsize);
        let bytes =
            |mib: Option<u64>, default: u64| mib.map_or(default, |mib| mib.saturating_mul(1 << 20));
        Self {
            budget_mib: limits.ram_mib.unwrap_or(u64::MAX),
            ram_reserve: bytes(
                limits.ram_reserve_mib,
                (rustix::system::sysinfo().totalram / 20).min(1 << 30),
            ),
            disk_reserve: bytes(limits.disk_reserve_mib, (disk / 20).min(1 << 30)),
            reflinks: has_reflinks(&folder),
            folder,
            cgroups,
            taken_mib: Arc::default(),
            claimed_disk: Arc::default(),
            low_disk: watch::Sender::new(false),
        }
    }

    pub fn free_ram(&self) -> u64 {
        let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let field = |line: &str| {
            line.strip_prefix("MemAvailable:")?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        };
        let host = info
            .lines()
            .find_map(field)
            .map_or(u64::MAX, |kib| kib << 10);
        host.min(
            self.cgroups
                .as_ref()
                .and_then(|cgroups| cgroups.ram_left())
                .unwrap_or(u64::MAX),
        )
    }

    pub fn free_disk(&self) -> u64 {
        rustix::fs::statvfs(&self.folder).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize)
    }

    pub fn disk_watch(&self) -> DiskWatch {
        DiskWatch {
            low: self.low_disk.subscribe(),
            reflinks: self.reflinks,
        }
    }

    /// Refuses to let `bytes` be written out of the reserve.
    pub fn check_disk(&self, bytes: u64) -> Result<(), Error> {
        if self.free_disk() >= self.disk_reserve.saturating_add(bytes) {
            Ok(())
        } else {
            Err(Error::DiskFull)
        }
    }

    pub fn is_full(&self) -> bool {
        self.free_disk() < MIN_LAST_ROOM
    }

    /// Refuses even a small write, once it would come out of the last of the reserve.
    pub fn check_last_room(&self) -> Result<(), Error> {
        let floor = (self.disk_reserve / 2).clamp(MIN_LAST_ROOM, MAX_LAST_ROOM);
        if self.free_disk() >= floor {
            Ok(())
        } else {
            Err(Error::DiskFull)
        }
    }

    /// As [`Capacity::check_disk`], counting what others have claimed and may not have written yet.
    pub fn claim_disk(&self, bytes: u64) -> Result<Place, Error> {
        let others = self.claimed_disk.fetch_add(bytes, Ordering::SeqCst);
        let claim = Place(self.claimed_disk.clone(), bytes);
        self.check_disk(others + bytes).map(|()| claim)
    }

    /// For copies of a disk that takes `bytes`, which reflinks make free.
    pub fn claim_copy(&self, bytes: u64) -> Result<Place, Error> {
        self.claim_disk(if self.reflinks { 0 } else { bytes })
    }

    pub fn try_place(&self, ram_mib: u64) -> Option<Place> {
        let fits = |taken: u64| Some(taken + ram_mib).filter(|&total| total <= self.budget_mib);
        let free = self.free_ram() >= self.ram_reserve.saturating_add(START_BYTES);
        (free
            && self
                .taken_mib
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, fits)
                .is_ok())
        .then(|| Place(self.taken_mib.clone(), ram_mib))
    }

    /// For a machine that is running already.
    pub fn force_place(&self, ram_mib: u64) -> Place {
        self.taken_mib.fetch_add(ram_mib, Ordering::SeqCst);
        Place(self.taken_mib.clone(), ram_mib)
    }
}

/// Whether files in `folder` can share their blocks.
pub fn has_reflinks(folder: &std::path::Path) -> bool {
    let files =
        tempfile::tempfile_in(folder).and_then(|from| Ok((from, tempfile::tempfile_in(folder)?)));
    files.is_ok_and(|(from, to)| rustix::fs::ioctl_ficlone(to, from).is_ok())
}

impl Shared {
    /// Puts others to sleep if it must. Only for a sandbox that is not awake: two that were could wait for each other.
    pub(crate) async fn make_room(&self, ram_mib: u64) -> Result<Place, Error> {
        let budget = self.capacity.budget_mib;
        if ram_mib > budget {
            return Err(Error::Invalid(format!(
                "{ram_mib} MiB of RAM is more than `limits.ram`, which is {budget} MiB"
            )));
        }
        loop {
            if let Some(place) = self.capacity.try_place(ram_mib) {
                return Ok(place);
            }
            if !self.free_some_ram().await {
                return self.capacity.try_place(ram_mib).ok_or(Error::NoRoom);
            }
        }
    }

    /// Ends a pooled machine or a spare that is being made, or else puts the longest-idle sandbox to sleep. False if all have work or a hold.
    async fn free_some_ram(&self) -> bool {
        self.shapes.pool.shed().await
            || self.shed_spare().await
            || self.rest_one(self.everyone()).await
    }

    /// Puts the longest-idle of these to sleep. False if all have work or a hold.
    pub(crate) async fn rest_one(&self, mut idle: Vec<Arc<Sandbox>>) -> bool {
        idle.retain(|sandbox| {
            sandbox.status.borrow().state == State::Awake && *sandbox.leases.borrow() == 0
        });
        idle.sort_by_cached_key(|sandbox| sandbox.last_used());
        for sandbox in idle {
            if sandbox.ask(Request::MakeRoom).await.is_ok() {
                return true;
            }
        }
        false
    }
}

/// Runs for as long as the sandboxes are open.
pub(crate) async fn keep_watch(shared: Weak<Shared>) {
    let disk = async {
        while let Some(shared) = shared.upgrade() {
            let low = shared.capacity.check_disk(0).is_err();
            if shared
                .capacity
                .low_disk
                .send_if_modified(|before| std::mem::replace(before, low) != low)
                && low
            {
                tracing::warn!(
                    "the host's free disk is below its reserve, so sandboxes that write more are paused"
                );
            }
            drop(shared);
            tokio::time::sleep(LOOK_EVERY).await;
        }
    };
    let ram = async {
        while let Some(shared) = shared.upgrade() {
            let capacity = &shared.capacity;
            let short = capacity.taken_mib.load(Ordering::SeqCst) > 0
                && capacity.free_ram() < capacity.ram_reserve;
            if !(short && shared.free_some_ram().await) {
                drop(shared);
                tokio::time::sleep(5 * LOOK_EVERY).await;
            }
        }
    };
    tokio::join!(disk, ram);
}
