//! Machines that are restored from a shape ahead of need. Each is paused, belongs to nobody, and
//! is used once.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Shape;
use crate::capacity::Reservation;
use crate::error::Error;
use crate::guest::Guest;
use crate::sandbox::shared::Shared;
use crate::scratch::ScratchFolder;
use crate::spec::Spec;
use crate::vm::Vm;

/// A refill waits this long, so that the sandbox which has just been made gets the CPU first.
const REFILL_DELAY: Duration = Duration::from_millis(500);

pub struct Pool {
    /// How many machines are kept for each shape.
    size: usize,
    ready: Mutex<Vec<PooledVm>>,
    /// Held while a machine is being made, so that one is made at a time.
    filling: tokio::sync::Mutex<()>,
}

pub struct PooledVm {
    shape_key: String,
    pub vm: Vm,
    pub folder: ScratchFolder,
    pub ram: Reservation,
}

impl PooledVm {
    async fn destroy(self) {
        self.vm.kill("it left the pool").await;
        self.folder.remove().await;
    }
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            ready: Mutex::default(),
            filling: tokio::sync::Mutex::default(),
        }
    }

    /// How many machines are waiting, of all shapes.
    pub fn count(&self) -> usize {
        self.ready.lock().len()
    }

    fn is_full(&self, shape_key: &str) -> bool {
        let ready = self.ready.lock();
        let of_shape = ready.iter().filter(|pooled| pooled.shape_key == shape_key);
        of_shape.count() >= self.size
    }

    /// Removes the oldest machine of one shape, or with `None` of any shape.
    fn pop(&self, shape_key: Option<&str>) -> Option<PooledVm> {
        let mut ready = self.ready.lock();
        let index = ready
            .iter()
            .position(|pooled| shape_key.is_none_or(|key| pooled.shape_key == key))?;
        Some(ready.remove(index))
    }

    /// Takes a machine of this shape whose VMM is still alive, if there is one.
    pub async fn take(&self, shape_key: &str) -> Option<PooledVm> {
        loop {
            let pooled = self.pop(Some(shape_key))?;
            let is_alive = pooled.vm.machine.usage().is_some();
            if is_alive {
                return Some(pooled);
            }
            pooled.destroy().await;
        }
    }

    /// Ends one machine. Returns false if there is none.
    pub async fn evict_one(&self) -> bool {
        let Some(pooled) = self.pop(None) else {
            return false;
        };
        tracing::info!(shape = %pooled.shape_key, "ending a pooled machine to make room");
        pooled.destroy().await;
        true
    }

    /// Ends the machines of one shape, or with `None` all, once any that is being made is ready.
    pub async fn drain(&self, shape_key: Option<&str>) {
        let _filling = self.filling.lock().await;
        while let Some(pooled) = self.pop(shape_key) {
            pooled.destroy().await;
        }
    }
}

impl Shared {
    /// Fills a shape's pool in the background, as far as there is RAM without evicting anything.
    pub(super) fn refill_pool(self: &Arc<Self>, shape_key: &str) {
        if self.shapes.pool.size == 0 || !self.has_vms() {
            return;
        }
        let shared = self.clone();
        let shape_key = shape_key.to_owned();
        tokio::spawn(async move {
            tokio::time::sleep(REFILL_DELAY).await;
            if let Err(error) = shared.fill_pool(&shape_key).await {
                tracing::warn!(shape = %shape_key, %error, "the pool cannot be filled");
            }
        });
    }

    async fn fill_pool(&self, shape_key: &str) -> Result<(), Error> {
        let pool = &self.shapes.pool;
        loop {
            let _filling = pool.filling.lock().await;
            if self.is_shutting_down() || pool.is_full(shape_key) {
                return Ok(());
            }
            let Some(shape) = self.shapes.get(shape_key) else {
                return Ok(());
            };
            let Some(ram) = self.capacity.try_reserve_ram(shape.spec.machine.ram_mib) else {
                return Ok(());
            };
            let pooled = self.make_pooled_vm(&shape, ram).await?;
            pool.ready.lock().push(pooled);
        }
    }

    /// Thanks to the rehearsal, a create finds the machine's pages faulted in, and under emulation
    /// its code translated.
    async fn make_pooled_vm(&self, shape: &Shape, ram: Reservation) -> Result<PooledVm, Error> {
        let spec = &shape.spec.machine;
        let (mut vm, folder) = self.rehearse_create(spec, &shape.folder).await?;
        if let Err(error) = self.warm_shell_and_pause(&mut vm, spec).await {
            vm.kill("it failed").await;
            return Err(error);
        }
        Ok(PooledVm {
            shape_key: shape.key.clone(),
            vm,
            folder,
            ram,
        })
    }

    async fn warm_shell_and_pause(&self, vm: &mut Vm, spec: &Spec) -> Result<(), Error> {
        let warm = async |guest: Guest| {
            guest
                .warm_caches(&spec.user, &["/bin/sh", "-c", "/bin/true"])
                .await?;
            guest.freeze_workload().await
        };
        vm.run_with_timeout(self.settings.boot_timeout, warm)
            .await?;
        vm.machine.pause().await.map_err(Error::host)
    }
}
