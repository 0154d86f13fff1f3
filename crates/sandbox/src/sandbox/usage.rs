//! What each sandbox takes of the host. It is measured from outside, so a guest cannot lie about it.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dormouse_vmm::{Limits, Machine, Usage};

use crate::Sandbox;
use crate::layout::{self, DISK};

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 120;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// Milliseconds since 1970.
    pub time: i64,
    /// Of all of its CPUs together, since the sample before.
    pub cpu_percent: f64,
    pub own_ram: u64,
    pub shared_ram: u64,
    pub disk: u64,
}

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    cpu: Duration,
}

impl Sandbox {
    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Over the last ten minutes that it was awake under this server, oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        self.history().samples.iter().copied().collect()
    }

    /// All that this server has seen it use.
    pub(crate) fn cpu_time(&self) -> Duration {
        self.history().cpu
    }

    pub fn disk_used(&self) -> u64 {
        layout::allocated(std::fs::metadata(self.folder.join(DISK)))
    }
}

/// Samples the machine, and returns if it takes more than any healthy VMM would. Where there are cgroups the kernel
/// steps in sooner.
pub async fn meter(sandbox: Arc<Sandbox>, machine: Arc<Machine>) -> String {
    let limits = Limits::of(sandbox.spec.cpus, sandbox.spec.ram_mib);
    let mut usage = machine.usage();
    let mut before = (Instant::now(), usage.unwrap_or_default().cpu);
    loop {
        if let Some(Usage {
            cpu,
            own_ram,
            shared_ram,
            threads,
        }) = usage
        {
            if own_ram >> 20 > limits.ram_mib || threads > limits.threads {
                let (
                    mib,
                    Limits {
                        ram_mib,
                        threads: most,
                        ..
                    },
                ) = (own_ram >> 20, limits);
                return format!(
                    "its VMM ran away, with {mib} of {ram_mib} MiB and {threads} of {most} threads"
                );
            }
            let (since, then) = std::mem::replace(&mut before, (Instant::now(), cpu));
            let (used, could) = (
                cpu.saturating_sub(then),
                since.elapsed().max(SAMPLE_EVERY) * sandbox.spec.cpus,
            );
            let cpu_percent = (100.0 * used.div_duration_f64(could)).min(100.0);
            let sample = Sample {
                time: dormouse_base::now(),
                cpu_percent,
                own_ram,
                shared_ram,
                disk: sandbox.disk_used(),
            };
            let mut history = sandbox.history();
            if history.samples.len() == MAX_SAMPLES {
                history.samples.pop_front();
            }
            history.samples.push_back(sample);
            history.cpu += used;
        }
        tokio::time::sleep(SAMPLE_EVERY).await;
        usage = machine.usage();
    }
}
