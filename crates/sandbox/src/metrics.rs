//! The counters and timings that sandboxes record as they run. The registry reports them.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// A family of metrics with one label.
pub type MetricFamily<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    pub durations: MetricFamily<Histogram>,
    pub problems: MetricFamily<Counter>,
}

/// An operation whose duration is recorded.
#[derive(Debug, Clone, Copy)]
pub enum Operation {
    Create,
    Wake,
    Boot,
    Sleep,
    Fork,
    Snapshot,
}

impl Operation {
    pub fn label(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Wake => "wake",
            Self::Boot => "boot",
            Self::Sleep => "sleep",
            Self::Fork => "fork",
            Self::Snapshot => "snapshot",
        }
    }
}

/// A kind of problem that is counted.
#[derive(Debug, Clone, Copy)]
pub enum ProblemKind {
    Failed,
    NoRoom,
    RamLost,
    Stalled,
    OutOfMemory,
    SleepFailed,
    OverQuota,
}

impl ProblemKind {
    fn label(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::NoRoom => "no_room",
            Self::RamLost => "ram_lost",
            Self::Stalled => "stalled",
            Self::OutOfMemory => "out_of_memory",
            Self::SleepFailed => "sleep_failed",
            Self::OverQuota => "over_quota",
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let durations = MetricFamily::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.005, 2.0, 14))
        });
        Self {
            durations,
            problems: MetricFamily::default(),
        }
    }
}

impl Metrics {
    pub fn record(&self, operation: Operation, elapsed: Duration) {
        let label = [("operation", operation.label().to_owned())];
        self.durations
            .get_or_create(&label)
            .observe(elapsed.as_secs_f64());
    }

    pub fn count(&self, problem: ProblemKind) {
        let label = [("kind", problem.label().to_owned())];
        self.problems.get_or_create(&label).inc();
    }
}
