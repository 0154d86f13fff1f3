//! What one sandbox may take of the gateway. Every buffer belongs to a connection or a request, so these bound its
//! memory too.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::lock;
use crate::refusal::Refusal;

/// A request's or a reply's line and headers together.
pub const MAX_HEAD: u32 = 64 * 1024;
const LOOK_UPS: usize = 8;
const WIDE_WINDOWS: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Connections that are open at once, and likewise requests.
    pub connections: u32,
    /// Requests in a second. New connections get a quarter of it, since each costs two handshakes.
    pub rate: u32,
}

impl Limits {
    /// A guest holds back connections beyond a number that is a little higher, and those could not be told why.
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

/// One sandbox's share.
pub struct Quota {
    limits: Limits,
    connections: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    connection_rate: Rate,
    request_rate: Rate,
    pub look_ups: Arc<Semaphore>,
    /// HTTP/2 connections upstream that may have enough on its way to fill a long, fast path.
    pub wide_windows: Arc<Semaphore>,
    /// A push is held in memory while it is checked, so a sandbox makes one at a time.
    pub pushes: Arc<Semaphore>,
}

impl Quota {
    pub fn new(limits: Limits) -> Self {
        let places = |count| Arc::new(Semaphore::new(count));
        Self {
            limits,
            connections: places(limits.connections as usize),
            requests: places(limits.connections as usize),
            connection_rate: Rate::new(limits.rate / 4),
            request_rate: Rate::new(limits.rate),
            look_ups: places(LOOK_UPS),
            wide_windows: places(WIDE_WINDOWS),
            pushes: places(1),
        }
    }

    /// Past the rate it waits its turn: a refusal would cost the same handshake as an acceptance.
    pub async fn connection(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        if let Some(turn) = self.connection_rate.book(true) {
            tokio::time::sleep_until(turn).await;
        }
        let place = self.connections.clone().try_acquire_owned();
        place.map_err(|_| Refusal::too_many(self.limits.connections, "connections open at once"))
    }

    pub fn request(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        if self.request_rate.book(false).is_some() {
            return Err(Refusal::too_many(self.limits.rate, "requests a second"));
        }
        let place = self.requests.clone().try_acquire_owned();
        place.map_err(|_| Refusal::too_many(self.limits.connections, "requests under way at once"))
    }
}

/// Evenly spaced turns, of which a second's worth can be taken ahead.
struct Rate {
    spacing: Duration,
    booked_until: Mutex<Instant>,
}

impl Rate {
    fn new(each_second: u32) -> Self {
        Self {
            spacing: Duration::from_secs(1) / each_second.max(1),
            booked_until: Mutex::new(Instant::now()),
        }
    }

    /// `None` if there is a turn now, or else the time of the next, which is booked only if the caller will `wait`.
    fn book(&self, wait: bool) -> Option<Instant> {
        let (now, mut booked_until) = (Instant::now(), lock(&self.booked_until));
        let until = now.max(*booked_until) + self.spacing;
        let early = (until - now).saturating_sub(Duration::from_secs(1));
        if wait || early.is_zero() {
            *booked_until = until;
        }
        (!early.is_zero()).then(|| now + early)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn past_the_rate_requests_are_refused_and_connections_wait() {
        let (quota, started) = (
            Quota::new(Limits {
                connections: 1,
                rate: 40,
            }),
            Instant::now(),
        );
        let admitted = || (0..100).filter(|_| quota.request().is_ok()).count();
        assert_eq!(admitted(), 40);
        for _ in 0..15 {
            drop(quota.connection().await.unwrap());
        }
        assert_eq!(started.elapsed(), Duration::from_millis(500));
        assert_eq!(admitted(), 20);
    }
}
