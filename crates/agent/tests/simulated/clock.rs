//! Moves tokio's paused clock, and waits for real work while that clock stands still.
//!
//! A paused runtime skips to its next timer whenever it has nothing to do. It would do so while
//! SQLite works on another thread, and every timeout would fire. So time moves only from here.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use dormouse_store::Store;
use futures_util::future::join_all;
use tokio::task::spawn_blocking;

/// The time at which each test starts: 2027-01-04 09:00 UTC, in milliseconds since 1970.
const START_MS: i64 = 1_799_053_200_000;
/// The real time after which a wait fails. Only a test that fails waits this long.
const REAL_TIMEOUT: Duration = Duration::from_secs(60);
const REAL_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The longest step of [`Clock::advance_to`]. A query waits 30 s for its connection.
const MAX_STEP: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(1);
/// The most time that [`Clock::tick_until`] lets pass, however slow the host is.
pub const MAX_TICKING: Duration = Duration::from_secs(16);
const SETTLE_ROUNDS: usize = 3;
/// More queries than the store has connections for reading.
const WARM_UP_QUERIES: usize = 16;

/// The time that is `elapsed` after the start of the test, in milliseconds since 1970.
pub fn time_at(elapsed: Duration) -> i64 {
    START_MS + i64::try_from(elapsed.as_millis()).unwrap()
}

/// Keeps the runtime from moving the clock by itself, until it is dropped.
pub struct Hold {
    _release: mpsc::Sender<()>,
}

impl Hold {
    /// Stops the clock at the start of the test. Call this before anything else is awaited.
    pub fn take() -> Self {
        dormouse_base::simulate_clock(START_MS);
        // Tokio does not skip ahead while a blocking task is running.
        let (release, released) = mpsc::channel::<()>();
        spawn_blocking(move || released.recv());
        Self { _release: release }
    }
}

pub struct Clock {
    store: Store,
    started_at: tokio::time::Instant,
    _hold: Hold,
}

impl Clock {
    pub async fn new(hold: Hold, store: Store) -> Self {
        // Opening a connection counts against a query's timeout, so all of them are opened now.
        let queries = (0..WARM_UP_QUERIES).map(|_| store.users());
        for result in join_all(queries).await {
            result.unwrap();
        }
        Self {
            store,
            started_at: tokio::time::Instant::now(),
            _hold: hold,
        }
    }

    /// Moves the clock to `elapsed` after the start, in steps that time no query out.
    pub async fn advance_to(&self, elapsed: Duration) {
        self.settle().await;
        while self.started_at.elapsed() < elapsed {
            let left = elapsed - self.started_at.elapsed();
            tokio::time::advance(left.min(MAX_STEP)).await;
            self.settle().await;
        }
    }

    /// Moves the clock to `elapsed` after the start in one step, as when a host is suspended.
    ///
    /// Work in progress may time out, so there must be no turn running and no schedules polled.
    pub async fn jump_to(&self, elapsed: Duration) {
        self.settle().await;
        tokio::time::advance(elapsed - self.started_at.elapsed()).await;
        self.settle().await;
    }

    /// Waits for something that needs no time to pass.
    pub async fn wait_until(&self, what: &str, is_done: impl AsyncFn() -> bool) {
        let started = Instant::now();
        while !is_done().await {
            assert!(
                started.elapsed() < REAL_TIMEOUT,
                "gave up waiting until {what}"
            );
            let_others_run().await;
        }
    }

    /// Waits for something that needs a few seconds to pass, such as the next round of a poll.
    ///
    /// The real time between ticks doubles, which keeps their sum within [`MAX_TICKING`].
    pub async fn tick_until(&self, what: &str, is_done: impl AsyncFn() -> bool) {
        let started = Instant::now();
        let mut next_tick = Duration::ZERO;
        while !is_done().await {
            let waited = started.elapsed();
            assert!(waited < REAL_TIMEOUT, "gave up waiting until {what}");
            if waited >= next_tick {
                tokio::time::advance(TICK).await;
                next_tick = 2 * (waited + REAL_POLL_INTERVAL);
            }
            let_others_run().await;
        }
    }

    /// Lets the work that is under way go on. The store's connections are handed out in order, so
    /// afterwards no earlier query still waits for one, and every earlier transaction has ended.
    async fn settle(&self) {
        for _ in 0..SETTLE_ROUNDS {
            let tx = self.store.begin().await.unwrap();
            tx.commit().await.unwrap();
            self.store.users().await.unwrap();
            let_others_run().await;
        }
    }
}

/// Gives the runtime's other tasks, and other threads, a moment of real time.
async fn let_others_run() {
    spawn_blocking(|| std::thread::sleep(REAL_POLL_INTERVAL))
        .await
        .unwrap();
}
