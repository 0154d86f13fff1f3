//! Forks and named snapshots. Both start as a copy of a sandbox's folder, and depend on nothing afterwards.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{SnapshotId, check_name};
use dormouse_store::SnapshotRow;
use fs_err as fs;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use crate::layout::{self, DISK, RAM};
use crate::spec::HOST_CPUS;
use crate::{Error, Lifetime, Policy, Sandbox, Sandboxes, Seed, Spec, blocking, fault};

const MAX_FORKS: u32 = 100;

pub type Snapshot = SnapshotRow<SnapshotSpec>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotSpec {
    /// The id of the sandbox that it was taken of, which may be gone.
    pub sandbox: String,
    /// What a sandbox made from it starts with.
    pub spec: Spec,
    pub ram: bool,
    /// For one that the server took in order to save work, and may remove.
    #[serde(default)]
    pub seed: Option<Seed>,
}

pub struct Forked {
    /// One for each that was asked for.
    pub children: Vec<Result<Arc<Sandbox>, Error>>,
    /// How long the parent's processes stood still.
    pub paused: Duration,
}

/// A copy belongs to no chat, has none of its one-time grants, and outlives a parent that is thrown away.
fn inherited(sandbox: &Sandbox) -> Spec {
    let policy = Policy {
        once: Vec::new(),
        ..sandbox.policy()
    };
    Spec {
        labels: Default::default(),
        throwaway: false,
        policy,
        ..sandbox.spec.clone()
    }
}

impl Sandboxes {
    /// The children are awake. A sleeping parent stays asleep.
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
        self.shared
            .check_disk_quota(&parent.owner, parent.disk_used() * u64::from(count))
            .await?;
        let _room = self
            .shared
            .capacity
            .claim_copy(parent.disk_used() * u64::from(count + u32::from(count > 1)))?;
        let seed = self.shared.scratch.folder()?;
        let paused = parent.copy_into(&seed, true).await?;
        fault::step("fork.copied")?;
        // Open ports come with E2B's rules, and go with them.
        let public = parent.spec.public && (lifetime.is_some() || parent.lifetime().is_none());
        let child = async |_| {
            let (spec, from) = (
                Spec {
                    lifetime,
                    public,
                    ..inherited(parent)
                },
                seed.to_path_buf(),
            );
            // An only child can have the copy itself.
            let fill = move |spec: &Spec, to: &Path| match count {
                1 => fs::rename(from, to),
                _ => layout::copy(spec, &from, to),
            };
            self.create_awake_with(&parent.owner, None, spec, fill)
                .await
        };
        let at_once = 2 * *HOST_CPUS;
        let children = futures_util::stream::iter(0..count)
            .map(child)
            .buffered(at_once)
            .collect()
            .await;
        self.shared.metrics.time("fork", started.elapsed());
        Ok(Forked { children, paused })
    }

    pub(crate) fn snapshot_folder(&self, id: &str) -> PathBuf {
        self.shared.settings.folder_of_snapshot(id)
    }

    /// With `ram` false, or of a cold sandbox, it holds only the disk.
    pub async fn snapshot(
        &self,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        ram: bool,
    ) -> Result<Snapshot, Error> {
        self.take_snapshot(sandbox, name, ram, None).await
    }

    /// The same, but one that has the name already is deleted once the new one is whole. The name may have a tag.
    pub async fn replace_snapshot(
        &self,
        sandbox: &Arc<Sandbox>,
        name: &str,
        ram: bool,
    ) -> Result<Snapshot, Error> {
        name.splitn(2, ':').try_for_each(check_name)?;
        let new = self.take_snapshot(sandbox, None, ram, None).await?;
        let _alone = self.snapshots.write().await;
        if let Some(old) = self
            .shared
            .store
            .move_snapshot_name(&new.owner, name, &new.id)
            .await?
        {
            self.erase_snapshot(&old).await?;
        }
        Ok(Snapshot {
            name: Some(name.into()),
            ..new
        })
    }

    pub(crate) async fn take_snapshot(
        &self,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        ram: bool,
        seed: Option<Seed>,
    ) -> Result<Snapshot, Error> {
        let taken = || {
            Error::Conflict(format!(
                "a snapshot named `{}` exists already",
                name.as_deref().unwrap_or_default()
            ))
        };
        if let Some(name) = &name {
            check_name(name)?;
            let end_user = sandbox.spec.end_user();
            let found = self
                .find_snapshot_for(&sandbox.owner, end_user, name)
                .await?;
            if found.is_some_and(|found| found.spec.spec.end_user() == end_user) {
                return Err(taken());
            }
        }
        let started = Instant::now();
        self.shared
            .check_disk_quota(&sandbox.owner, sandbox.disk_used())
            .await?;
        let _room = self.shared.capacity.claim_copy(sandbox.disk_used())?;
        let copy = self.shared.scratch.folder()?;
        sandbox.copy_into(&copy, ram).await?;
        let from = copy.to_path_buf();
        blocking(move || layout::make_durable(&from)).await?;
        let spec = SnapshotSpec {
            sandbox: sandbox.id.to_string(),
            spec: inherited(sandbox),
            ram: copy.join(RAM).exists(),
            seed,
        };
        let (id, owner) = (SnapshotId::generate(), sandbox.owner.clone());
        let row = Snapshot {
            id,
            owner,
            name: name.clone(),
            spec,
            created_at: dormouse_base::now(),
        };

        // The row comes first and goes last, so no folder is ever removed for want of one.
        let _alone = self.snapshots.write().await;
        self.shared
            .store
            .add_snapshot(&row)
            .await
            .map_err(|error| match error {
                dormouse_store::Error::Taken => taken(),
                error => error.into(),
            })?;
        let (from, to) = (copy.to_path_buf(), self.snapshot_folder(&row.id));
        let place =
            move || fs::rename(from, &to).and_then(|()| layout::sync(to.parent().unwrap_or(&to)));
        if let Err(error) = async {
            fault::step("snapshot.stored")
                .map(|()| blocking(place))?
                .await
        }
        .await
        {
            self.erase_snapshot(&row.id).await?;
            return Err(error);
        }
        self.shared.metrics.time("snapshot", started.elapsed());
        Ok(row)
    }

    /// Oldest first.
    pub async fn snapshots(&self, owner: &str) -> Result<Vec<Snapshot>, Error> {
        Ok(self.shared.store.snapshots(Some(owner)).await?)
    }

    /// An end user's snapshot is found only by its id.
    pub async fn find_snapshot(
        &self,
        owner: &str,
        id_or_name: &str,
    ) -> Result<Option<Snapshot>, Error> {
        self.find_snapshot_for(owner, None, id_or_name).await
    }

    /// A name finds the end user's snapshot, or else the owner's, which serves their end users as a template does.
    pub async fn find_snapshot_for(
        &self,
        owner: &str,
        end_user: Option<&str>,
        id_or_name: &str,
    ) -> Result<Option<Snapshot>, Error> {
        Ok(self
            .shared
            .store
            .snapshot(owner, end_user, id_or_name)
            .await?)
    }

    /// `spec` is the snapshot's own, changed in nothing that makes the machine.
    pub async fn create_from(
        &self,
        snapshot: &Snapshot,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        self.create_filled_from(snapshot, name, spec, layout::copy)
            .await
    }

    /// `fill` is given the snapshot's folder and the new one.
    pub(crate) async fn create_filled_from(
        &self,
        snapshot: &Snapshot,
        name: Option<String>,
        spec: Spec,
        fill: impl FnOnce(&Spec, &Path, &Path) -> std::io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        let keep = self.snapshots.clone().read_owned().await;
        let from = self.snapshot_folder(&snapshot.id);
        if !from.exists() {
            return Err(Error::Missing(format!(
                "snapshot `{}` has been deleted",
                snapshot.id
            )));
        }
        let bytes = layout::allocated(std::fs::metadata(from.join(DISK)));
        self.shared.check_disk_quota(&snapshot.owner, bytes).await?;
        let _room = self.shared.capacity.claim_copy(bytes)?;
        let fill = move |spec: &Spec, to: &Path| fill(spec, &from, to).map(|()| drop(keep));
        self.create_awake_with(&snapshot.owner, name, spec, fill)
            .await
    }

    /// Sandboxes made from it are not affected.
    pub async fn delete_snapshot(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let _alone = self.snapshots.write().await;
        self.erase_snapshot(&snapshot.id).await
    }

    async fn erase_snapshot(&self, id: &str) -> Result<(), Error> {
        match self.shared.scratch.take(&self.snapshot_folder(id)) {
            Ok(folder) => folder.remove().await,
            Err(error) => layout::unless_missing(Err(error)).map_err(Error::host)?,
        }
        let folder = self.snapshot_folder("");
        blocking(move || layout::sync(&folder)).await?;
        Ok(self.shared.store.remove_snapshot(id).await?)
    }

    /// Forgets those that a crash left half made or half deleted.
    pub(crate) async fn recover_snapshots(&self) -> Result<(), Error> {
        fs::create_dir_all(self.snapshot_folder("")).map_err(Error::host)?;
        for row in self.shared.store.snapshots::<SnapshotSpec>(None).await? {
            if !self.snapshot_folder(&row.id).exists() {
                self.shared.store.remove_snapshot(&row.id).await?;
            }
        }
        Ok(())
    }
}
