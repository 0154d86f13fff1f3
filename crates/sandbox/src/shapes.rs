//! A booted snapshot for each shape of machine in use, so that creating a sandbox is a restore.
//!
//! One holds no owner, secret, policy or CA. Sandboxes have their own links to its files, so it may go at any time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use dormouse_gateway::{Outlet, audit};
use dormouse_image::Disks;
use dormouse_vmm::Image;
use fs_err as fs;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared as SharedFuture};
use serde::{Deserialize, Serialize};

use crate::layout::{self, DISK, RAM};
use crate::pool::Pool;
use crate::registry::Shared;
use crate::scratch::ScratchFolder;
use crate::vm::{Vm, Watch};
use crate::{Error, Spec, blocking, egress, fault, identity, start};

const ABOUT: &str = "shape.json";
const UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_SHAPES: usize = 16;
/// Those with a start command are counted apart and kept however old, since making one may outlast a client.
const MAX_STARTED: usize = 64;
const SWEEP_EVERY: Duration = Duration::from_secs(3600);

type Making = SharedFuture<BoxFuture<'static, Result<Arc<Shape>, Error>>>;

pub struct Shapes {
    folder: PathBuf,
    disks: Disks,
    all: Mutex<HashMap<String, Making>>,
    pub pool: Pool,
}

/// It is not evicted while anyone but the registry holds it.
pub struct Shape {
    pub key: String,
    pub folder: PathBuf,
    pub about: About,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct About {
    /// Only what makes the machine.
    pub spec: Spec,
    platform: String,
}

impl About {
    pub async fn of(shared: &Shared, spec: &Spec) -> Result<Self, Error> {
        let Spec { template_digest, extra_disks, user, cpus, ram_mib, disk_mib, .. } = spec.clone();
        let image = spec.image.start.as_ref().map(|_| spec.image.clone()).unwrap_or_default();
        let spec = Spec { template_digest, extra_disks, user, cpus, ram_mib, disk_mib, image, ..Spec::default() };
        Ok(Self { spec, platform: shared.platform.version().await? })
    }

    pub fn key(&self) -> String {
        blake3::hash(serde_json::json!(self).to_string().as_bytes()).to_hex()[..24].to_owned()
    }
}

impl Shape {
    fn last_used(&self) -> SystemTime {
        fs::metadata(&self.folder).and_then(|about| about.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn touch(&self) {
        let _ = std::fs::File::open(&self.folder).and_then(|folder| folder.set_modified(SystemTime::now()));
    }
}

impl Shapes {
    pub fn open(folder: PathBuf, disks: Disks, pool: usize) -> Result<Self, Error> {
        fs::create_dir_all(&folder).map_err(Error::host)?;
        let mut all = HashMap::new();
        for path in fs::read_dir(&folder).map_err(Error::host)?.flatten().map(|entry| entry.path()) {
            let about = fs::read(path.join(ABOUT)).ok().and_then(|text| serde_json::from_slice::<About>(&text).ok());
            // A VM's without RAM serves only the server that failed to save it.
            match about
                .filter(|about| path.ends_with(about.key()) && (path.join(RAM).exists() || layout::is_native(&path)))
            {
                Some(about) => {
                    let shape = Arc::new(Shape { key: about.key(), folder: path, about });
                    all.insert(shape.key.clone(), std::future::ready(Ok(shape)).boxed().shared());
                }
                None => drop(fs::remove_dir_all(path)),
            }
        }
        Ok(Self { folder, disks, all: Mutex::new(all), pool: Pool::new(pool) })
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, Making>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn made(&self) -> Vec<Arc<Shape>> {
        self.all().values().filter_map(|making| making.clone().now_or_never()?.ok()).collect()
    }

    /// Returns once none is being made.
    pub async fn settle(&self) {
        let all: Vec<_> = self.all().values().cloned().collect();
        futures_util::future::join_all(all).await;
    }
}

impl Shared {
    /// Boots and saves one if there is none, or it is damaged. The read-only disks are those in `disks`.
    pub(crate) async fn shape(self: &Arc<Self>, about: &About, disks: &Path) -> Result<Arc<Shape>, Error> {
        let (making, is_new) = self.find_or_make(about, disks)?;
        let shape = making.await?;
        let (folder, fingerprint) = (shape.folder.clone(), self.platform.driver().fingerprint());
        let check = move || {
            let ram = || Image::open(&folder.join(RAM), &fingerprint).and_then(|image| image.verify()).is_ok();
            Ok(folder.join(DISK).exists() && (!folder.join(RAM).exists() || ram()))
        };
        if is_new || blocking(check).await? {
            shape.touch();
            return Ok(shape);
        }
        tracing::warn!("the snapshot in {} is damaged, and is made again", shape.folder.display());
        drop(self.evict(&shape));
        self.find_or_make(about, disks)?.0.await
    }

    fn find_or_make(self: &Arc<Self>, about: &About, disks: &Path) -> Result<(Making, bool), Error> {
        let mut all = self.shapes.all();
        let key = about.key();
        if let Some(making) = all.get(&key) {
            return Ok((making.clone(), false));
        }
        let scratch = self.scratch.folder()?;
        layout::share_disks(&about.spec, disks, &scratch).map_err(Error::host)?;
        let shape = Shape { key: key.clone(), folder: self.shapes.folder.join(&key), about: about.clone() };
        // It is a task, so that it goes on for others if the first to ask is deleted.
        let shared = self.clone();
        let task = tokio::spawn(async move {
            let made = shared.make_shape(&shape, scratch).await;
            made.inspect_err(|_| drop(shared.shapes.all().remove(&shape.key))).map(|()| Arc::new(shape))
        });
        let making = async { task.await.map_err(Error::host)? }.boxed().shared();
        all.insert(key, making.clone());
        Ok((making, true))
    }

    async fn make_shape(self: &Arc<Self>, shape: &Shape, scratch: ScratchFolder) -> Result<(), Error> {
        let (spec, patience) = (&shape.about.spec, self.settings.boot_timeout + start::patience(&shape.about.spec));
        let (disk, bytes) = (scratch.join(DISK), spec.disk_mib << 20);
        blocking(move || {
            dormouse_image::blank_disk(&disk, bytes).map_err(|error| std::io::Error::other(format!("{error:#}")))
        })
        .await?;
        let is_vm = self.platform.driver().is_vm();
        if !is_vm {
            layout::mark_native(&scratch).map_err(Error::host)?;
        }
        let machine = self.platform.driver().start(&self.platform.machine(&scratch, spec).await?).await?;
        let mut vm = Vm::attend(machine);
        vm.watch_over(Watch { disk: Some(self.capacity.disk_watch()), patience: None });
        let audit = self.scratch.folder()?;
        if spec.image.start.is_some() {
            let (grant, log) =
                (Arc::new(start::Public::new(&self.gateway, &spec.image).await), audit::Log::new(audit.to_path_buf()));
            vm.tasks.spawn(egress::carry(Outlet::new(self.gateway.clone(), grant, log), vm.guest.link.clone()));
        }
        let boot = async |guest: crate::Guest| {
            guest.mount(spec).await?;
            guest.configure(|| identity::nobody("sandbox")).await?;
            // What these read is then in RAM that every sandbox shares. Many images have no Bash.
            guest.rehearse(&spec.user, &["/bin/bash", "-lc", "true"]).await?;
            guest.rehearse(&spec.user, &["/bin/sh", "-c", "/bin/true"]).await?;
            guest.rehearse(&spec.user, &["/bin/true"]).await?;
            start::run(&guest, spec, is_vm).await?;
            if is_vm { guest.freeze(true).await } else { guest.halt().await }
        };
        let (mut closing, mut stalled) = (self.closing.subscribe(), vm.stalled.subscribe());
        let booted = tokio::select! {
            booted = vm.within(patience, boot) => booted.map_err(|error| Error::Boot(error.to_string())),
            _ = closing.wait_for(|&closing| closing) => Err(Error::ShuttingDown),
            _ = stalled.wait_for(|&stalled| stalled) => Err(Error::DiskFull),
        };
        let save = async {
            booted.and_then(|()| fault::step("shape.booted"))?;
            if !is_vm {
                return Ok(());
            }
            let _room = self.capacity.claim_disk(vm.machine.save_size())?;
            let sealed = async {
                let unsealed = vm.save(&scratch.join(layout::UNPUBLISHED)).await?;
                let folder = scratch.to_path_buf();
                blocking(move || unsealed.seal().and_then(|_| layout::publish(&folder))).await
            };
            match sealed.await {
                Err(error) if !matches!(error, Error::DiskFull) => {
                    tracing::warn!("new sandboxes will boot, since a template's RAM cannot be saved: {error}");
                    Ok(())
                }
                sealed => sealed,
            }
        };
        let saved = save.await;
        vm.kill("its snapshot has been taken").await;
        saved?;

        let (from, to, about) = (scratch.to_path_buf(), shape.folder.clone(), serde_json::json!(shape.about));
        blocking(move || {
            layout::discard_unpublished(&from);
            fs::write(from.join(ABOUT), about.to_string())?;
            layout::make_durable(&from).and_then(|()| fs::rename(&from, &to))
        })
        .await?;
        self.sweep_shapes().await;
        Ok(())
    }

    /// Does nothing if another has taken its place.
    fn evict(&self, shape: &Arc<Shape>) -> Option<ScratchFolder> {
        let mut all = self.shapes.all();
        let current = all.get(&shape.key)?.clone().now_or_never()?.ok()?;
        Arc::ptr_eq(&current, shape).then(|| all.remove(&shape.key))?;
        self.scratch.take(&shape.folder).ok()
    }

    /// Evicts those that no new sandbox can have, those unused for a day, and the least used past the limit.
    pub(crate) async fn sweep_shapes(&self) -> usize {
        let (mut made, mut evicted) = (self.shapes.made(), 0);
        if made.is_empty() {
            return 0;
        }
        let Ok(platform) = self.platform.version().await else { return 0 };
        made.sort_by_cached_key(|shape| std::cmp::Reverse(shape.last_used()));
        let mut ranks = [0..MAX_SHAPES, 0..MAX_STARTED];
        for shape in made {
            let (spec, is_started) = (&shape.about.spec, shape.about.spec.image.start.is_some());
            let mut digests = spec.extra_disks.iter().map(|disk| &disk.digest).chain([&spec.template_digest]);
            let wanted = shape.about.platform == platform
                && digests.all(|digest| self.shapes.disks.path(digest).exists())
                && (is_started || !shape.last_used().elapsed().is_ok_and(|unused| unused > UNUSED_FOR))
                && ranks[usize::from(is_started)].next().is_some();
            // The registry has one reference, and this loop another.
            if !wanted && Arc::strong_count(&shape) == 2 {
                let folder = self.evict(&shape);
                self.shapes.pool.drain(Some(&shape.key)).await;
                futures_util::future::OptionFuture::from(folder.map(ScratchFolder::remove)).await;
                evicted += 1;
            }
        }
        evicted
    }

    pub(crate) fn existing_shape(&self, key: &str) -> Option<Arc<Shape>> {
        self.shapes.all().get(key)?.clone().now_or_never()?.ok()
    }
}

/// Runs for as long as the sandboxes are open.
pub(crate) async fn keep_tidy(shared: Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        shared.sweep_shapes().await;
        shared.sweep_spares(shared.settings.cold_after);
        shared.shapes.made().iter().for_each(|shape| shared.refill(&shape.key));
        drop(shared);
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}
