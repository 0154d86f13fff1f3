//! The locks through which the leases on one profile wait for each other.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dormouse_api::browser::LeaseMode;
use dormouse_store::Principal;
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};
use tokio::time::timeout;

use crate::queue::{MAX_LEASES, Queue, Role};
use crate::{Error, Result};

const MAX_WAITING: usize = 50;

/// The locks of all profiles. A profile has one only while somebody uses it or waits for it.
#[derive(Default)]
pub struct ProfileLocks {
    /// The key is a user and the name of one of their profiles.
    locks: Mutex<HashMap<(Principal, String), Weak<ProfileLock>>>,
}

#[derive(Default)]
pub struct ProfileLock {
    queue: watch::Sender<Queue>,
    /// Held for reading while the stored profile is loaded, and for writing while it is saved or
    /// deleted.
    pub storage: RwLock<()>,
    /// Set once the profile's user has been erased. Later requests get a new lock.
    is_erased: AtomicBool,
}

/// A request's place in a profile's queue, and then among its leases. Dropping it frees the place.
pub struct Ticket {
    pub lock: Arc<ProfileLock>,
    number: u64,
}

impl ProfileLocks {
    pub fn get(&self, principal: &Principal, profile: &str) -> Arc<ProfileLock> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);

        let entry = locks
            .entry((principal.clone(), profile.into()))
            .or_default();
        let lock = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&lock);
        lock
    }

    /// Waits until the profile has room for another lease.
    pub async fn admit(
        &self,
        principal: &Principal,
        profile: &str,
        mode: LeaseMode,
        wait_seconds: u64,
    ) -> Result<(Ticket, Role)> {
        let ticket = Ticket::join(self.get(principal, profile), mode);
        let waiting = ticket.lock.queue.borrow().waiting();
        if waiting > MAX_WAITING {
            tracing::info!(waiting, "lease refused: the profile's queue is full");
            return Err(Error::TooMany(format!(
                "{MAX_WAITING} are waiting for the profile `{profile}` already"
            )));
        }
        if ticket.role().is_none() {
            tracing::info!(waiting, ?mode, "lease queued");
        }

        let admitted = timeout(Duration::from_secs(wait_seconds), ticket.wait_for_role()).await;
        let Ok(role) = admitted else {
            tracing::info!(wait_seconds, "lease refused: the profile is still in use");
            return Err(Error::Conflict(format!(
                "after {wait_seconds} s the profile `{profile}` is still in use: it takes \
                 {MAX_LEASES} leases, of which one may write"
            )));
        };
        Ok((ticket, role))
    }

    /// Marks all of a user's locks as erased, and forgets them.
    pub fn erase(&self, principal: &Principal) {
        let mut locks = self.locks.lock();
        for (_, lock) in locks.extract_if(|(user, _), _| user == principal) {
            if let Some(lock) = lock.upgrade() {
                lock.is_erased.store(true, Ordering::SeqCst);
            }
        }
    }
}

impl ProfileLock {
    pub fn is_erased(&self) -> bool {
        self.is_erased.load(Ordering::SeqCst)
    }
}

impl Ticket {
    fn join(lock: Arc<ProfileLock>, mode: LeaseMode) -> Self {
        let mut number = 0;
        lock.queue.send_modify(|queue| number = queue.join(mode));
        Self { lock, number }
    }

    fn role(&self) -> Option<Role> {
        self.lock.queue.borrow().role_of(self.number)
    }

    async fn wait_for_role(&self) -> Role {
        let mut changes = self.lock.queue.subscribe();
        loop {
            if let Some(role) = self.role() {
                return role;
            }
            // This cannot fail, since the ticket keeps the sender alive.
            let _ = changes.changed().await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.lock
            .queue
            .send_modify(|queue| queue.leave(self.number));
    }
}
