//! Tells a guest that is computing or transferring from one that merely waits. It is measured from the host.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dormouse_link::Link;
use dormouse_vmm::Machine;
use tokio::time::Instant;

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A shorter time says nothing about a rate.
const SHORTEST_SPAN: Duration = Duration::from_millis(900);

/// A guest is at work if it reaches any of these. The first two are shares of one CPU.
const CPU_SHARE: f64 = 0.1;
const EMULATED_CPU_SHARE: f64 = 0.25;
const WRITTEN_PER_SECOND: f64 = 1024.0 * 1024.0;
const TRANSFERRED_PER_SECOND: f64 = 1024.0;

#[derive(Debug, Clone, Copy)]
struct Counters {
    at: Instant,
    cpu: Duration,
    written: u64,
    transferred: u64,
}

impl Counters {
    fn shows_work_since(&self, before: &Self, cpu_share: f64) -> bool {
        let span = self.at - before.at;
        let per_second =
            |now: u64, before: u64| now.saturating_sub(before) as f64 / span.as_secs_f64();
        self.cpu.saturating_sub(before.cpu) >= span.mul_f64(cpu_share)
            || per_second(self.written, before.written) >= WRITTEN_PER_SECOND
            || per_second(self.transferred, before.transferred) >= TRANSFERRED_PER_SECOND
    }
}

pub struct Activity {
    machine: Arc<Machine>,
    link: Link,
    is_emulated: bool,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    /// `None` while someone is using the sandbox, since that work is not the guest's own.
    baseline: Option<Counters>,
    last_work: Option<Instant>,
}

impl Activity {
    pub fn new(machine: Arc<Machine>, link: Link, is_emulated: bool) -> Arc<Self> {
        Arc::new(Self {
            machine,
            link,
            is_emulated,
            record: Mutex::default(),
        })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn counters(&self) -> Counters {
        Counters {
            at: Instant::now(),
            cpu: self.machine.usage().unwrap_or_default().cpu,
            written: self.machine.written(),
            transferred: self.link.carried(),
        }
    }

    /// Forgets what the guest has done so far. Measuring goes on only if nobody is using the sandbox.
    pub fn restart(&self, is_in_use: bool) {
        let baseline = (!is_in_use).then(|| self.counters());
        *self.record() = Record {
            baseline,
            last_work: None,
        };
    }

    /// Measures up to now, and returns when the guest was last seen at work.
    pub fn last_work(&self) -> Option<Instant> {
        let mut record = self.record();
        if let Some(baseline) = record.baseline
            && baseline.at.elapsed() >= SHORTEST_SPAN
        {
            let now = self.counters();
            if now.shows_work_since(&baseline, self.cpu_share()) {
                record.last_work = Some(now.at);
            }
            record.baseline = Some(now);
        }
        record.last_work
    }

    /// On an overloaded host a busy guest gets only part of a CPU, so less is asked of it.
    fn cpu_share(&self) -> f64 {
        const LOAD_SCALE: f64 = 65_536.0;
        let usual = if self.is_emulated {
            EMULATED_CPU_SHARE
        } else {
            CPU_SHARE
        };
        let load = rustix::system::sysinfo().loads[0] as f64 / LOAD_SCALE;
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        usual.min(cpus / load / 2.0)
    }

    /// Measures often, so that a burst of work is not averaged away over a long idle time. It never returns.
    pub async fn keep_measuring(self: Arc<Self>) -> String {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.last_work();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_work(cpu_ms: u64, written: u64, transferred: u64) -> bool {
        let before = Counters {
            at: Instant::now(),
            cpu: Duration::ZERO,
            written: 0,
            transferred: 0,
        };
        let at = before.at + Duration::from_secs(5);
        Counters {
            at,
            cpu: Duration::from_millis(cpu_ms),
            written,
            transferred,
        }
        .shows_work_since(&before, CPU_SHARE)
    }

    #[test]
    fn computing_writing_and_transferring_are_each_work() {
        assert!(is_work(4000, 0, 0));
        assert!(is_work(0, 50 << 20, 0));
        assert!(is_work(0, 0, 20 << 10));
    }

    #[test]
    fn a_server_that_logs_and_sends_heartbeats_is_not_at_work() {
        assert!(!is_work(100, 64 << 10, 600));
    }
}
