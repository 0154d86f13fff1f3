//! Snapshots that save doing the same work again, such as a repository's set-up. Each holds only a disk, so sandboxes
//! with other CPUs, RAM and further disks can start from it. Removing one loses nothing.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::quota::ledger::bytes_in;
use crate::{Error, Sandbox, Sandboxes, Snapshot, SnapshotSpec, Spec, layout};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed {
    /// What it is of, for a person.
    pub subject: String,
    /// Changes whenever the work would have another result.
    pub version: String,
}

impl Sandboxes {
    /// One that a sandbox with `spec` can start from.
    pub async fn find_seed(
        &self,
        owner: &str,
        seed: &Seed,
        spec: &Spec,
    ) -> Result<Option<Snapshot>, Error> {
        let is_vm = self.shared.platform.driver().is_vm();
        Ok(self.snapshots(owner).await?.into_iter().find(|snapshot| {
            let SnapshotSpec {
                spec: its,
                seed: its_seed,
                ..
            } = &snapshot.spec;
            its_seed.as_ref() == Some(seed)
                && (&its.template_digest, &its.user, its.disk_mib)
                    == (&spec.template_digest, &spec.user, spec.disk_mib)
                && its.memory == spec.memory
                && (is_vm || layout::is_native(&self.snapshot_folder(&snapshot.id)))
        }))
    }

    pub async fn take_seed(&self, sandbox: &Arc<Sandbox>, seed: Seed) -> Result<(), Error> {
        self.take_snapshot(sandbox, None, false, Some(seed))
            .await
            .map(drop)
    }

    pub async fn create_from_seed(
        &self,
        seed: &Snapshot,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        let link = self.link_disks();
        let fill = move |spec: &Spec, from: &Path, to: &Path| {
            fs_err::File::open(from)?
                .file()
                .set_modified(SystemTime::now())?;
            link(spec, to).and_then(|()| layout::copy_disk(from, to))
        };
        self.create_filled_from(seed, None, spec, fill).await
    }

    pub async fn forget_seeds(
        &self,
        owner: &str,
        is_over: impl Fn(&Seed) -> bool,
    ) -> Result<(), Error> {
        for snapshot in self.snapshots(owner).await? {
            if snapshot.spec.seed.as_ref().is_some_and(&is_over) {
                self.delete_snapshot(&snapshot).await?;
            }
        }
        Ok(())
    }

    /// Keeps the owner's most recently used seeds that fit in `room` bytes, and removes the others. Returns the room
    /// that is left.
    pub async fn trim_seeds(&self, owner: &str, mut room: u64) -> Result<u64, Error> {
        let mut seeds = self.snapshots(owner).await?;
        seeds.retain(|snapshot| snapshot.spec.seed.is_some());
        seeds.sort_by_cached_key(|seed| {
            let used = std::fs::metadata(self.snapshot_folder(&seed.id))
                .and_then(|about| about.modified());
            std::cmp::Reverse(used.ok())
        });
        for seed in &seeds {
            let size = bytes_in(&[self.snapshot_folder(&seed.id)]);
            // Without its template it is of no use, and its link would keep that template's disk from being counted.
            let has_template = self.disks.path(&seed.spec.spec.template_digest).exists();
            if has_template && size <= room {
                room -= size;
            } else {
                self.delete_snapshot(seed).await?;
            }
        }
        Ok(room)
    }

    /// Removes every user's that no sandbox has started from in this long. Returns how many.
    pub async fn sweep_seeds(&self, unused_for: Duration) -> Result<usize, Error> {
        let mut all = self.shared.store.snapshots::<SnapshotSpec>(None).await?;
        all.retain(|snapshot| {
            let used = std::fs::metadata(self.snapshot_folder(&snapshot.id))
                .and_then(|about| about.modified());
            snapshot.spec.seed.is_some()
                && used.is_ok_and(|used| used.elapsed().is_ok_and(|unused| unused >= unused_for))
        });
        for snapshot in &all {
            self.delete_snapshot(snapshot).await?;
        }
        Ok(all.len())
    }
}
