//! What all of a home's sandboxes have in common: the services that they use, the list of them,
//! and the resources that they compete for.
//!
//! This is a part of the `sandbox` module because each needs the other. A sandbox that wakes asks
//! for RAM here, and making room means asking other sandboxes to sleep.

mod eviction;
mod quota;
mod shapes;

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_api::home::SCRATCH;
use dormouse_base::{SandboxId, UserId};
use dormouse_gateway::Gateway;
use dormouse_image::Disks;
use dormouse_secrets::Secrets;
use dormouse_store::Store;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use self::quota::Quotas;
pub use self::quota::{DiskLimit, QuotaReservation, SMALL_WRITE};
use self::shapes::Shapes;
pub use self::shapes::{PooledVm, ShapeSpec};
use super::{GuestConnection, GuestListener, Hooks, MemorySync, Observer, Sandbox};
use crate::capacity::Capacity;
use crate::error::Error;
use crate::metrics::Metrics;
use crate::platform::Platform;
use crate::scratch::Scratch;
use crate::settings::Settings;

pub struct Shared {
    pub settings: Settings,
    pub store: Store,
    /// The read-only disks of templates and harnesses.
    pub disks: Disks,
    pub platform: Arc<Platform>,
    pub gateway: Arc<Gateway>,
    pub observer: Arc<dyn Observer>,
    pub memory_sync: Arc<dyn MemorySync>,
    pub secrets: Secrets,
    pub guest_connections: mpsc::UnboundedSender<GuestConnection>,
    pub scratch: Scratch,
    pub shapes: Shapes,
    pub capacity: Capacity,
    pub quotas: Quotas,
    pub metrics: Metrics,
    pub gate: watch::Sender<Gate>,
    pub sandboxes: Mutex<HashMap<SandboxId, Arc<Sandbox>>>,
    shutdown: watch::Sender<bool>,
}

/// How a backup stops every sandbox's task between two steps.
#[derive(Clone, Default)]
pub enum Gate {
    #[default]
    Open,
    /// No task may begin a step.
    Closed,
    /// The gate is closed, and these sandboxes must report a standstill. Each has whether one of
    /// its chats has a turn under way.
    Holding(Arc<HashMap<SandboxId, bool>>),
}

impl Shared {
    /// Opens the home's folders, with no sandbox in the list yet.
    pub async fn open(
        settings: Settings,
        store: Store,
        disks: Disks,
        platform: Arc<Platform>,
        gateway: Arc<Gateway>,
        hooks: Hooks,
    ) -> Result<(Arc<Self>, GuestListener), Error> {
        fs_err::create_dir_all(settings.sandboxes_folder()).map_err(Error::host)?;
        let scratch = Scratch::open(settings.home.join(SCRATCH)).await?;
        let shapes = Shapes::open(settings.shapes_folder(), settings.pool)?;
        let cgroups = platform.cgroups.clone();
        let capacity = Capacity::new(settings.limits, scratch.path().to_owned(), cgroups);
        let quotas = Quotas::new(settings.quotas.clone());
        let secrets = Secrets::new(store.clone());
        let (guest_connections, listener) = mpsc::unbounded_channel();

        let shared = Self {
            settings,
            store,
            disks,
            platform,
            gateway,
            observer: hooks.observer,
            memory_sync: hooks.memory_sync,
            secrets,
            guest_connections,
            scratch,
            shapes,
            capacity,
            quotas,
            metrics: Metrics::default(),
            gate: watch::Sender::default(),
            sandboxes: Mutex::default(),
            shutdown: watch::Sender::new(false),
        };
        Ok((Arc::new(shared), listener))
    }

    /// Every user's sandboxes, and the spare that is being made.
    pub fn all_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.lock().values().cloned().collect()
    }

    /// The sandboxes that `owner` sees, in no order.
    pub fn owned_by(&self, owner: &UserId) -> Vec<Arc<Sandbox>> {
        let all = self.sandboxes.lock();
        let owned = all.values().filter(|sandbox| sandbox.is_visible_to(owner));
        owned.cloned().collect()
    }

    /// Whether new sandboxes are VMs, rather than containers.
    pub fn has_vms(&self) -> bool {
        self.platform.driver().is_vm()
    }

    pub fn begin_shutdown(&self) {
        self.shutdown.send_replace(true);
    }

    pub fn is_shutting_down(&self) -> bool {
        *self.shutdown.borrow()
    }

    /// Returns once the server is shutting down.
    pub async fn shutting_down(&self) {
        let _ = self.shutdown.subscribe().wait_for(|&begun| begun).await;
    }
}
