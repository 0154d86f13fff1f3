//! How far each sandbox's disk may grow under its owner's quota.
//!
//! Each guest is told how much its files may take, and its own file system then answers "no
//! space". So a sandbox whose owner is over the quota still wakes, and its files can be read and
//! deleted. Root in a VM could lift that limit, so the host also watches the size of each disk.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dormouse_base::UserId;
use dormouse_vmm::Machine;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::ledger::explain_usage;
use crate::disk_usage::{self, DISK_OVERHEAD, PROMISED, read_number};
use crate::error::Error;
use crate::guest::Guest;
use crate::layout::{self, DISK};
use crate::metrics::ProblemKind;
use crate::plan::Request;
use crate::sandbox::Sandbox;
use crate::sandbox::shared::Shared;
use crate::status::State;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a guest has to say what its files take.
const SIZE_TIMEOUT: Duration = Duration::from_secs(1);
/// How far a disk may grow once its owner's quota is used up: enough to boot and delete files.
const SLACK: u64 = 8 << 20;
/// A file in a sandbox's folder that holds its limit while the quota is used up. Without it, each
/// wake would add new slack.
const CEILING: &str = "disk.ceiling";
/// A VM that has broken its limit stays down for a minute for each this many bytes beyond it.
const EXCESS_PER_MINUTE: u64 = 64 << 20;

const QUOTA_USED_UP: &str = "your disk quota is used up, so the sandbox cannot store more; \
    files can be read and deleted";
const STOPPED_OVER_QUOTA: &str =
    "the sandbox is stopped, with its files kept, since it has written past your disk quota";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskLimit {
    /// The most that the files on the sandbox's disk may take.
    bytes: u64,
    /// Whether the owner's quota is used up.
    is_reached: bool,
}

impl DiskLimit {
    /// The limit for a disk that takes `size` now, and is one of `sharers` among which the `room`
    /// left in the quota is divided. `ceiling` is the disk's last limit, if that was reached.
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

impl Shared {
    /// Keeps the limits of awake sandboxes up to date. Runs for as long as the sandboxes are open.
    pub async fn keep_disk_limits(weak: Weak<Self>) {
        while let Some(shared) = weak.upgrade() {
            for owner in shared.quotas.owners_with_disk_quota() {
                if let Err(error) = shared.divide_room(&owner, None).await {
                    tracing::debug!(user = %owner, %error, "disk limits wait for the next round");
                }
            }
            drop(shared);
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Sets the limit that a sandbox's guest is given as it wakes, and refuses the wake if the
    /// guest has lately broken its limit.
    pub(super) async fn limit_disk_for_wake(&self, sandbox: &Arc<Sandbox>) -> Result<(), Error> {
        let Some(quota) = self.quotas.disk_bytes(&sandbox.owner) else {
            return Ok(());
        };
        self.divide_room(&sandbox.owner, Some(sandbox)).await?;

        let Some(penalty) = sandbox.penalty_left() else {
            return Ok(());
        };
        let minutes = penalty.as_secs().div_ceil(60);
        let used = self.disk_used_by(&sandbox.owner).await?;
        Err(Error::Quota(format!(
            "this sandbox has written past its limit, and can wake again in {minutes} minutes; {}",
            explain_usage(used, quota)
        )))
    }

    /// Divides what is left of the owner's quota among their awake sandboxes and `waking`.
    async fn divide_room(
        &self,
        owner: &UserId,
        waking: Option<&Arc<Sandbox>>,
    ) -> Result<(), Error> {
        let mut sharers = self.owned_by(owner);
        sharers.retain(|sandbox| sandbox.state() == State::Awake);
        join_all(
            sharers
                .iter()
                .map(|sandbox| sandbox.refresh_size_of_files()),
        )
        .await;
        sharers.extend(waking.cloned());
        if sharers.is_empty() {
            return Ok(());
        }

        let used = match waking {
            Some(sandbox) => {
                let used = self.disk_used_by(owner).await?;
                // The wake frees the sandbox's saved RAM.
                used.saturating_sub(disk_usage::of_unshared_ram(&sandbox.folder))
            }
            None => self.recent_disk_used_by(owner).await?,
        };
        let Some(quota) = self.quotas.disk_bytes(owner) else {
            return Ok(());
        };
        let room = quota.saturating_sub(used);
        for sandbox in &sharers {
            let ceiling = read_number(&sandbox.folder.join(CEILING));
            let size = disk_usage::charged_for_disk(&sandbox.folder);
            let limit = DiskLimit::new(size, room, sharers.len() as u64, ceiling);
            sandbox.set_disk_limit(Some(limit));
        }
        Ok(())
    }
}

impl Sandbox {
    /// The most that the guest's files may take, if its owner has a quota.
    pub(crate) fn disk_limit(&self) -> Option<u64> {
        self.disk_limit.borrow().map(|limit| limit.bytes)
    }

    pub(super) fn set_disk_limit(&self, limit: Option<DiskLimit>) {
        let has_changed = self
            .disk_limit
            .send_if_modified(|current| std::mem::replace(current, limit) != limit);
        if !has_changed {
            return;
        }
        // If the file cannot be written, the sandbox only gets its slack once more.
        let path = self.folder.join(CEILING);
        let _ = match limit {
            Some(limit) if limit.is_reached => std::fs::write(path, limit.bytes.to_string()),
            _ => std::fs::remove_file(path),
        };
    }

    /// Records what the guest's files take, if the guest says so at once.
    async fn refresh_size_of_files(&self) {
        let Some(guest) = self.status().guest else {
            return;
        };
        if let Ok(Ok(bytes)) = timeout(SIZE_TIMEOUT, guest.disk_used()).await {
            self.record_size_of_files(bytes);
        }
    }

    /// Keeps [`PROMISED`] up to date, given what the guest says that its files take.
    pub(crate) fn record_size_of_files(&self, bytes: u64) {
        let path = self.folder.join(PROMISED);
        // If the file cannot be changed, the host's disk is full, and nothing grows anyway.
        if bytes <= self.disk_used() {
            let _ = std::fs::remove_file(path);
        } else if read_number(&path) != Some(bytes) {
            let _ = std::fs::write(path, bytes.to_string());
        }
    }

    /// How far past its limit the disk of a guest that obeys the limit can grow. Linux lets a
    /// fifth of RAM be unwritten data.
    fn disk_tolerance(&self) -> u64 {
        DISK_OVERHEAD + (self.spec.ram_mib << 20) / 4
    }

    /// How much longer a VM that has broken its limit stays down. Without that penalty it could
    /// grow a little at every wake.
    fn penalty_left(&self) -> Option<Duration> {
        let excess = self.disk_used().saturating_sub(self.disk_limit()?);
        if excess <= self.disk_tolerance() || layout::is_native(&self.folder) {
            return None;
        }
        let last_write = layout::modified_at(&self.folder.join(DISK))?;
        let penalty = Duration::from_secs(60 * excess / EXCESS_PER_MINUTE);
        penalty.checked_sub(last_write.elapsed().ok()?)
    }

    /// Tells the guest of each change of its limit, and the owner when the quota is used up. This
    /// is a task of the machine, and never returns.
    pub(crate) async fn keep_sending_disk_limit(self: Arc<Self>, guest: Guest) -> String {
        let mut limits = self.disk_limit.subscribe();
        let mut was_reached = false;
        loop {
            let is_reached = limits.borrow().is_some_and(|limit| limit.is_reached);
            if is_reached && !was_reached {
                self.notify(QUOTA_USED_UP.into()).await;
            }
            was_reached = is_reached;

            // This cannot fail, since the sandbox holds the sender.
            let _ = limits.changed().await;
            // A guest that does not take the limit is stopped by `enforce_disk_limit`.
            let _ = guest.limit_disk(self.disk_limit()).await;
        }
    }

    /// While the quota is used up, gives back the room of deleted files, and stops a guest that
    /// grows all the same. This is a task of the machine, and never returns.
    pub(crate) async fn enforce_disk_limit(self: Arc<Self>, machine: Arc<Machine>) -> String {
        let size_at_wake = self.disk_used();
        let mut limits = self.disk_limit.subscribe();
        // A request that fails is made again in the next round.
        loop {
            let _ = limits
                .wait_for(|limit| limit.is_some_and(|limit| limit.is_reached))
                .await;
            if !machine.discards() {
                let _ = self.request(Request::Trim).await;
            }
            if self.has_outgrown_limit(size_at_wake) {
                self.shared.metrics.count(ProblemKind::OverQuota);
                self.notify(STOPPED_OVER_QUOTA.into()).await;
                let stop = Request::Sleep {
                    force: true,
                    cold: true,
                };
                let _ = self.request(stop).await;
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    fn has_outgrown_limit(&self, size_at_wake: u64) -> bool {
        let Some(limit) = self.disk_limit() else {
            return false;
        };
        self.disk_used() > limit.max(size_at_wake) + self.disk_tolerance()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        /// Each round is a wake in which the guest deletes something, and writes all that it may.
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
