//! Seeds: snapshots that save doing the same work again, such as a repository's set-up.
//!
//! A seed holds only a disk, so sandboxes with other CPUs, RAM and extra disks can start from it.
//! Removing one loses nothing.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dormouse_base::UserId;

use super::Sandboxes;
use crate::error::Error;
use crate::sandbox::Sandbox;
use crate::spec::{Seed, Snapshot, SnapshotSpec, Spec};
use crate::{disk_usage, layout};

impl Sandboxes {
    /// Finds a snapshot of `seed` that a sandbox with `spec` can start from.
    pub async fn find_seed(
        &self,
        owner: &UserId,
        seed: &Seed,
        spec: &Spec,
    ) -> Result<Option<Snapshot>, Error> {
        let snapshots = self.snapshots(owner).await?;
        Ok(snapshots.into_iter().find(|snapshot| {
            snapshot.spec.seed.as_ref() == Some(seed) && self.can_start_from(snapshot, spec)
        }))
    }

    fn can_start_from(&self, seed: &Snapshot, spec: &Spec) -> bool {
        let original = &seed.spec.spec;
        original.template_digest == spec.template_digest
            && original.user == spec.user
            && original.disk_mib == spec.disk_mib
            && original.memory == spec.memory
            && (self.has_vms() || layout::is_native(&self.snapshot_folder(&seed.id)))
    }

    /// Keeps the sandbox's disk as a snapshot of `seed`.
    pub async fn take_seed(&self, sandbox: &Arc<Sandbox>, seed: Seed) -> Result<(), Error> {
        let with_ram = false;
        self.take_snapshot(sandbox, None, with_ram, Some(seed))
            .await?;
        Ok(())
    }

    /// Makes a running sandbox that has the seed's writable disk, and the spec's read-only ones.
    pub async fn create_from_seed(
        &self,
        seed: &Snapshot,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        let link_disks = self.disk_linker();
        let copy = move |spec: &Spec, from: &Path, to: &Path| {
            layout::touch(from)?;
            link_disks(spec, to)?;
            layout::copy_disk(from, to)
        };
        self.create_from_with(seed, None, spec, copy).await
    }

    /// Removes the owner's seeds for which `is_obsolete` is true.
    pub async fn forget_seeds(
        &self,
        owner: &UserId,
        is_obsolete: impl Fn(&Seed) -> bool,
    ) -> Result<(), Error> {
        for snapshot in self.snapshots(owner).await? {
            if snapshot.spec.seed.as_ref().is_some_and(&is_obsolete) {
                self.delete_snapshot(&snapshot).await?;
            }
        }
        Ok(())
    }

    /// Keeps the owner's most recently used seeds that fit in `room` bytes, and removes the
    /// others. Returns the room that is left.
    pub async fn trim_seeds(&self, owner: &UserId, mut room: u64) -> Result<u64, Error> {
        let mut seeds = self.snapshots(owner).await?;
        seeds.retain(|snapshot| snapshot.spec.seed.is_some());
        seeds.sort_by_cached_key(|seed| Reverse(self.seed_last_used(seed)));

        for seed in &seeds {
            let size = disk_usage::of_folders(&[self.snapshot_folder(&seed.id)]);
            // Without its template a seed is of no use, and its link would keep that template's
            // disk from being counted.
            let template = self.shared.disks.path(&seed.spec.spec.template_digest);
            if template.exists() && size <= room {
                room -= size;
            } else {
                self.delete_snapshot(seed).await?;
            }
        }
        Ok(room)
    }

    /// Removes every user's seeds that no sandbox has started from in `unused_for`. Returns how
    /// many.
    pub async fn sweep_seeds(&self, unused_for: Duration) -> Result<usize, Error> {
        let mut stale = self.shared.store.snapshots::<SnapshotSpec>(None).await?;
        stale.retain(|snapshot| {
            snapshot.spec.seed.is_some() && self.is_seed_unused_for(snapshot, unused_for)
        });
        for seed in &stale {
            self.delete_snapshot(seed).await?;
        }
        Ok(stale.len())
    }

    fn seed_last_used(&self, seed: &Snapshot) -> Option<SystemTime> {
        layout::modified_at(&self.snapshot_folder(&seed.id))
    }

    fn is_seed_unused_for(&self, seed: &Snapshot, time: Duration) -> bool {
        let Some(last_used) = self.seed_last_used(seed) else {
            return false;
        };
        last_used.elapsed().is_ok_and(|unused| unused >= time)
    }
}
