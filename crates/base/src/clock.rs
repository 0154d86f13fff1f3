//! The wall clock, which a test can make follow tokio's paused one.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

thread_local! {
    /// A reading of tokio's clock, and the wall-clock time that it stands for.
    static SIMULATED: Cell<Option<(Instant, i64)>> = const { Cell::new(None) };
}

/// The current time, in milliseconds since 1970.
pub fn now() -> i64 {
    match SIMULATED.get() {
        Some((since, start)) => start + millis(since.elapsed()),
        None => millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
    }
}

/// For tests on a single-threaded runtime: from now on, this thread's [`now`] starts at `start`
/// and advances with tokio's clock.
pub fn simulate_clock(start: i64) {
    SIMULATED.set(Some((Instant::now(), start)));
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
