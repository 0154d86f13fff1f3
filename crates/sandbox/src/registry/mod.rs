//! All of a home's sandboxes and snapshots. This is the crate's entry point.
//!
//! This file opens the registry and finds sandboxes in it. Each of the parts adds one subject to
//! [`Sandboxes`].

mod backup;
mod building;
mod create;
mod metrics;
mod quotas;
mod recover;
mod seeds;
mod shutdown;
mod snapshots;
mod spares;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dormouse_base::{EndUserId, SandboxId, UserId};
use dormouse_gateway::Gateway;
use dormouse_store::{SandboxRow, Store};
use tokio::sync::{Mutex, RwLock};
use tracing::Instrument;

pub use self::backup::{ClosedGate, Disks};
pub use self::quotas::QuotaUsage;
pub use self::snapshots::Forked;
pub use self::spares::SpareRequest;
use crate::error::Error;
use crate::lifecycle::{self, Task};
use crate::platform::Platform;
use crate::sandbox::{GuestListener, Hold, Hooks, Sandbox, Shared};
use crate::scratch::ScratchFolder;
use crate::settings::Settings;
use crate::spec::Spec;
use crate::status::{Phase, Status};

const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
const PAUSE_WITHOUT_RAM: &str = "the `container` driver has no RAM snapshots, so a pause would \
    end the sandbox's processes; to keep only its files, pause it with `keep_memory` false";

pub struct Sandboxes {
    shared: Arc<Shared>,
    /// Read-locked while a snapshot is being copied from, and write-locked while one is added or
    /// removed.
    snapshot_lock: Arc<RwLock<()>>,
    /// The keys of the spares that have lately failed, and when. It is held while spares are made.
    failed_spares: Mutex<HashMap<String, Instant>>,
}

impl Sandboxes {
    /// Adopts the machines that an earlier server left running, and finishes or undoes what it
    /// left half done.
    pub async fn open(
        settings: Settings,
        store: Store,
        disks: dormouse_image::Disks,
        platform: Arc<Platform>,
        gateway: Arc<Gateway>,
        hooks: Hooks,
    ) -> Result<(Self, GuestListener), Error> {
        let (shared, listener) =
            Shared::open(settings, store, disks, platform, gateway, hooks).await?;
        let weak = Arc::downgrade(&shared);
        let sandboxes = Self {
            shared,
            snapshot_lock: Arc::default(),
            failed_spares: Mutex::default(),
        };
        sandboxes.recover().await?;

        tokio::spawn(keep_watching_disk(weak.clone()));
        tokio::spawn(Shared::keep_ram_reserve(weak.clone()));
        tokio::spawn(Shared::keep_disk_limits(weak.clone()));
        tokio::spawn(keep_sweeping(weak));
        Ok((sandboxes, listener))
    }

    /// Adds a stored sandbox to the list. The caller must spawn the task that is returned.
    fn register(
        &self,
        row: SandboxRow<Spec>,
        phase: Phase,
        status: Status,
        holds: Vec<Hold>,
    ) -> (Arc<Sandbox>, Task) {
        let (sandbox, inbox) = Sandbox::new(self.shared.clone(), row, status, holds);
        let id = sandbox.id.clone();
        self.shared.sandboxes.lock().insert(id, sandbox.clone());
        if sandbox.lifetime().is_some() {
            let span = lifecycle::span(&sandbox);
            tokio::spawn(sandbox.clone().enforce_lifetime().instrument(span));
        }
        let task = Task::new(sandbox.clone(), inbox, phase);
        (sandbox, task)
    }

    /// Whether new sandboxes are VMs, rather than containers.
    pub fn has_vms(&self) -> bool {
        self.shared.has_vms()
    }

    /// Whether guests run on the real CPU, rather than under emulation.
    pub fn accelerated(&self) -> bool {
        self.shared.platform.driver().accelerated()
    }

    /// Refuses a spec that is past a limit, the driver's included.
    pub fn check(&self, spec: &Spec) -> Result<(), Error> {
        self.shared.platform.check_cpus(spec.cpus)?;
        spec.check()
    }

    /// Refuses a pause that promises to keep processes, if the driver cannot do that.
    pub fn check_keeps_ram(&self) -> Result<(), Error> {
        if !self.has_vms() {
            return Err(Error::Invalid(PAUSE_WITHOUT_RAM.into()));
        }
        Ok(())
    }

    /// Makes a temporary folder on the home's disk. The next start removes it, if nothing has.
    pub fn scratch(&self) -> Result<ScratchFolder, Error> {
        self.shared.scratch.folder()
    }

    /// Finds a sandbox by its id, whoever owns it.
    pub fn get(&self, id: &SandboxId) -> Result<Arc<Sandbox>, Error> {
        let found = self.shared.sandboxes.lock().get(id).cloned();
        found.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// Finds one of the owner's sandboxes. An end user's is found only by its id.
    pub fn find(&self, owner: &UserId, id_or_name: &str) -> Result<Arc<Sandbox>, Error> {
        self.find_for(owner, None, id_or_name)
    }

    /// Works as [`Self::find`] does, but with an end user it finds only that end user's sandboxes.
    /// Each end user has names of their own.
    pub fn find_for(
        &self,
        owner: &UserId,
        end_user: Option<&EndUserId>,
        id_or_name: &str,
    ) -> Result<Arc<Sandbox>, Error> {
        let all = self.shared.sandboxes.lock();
        if let Some(sandbox) = all.get(id_or_name)
            && sandbox.is_visible_to(owner)
            && (end_user.is_none() || sandbox.spec.is_for(end_user))
        {
            return Ok(sandbox.clone());
        }
        let named = all.values().find(|sandbox| {
            sandbox.name.as_deref() == Some(id_or_name)
                && sandbox.is_visible_to(owner)
                && sandbox.spec.is_for(end_user)
        });
        named
            .cloned()
            .ok_or_else(|| Error::NotFound(id_or_name.to_owned()))
    }

    /// Finds any sandbox that `is_wanted` accepts, whoever owns it.
    pub fn search(&self, is_wanted: impl Fn(&Sandbox) -> bool) -> Option<Arc<Sandbox>> {
        let all = self.shared.all_sandboxes();
        all.into_iter().find(|sandbox| is_wanted(sandbox))
    }

    /// The owner's sandboxes, oldest first.
    pub fn list(&self, owner: &UserId) -> Vec<Arc<Sandbox>> {
        let mut owned = self.shared.owned_by(owner);
        owned.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        owned
    }

    /// Call this after one of the owner's secrets has changed. The next requests from the owner's
    /// sandboxes then use the new value.
    pub fn secrets_changed(&self, owner: &UserId) {
        for sandbox in self.shared.owned_by(owner) {
            sandbox.reload_secrets();
        }
    }

    /// Removes the shapes and the spares that no new sandbox is likely to use. Returns how many.
    pub async fn sweep(&self) -> usize {
        sweep(&self.shared).await
    }
}

async fn sweep(shared: &Shared) -> usize {
    let shapes = shared.sweep_shapes().await;
    shapes + spares::sweep(shared)
}

/// Sweeps, and refills the pools, now and then. Runs for as long as the sandboxes are open.
async fn keep_sweeping(weak: Weak<Shared>) {
    while let Some(shared) = weak.upgrade() {
        sweep(&shared).await;
        shared.refill_all_pools();
        drop(shared);
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

/// Tells the machines when the host's disk is low. Runs for as long as the sandboxes are open.
async fn keep_watching_disk(weak: Weak<Shared>) {
    while let Some(shared) = weak.upgrade() {
        shared.capacity.update_disk_watch();
        drop(shared);
        tokio::time::sleep(DISK_CHECK_INTERVAL).await;
    }
}
