//! How often something may happen.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub struct Rate {
    limit: u32,
    period: Duration,
    counts: Mutex<HashMap<String, (Instant, u32)>>,
}

impl Rate {
    pub fn new(limit: u32, period: Duration) -> Self {
        Self {
            limit,
            period,
            counts: Mutex::default(),
        }
    }

    /// Counts one more for `who`, unless that would be over the limit.
    pub fn admits(&self, who: &str) -> bool {
        let mut counts = crate::lock(&self.counts);
        counts.retain(|_, (since, _)| since.elapsed() < self.period);
        let (_, count) = counts.entry(who.into()).or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= self.limit
    }
}
