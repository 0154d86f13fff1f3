//! Limits how often something may happen.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Allows each key `limit` events in a period, which starts with the key's first event.
pub struct Rate {
    limit: u32,
    period: Duration,
    windows: Mutex<HashMap<String, Window>>,
}

struct Window {
    started: Instant,
    count: u32,
}

impl Rate {
    pub fn new(limit: u32, period: Duration) -> Self {
        Self {
            limit,
            period,
            windows: Mutex::default(),
        }
    }

    /// Counts one more event for `key`, and returns whether that is within the limit.
    pub fn admits(&self, key: &str) -> bool {
        let mut windows = self.windows.lock();
        windows.retain(|_, window| window.started.elapsed() < self.period);

        let window = windows.entry(key.to_owned()).or_insert(Window {
            started: Instant::now(),
            count: 0,
        });
        window.count = window.count.saturating_add(1);
        window.count <= self.limit
    }
}
