//! The host's RAM and disk: what is left of each, and what has been promised.
//!
//! This module only counts. It does not know which sandboxes exist, or which should sleep.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dormouse_vmm::Cgroups;
use tokio::sync::watch;

use crate::error::Error;

/// What a machine takes soon after it starts. A guest takes the rest of its RAM as it uses it.
const START_BYTES: u64 = 256 << 20;
/// The bounds of the floor: the part of the disk's reserve that no request may take.
const MIN_DISK_FLOOR: u64 = 4 << 20;
const MAX_DISK_FLOOR: u64 = 64 << 20;

/// The operator's limits for the whole host. `None` selects the default.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    /// The most RAM that all running machines may have together. By default there is no limit,
    /// since few use all that they may.
    pub ram_mib: Option<u64>,
    /// How much of the host's RAM is kept free.
    pub ram_reserve_mib: Option<u64>,
    /// How much of the host's disk is kept free.
    pub disk_reserve_mib: Option<u64>,
}

pub struct Capacity {
    folder: PathBuf,
    ram_budget_mib: u64,
    ram_reserve: u64,
    disk_reserve: u64,
    has_reflinks: bool,
    cgroups: Option<Arc<Cgroups>>,
    /// The sizes of all running machines.
    promised_ram_mib: Arc<AtomicU64>,
    /// The bytes that saves and copies are about to write.
    promised_disk: Arc<AtomicU64>,
    is_disk_low: watch::Sender<bool>,
}

/// What a machine needs in order to keep out of the disk's reserve.
#[derive(Clone)]
pub struct DiskWatch {
    /// True while the host's free disk is below its reserve.
    pub is_low: watch::Receiver<bool>,
    /// With reflinks a disk takes more room whenever a shared block is overwritten, and its size
    /// does not show that.
    pub has_reflinks: bool,
}

/// A running machine's share of the host's RAM, or room on the disk that is about to be filled.
/// Dropping it gives the amount back.
pub struct Reservation {
    total: Arc<AtomicU64>,
    amount: u64,
}

impl Reservation {
    /// `amount` must have been added to `total` already.
    fn new(total: &Arc<AtomicU64>, amount: u64) -> Self {
        Self {
            total: total.clone(),
            amount,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.amount, Ordering::SeqCst);
    }
}

impl Capacity {
    /// `folder` must be writable, and on the home's disk.
    pub fn new(limits: Limits, folder: PathBuf, cgroups: Option<Arc<Cgroups>>) -> Self {
        let all_disk = rustix::fs::statvfs(&folder).map_or(0, |disk| disk.f_blocks * disk.f_frsize);
        let all_ram = rustix::system::sysinfo().totalram;
        Self {
            ram_budget_mib: limits.ram_mib.unwrap_or(u64::MAX),
            ram_reserve: reserve_bytes(limits.ram_reserve_mib, all_ram),
            disk_reserve: reserve_bytes(limits.disk_reserve_mib, all_disk),
            has_reflinks: has_reflinks(&folder),
            folder,
            cgroups,
            promised_ram_mib: Arc::default(),
            promised_disk: Arc::default(),
            is_disk_low: watch::Sender::new(false),
        }
    }

    /// The bytes of RAM that are left on the host, or in the server's cgroup if that is less.
    pub fn free_ram(&self) -> u64 {
        let on_host = available_ram().unwrap_or(u64::MAX);
        let in_cgroup = self.cgroups.as_ref().and_then(|cgroups| cgroups.ram_left());
        on_host.min(in_cgroup.unwrap_or(u64::MAX))
    }

    /// Whether free RAM is below its reserve while some machine is running.
    pub fn is_short_of_ram(&self) -> bool {
        self.promised_ram_mib.load(Ordering::SeqCst) > 0 && self.free_ram() < self.ram_reserve
    }

    /// Refuses a machine that would not fit even if it were the only one.
    pub fn check_ram_budget(&self, ram_mib: u64) -> Result<(), Error> {
        let budget = self.ram_budget_mib;
        if ram_mib > budget {
            return Err(Error::Invalid(format!(
                "{ram_mib} MiB of RAM is more than `limits.ram`, which is {budget} MiB"
            )));
        }
        Ok(())
    }

    /// Reserves RAM for a new machine, if there is room for one.
    pub fn try_reserve_ram(&self, ram_mib: u64) -> Option<Reservation> {
        if self.free_ram() < self.ram_reserve.saturating_add(START_BYTES) {
            return None;
        }
        let add_within_budget = |promised: u64| {
            let total = promised + ram_mib;
            (total <= self.ram_budget_mib).then_some(total)
        };
        self.promised_ram_mib
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, add_within_budget)
            .ok()?;
        Some(Reservation::new(&self.promised_ram_mib, ram_mib))
    }

    /// Counts the RAM of a machine that is running already, whether or not it fits.
    pub fn force_reserve_ram(&self, ram_mib: u64) -> Reservation {
        self.promised_ram_mib.fetch_add(ram_mib, Ordering::SeqCst);
        Reservation::new(&self.promised_ram_mib, ram_mib)
    }

    /// The bytes that are left on the home's disk.
    pub fn free_disk(&self) -> u64 {
        rustix::fs::statvfs(&self.folder).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize)
    }

    pub fn is_disk_full(&self) -> bool {
        self.free_disk() < MIN_DISK_FLOOR
    }

    pub fn disk_watch(&self) -> DiskWatch {
        DiskWatch {
            is_low: self.is_disk_low.subscribe(),
            has_reflinks: self.has_reflinks,
        }
    }

    /// Measures the free disk, and tells every [`DiskWatch`] if it has crossed the reserve.
    pub fn update_disk_watch(&self) {
        let is_low = self.free_disk() < self.disk_reserve;
        let has_changed = self
            .is_disk_low
            .send_if_modified(|was_low| std::mem::replace(was_low, is_low) != is_low);
        if !has_changed {
            return;
        }
        if is_low {
            tracing::warn!(
                "the host's free disk is below its reserve, \
                 so sandboxes that write more are paused"
            );
        } else {
            tracing::info!("the host's free disk is above its reserve again");
        }
    }

    /// Refuses to let `bytes` be written out of the reserve.
    pub fn check_disk(&self, bytes: u64) -> Result<(), Error> {
        self.require_free_disk(self.disk_reserve.saturating_add(bytes))
    }

    /// Refuses even a small write, once it would come out of the last of the reserve.
    pub fn check_disk_floor(&self) -> Result<(), Error> {
        let floor = (self.disk_reserve / 2).clamp(MIN_DISK_FLOOR, MAX_DISK_FLOOR);
        self.require_free_disk(floor)
    }

    fn require_free_disk(&self, needed: u64) -> Result<(), Error> {
        let free = self.free_disk();
        if free < needed {
            tracing::info!(free, needed, "refused for want of room on the host's disk");
            return Err(Error::DiskFull);
        }
        Ok(())
    }

    /// Reserves room for `bytes`, counting what others have reserved and may not have written yet.
    pub fn reserve_disk(&self, bytes: u64) -> Result<Reservation, Error> {
        let by_others = self.promised_disk.fetch_add(bytes, Ordering::SeqCst);
        let reservation = Reservation::new(&self.promised_disk, bytes);
        self.check_disk(by_others + bytes)?;
        Ok(reservation)
    }

    /// Reserves room for copying `bytes` of disks, which is none where there are reflinks.
    pub fn reserve_disk_for_copy(&self, bytes: u64) -> Result<Reservation, Error> {
        self.reserve_disk(if self.has_reflinks { 0 } else { bytes })
    }
}

/// The configured reserve, or else a twentieth of `total`, up to 1 GiB.
fn reserve_bytes(configured_mib: Option<u64>, total: u64) -> u64 {
    match configured_mib {
        Some(mib) => mib.saturating_mul(1 << 20),
        None => (total / 20).min(1 << 30),
    }
}

/// The kernel's estimate of how many bytes of RAM new programs can get.
fn available_ram() -> Option<u64> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kib: u64 = value.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

/// Whether files in `folder` can share their blocks.
pub fn has_reflinks(folder: &Path) -> bool {
    let Ok(from) = tempfile::tempfile_in(folder) else {
        return false;
    };
    let Ok(to) = tempfile::tempfile_in(folder) else {
        return false;
    };
    rustix::fs::ioctl_ficlone(to, from).is_ok()
}
