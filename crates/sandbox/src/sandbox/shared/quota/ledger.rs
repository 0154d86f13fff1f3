//! What each owner uses of the host's disk, and whether they may store more.
//!
//! Measuring takes time, so a measurement is kept for a moment, and the writes that have been
//! allowed since are added to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::UserId;

use super::Quotas;
use crate::capacity::Reservation;
use crate::disk_usage;
use crate::error::{Error, host_io};
use crate::sandbox::shared::Shared;
use crate::spec::SnapshotSpec;

/// A write of up to this size is small, and is allowed a little past the limits. Messages are
/// small, and an owner who is out of room still needs those in order to have things deleted.
pub const SMALL_WRITE: u64 = 64 << 10;
/// How much small writes may add once the quota is used up.
const GRACE_BYTES: u64 = 4 << 20;

/// How old a measurement may be and still be used: the longer of a fixed time, and a multiple of
/// the time that measuring took.
#[derive(Clone, Copy)]
struct MaxAge {
    fixed: Duration,
    cost_multiple: u32,
}

impl MaxAge {
    const TO_ALLOW: Self = Self {
        fixed: Duration::from_secs(1),
        cost_multiple: 20,
    };
    /// A refusal needs a newer measurement, since the owner may just have deleted something.
    const TO_REFUSE: Self = Self {
        fixed: Duration::ZERO,
        cost_multiple: 3,
    };
    const TO_POLL: Self = Self {
        fixed: Duration::ZERO,
        cost_multiple: 20,
    };

    fn accepts(self, measurement: &Measurement) -> bool {
        let max_age = self.fixed.max(measurement.cost * self.cost_multiple);
        measurement.started_at.elapsed() < max_age
    }
}

/// What is known of one owner's use of the disk.
#[derive(Default)]
pub struct Account {
    measurement: Option<Measurement>,
    /// The bytes that are being written now.
    pending: u64,
    /// All the bytes that have been allowed and written under this server.
    written: u64,
    grace: Grace,
}

#[derive(Clone)]
struct Measurement {
    started_at: Instant,
    /// How long measuring took.
    cost: Duration,
    /// The value of [`Account::written`] when measuring began.
    written: u64,
    usage: Usage,
    /// The digests of the owner's own templates.
    templates: Arc<[String]>,
}

#[derive(Debug, Clone, Copy)]
struct Usage {
    /// The bytes in sandboxes and snapshots.
    machines: u64,
    /// The bytes that the server stores elsewhere, such as in chats.
    other: u64,
}

impl Usage {
    fn total(self) -> u64 {
        self.machines + self.other
    }
}

/// Lets small writes go on for a while after the quota is used up.
#[derive(Default)]
struct Grace {
    /// While the quota is used up: the least that has been stored outside machines in that time.
    baseline: Option<u64>,
}

impl Grace {
    fn allows(&mut self, usage: Usage, bytes: u64, quota: u64) -> bool {
        if usage.total().saturating_add(bytes) <= quota {
            self.baseline = None;
            return true;
        }
        if bytes > SMALL_WRITE {
            return false;
        }
        let baseline = self.baseline.unwrap_or(u64::MAX).min(usage.other);
        self.baseline = Some(baseline);
        usage.other + bytes <= baseline + GRACE_BYTES
    }
}

/// Room that is set aside for a write. Drop it when the write is done.
#[must_use]
pub struct QuotaReservation {
    _on_host: Option<Reservation>,
    _in_quota: Option<PendingWrite>,
}

/// Bytes that count as pending in an owner's account, and as written once this is dropped.
struct PendingWrite {
    shared: Arc<Shared>,
    owner: UserId,
    bytes: u64,
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        let mut state = self.shared.quotas.state.lock();
        if let Some(account) = state.accounts.get_mut(&self.owner) {
            account.pending -= self.bytes;
            account.written += self.bytes;
        }
    }
}

impl Quotas {
    fn written_by(&self, owner: &UserId) -> u64 {
        let state = self.state.lock();
        state
            .accounts
            .get(owner)
            .map_or(0, |account| account.written)
    }

    fn last_measurement(&self, owner: &UserId) -> Option<Measurement> {
        let state = self.state.lock();
        state.accounts.get(owner)?.measurement.clone()
    }

    fn keep_measurement(&self, owner: &UserId, measurement: Measurement) {
        let mut state = self.state.lock();
        let account = state.accounts.entry(owner.clone()).or_default();
        account.measurement = Some(measurement);
    }
}

impl Shared {
    async fn measure(&self, owner: &UserId) -> Result<Measurement, Error> {
        let started_at = Instant::now();
        let written = self.quotas.written_by(owner);
        let stored = self.settings.meter.measure(owner).await?;
        let machines = self.measure_machines(owner, &stored.templates).await?;

        let measurement = Measurement {
            started_at,
            cost: started_at.elapsed(),
            written,
            usage: Usage {
                machines,
                other: stored.bytes,
            },
            templates: stored.templates.into(),
        };
        self.quotas.keep_measurement(owner, measurement.clone());
        Ok(measurement)
    }

    /// The bytes in the owner's sandboxes, their audit logs, the owner's snapshots, and the shapes
    /// in which a start command of one of `templates` has run.
    async fn measure_machines(&self, owner: &UserId, templates: &[String]) -> Result<u64, Error> {
        let mut folders = Vec::new();
        let mut audit_folders = Vec::new();
        for sandbox in self.owned_by(owner) {
            folders.push(sandbox.folder.clone());
            audit_folders.push(self.settings.audit_folder(&sandbox.id));
        }
        for snapshot in self.store.snapshots::<SnapshotSpec>(Some(owner)).await? {
            // A seed is a cache, which is removed when its room is needed.
            if snapshot.spec.seed.is_none() {
                folders.push(self.settings.snapshot_folder(&snapshot.id));
            }
        }
        folders.extend(self.shapes.folders_started_from(templates));

        host_io(move || {
            let mut total = disk_usage::of_folders(&folders);
            for folder in &audit_folders {
                total += disk_usage::of_files_in(folder);
            }
            Ok(total)
        })
        .await
    }

    /// The last measurement if it is young enough, and otherwise a new one.
    async fn measurement(&self, owner: &UserId, max_age: MaxAge) -> Result<Measurement, Error> {
        match self.quotas.last_measurement(owner) {
            Some(last) if max_age.accepts(&last) => Ok(last),
            _ => self.measure(owner).await,
        }
    }

    /// The bytes that the owner uses, measured now.
    pub async fn disk_used_by(&self, owner: &UserId) -> Result<u64, Error> {
        Ok(self.measure(owner).await?.usage.total())
    }

    /// The bytes that the owner has used lately, for a caller that asks again and again.
    pub(super) async fn recent_disk_used_by(&self, owner: &UserId) -> Result<u64, Error> {
        let measurement = self.measurement(owner, MaxAge::TO_POLL).await?;
        Ok(measurement.usage.total())
    }

    /// The bytes that are left of the owner's quota, if there is one.
    pub async fn disk_room(&self, owner: &UserId) -> Result<Option<u64>, Error> {
        let Some(quota) = self.quotas.disk_bytes(owner) else {
            return Ok(None);
        };
        let used = self.disk_used_by(owner).await?;
        Ok(Some(quota.saturating_sub(used)))
    }

    /// What the shape of a template with a start command may take. There is a limit only if the
    /// template is the owner's own, and the owner has a quota.
    pub async fn room_for_shape(
        &self,
        owner: &UserId,
        template_digest: &str,
    ) -> Result<Option<u64>, Error> {
        let Some(quota) = self.quotas.disk_bytes(owner) else {
            return Ok(None);
        };
        let measurement = self.measure(owner).await?;
        let is_own = measurement
            .templates
            .iter()
            .any(|own| own == template_digest);
        if !is_own {
            return Ok(None);
        }
        Ok(Some(quota.saturating_sub(measurement.usage.total())))
    }

    /// Refuses to let the owner's sandboxes and snapshots grow by `bytes`, if that would pass the
    /// quota or the quota is used up.
    pub async fn check_disk_quota(&self, owner: &UserId, bytes: u64) -> Result<(), Error> {
        let Some(quota) = self.quotas.disk_bytes(owner) else {
            return Ok(());
        };
        let used = self.disk_used_by(owner).await?;
        if used >= quota || used.saturating_add(bytes) > quota {
            return Err(refuse(owner, used, bytes, quota));
        }
        Ok(())
    }

    /// Sets `bytes` aside, both on the host's disk and in the owner's quota.
    pub async fn reserve_storage(
        self: &Arc<Self>,
        owner: &UserId,
        bytes: u64,
    ) -> Result<QuotaReservation, Error> {
        let on_host = if bytes <= SMALL_WRITE {
            self.capacity.check_disk_floor()?;
            None
        } else {
            Some(self.capacity.reserve_disk(bytes)?)
        };
        let in_quota = self.charge(owner, bytes.max(1)).await?;
        Ok(QuotaReservation {
            _on_host: on_host,
            _in_quota: in_quota,
        })
    }

    /// Charges a write to the owner's quota, if there is one.
    async fn charge(
        self: &Arc<Self>,
        owner: &UserId,
        bytes: u64,
    ) -> Result<Option<PendingWrite>, Error> {
        let Some(quota) = self.quotas.disk_bytes(owner) else {
            return Ok(None);
        };
        let recent = self.measurement(owner, MaxAge::TO_ALLOW).await?;
        if let Ok(pending) = self.try_charge(owner, bytes, quota, &recent) {
            return Ok(Some(pending));
        }

        // The sizes of the writes since that measurement were only estimates.
        let has_estimates = self.quotas.written_by(owner) > recent.written;
        let fresh = if has_estimates {
            self.measure(owner).await?
        } else {
            self.measurement(owner, MaxAge::TO_REFUSE).await?
        };
        match self.try_charge(owner, bytes, quota, &fresh) {
            Ok(pending) => Ok(Some(pending)),
            Err(usage) => Err(refuse(owner, usage.total(), bytes, quota)),
        }
    }

    /// The error is the usage that leaves no room.
    fn try_charge(
        self: &Arc<Self>,
        owner: &UserId,
        bytes: u64,
        quota: u64,
        measurement: &Measurement,
    ) -> Result<PendingWrite, Usage> {
        let mut state = self.quotas.state.lock();
        let account = state.accounts.entry(owner.clone()).or_default();
        let written_since = account.written - measurement.written;
        let mut usage = measurement.usage;
        usage.other += written_since + account.pending;
        if !account.grace.allows(usage, bytes, quota) {
            return Err(usage);
        }

        account.pending += bytes;
        Ok(PendingWrite {
            shared: self.clone(),
            owner: owner.clone(),
            bytes,
        })
    }
}

/// Tells an owner how much of their quota they use, and what to do about it.
pub fn explain_usage(used: u64, quota: u64) -> String {
    format!(
        "you use {} MiB of disk, and your quota is {} MiB; \
         delete files, chats, sandboxes or snapshots, or ask the operator for more",
        used >> 20,
        quota >> 20
    )
}

/// Logs that a write of `bytes` is refused, and makes its error.
fn refuse(owner: &UserId, used: u64, bytes: u64, quota: u64) -> Error {
    tracing::info!(user = %owner, used, bytes, quota, "refused by the disk quota");
    let explanation = explain_usage(used, quota);
    if used >= quota {
        return Error::Quota(explanation);
    }
    let mib = bytes.div_ceil(1 << 20);
    Error::Quota(format!("that needs {mib} MiB more; {explanation}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const QUOTA: u64 = 100 * MIB;

    #[test]
    fn a_large_write_must_fit_the_quota() {
        let usage = Usage {
            machines: 50 * MIB,
            other: 30 * MIB,
        };
        assert!(Grace::default().allows(usage, 20 * MIB, QUOTA));
        assert!(!Grace::default().allows(usage, 21 * MIB, QUOTA));
    }

    #[test]
    fn however_far_past_the_quota_small_writes_go_on_for_a_while() {
        let usage = |other| Usage {
            machines: 5 * QUOTA,
            other,
        };
        let mut grace = Grace::default();
        assert!(grace.allows(usage(30 * MIB), 100, QUOTA));
        assert!(grace.allows(usage(33 * MIB), 100, QUOTA));
        assert!(!grace.allows(usage(34 * MIB), 100, QUOTA));
    }
}
