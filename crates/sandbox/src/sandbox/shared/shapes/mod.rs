//! Keeps a booted snapshot for each kind of machine in use, so that a create is only a restore.
//!
//! Such a snapshot is called a *shape*. It holds no owner, secret or policy. Sandboxes have their
//! own links to its files, so a shape may be removed at any time.

mod make;
mod pool;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dormouse_vmm::{Fingerprint, Image};
use fs_err as fs;
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::pool::Pool;
pub use self::pool::PooledVm;
use super::Shared;
use crate::error::{Error, host_io};
use crate::layout::{self, RAM};
use crate::scratch::ScratchFolder;
use crate::spec::Spec;

/// The file in a shape's folder that holds its [`ShapeSpec`].
const SPEC_FILE: &str = "shape.json";
const KEY_LENGTH: usize = 24;
/// A shape with no start command is removed once it has been unused for this long.
const MAX_UNUSED: Duration = Duration::from_secs(24 * 3600);
const MAX_PLAIN_SHAPES: usize = 16;
/// Shapes with a start command are counted apart, and kept however old they are, since making one
/// may take longer than a client waits.
const MAX_STARTED_SHAPES: usize = 64;

/// A shape that is ready or is being made. Any number of callers can wait for it.
type ShapeFuture = future::Shared<BoxFuture<'static, Result<Arc<Shape>, Error>>>;

pub struct Shapes {
    folder: PathBuf,
    by_key: Mutex<HashMap<String, ShapeFuture>>,
    pub pool: Pool,
}

/// A shape is not evicted while anything but [`Shapes`] holds it.
pub struct Shape {
    key: String,
    pub folder: PathBuf,
    spec: ShapeSpec,
}

/// All that decides what is in a shape. This is a stored format, and its hash is the shape's key.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShapeSpec {
    /// Those parts of a sandbox's spec that make the machine.
    #[serde(rename = "spec")]
    pub machine: Spec,
    /// The platform's version.
    platform: String,
    /// A digest of the certificate of the gateway's CA, which the guest trusts.
    authority: String,
}

impl ShapeSpec {
    /// The shape that a new sandbox with `spec` starts from.
    pub async fn of(shared: &Shared, spec: &Spec) -> Result<Self, Error> {
        let mut machine = Spec {
            template_digest: spec.template_digest.clone(),
            extra_disks: spec.extra_disks.clone(),
            user: spec.user.clone(),
            cpus: spec.cpus,
            ram_mib: spec.ram_mib,
            disk_mib: spec.disk_mib,
            ..Spec::default()
        };
        // The template's settings leave a trace in the shape only through what it starts.
        if spec.image.start.is_some() {
            machine.image = spec.image.clone();
        }
        Ok(Self {
            machine,
            platform: shared.platform.version().await?,
            authority: shared.authority_digest(),
        })
    }

    pub fn key(&self) -> String {
        let json = dormouse_base::canonical_json(self);
        blake3::hash(json.as_bytes()).to_hex()[..KEY_LENGTH].to_owned()
    }

    pub fn has_start_command(&self) -> bool {
        self.machine.image.start.is_some()
    }
}

impl Shape {
    /// Reads the shape that an earlier server left in `folder`, if it is of use.
    fn load(folder: &Path) -> Option<Self> {
        let json = fs::read(folder.join(SPEC_FILE)).ok()?;
        let spec: ShapeSpec = serde_json::from_slice(&json).ok()?;
        let key = spec.key();
        // A VM's shape without RAM serves only the server that failed to save it.
        let is_complete = layout::has_ram(folder) || layout::is_native(folder);
        if !folder.ends_with(&key) || !is_complete {
            return None;
        }
        Some(Self {
            key,
            folder: folder.to_owned(),
            spec,
        })
    }

    fn last_used(&self) -> SystemTime {
        layout::modified_at(&self.folder).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    fn mark_used(&self) {
        // If this fails, the shape is only evicted sooner.
        let _ = layout::touch(&self.folder);
    }
}

/// The shape, if it has been made.
fn if_ready(shape: &ShapeFuture) -> Option<Arc<Shape>> {
    shape.clone().now_or_never()?.ok()
}

/// Whether a shape's folder has its disk, and any RAM in it passes its checksums. This blocks.
fn is_intact(folder: &Path, fingerprint: &Fingerprint) -> bool {
    if !layout::has_disk(folder) {
        return false;
    }
    if !layout::has_ram(folder) {
        return true;
    }
    Image::open(&folder.join(RAM), fingerprint).is_ok_and(|image| image.verify().is_ok())
}

impl Shapes {
    /// Loads the shapes in `folder`, and removes whatever else is there.
    pub fn open(folder: PathBuf, pool_size: usize) -> Result<Self, Error> {
        fs::create_dir_all(&folder).map_err(Error::host)?;
        let mut by_key = HashMap::new();
        for entry in fs::read_dir(&folder).map_err(Error::host)?.flatten() {
            let path = entry.path();
            if let Some(shape) = Shape::load(&path) {
                let key = shape.key.clone();
                let ready = std::future::ready(Ok(Arc::new(shape)));
                by_key.insert(key, ready.boxed().shared());
            } else if let Err(error) = fs::remove_dir_all(path) {
                tracing::warn!(%error, "a useless snapshot of a template cannot be removed");
            }
        }
        Ok(Self {
            folder,
            by_key: Mutex::new(by_key),
            pool: Pool::new(pool_size),
        })
    }

    fn get(&self, key: &str) -> Option<Arc<Shape>> {
        if_ready(self.by_key.lock().get(key)?)
    }

    fn all_ready(&self) -> Vec<Arc<Shape>> {
        self.by_key.lock().values().filter_map(if_ready).collect()
    }

    /// The folders of the shapes in which the start command of one of these templates has run.
    pub fn folders_started_from(&self, template_digests: &[String]) -> Vec<PathBuf> {
        let mut shapes = self.all_ready();
        shapes.retain(|shape| {
            shape.spec.has_start_command()
                && template_digests.contains(&shape.spec.machine.template_digest)
        });
        shapes.iter().map(|shape| shape.folder.clone()).collect()
    }

    /// Returns once the shapes that are being made have been made, or have failed.
    pub async fn wait_until_made(&self) {
        let all: Vec<_> = self.by_key.lock().values().cloned().collect();
        future::join_all(all).await;
    }
}

/// The result of looking for a shape.
enum Lookup {
    Existing(ShapeFuture),
    Started(ShapeFuture),
}

impl Shared {
    fn authority_digest(&self) -> String {
        blake3::hash(self.gateway.ca_pem().as_bytes()).to_string()
    }

    /// Returns a shape whose files have been verified, and makes it if it is missing or damaged.
    ///
    /// A new shape gets the read-only disks in the folder `disks`, and may take at most `room`
    /// bytes.
    pub async fn shape(
        self: &Arc<Self>,
        spec: &ShapeSpec,
        disks: &Path,
        room: Option<u64>,
    ) -> Result<Arc<Shape>, Error> {
        let shape = match self.find_or_make_shape(spec, disks, room)? {
            Lookup::Existing(shape) => shape.await?,
            Lookup::Started(shape) => {
                let shape = shape.await?;
                shape.mark_used();
                return Ok(shape);
            }
        };

        let folder = shape.folder.clone();
        let fingerprint = self.platform.driver().fingerprint();
        if host_io(move || Ok(is_intact(&folder, &fingerprint))).await? {
            shape.mark_used();
            return Ok(shape);
        }

        tracing::warn!(shape = %shape.key, "a template's snapshot is damaged, and is made again");
        drop(self.evict_shape(&shape));
        match self.find_or_make_shape(spec, disks, room)? {
            Lookup::Existing(shape) | Lookup::Started(shape) => shape.await,
        }
    }

    fn find_or_make_shape(
        self: &Arc<Self>,
        spec: &ShapeSpec,
        disks: &Path,
        room: Option<u64>,
    ) -> Result<Lookup, Error> {
        let mut by_key = self.shapes.by_key.lock();
        let key = spec.key();
        if let Some(existing) = by_key.get(&key) {
            return Ok(Lookup::Existing(existing.clone()));
        }

        let scratch = self.scratch.folder()?;
        layout::share_read_only_disks(&spec.machine, disks, &scratch).map_err(Error::host)?;
        let shape = Shape {
            key: key.clone(),
            folder: self.shapes.folder.join(&key),
            spec: spec.clone(),
        };
        // This is a task, so that it goes on for others if the first sandbox to ask is deleted.
        let shared = self.clone();
        let task = tokio::spawn(async move {
            if let Err(error) = shared.make_shape(&shape, scratch, room).await {
                shared.shapes.by_key.lock().remove(&shape.key);
                return Err(error);
            }
            Ok(Arc::new(shape))
        });
        let started = async { task.await.map_err(Error::host)? }.boxed().shared();
        by_key.insert(key, started.clone());
        Ok(Lookup::Started(started))
    }

    /// Records that a sandbox has been made from a shape, and refills that shape's pool.
    pub fn mark_shape_used(self: &Arc<Self>, spec: &ShapeSpec) {
        if let Some(shape) = self.shapes.get(&spec.key()) {
            shape.mark_used();
            self.refill_pool(&shape.key);
        }
    }

    pub fn refill_all_pools(self: &Arc<Self>) {
        for shape in self.shapes.all_ready() {
            self.refill_pool(&shape.key);
        }
    }

    /// Forgets a shape, and returns its folder for removal. This does nothing if another shape has
    /// taken its key.
    fn evict_shape(&self, shape: &Arc<Shape>) -> Option<ScratchFolder> {
        let mut by_key = self.shapes.by_key.lock();
        let current = if_ready(by_key.get(&shape.key)?)?;
        if !Arc::ptr_eq(&current, shape) {
            return None;
        }
        by_key.remove(&shape.key);
        self.scratch.take(&shape.folder).ok()
    }

    /// Evicts the shapes that no new sandbox is likely to have, and the least recently used ones
    /// past the limits. Returns how many.
    pub async fn sweep_shapes(&self) -> usize {
        let mut shapes = self.shapes.all_ready();
        if shapes.is_empty() {
            return 0;
        }
        let Ok(platform) = self.platform.version().await else {
            return 0;
        };
        shapes.sort_by_cached_key(|shape| Reverse(shape.last_used()));

        let mut plain_places = MAX_PLAIN_SHAPES;
        let mut started_places = MAX_STARTED_SHAPES;
        let mut evicted = 0;
        for shape in shapes {
            let places = if shape.spec.has_start_command() {
                &mut started_places
            } else {
                &mut plain_places
            };
            if *places > 0 && self.is_shape_wanted(&shape, &platform) {
                *places -= 1;
                continue;
            }
            // The map has one reference, and this loop has another. Any further one is a user.
            if Arc::strong_count(&shape) != 2 {
                continue;
            }

            tracing::info!(shape = %shape.key, "evicting a template's snapshot");
            let folder = self.evict_shape(&shape);
            self.shapes.pool.drain(Some(&shape.key)).await;
            if let Some(folder) = folder {
                folder.remove().await;
            }
            evicted += 1;
        }
        evicted
    }

    /// Whether a new sandbox could have this shape, and is likely to.
    fn is_shape_wanted(&self, shape: &Shape, platform: &str) -> bool {
        let spec = &shape.spec;
        if spec.platform != platform || spec.authority != self.authority_digest() {
            return false;
        }

        let exists = |digest: &str| self.disks.path(digest).exists();
        let has_disks = exists(&spec.machine.template_digest)
            && spec
                .machine
                .extra_disks
                .iter()
                .all(|disk| exists(&disk.digest));
        if !has_disks {
            return false;
        }

        let unused_for = shape.last_used().elapsed().unwrap_or_default();
        spec.has_start_command() || unused_for <= MAX_UNUSED
    }
}
