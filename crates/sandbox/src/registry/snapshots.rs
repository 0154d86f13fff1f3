//! Forks and named snapshots. Each starts as a copy of a sandbox's folder, and depends on nothing
//! afterwards.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{EndUserId, SnapshotId, UserId, check_name};
use futures_util::{StreamExt, stream};

use super::Sandboxes;
use crate::error::{Error, host_io};
use crate::metrics::Operation;
use crate::sandbox::Sandbox;
use crate::spec::{HOST_CPUS, Lifetime, Seed, Snapshot, SnapshotSpec, Spec};
use crate::{disk_usage, fault, layout};

const MAX_FORKS: u32 = 100;

pub struct Forked {
    /// A result for each child that was asked for.
    pub children: Vec<Result<Arc<Sandbox>, Error>>,
    /// How long the parent's processes were frozen.
    pub paused: Duration,
}

/// The spec of a sandbox's copy. A copy belongs to no chat, has none of the original's one-time
/// rules, and outlives an original that is thrown away.
fn inherited_spec(sandbox: &Sandbox) -> Spec {
    let mut policy = sandbox.policy();
    policy.once.clear();
    Spec {
        labels: BTreeMap::new(),
        throwaway: false,
        policy,
        ..sandbox.spec.clone()
    }
}

fn name_taken(name: &str) -> Error {
    Error::Conflict(format!("a snapshot named `{name}` exists already"))
}

impl Sandboxes {
    /// Makes `count` copies of `parent`, which are awake. A sleeping parent stays asleep.
    pub async fn fork(
        &self,
        parent: &Arc<Sandbox>,
        count: u32,
        lifetime: Option<Lifetime>,
    ) -> Result<Forked, Error> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!(
                "a fork makes from 1 to {MAX_FORKS} sandboxes, not {count}"
            )));
        }
        let started = Instant::now();
        let shared = &self.shared;
        let disk_size = parent.disk_used();
        shared
            .check_disk_quota(&parent.owner, disk_size * u64::from(count))
            .await?;

        // The parent is copied once. An only child gets that copy, and several each copy it again.
        let is_only_child = count == 1;
        let copies = if is_only_child { 1 } else { count + 1 };
        let _room = shared
            .capacity
            .reserve_disk_for_copy(disk_size * u64::from(copies))?;
        let source = shared.scratch.folder()?;
        let with_ram = true;
        let paused = parent.copy_into(&source, with_ram).await?;
        fault::step("fork.copied")?;

        // Open ports come with E2B's rules, and go with them.
        let loses_lifetime = parent.lifetime().is_some() && lifetime.is_none();
        let public = parent.spec.public && !loses_lifetime;
        let create_child = async |_| {
            let spec = Spec {
                lifetime,
                public,
                ..inherited_spec(parent)
            };
            let from = source.to_path_buf();
            let fill = move |spec: &Spec, to: &Path| {
                if is_only_child {
                    fs_err::rename(from, to)
                } else {
                    layout::copy_all(spec, &from, to)
                }
            };
            self.create_awake_with(&parent.owner, None, spec, fill)
                .await
        };
        let concurrency = 2 * *HOST_CPUS;
        let children = stream::iter(0..count)
            .map(create_child)
            .buffered(concurrency)
            .collect()
            .await;

        shared.metrics.record(Operation::Fork, started.elapsed());
        Ok(Forked { children, paused })
    }

    pub(super) fn snapshot_folder(&self, id: &SnapshotId) -> PathBuf {
        self.shared.settings.snapshot_folder(id)
    }

    /// Takes a snapshot. With `ram` false, or of a cold sandbox, it holds only the disk.
    pub async fn snapshot(
        &self,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        ram: bool,
    ) -> Result<Snapshot, Error> {
        if let Some(name) = &name {
            self.check_snapshot_name(sandbox, name).await?;
        }
        self.take_snapshot(sandbox, name, ram, None).await
    }

    async fn check_snapshot_name(&self, sandbox: &Sandbox, name: &str) -> Result<(), Error> {
        check_name(name)?;
        let end_user = sandbox.spec.end_user();
        let end_user = end_user.as_ref();
        let found = self
            .find_snapshot_for(&sandbox.owner, end_user, name)
            .await?;
        // An end user may take a name that the owner has too.
        if found.is_some_and(|found| found.spec.spec.is_for(end_user)) {
            return Err(name_taken(name));
        }
        Ok(())
    }

    /// Takes a snapshot, and once that is whole deletes any older one with the same name. The name
    /// may have a tag.
    pub async fn replace_snapshot(
        &self,
        sandbox: &Arc<Sandbox>,
        name: &str,
        ram: bool,
    ) -> Result<Snapshot, Error> {
        for part in name.splitn(2, ':') {
            check_name(part)?;
        }
        let mut new = self.take_snapshot(sandbox, None, ram, None).await?;

        let _writing = self.snapshot_lock.write().await;
        let store = &self.shared.store;
        if let Some(old) = store.move_snapshot_name(&new.owner, name, &new.id).await? {
            self.erase_snapshot(&old).await?;
        }
        new.name = Some(name.into());
        Ok(new)
    }

    pub(super) async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<String>,
        with_ram: bool,
        seed: Option<Seed>,
    ) -> Result<Snapshot, Error> {
        let started = Instant::now();
        let shared = &self.shared;
        shared
            .check_disk_quota(&sandbox.owner, sandbox.disk_used())
            .await?;
        let _room = shared.capacity.reserve_disk_for_copy(sandbox.disk_used())?;

        let copy = shared.scratch.folder()?;
        sandbox.copy_into(&copy, with_ram).await?;
        let folder = copy.to_path_buf();
        host_io(move || layout::make_durable(&folder)).await?;

        let snapshot = Snapshot {
            id: SnapshotId::generate(),
            owner: sandbox.owner.clone(),
            name,
            spec: SnapshotSpec {
                sandbox: sandbox.id.clone(),
                spec: inherited_spec(sandbox),
                ram: layout::has_ram(&copy),
                seed,
            },
            created_at: dormouse_base::now(),
        };
        self.store_snapshot(&snapshot, &copy).await?;
        shared
            .metrics
            .record(Operation::Snapshot, started.elapsed());
        Ok(snapshot)
    }

    /// Stores a snapshot's row, and moves the folder `files` into its place. The row comes first
    /// and goes last, so no folder is ever removed for want of one.
    async fn store_snapshot(&self, snapshot: &Snapshot, files: &Path) -> Result<(), Error> {
        let _writing = self.snapshot_lock.write().await;
        match self.shared.store.add_snapshot(snapshot).await {
            Ok(()) => {}
            Err(dormouse_store::Error::Taken) => {
                return Err(name_taken(snapshot.name.as_deref().unwrap_or_default()));
            }
            Err(error) => return Err(error.into()),
        }
        if let Err(error) = self.move_into_place(&snapshot.id, files).await {
            self.erase_snapshot(&snapshot.id).await?;
            return Err(error);
        }
        Ok(())
    }

    async fn move_into_place(&self, id: &SnapshotId, files: &Path) -> Result<(), Error> {
        fault::step("snapshot.stored")?;
        let from = files.to_owned();
        let to = self.snapshot_folder(id);
        host_io(move || layout::rename_durably(&from, &to)).await
    }

    /// The owner's snapshots, oldest first.
    pub async fn snapshots(&self, owner: &UserId) -> Result<Vec<Snapshot>, Error> {
        Ok(self.shared.store.snapshots(Some(owner)).await?)
    }

    /// Finds one of the owner's snapshots. An end user's is found only by its id.
    pub async fn find_snapshot(
        &self,
        owner: &UserId,
        id_or_name: &str,
    ) -> Result<Option<Snapshot>, Error> {
        self.find_snapshot_for(owner, None, id_or_name).await
    }

    /// Finds a snapshot for an end user. A name finds that end user's own, or else the owner's,
    /// which serves the owner's end users as a template does.
    pub async fn find_snapshot_for(
        &self,
        owner: &UserId,
        end_user: Option<&EndUserId>,
        id_or_name: &str,
    ) -> Result<Option<Snapshot>, Error> {
        let store = &self.shared.store;
        Ok(store.snapshot(owner, end_user, id_or_name).await?)
    }

    /// Makes a running sandbox from a snapshot. `spec` must be the snapshot's own, with no change
    /// to anything that makes the machine.
    pub async fn create_from(
        &self,
        snapshot: &Snapshot,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        self.create_from_with(snapshot, name, spec, layout::copy_all)
            .await
    }

    /// `copy` is given the new sandbox's spec, the snapshot's folder and the new folder.
    pub(super) async fn create_from_with(
        &self,
        snapshot: &Snapshot,
        name: Option<String>,
        spec: Spec,
        copy: impl FnOnce(&Spec, &Path, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        let reading = self.snapshot_lock.clone().read_owned().await;
        let from = self.snapshot_folder(&snapshot.id);
        if !from.exists() {
            return Err(Error::Missing(format!(
                "snapshot `{}` has been deleted",
                snapshot.id
            )));
        }
        let disk_size = disk_usage::of_disk(&from);
        self.shared
            .check_disk_quota(&snapshot.owner, disk_size)
            .await?;
        let _room = self.shared.capacity.reserve_disk_for_copy(disk_size)?;

        let fill = move |spec: &Spec, to: &Path| {
            let copied = copy(spec, &from, to);
            // The snapshot may be deleted from here on, while the sandbox is still starting.
            drop(reading);
            copied
        };
        self.create_awake_with(&snapshot.owner, name, spec, fill)
            .await
    }

    /// Deletes a snapshot. The sandboxes that were made from it are not affected.
    pub async fn delete_snapshot(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let _writing = self.snapshot_lock.write().await;
        self.erase_snapshot(&snapshot.id).await
    }

    /// The caller holds the write lock on the snapshots.
    async fn erase_snapshot(&self, id: &SnapshotId) -> Result<(), Error> {
        match self.shared.scratch.take(&self.snapshot_folder(id)) {
            Ok(folder) => folder.remove().await,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Error::host(error)),
        }
        let parent = self.shared.settings.snapshots_folder();
        host_io(move || layout::sync(&parent)).await?;
        Ok(self.shared.store.remove_snapshot(id).await?)
    }
}
