//! Decides which machines must end when the host's RAM runs short.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Shared;
use crate::capacity::Reservation;
use crate::error::Error;
use crate::plan::Request;
use crate::sandbox::Sandbox;
use crate::status::State;

const RAM_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Shared {
    /// Reserves RAM for a machine, and evicts others if it must.
    ///
    /// Call this only for a sandbox that is not awake: two awake ones could wait for each other.
    pub async fn reserve_ram(&self, ram_mib: u64) -> Result<Reservation, Error> {
        self.capacity.check_ram_budget(ram_mib)?;
        loop {
            if let Some(reservation) = self.capacity.try_reserve_ram(ram_mib) {
                return Ok(reservation);
            }
            if !self.evict_one().await {
                // A machine may have ended by itself meanwhile.
                return self.capacity.try_reserve_ram(ram_mib).ok_or(Error::NoRoom);
            }
        }
    }

    /// Evicts machines whenever free RAM is below its reserve. Runs for as long as the sandboxes
    /// are open.
    pub async fn keep_ram_reserve(weak: Weak<Self>) {
        while let Some(shared) = weak.upgrade() {
            let has_evicted = shared.capacity.is_short_of_ram() && shared.evict_one().await;
            drop(shared);
            if !has_evicted {
                tokio::time::sleep(RAM_CHECK_INTERVAL).await;
            }
        }
    }

    /// Ends the machine that is cheapest to lose. Returns false if all have work or a hold.
    async fn evict_one(&self) -> bool {
        self.shapes.pool.evict_one().await
            || self.evict_unfinished_spare().await
            || self.sleep_longest_idle(self.all_sandboxes()).await
    }

    /// Gives up the spare that is being made, if there is one.
    async fn evict_unfinished_spare(&self) -> bool {
        let all = self.all_sandboxes();
        let Some(spare) = all.into_iter().find(|sandbox| sandbox.spec.spare) else {
            return false;
        };
        tracing::info!(evicted = %spare.id, "giving up an unfinished spare to make room");
        spare.discard().await.is_ok()
    }

    /// Puts the longest-idle of `candidates` to sleep. Returns false if all have work or a hold.
    pub(super) async fn sleep_longest_idle(&self, mut candidates: Vec<Arc<Sandbox>>) -> bool {
        candidates.retain(|sandbox| sandbox.state() == State::Awake && !sandbox.is_leased());
        candidates.sort_by_cached_key(|sandbox| sandbox.last_used());
        for sandbox in candidates {
            if sandbox.request(Request::MakeRoom).await.is_ok() {
                tracing::info!(evicted = %sandbox.id, "put an idle sandbox to sleep to make room");
                return true;
            }
        }
        false
    }
}
