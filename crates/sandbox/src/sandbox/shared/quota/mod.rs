//! What each user may take of the host: awake sandboxes, their RAM, and disk.
//!
//! This file admits sandboxes that are about to wake. `ledger` counts each owner's disk, and
//! `disk` turns what is left of that into a limit for each guest.

mod disk;
mod ledger;

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_base::{SandboxId, UserId};
use parking_lot::Mutex;

pub use self::disk::DiskLimit;
use self::ledger::Account;
pub use self::ledger::{QuotaReservation, SMALL_WRITE};
use super::Shared;
use crate::error::Error;
use crate::sandbox::Sandbox;
use crate::settings::Quota;

pub struct Quotas {
    state: Mutex<QuotaState>,
}

struct QuotaState {
    limits: HashMap<UserId, Quota>,
    /// The sandboxes that have been admitted, and may not show as awake yet.
    waking: Vec<SandboxId>,
    accounts: HashMap<UserId, Account>,
}

/// What an owner's awake sandboxes take together.
#[derive(Debug, Clone, Copy, Default)]
pub struct AwakeUsage {
    pub count: u64,
    pub ram_mib: u64,
}

impl AwakeUsage {
    /// Whether `quota` has room for one more sandbox, which has `ram_mib` of RAM.
    fn has_room_for(self, ram_mib: u64, quota: Quota) -> bool {
        quota.awake.is_none_or(|limit| self.count < limit)
            && quota
                .ram_mib
                .is_none_or(|limit| self.ram_mib + ram_mib <= limit)
    }

    /// Explains why `quota` has no room for one more sandbox, which has `ram_mib` of RAM.
    fn refusal(self, ram_mib: u64, quota: Quota) -> Error {
        let problem = match quota.awake {
            Some(limit) if self.count >= limit => {
                format!("your quota of awake sandboxes is {limit}, and none can sleep now")
            }
            _ => format!(
                "this sandbox needs {ram_mib} MiB of RAM, and {} of your quota of {} are in use",
                self.ram_mib,
                quota.ram_mib.unwrap_or_default()
            ),
        };
        let hint = "wait for work to finish, put a sandbox to sleep, or ask the operator for more";
        Error::Quota(format!("{problem}; {hint}"))
    }
}

/// Counts a sandbox as awake for as long as this exists.
pub struct Admission {
    sandbox: Arc<Sandbox>,
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut state = self.sandbox.shared.quotas.state.lock();
        state.waking.retain(|id| *id != self.sandbox.id);
    }
}

impl Quotas {
    pub fn new(limits: HashMap<UserId, Quota>) -> Self {
        let state = QuotaState {
            limits,
            waking: Vec::new(),
            accounts: HashMap::new(),
        };
        Self {
            state: Mutex::new(state),
        }
    }

    pub fn of(&self, owner: &UserId) -> Quota {
        let state = self.state.lock();
        state.limits.get(owner).copied().unwrap_or_default()
    }

    /// The owner's quota of disk in bytes, if there is one.
    fn disk_bytes(&self, owner: &UserId) -> Option<u64> {
        let mib = self.of(owner).disk_mib?;
        Some(mib.saturating_mul(1 << 20))
    }

    pub fn owners_with_disk_quota(&self) -> Vec<UserId> {
        let state = self.state.lock();
        let limited = state
            .limits
            .iter()
            .filter(|(_, quota)| quota.disk_mib.is_some());
        limited.map(|(owner, _)| owner.clone()).collect()
    }
}

impl Shared {
    pub fn set_quota(&self, owner: &UserId, quota: Quota) {
        self.quotas.state.lock().limits.insert(owner.clone(), quota);
        if quota.disk_mib.is_none() {
            for sandbox in self.owned_by(owner) {
                sandbox.set_disk_limit(None);
            }
        }
    }

    pub fn awake_usage(&self, owner: &UserId) -> AwakeUsage {
        let state = self.quotas.state.lock();
        self.count_awake(owner, &state.waking)
    }

    fn count_awake(&self, owner: &UserId, waking: &[SandboxId]) -> AwakeUsage {
        let mut usage = AwakeUsage::default();
        for sandbox in self.owned_by(owner) {
            if sandbox.state().is_up() || waking.contains(&sandbox.id) {
                usage.count += 1;
                usage.ram_mib += sandbox.spec.ram_mib;
            }
        }
        usage
    }

    /// Lets a sandbox wake within its owner's quota, and puts others of that owner to sleep if it
    /// must. Returns `None` if there is nothing to count the sandbox against.
    pub async fn admit(&self, sandbox: &Arc<Sandbox>) -> Result<Option<Admission>, Error> {
        let ram_mib = sandbox.spec.ram_mib;
        let quota = self.quotas.of(&sandbox.owner);
        let fits_alone = AwakeUsage::default().has_room_for(ram_mib, quota);

        // A spare takes no place from its owner's sandboxes, but the owner must be able to wake it.
        if sandbox.spec.spare {
            if !fits_alone {
                return Err(Error::Quota("it is larger than its owner's quota".into()));
            }
            return Ok(None);
        }

        self.limit_disk_for_wake(sandbox).await?;
        if quota.awake.is_none() && quota.ram_mib.is_none() {
            return Ok(None);
        }
        loop {
            let usage = match self.try_admit(sandbox, quota) {
                Ok(admission) => return Ok(Some(admission)),
                Err(usage) => usage,
            };
            let has_made_room =
                fits_alone && self.sleep_longest_idle(self.owned_by(&sandbox.owner)).await;
            if !has_made_room {
                return Err(usage.refusal(ram_mib, quota));
            }
        }
    }

    /// Counts and admits under one lock. The error is the usage that leaves no room.
    fn try_admit(&self, sandbox: &Arc<Sandbox>, quota: Quota) -> Result<Admission, AwakeUsage> {
        let mut state = self.quotas.state.lock();
        let usage = self.count_awake(&sandbox.owner, &state.waking);
        if !usage.has_room_for(sandbox.spec.ram_mib, quota) {
            return Err(usage);
        }
        state.waking.push(sandbox.id.clone());
        Ok(Admission {
            sandbox: sandbox.clone(),
        })
    }
}
