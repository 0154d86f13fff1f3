//! A booted snapshot for each shape of machine in use, so that creating a sandbox is a restore.
//!
//! One holds no owner, secret or policy. Sandboxes have their own links to its files, so it may go at any time.

mod make;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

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
use crate::{Error, Spec, blocking};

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
    /// A digest of the certificate of the gateway's CA, which the guest trusts.
    authority: String,
}

impl About {
    pub async fn of(shared: &Shared, spec: &Spec) -> Result<Self, Error> {
        let Spec {
            template_digest,
            extra_disks,
            user,
            cpus,
            ram_mib,
            disk_mib,
            ..
        } = spec.clone();
        let image = spec
            .image
            .start
            .as_ref()
            .map(|_| spec.image.clone())
            .unwrap_or_default();
        let spec = Spec {
            template_digest,
            extra_disks,
            user,
            cpus,
            ram_mib,
            disk_mib,
            image,
            ..Spec::default()
        };
        Ok(Self {
            spec,
            platform: shared.platform.version().await?,
            authority: shared.authority(),
        })
    }

    pub fn key(&self) -> String {
        blake3::hash(serde_json::json!(self).to_string().as_bytes()).to_hex()[..24].to_owned()
    }
}

impl Shape {
    fn last_used(&self) -> SystemTime {
        fs::metadata(&self.folder)
            .and_then(|about| about.modified())
            .unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn touch(&self) {
        let _ = std::fs::File::open(&self.folder)
            .and_then(|folder| folder.set_modified(SystemTime::now()));
    }
}

impl Shapes {
    pub fn open(folder: PathBuf, disks: Disks, pool: usize) -> Result<Self, Error> {
        fs::create_dir_all(&folder).map_err(Error::host)?;
        let mut all = HashMap::new();
        for path in fs::read_dir(&folder)
            .map_err(Error::host)?
            .flatten()
            .map(|entry| entry.path())
        {
            let about = fs::read(path.join(ABOUT))
                .ok()
                .and_then(|text| serde_json::from_slice::<About>(&text).ok());
            // A VM's without RAM serves only the server that failed to save it.
            match about.filter(|about| {
                path.ends_with(about.key()) && (path.join(RAM).exists() || layout::is_native(&path))
            }) {
                Some(about) => {
                    let shape = Arc::new(Shape {
                        key: about.key(),
                        folder: path,
                        about,
                    });
                    all.insert(
                        shape.key.clone(),
                        std::future::ready(Ok(shape)).boxed().shared(),
                    );
                }
                None => drop(fs::remove_dir_all(path)),
            }
        }
        Ok(Self {
            folder,
            disks,
            all: Mutex::new(all),
            pool: Pool::new(pool),
        })
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, Making>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn made(&self) -> Vec<Arc<Shape>> {
        self.all()
            .values()
            .filter_map(|making| making.clone().now_or_never()?.ok())
            .collect()
    }

    /// The folders of those in which the start command of one of these templates has run.
    pub fn started_from(&self, template_digests: &[String]) -> Vec<PathBuf> {
        let mut shapes = self.made();
        shapes.retain(|shape| shape.about.spec.image.start.is_some());
        shapes.retain(|shape| template_digests.contains(&shape.about.spec.template_digest));
        shapes.iter().map(|shape| shape.folder.clone()).collect()
    }

    /// Returns once none is being made.
    pub async fn settle(&self) {
        let all: Vec<_> = self.all().values().cloned().collect();
        futures_util::future::join_all(all).await;
    }
}

impl Shared {
    fn authority(&self) -> String {
        blake3::hash(self.gateway.ca_pem().as_bytes()).to_string()
    }

    /// Boots and saves one if there is none, or it is damaged. The read-only disks are those in `disks`. A new one
    /// may take `room` bytes at most.
    pub(crate) async fn shape(
        self: &Arc<Self>,
        about: &About,
        disks: &Path,
        room: Option<u64>,
    ) -> Result<Arc<Shape>, Error> {
        let (making, is_new) = self.find_or_make(about, disks, room)?;
        let shape = making.await?;
        let (folder, fingerprint) = (shape.folder.clone(), self.platform.driver().fingerprint());
        let check = move || {
            let ram = || {
                Image::open(&folder.join(RAM), &fingerprint)
                    .and_then(|image| image.verify())
                    .is_ok()
            };
            Ok(folder.join(DISK).exists() && (!folder.join(RAM).exists() || ram()))
        };
        if is_new || blocking(check).await? {
            shape.touch();
            return Ok(shape);
        }
        tracing::warn!(
            "the snapshot in {} is damaged, and is made again",
            shape.folder.display()
        );
        drop(self.evict(&shape));
        self.find_or_make(about, disks, room)?.0.await
    }

    fn find_or_make(
        self: &Arc<Self>,
        about: &About,
        disks: &Path,
        room: Option<u64>,
    ) -> Result<(Making, bool), Error> {
        let mut all = self.shapes.all();
        let key = about.key();
        if let Some(making) = all.get(&key) {
            return Ok((making.clone(), false));
        }
        let scratch = self.scratch.folder()?;
        layout::share_disks(&about.spec, disks, &scratch).map_err(Error::host)?;
        let shape = Shape {
            key: key.clone(),
            folder: self.shapes.folder.join(&key),
            about: about.clone(),
        };
        // It is a task, so that it goes on for others if the first to ask is deleted.
        let shared = self.clone();
        let task = tokio::spawn(async move {
            let made = shared.make_shape(&shape, scratch, room).await;
            made.inspect_err(|_| drop(shared.shapes.all().remove(&shape.key)))
                .map(|()| Arc::new(shape))
        });
        let making = async { task.await.map_err(Error::host)? }.boxed().shared();
        all.insert(key, making.clone());
        Ok((making, true))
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
        let Ok(platform) = self.platform.version().await else {
            return 0;
        };
        made.sort_by_cached_key(|shape| std::cmp::Reverse(shape.last_used()));
        let mut ranks = [0..MAX_SHAPES, 0..MAX_STARTED];
        for shape in made {
            let (spec, is_started) = (&shape.about.spec, shape.about.spec.image.start.is_some());
            let mut digests = spec
                .extra_disks
                .iter()
                .map(|disk| &disk.digest)
                .chain([&spec.template_digest]);
            let wanted = shape.about.platform == platform
                && shape.about.authority == self.authority()
                && digests.all(|digest| self.shapes.disks.path(digest).exists())
                && (is_started
                    || !shape
                        .last_used()
                        .elapsed()
                        .is_ok_and(|unused| unused > UNUSED_FOR))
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
        shared
            .shapes
            .made()
            .iter()
            .for_each(|shape| shared.refill(&shape.key));
        drop(shared);
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}
