//! What one sandbox may take of the gateway.
//!
//! Every buffer belongs to a connection or a request, so these limits bound its memory too.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::refusal::Refusal;

/// The most bytes in the first line and the headers of a request or a reply.
pub const MAX_HEAD: u32 = 64 * 1024;
const MAX_LOOKUPS: usize = 8;
const MAX_WIDE_WINDOWS: usize = 4;
/// How far ahead of its rate a sandbox may get.
const BURST: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// How many connections may be open at once, and how many requests may be under way.
    pub connections: u32,
    /// Requests in a second. New connections get a quarter of it, since each costs two handshakes.
    pub rate: u32,
}

impl Limits {
    /// The highest value for `connections`. The guest itself holds back connections beyond a
    /// slightly higher number, and those could not be told why.
    pub const MOST_CONNECTIONS: u32 = 400;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 256,
            rate: 1000,
        }
    }
}

/// One sandbox's share of the gateway.
pub struct Quota {
    limits: Limits,
    connections: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    connection_rate: RateLimiter,
    request_rate: RateLimiter,
    /// Permits for DNS lookups.
    pub lookups: Arc<Semaphore>,
    /// Permits for upstream HTTP/2 connections with windows that can fill a long, fast path.
    pub wide_windows: Arc<Semaphore>,
    /// A push is held in memory while it is checked, so a sandbox makes one at a time.
    pub pushes: Arc<Semaphore>,
}

impl Quota {
    pub fn new(limits: Limits) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            limits,
            connections: permits(limits.connections as usize),
            requests: permits(limits.connections as usize),
            connection_rate: RateLimiter::new(limits.rate / 4),
            request_rate: RateLimiter::new(limits.rate),
            lookups: permits(MAX_LOOKUPS),
            wide_windows: permits(MAX_WIDE_WINDOWS),
            pushes: permits(1),
        }
    }

    /// Past the rate, a connection waits: refusing it would cost the same handshake as taking it.
    pub async fn admit_connection(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let delay = self.connection_rate.reserve();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let permit = self.connections.clone().try_acquire_owned();
        permit.map_err(|_| Refusal::too_many(self.limits.connections, "connections open at once"))
    }

    pub fn admit_request(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        if !self.request_rate.try_acquire() {
            return Err(Refusal::too_many(self.limits.rate, "requests a second"));
        }
        let permit = self.requests.clone().try_acquire_owned();
        permit.map_err(|_| Refusal::too_many(self.limits.connections, "requests under way at once"))
    }
}

/// Hands out evenly spaced slots, of which a [`BURST`]'s worth can be taken ahead of time.
struct RateLimiter {
    spacing: Duration,
    reserved_until: Mutex<Instant>,
}

impl RateLimiter {
    fn new(per_second: u32) -> Self {
        Self {
            spacing: Duration::from_secs(1) / per_second.max(1),
            reserved_until: Mutex::new(Instant::now()),
        }
    }

    /// Takes the next slot, and returns how long the caller must wait for it.
    fn reserve(&self) -> Duration {
        let now = Instant::now();
        let mut reserved_until = self.reserved_until.lock();
        *reserved_until = now.max(*reserved_until) + self.spacing;
        (*reserved_until - now).saturating_sub(BURST)
    }

    /// Takes the next slot only if that needs no wait.
    fn try_acquire(&self) -> bool {
        let now = Instant::now();
        let mut reserved_until = self.reserved_until.lock();
        let slot_end = now.max(*reserved_until) + self.spacing;
        if slot_end - now > BURST {
            return false;
        }
        *reserved_until = slot_end;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota() -> Quota {
        Quota::new(Limits {
            connections: 1,
            rate: 40,
        })
    }

    #[tokio::test(start_paused = true)]
    async fn past_the_rate_requests_are_refused() {
        let quota = quota();
        let admitted = || (0..100).filter(|_| quota.admit_request().is_ok()).count();
        assert_eq!(admitted(), 40);
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert_eq!(admitted(), 20);
    }

    #[tokio::test(start_paused = true)]
    async fn past_the_rate_connections_wait() {
        let quota = quota();
        let started = Instant::now();
        for _ in 0..15 {
            drop(quota.admit_connection().await.unwrap());
        }
        assert_eq!(started.elapsed(), Duration::from_millis(500));
    }
}
