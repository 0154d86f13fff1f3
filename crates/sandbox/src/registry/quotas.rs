//! Sets and reads users' quotas, and applies them to what other crates store.

use dormouse_base::UserId;

use super::Sandboxes;
use crate::error::Error;
use crate::sandbox::QuotaReservation;
use crate::settings::Quota;

/// What a user takes of each part of their [`Quota`].
#[derive(Debug, Clone, Copy, Default)]
pub struct QuotaUsage {
    pub awake: u64,
    pub ram_mib: u64,
    pub disk_mib: u64,
}

impl Sandboxes {
    /// Sets the owner's quota. That of disk counts at once, and the others from the next wake.
    pub fn set_quota(&self, owner: &UserId, quota: Quota) {
        self.shared.set_quota(owner, quota);
    }

    pub fn owners_with_disk_quota(&self) -> Vec<UserId> {
        self.shared.quotas.owners_with_disk_quota()
    }

    pub fn quota_of(&self, owner: &UserId) -> Quota {
        self.shared.quotas.of(owner)
    }

    /// The owner's quota, and what they use of it, measured now.
    pub async fn quota(&self, owner: &UserId) -> Result<(Quota, QuotaUsage), Error> {
        let awake = self.shared.awake_usage(owner);
        let disk = self.shared.disk_used_by(owner).await?;
        let used = QuotaUsage {
            awake: awake.count,
            ram_mib: awake.ram_mib,
            disk_mib: disk >> 20,
        };
        Ok((self.quota_of(owner), used))
    }

    /// The bytes that are left of the owner's quota of disk, if there is one.
    pub async fn disk_room(&self, owner: &UserId) -> Result<Option<u64>, Error> {
        self.shared.disk_room(owner).await
    }

    /// Refuses to let the owner take `bytes` more, if that would pass their quota or the host's
    /// disk is down to its reserve.
    pub async fn check_room(&self, owner: &UserId, bytes: u64) -> Result<(), Error> {
        self.shared.capacity.check_disk(0)?;
        self.shared.check_disk_quota(owner, bytes).await
    }

    /// Sets `bytes` aside for something that the server is about to store for the owner.
    ///
    /// That is refused past the owner's quota, and out of the host's reserve. A
    /// [`SMALL_WRITE`](crate::SMALL_WRITE) may go a little further on both counts.
    pub async fn reserve_storage(
        &self,
        owner: &UserId,
        bytes: u64,
    ) -> Result<QuotaReservation, Error> {
        self.shared.reserve_storage(owner, bytes).await
    }
}
