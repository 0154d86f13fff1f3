//! Tells a guest that is computing or transferring from one that merely waits. Everything is
//! measured from the host.

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::Link;
use dormouse_vmm::Machine;
use parking_lot::Mutex;
use tokio::time::Instant;

const MEASURE_INTERVAL: Duration = Duration::from_secs(5);
/// A shorter period than this says nothing about a rate.
const MIN_PERIOD: Duration = Duration::from_millis(900);
/// The kernel gives load averages as multiples of one part in this many.
const LOAD_SCALE: f64 = 65_536.0;

// A guest is at work if it reaches any of these rates. The first two are shares of one CPU.
const CPU_SHARE: f64 = 0.1;
const EMULATED_CPU_SHARE: f64 = 0.25;
const WRITTEN_PER_SECOND: f64 = 1024.0 * 1024.0;
const TRANSFERRED_PER_SECOND: f64 = 1024.0;

/// A machine's running totals at one instant.
#[derive(Debug, Clone, Copy)]
struct Counters {
    at: Instant,
    cpu: Duration,
    written: u64,
    transferred: u64,
}

impl Counters {
    fn shows_work_since(&self, before: &Self, cpu_share: f64) -> bool {
        let period = self.at - before.at;
        let cpu = self.cpu.saturating_sub(before.cpu);
        let written = self.written.saturating_sub(before.written) as f64;
        let transferred = self.transferred.saturating_sub(before.transferred) as f64;

        cpu >= period.mul_f64(cpu_share)
            || written / period.as_secs_f64() >= WRITTEN_PER_SECOND
            || transferred / period.as_secs_f64() >= TRANSFERRED_PER_SECOND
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
    /// The last measurement. There is none while a caller is using the sandbox, since that work is
    /// not the guest's own.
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

    fn counters(&self) -> Counters {
        Counters {
            at: Instant::now(),
            cpu: self.machine.usage().unwrap_or_default().cpu,
            written: self.machine.written(),
            transferred: self.link.carried(),
        }
    }

    /// Forgets what the guest has done so far. Measuring goes on only if the sandbox is not in use.
    pub fn restart(&self, is_in_use: bool) {
        let baseline = if is_in_use {
            None
        } else {
            Some(self.counters())
        };
        *self.record.lock() = Record {
            baseline,
            last_work: None,
        };
    }

    /// Measures up to now, and returns when the guest was last seen at work.
    pub fn last_work(&self) -> Option<Instant> {
        self.measure();
        self.record.lock().last_work
    }

    fn measure(&self) {
        let mut record = self.record.lock();
        let Some(baseline) = record.baseline else {
            return;
        };
        if baseline.at.elapsed() < MIN_PERIOD {
            return;
        }
        let now = self.counters();
        if now.shows_work_since(&baseline, self.cpu_share()) {
            record.last_work = Some(now.at);
        }
        record.baseline = Some(now);
    }

    /// The share of a CPU that counts as work. On an overloaded host a busy guest gets only part
    /// of a CPU, so less is asked of it.
    fn cpu_share(&self) -> f64 {
        let usual = if self.is_emulated {
            EMULATED_CPU_SHARE
        } else {
            CPU_SHARE
        };
        let load = rustix::system::sysinfo().loads[0] as f64 / LOAD_SCALE;
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        let fair_share = cpus / load;
        usual.min(fair_share / 2.0)
    }

    /// Measures often, so that a burst of work is not averaged away over a long idle time. This is
    /// a task of the machine, and never returns.
    pub async fn keep_measuring(self: Arc<Self>) -> String {
        loop {
            tokio::time::sleep(MEASURE_INTERVAL).await;
            self.measure();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a guest that uses this much in five seconds is at work.
    fn is_work(cpu_ms: u64, written: u64, transferred: u64) -> bool {
        let before = Counters {
            at: Instant::now(),
            cpu: Duration::ZERO,
            written: 0,
            transferred: 0,
        };
        let after = Counters {
            at: before.at + Duration::from_secs(5),
            cpu: Duration::from_millis(cpu_ms),
            written,
            transferred,
        };
        after.shows_work_since(&before, CPU_SHARE)
    }

    #[test]
    fn computing_is_work() {
        assert!(is_work(4000, 0, 0));
    }

    #[test]
    fn writing_is_work() {
        assert!(is_work(0, 50 << 20, 0));
    }

    #[test]
    fn transferring_is_work() {
        assert!(is_work(0, 0, 20 << 10));
    }

    #[test]
    fn the_trickle_of_a_waiting_server_is_not_work() {
        assert!(!is_work(100, 64 << 10, 600));
    }
}
