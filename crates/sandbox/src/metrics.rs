//! The sandboxes and the host, as Prometheus reads them.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use crate::{Sandboxes, State};

type By<M> = Family<[(&'static str, String); 1], M>;
type Level = Gauge<u64, AtomicU64>;

pub struct Metrics {
    times: By<Histogram>,
    troubles: By<Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let times =
            By::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 14)));
        Self {
            times,
            troubles: By::default(),
        }
    }
}

impl Metrics {
    pub fn time(&self, operation: &str, took: Duration) {
        self.times
            .get_or_create(&[("operation", operation.into())])
            .observe(took.as_secs_f64());
    }

    pub fn trouble(&self, kind: &str) {
        self.troubles.get_or_create(&[("kind", kind.into())]).inc();
    }
}

impl Sandboxes {
    /// In the OpenMetrics text format. It covers every user's sandboxes.
    pub fn metrics(&self) -> String {
        let shared = &self.shared;
        let (states, ram, disk) = (
            By::<Level>::default(),
            By::<Level>::default(),
            By::<Level>::default(),
        );
        let cpu = By::<Counter<f64, AtomicU64>>::default();
        for state in [
            State::Starting,
            State::Awake,
            State::Asleep,
            State::Cold,
            State::Failed,
        ] {
            states
                .get_or_create(&[("state", state.name().into())])
                .set(0);
        }
        for sandbox in shared
            .everyone()
            .into_iter()
            .filter(|sandbox| !sandbox.spec.spare)
        {
            let (state, label) = (
                sandbox.status().state,
                [("sandbox", sandbox.id.to_string())],
            );
            states
                .get_or_create(&[("state", state.name().into())])
                .inc();
            disk.get_or_create(&label).set(sandbox.disk_used());
            if let Some(sample) = sandbox.samples().last().filter(|_| state == State::Awake) {
                ram.get_or_create(&label).set(sample.own_ram);
                cpu.get_or_create(&label)
                    .inc_by(sandbox.cpu_time().as_secs_f64());
            }
        }
        let level = |value| {
            let level = Level::default();
            level.set(value);
            level
        };
        let mut all = Registry::with_prefix("dormouse");
        all.register("sandboxes", "Sandboxes in each state", states);
        all.register(
            "pooled",
            "Machines waiting in the pool",
            level(shared.shapes.pool.count() as u64),
        );
        all.register(
            "spares",
            "Sandboxes asleep with a harness started, for new chats",
            level(shared.count_spares() as u64),
        );
        all.register(
            "troubles",
            "What has gone wrong, by kind",
            shared.metrics.troubles.clone(),
        );
        all.register_with_unit(
            "operation",
            "How long each took",
            Unit::Seconds,
            shared.metrics.times.clone(),
        );
        all.register_with_unit(
            "sandbox_cpu",
            "CPU time of an awake sandbox",
            Unit::Seconds,
            cpu,
        );
        all.register_with_unit(
            "sandbox_ram",
            "Host RAM that it shares with no other",
            Unit::Bytes,
            ram,
        );
        all.register_with_unit(
            "sandbox_disk",
            "Host disk that its own disk takes",
            Unit::Bytes,
            disk,
        );
        all.register_with_unit(
            "host_free_ram",
            "RAM that is left",
            Unit::Bytes,
            level(shared.capacity.free_ram()),
        );
        all.register_with_unit(
            "host_free_disk",
            "Disk that is left",
            Unit::Bytes,
            level(shared.capacity.free_disk()),
        );
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &all); // Writing to a string cannot fail.
        text
    }
}
