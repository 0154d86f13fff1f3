//! Machines that are restored ahead of need. Each is paused, belongs to nobody, and is used once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::capacity::Place;
use crate::registry::Shared;
use crate::scratch::ScratchFolder;
use crate::shapes::Shape;
use crate::vm::Vm;
use crate::{Error, Guest};

/// The sandbox that has just been made gets the CPU first.
const REFILL_AFTER: Duration = Duration::from_millis(500);

pub struct Pool {
    /// For each shape.
    size: usize,
    ready: Mutex<Vec<Warm>>,
    /// Held while a machine is being made, so that one is made at a time.
    filling: tokio::sync::Mutex<()>,
}

pub struct Warm {
    key: String,
    pub vm: Vm,
    pub folder: ScratchFolder,
    pub place: Place,
}

impl Warm {
    async fn end(self) {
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

    fn ready(&self) -> MutexGuard<'_, Vec<Warm>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self) -> usize {
        self.ready().len()
    }

    fn pop(&self, key: Option<&str>) -> Option<Warm> {
        let mut ready = self.ready();
        let index = ready
            .iter()
            .position(|warm| key.is_none_or(|key| warm.key == key))?;
        Some(ready.remove(index))
    }

    pub async fn take(&self, key: &str) -> Option<Warm> {
        loop {
            match self.pop(Some(key))? {
                warm if warm.vm.machine.usage().is_some() => return Some(warm),
                ended => ended.end().await,
            }
        }
    }

    /// Ends one, if there is one.
    pub async fn shed(&self) -> bool {
        futures_util::future::OptionFuture::from(self.pop(None).map(Warm::end))
            .await
            .is_some()
    }

    /// Ends those of one shape, or all, once any that is being made is ready.
    pub async fn drain(&self, key: Option<&str>) {
        let _filling = self.filling.lock().await;
        while let Some(warm) = self.pop(key) {
            warm.end().await;
        }
    }
}

impl Shared {
    /// Fills the shape's pool in the background, as far as there is room without putting anyone to sleep.
    pub(crate) fn refill(self: &Arc<Self>, key: &str) {
        if self.shapes.pool.size == 0 || !self.platform.driver().is_vm() {
            return;
        }
        let (shared, key) = (self.clone(), key.to_owned());
        tokio::spawn(async move {
            tokio::time::sleep(REFILL_AFTER).await;
            let pool = &shared.shapes.pool;
            loop {
                let _filling = pool.filling.lock().await;
                let wanted = !*shared.closing.borrow()
                    && pool.ready().iter().filter(|warm| warm.key == key).count() < pool.size;
                let Some(shape) = shared.existing_shape(&key).filter(|_| wanted) else {
                    return;
                };
                let Some(place) = shared.capacity.try_place(shape.about.spec.ram_mib) else {
                    return;
                };
                match shared.warm_up(shape, place).await {
                    Ok(warm) => pool.ready().push(warm),
                    Err(error) => return tracing::warn!("the pool cannot be filled: {error}"),
                }
            }
        });
    }

    async fn warm_up(&self, shape: Arc<Shape>, place: Place) -> Result<Warm, Error> {
        // A create then finds its pages faulted in, and under emulation its code translated.
        let spec = &shape.about.spec;
        let (mut vm, folder) = self.rehearse_create(spec, &shape.folder).await?;
        let finish = async |guest: Guest| {
            guest
                .rehearse(&spec.user, &["/bin/sh", "-c", "/bin/true"])
                .await?;
            guest.freeze(false).await
        };
        let pause = async {
            vm.within(self.settings.boot_timeout, finish).await?;
            vm.machine.pause().await.map_err(Error::host)
        };
        if let Err(error) = pause.await {
            vm.kill("it failed").await;
            return Err(error);
        }
        Ok(Warm {
            key: shape.key.clone(),
            vm,
            folder,
            place,
        })
    }
}
