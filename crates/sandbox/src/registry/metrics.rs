//! Reports the sandboxes and the host in the form that Prometheus reads.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Registry, Unit};

use super::{Sandboxes, spares};
use crate::metrics::MetricFamily;
use crate::sandbox::Shared;
use crate::status::State;

type Level = Gauge<u64, AtomicU64>;

/// The metrics that are read from the sandboxes at each report.
#[derive(Default)]
struct Census {
    states: MetricFamily<Level>,
    cpu: MetricFamily<Counter<f64, AtomicU64>>,
    ram: MetricFamily<Level>,
    disk: MetricFamily<Level>,
}

impl Census {
    fn take(shared: &Shared) -> Self {
        let census = Self::default();
        for state in State::ALL {
            census.states.get_or_create(&state_label(state)).set(0);
        }
        for sandbox in shared.all_sandboxes() {
            if sandbox.spec.spare {
                continue;
            }
            let state = sandbox.state();
            census.states.get_or_create(&state_label(state)).inc();

            let label = [("sandbox", sandbox.id.to_string())];
            census.disk.get_or_create(&label).set(sandbox.disk_used());
            if state == State::Awake
                && let Some(sample) = sandbox.samples().last()
            {
                let cpu_seconds = sandbox.cpu_time().as_secs_f64();
                census.ram.get_or_create(&label).set(sample.own_ram);
                census.cpu.get_or_create(&label).inc_by(cpu_seconds);
            }
        }
        census
    }
}

fn state_label(state: State) -> [(&'static str, String); 1] {
    [("state", state.name().to_owned())]
}

fn level(value: u64) -> Level {
    let level = Level::default();
    level.set(value);
    level
}

impl Sandboxes {
    /// The metrics of every user's sandboxes, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let shared = &self.shared;
        let census = Census::take(shared);
        let pooled = level(shared.shapes.pool.count() as u64);
        let spares = level(spares::count(shared) as u64);
        let problems = shared.metrics.problems.clone();
        let durations = shared.metrics.durations.clone();
        let free_ram = level(shared.capacity.free_ram());
        let free_disk = level(shared.capacity.free_disk());

        let mut registry = Registry::with_prefix("dormouse");
        registry.register("sandboxes", "Sandboxes in each state", census.states);
        registry.register("pooled", "Machines waiting in the pool", pooled);
        registry.register(
            "spares",
            "Sandboxes asleep with a harness started, for new chats",
            spares,
        );
        registry.register("troubles", "What has gone wrong, by kind", problems);
        registry.register_with_unit("operation", "How long each took", Unit::Seconds, durations);
        registry.register_with_unit(
            "sandbox_cpu",
            "CPU time of an awake sandbox",
            Unit::Seconds,
            census.cpu,
        );
        registry.register_with_unit(
            "sandbox_ram",
            "Host RAM that it shares with no other",
            Unit::Bytes,
            census.ram,
        );
        registry.register_with_unit(
            "sandbox_disk",
            "Host disk that its own disk takes",
            Unit::Bytes,
            census.disk,
        );
        registry.register_with_unit("host_free_ram", "RAM that is left", Unit::Bytes, free_ram);
        registry.register_with_unit(
            "host_free_disk",
            "Disk that is left",
            Unit::Bytes,
            free_disk,
        );

        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
