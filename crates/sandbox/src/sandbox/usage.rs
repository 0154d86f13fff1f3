//! What a sandbox takes of the host. It is measured from outside, so a guest cannot lie about it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_vmm::{Limits, Machine, Usage};
use tokio::time::sleep;

use super::Sandbox;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 120;
/// A guest is quiet once its VMM takes less than a tenth of a CPU for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const QUIET_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// When the sample was taken, in Unix milliseconds.
    pub time: i64,
    /// How much of all its CPUs together the sandbox has used since the sample before.
    pub cpu_percent: f64,
    pub own_ram: u64,
    pub shared_ram: u64,
    pub disk: u64,
}

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    cpu_time: Duration,
}

impl Sandbox {
    /// The samples of the last ten minutes that it was awake under this server, oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        self.history.lock().samples.iter().copied().collect()
    }

    /// All the CPU time that this server has seen the sandbox use.
    pub(crate) fn cpu_time(&self) -> Duration {
        self.history.lock().cpu_time
    }

    /// Samples the machine. This is a task of the machine, and returns if that takes more than any
    /// healthy VMM would. Where there are cgroups, the kernel steps in sooner.
    pub(crate) async fn keep_sampling(self: Arc<Self>, machine: Arc<Machine>) -> String {
        let limits = Limits::of(self.spec.cpus, self.spec.ram_mib);
        let mut reading = machine.usage();
        let mut sampled_at = Instant::now();
        let mut cpu_before = reading.unwrap_or_default().cpu;
        loop {
            if let Some(usage) = reading {
                if let Some(reason) = describe_runaway(&usage, &limits) {
                    return reason;
                }
                let period = sampled_at.elapsed().max(SAMPLE_INTERVAL);
                sampled_at = Instant::now();
                self.add_sample(&usage, usage.cpu.saturating_sub(cpu_before), period);
                cpu_before = usage.cpu;
            }
            sleep(SAMPLE_INTERVAL).await;
            reading = machine.usage();
        }
    }

    /// `cpu_used` is the CPU time that the machine has taken over the last `period`.
    fn add_sample(&self, usage: &Usage, cpu_used: Duration, period: Duration) {
        let cpu_available = period * self.spec.cpus;
        let sample = Sample {
            time: dormouse_base::now(),
            cpu_percent: (100.0 * cpu_used.div_duration_f64(cpu_available)).min(100.0),
            own_ram: usage.own_ram,
            shared_ram: usage.shared_ram,
            disk: self.disk_used(),
        };

        let mut history = self.history.lock();
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        history.samples.push_back(sample);
        history.cpu_time += cpu_used;
    }

    /// Returns once the guest takes little of a CPU, or is not running, or has stayed busy for a
    /// minute.
    pub async fn wait_until_quiet(&self) {
        let started = Instant::now();
        while started.elapsed() < QUIET_TIMEOUT {
            let before = self.vmm_cpu_time();
            sleep(QUIET_PERIOD).await;
            if self.vmm_cpu_time().saturating_sub(before) < QUIET_PERIOD / 10 {
                return;
            }
        }
    }

    /// The CPU time of the VMM that is running now, which is zero if there is none.
    fn vmm_cpu_time(&self) -> Duration {
        let usage = self.status().vmm_pid.and_then(dormouse_vmm::usage_of);
        usage.unwrap_or_default().cpu
    }
}

/// Says how a VMM is past its limits, if it is.
fn describe_runaway(usage: &Usage, limits: &Limits) -> Option<String> {
    let ram_mib = usage.own_ram >> 20;
    if ram_mib <= limits.ram_mib && usage.threads <= limits.threads {
        return None;
    }
    Some(format!(
        "its VMM ran away, with {ram_mib} of {} MiB and {} of {} threads",
        limits.ram_mib, usage.threads, limits.threads
    ))
}
