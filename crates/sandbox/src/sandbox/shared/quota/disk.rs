//! How far each sandbox's disk may grow under its owner's quota.
//!
//! Each guest is told how much its files may take, and its own file system then answers "no space". So a sandbox whose
//! owner is over the quota still wakes, and its files can be read and deleted. Root in a VM could lift that limit, so
//! the host also watches the size of each disk.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dormouse_vmm::Machine;

use super::ledger::{explain, own_saved_ram};
use crate::layout::{self, DISK};
use crate::plan::Request;
use crate::registry::Shared;
use crate::{Error, Guest, Sandbox, State};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How far a disk may grow once its owner's quota is used up: enough to boot, and to delete something.
const SLACK: u64 = 8 << 20;
/// A file in a sandbox's folder, with its limit while the quota is used up. Without it each wake would add new slack.
const CEILING: &str = "disk.ceiling";
/// A file in a sandbox's folder, with what its files take while that is more than its disk takes on the host. A guest
/// can promise blocks to a file, and may be holding data that it has yet to write.
const PROMISED: &str = "disk.promised";
/// What a disk may take on the host beyond its files, for its journal above all.
pub(crate) const OVERHEAD: u64 = 128 << 20;
/// A VM that has broken its limit stays down for a minute for each of these that it has written beyond it.
const EXCESS_PER_MINUTE: u64 = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskLimit {
    /// The most that the files on the sandbox's disk may take.
    pub bytes: u64,
    /// Whether the owner's quota is used up.
    is_reached: bool,
}

impl DiskLimit {
    /// `size` is what the disk takes now, and `room` what is left of its owner's quota, for `sharers` sandboxes.
    /// `ceiling` is the limit that it had before, if that was reached.
    fn new(size: u64, room: u64, sharers: u64, ceiling: Option<u64>) -> Self {
        if room >= SLACK {
            return Self {
                bytes: size + SLACK.max(room / sharers),
                is_reached: false,
            };
        }
        // The ceiling follows the disk down as files are deleted, and never rises.
        Self {
            bytes: (size + SLACK).min(ceiling.unwrap_or(u64::MAX)),
            is_reached: true,
        }
    }
}

/// What counts for the writable disk in `folder`.
pub(super) fn size_of_disk(folder: &Path) -> u64 {
    let on_host = layout::allocated(std::fs::metadata(folder.join(DISK)));
    on_host.max(read_number(&folder.join(PROMISED)).unwrap_or_default())
}

fn read_number(path: &Path) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.parse().ok()
}

impl Shared {
    /// Shares what is left of the owner's quota among their awake sandboxes, and `waking` if there is one.
    async fn share_room(&self, owner: &str, waking: Option<&Arc<Sandbox>>) -> Result<(), Error> {
        let mut sharers = self.owned_by(owner);
        sharers.retain(|sandbox| sandbox.status.borrow().state == State::Awake);
        futures_util::future::join_all(sharers.iter().map(|sandbox| sandbox.ask_size_of_files()))
            .await;
        sharers.extend(waking.cloned());
        if sharers.is_empty() {
            return Ok(());
        }
        let used = match waking {
            // The wake frees its saved RAM.
            Some(sandbox) => self
                .disk_used_by(owner)
                .await?
                .saturating_sub(own_saved_ram(&sandbox.folder)),
            None => self.recent_disk_used_by(owner).await?,
        };
        let Some(quota) = self.disk_quota(owner) else {
            return Ok(());
        };
        let room = quota.saturating_sub(used);
        for sandbox in &sharers {
            sandbox.fit_disk_limit(room, sharers.len() as u64);
        }
        Ok(())
    }

    /// Works out the limit that the sandbox's guest is given as it wakes.
    pub(super) async fn limit_disk_for_wake(&self, sandbox: &Arc<Sandbox>) -> Result<(), Error> {
        let Some(quota) = self.disk_quota(&sandbox.owner) else {
            return Ok(());
        };
        self.share_room(&sandbox.owner, Some(sandbox)).await?;
        match sandbox.penalty_left() {
            None => Ok(()),
            Some(left) => Err(Error::Quota(format!(
                "this sandbox has written past its limit, and can wake again in {} minutes; {}",
                left.as_secs().div_ceil(60),
                explain(self.disk_used_by(&sandbox.owner).await?, quota)
            ))),
        }
    }
}

impl Sandbox {
    pub(crate) fn disk_limit(&self) -> Option<u64> {
        self.disk_limit.borrow().map(|limit| limit.bytes)
    }

    /// Records what its files take, if its guest answers at once.
    pub(crate) async fn ask_size_of_files(&self) {
        let Some(guest) = self.status().guest else {
            return;
        };
        if let Ok(Ok(bytes)) = tokio::time::timeout(LOOK_EVERY, guest.disk_used()).await {
            self.record_size_of_files(bytes);
        }
    }

    pub(crate) fn record_size_of_files(&self, bytes: u64) {
        let path = self.folder.join(PROMISED);
        // If the file cannot be changed, the host's disk is full, and nothing grows anyway.
        if bytes <= self.disk_used() {
            let _ = std::fs::remove_file(path);
        } else if read_number(&path) != Some(bytes) {
            let _ = std::fs::write(path, bytes.to_string());
        }
    }

    /// Sets its limit, given what is left of its owner's quota and how many sandboxes share that.
    fn fit_disk_limit(&self, room: u64, sharers: u64) {
        let ceiling = read_number(&self.folder.join(CEILING));
        self.set_disk_limit(Some(DiskLimit::new(
            size_of_disk(&self.folder),
            room,
            sharers,
            ceiling,
        )));
    }

    pub(super) fn set_disk_limit(&self, limit: Option<DiskLimit>) {
        if !self
            .disk_limit
            .send_if_modified(|current| std::mem::replace(current, limit) != limit)
        {
            return;
        }
        // If the file cannot be written, the sandbox only gets its slack once more.
        let _ = match limit {
            Some(DiskLimit {
                bytes,
                is_reached: true,
            }) => std::fs::write(self.folder.join(CEILING), bytes.to_string()),
            _ => std::fs::remove_file(self.folder.join(CEILING)),
        };
    }

    /// How far a guest that keeps to its limit can take its disk past it. Linux lets a fifth of RAM be unwritten data.
    fn tolerance(&self) -> u64 {
        OVERHEAD + (self.spec.ram_mib << 20) / 4
    }

    /// For how much longer a VM that has broken its limit stays down. Otherwise it could grow a little at every wake.
    fn penalty_left(&self) -> Option<Duration> {
        let excess = self.disk_used().saturating_sub(self.disk_limit()?);
        if excess <= self.tolerance() || layout::is_native(&self.folder) {
            return None;
        }
        let since_last_write = std::fs::metadata(self.folder.join(DISK))
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .ok()?;
        Duration::from_secs(60 * excess / EXCESS_PER_MINUTE).checked_sub(since_last_write)
    }
}

/// Keeps the limits of awake sandboxes up to date. Runs for as long as the sandboxes are open.
pub(crate) async fn keep_watch(shared: Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let mut quotas = shared.quotas.book().by_owner.clone();
        quotas.retain(|_, quota| quota.disk_mib.is_some());
        for owner in quotas.keys() {
            let _ = shared.share_room(owner, None).await; // It is tried again in a moment.
        }
        drop(shared);
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Tells a running guest of each change of its limit. It never returns.
pub(crate) async fn keep_guest_informed(sandbox: Arc<Sandbox>, guest: Guest) -> String {
    let mut limits = sandbox.disk_limit.subscribe();
    let mut was_reached = false;
    loop {
        let is_reached = limits.borrow().is_some_and(|limit| limit.is_reached);
        if is_reached && !was_reached {
            let notice = "your disk quota is used up, so the sandbox cannot store more; files can be read and deleted";
            sandbox.notify(notice.into()).await;
        }
        was_reached = is_reached;

        let _ = limits.changed().await; // The sandbox holds the sender.
        let _ = guest.limit_disk(sandbox.disk_limit()).await; // If the guest does not keep to it, it is stopped.
    }
}

/// While the quota is used up, gives deleted files' room back, and stops a guest that grows all the same. It never returns.
pub(crate) async fn keep_within_limit(sandbox: Arc<Sandbox>, machine: Arc<Machine>) -> String {
    let size_at_wake = sandbox.disk_used();
    let mut limits = sandbox.disk_limit.subscribe();
    loop {
        let _ = limits
            .wait_for(|limit| limit.is_some_and(|limit| limit.is_reached))
            .await;
        if !machine.discards() {
            let _ = sandbox.ask(Request::Trim).await; // It is tried again in a moment.
        }
        let allowed = sandbox
            .disk_limit()
            .map(|limit| limit.max(size_at_wake) + sandbox.tolerance());
        if allowed.is_some_and(|allowed| sandbox.disk_used() > allowed) {
            sandbox.shared.metrics.trouble("over_quota");
            let notice = "the sandbox is stopped, with its files kept, since it has written past your disk quota";
            sandbox.notify(notice.into()).await;
            let _ = sandbox.sleep(true, true).await; // Likewise.
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Each round stands for a wake in which the guest deletes something, and then writes all that it may.
        #[test]
        fn a_disk_passes_the_quota_by_no_more_than_the_slack_however_often_it_wakes(
            quota in 0..1u64 << 30,
            start in 0..1u64 << 30,
            deletions in prop::collection::vec(0..64u64 << 20, 1..40),
        ) {
            let mut size = start;
            let mut ceiling = None;
            for deleted in deletions {
                size = size.saturating_sub(deleted);
                let limit = DiskLimit::new(size, quota.saturating_sub(size), 1, ceiling);
                prop_assert!(limit.bytes >= size);
                size = limit.bytes;
                ceiling = limit.is_reached.then_some(limit.bytes);
                prop_assert!(size <= quota.max(start) + SLACK);
            }
        }
    }
}
