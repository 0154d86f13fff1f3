//! What each owner uses of the host's disk, and whether they may store more.
//!
//! Measuring takes time, so a measurement is kept for a moment, and what has been allowed since is added to it.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use crate::capacity::Place;
use crate::layout::{self, RAM};
use crate::registry::Shared;
use crate::{Error, Sandboxes, SnapshotSpec};

/// A write of up to this size is small. Messages are, and someone who is out of room still needs those in order to have
/// things deleted.
pub const SMALL_WRITE: u64 = 64 << 10;
/// How much small writes may add once the quota is used up.
const GRACE: u64 = 4 << 20;

/// A measurement is used for this long, or for so many times as long as it took.
const KEPT_FOR: Duration = Duration::from_secs(1);
const KEPT_FOR_COSTS: u32 = 20;
/// A refusal needs a newer one, since the owner may just have deleted something.
const REFUSAL_COSTS: u32 = 3;

/// Measures what the server stores for an owner outside sandboxes and snapshots.
#[async_trait]
pub trait Meter: Send + Sync {
    async fn measure(&self, owner: &str) -> Result<Stored, Error>;
}

#[derive(Default)]
pub struct Stored {
    pub bytes: u64,
    /// The digests of the owner's own templates.
    pub templates: Vec<String>,
}

#[derive(Default)]
pub(super) struct Account {
    measurement: Option<Measurement>,
    /// The bytes that are being written now.
    pending: u64,
    /// All the bytes that have been allowed and written under this server.
    written: u64,
    grace: Grace,
}

#[derive(Clone)]
struct Measurement {
    at: Instant,
    cost: Duration,
    /// The account's `written` when measuring began.
    written: u64,
    machines: u64,
    rest: u64,
    templates: Arc<[String]>,
}

#[derive(Debug, Clone, Copy)]
struct Usage {
    /// Sandboxes and snapshots.
    machines: u64,
    rest: u64,
}

impl Usage {
    fn total(self) -> u64 {
        self.machines + self.rest
    }
}

/// While the quota is used up: the least that has been stored outside machines in that time.
#[derive(Default)]
struct Grace(Option<u64>);

impl Grace {
    fn allows(&mut self, usage: Usage, bytes: u64, quota: u64) -> bool {
        if usage.total().saturating_add(bytes) <= quota {
            self.0 = None;
            return true;
        }
        if bytes > SMALL_WRITE {
            return false;
        }
        let least = self.0.map_or(usage.rest, |least| least.min(usage.rest));
        self.0 = Some(least);
        usage.rest + bytes <= least + GRACE
    }
}

/// Room that is set aside for a write. Drop it when the write is done.
#[must_use]
pub struct Room {
    _on_host: Option<Place>,
    _in_quota: Option<Pending>,
}

struct Pending {
    shared: Arc<Shared>,
    owner: String,
    bytes: u64,
}

impl Drop for Pending {
    fn drop(&mut self) {
        let mut book = self.shared.quotas.book();
        let account = book
            .accounts
            .entry(std::mem::take(&mut self.owner))
            .or_default();
        account.pending -= self.bytes;
        account.written += self.bytes;
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = std::fs::DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Saved RAM that is shared with a template or a fork is left out.
pub(super) fn own_saved_ram(folder: &Path) -> u64 {
    let ram = folder.join(RAM);
    let files = files_in(&ram).flat_map(|file| file.metadata());
    files
        .filter(|about| about.nlink() == 1)
        .map(|about| layout::allocated(Ok(about)))
        .sum()
}

/// What the disks and saved RAM in these folders of sandboxes, snapshots or shapes take. A file that several folders
/// share counts once, and only if no other folder has it: a template's disk counts here once the template is gone.
pub(crate) fn bytes_in(folders: &[PathBuf]) -> u64 {
    let mut total = 0;
    let mut links_seen = HashMap::<u64, u64>::new();
    for folder in folders {
        // The jailer has a link to the writable disk too.
        total += super::disk::size_of_disk(folder);
        let ram = folder.join(RAM);
        let read_only_disks = files_in(folder)
            .filter(|file| file.path().extension().is_some_and(|kind| kind == "sqfs"));
        for about in read_only_disks
            .chain(files_in(&ram))
            .flat_map(|file| file.metadata())
        {
            let links = links_seen.entry(about.ino()).or_default();
            *links += 1;
            if *links == about.nlink() {
                total += layout::allocated(Ok(about));
            }
        }
    }
    total
}

pub(super) fn explain(used: u64, quota: u64) -> String {
    format!(
        "you use {} MiB of disk, and your quota is {} MiB; delete files, chats, sandboxes or snapshots, or ask the \
         operator for more",
        used >> 20,
        quota >> 20
    )
}

impl Shared {
    pub(super) fn disk_quota(&self, owner: &str) -> Option<u64> {
        self.quotas
            .of(owner)
            .disk_mib
            .map(|mib| mib.saturating_mul(1 << 20))
    }

    async fn measure(&self, owner: &str) -> Result<Measurement, Error> {
        let at = Instant::now();
        let written = self
            .quotas
            .book()
            .accounts
            .get(owner)
            .map_or(0, |account| account.written);
        let Stored { bytes, templates } = self.settings.meter.measure(owner).await?;

        let sandboxes = self.owned_by(owner);
        let logs: Vec<_> = sandboxes
            .iter()
            .map(|sandbox| self.settings.folder_of_audit(&sandbox.id))
            .collect();
        let mut folders: Vec<_> = sandboxes
            .iter()
            .map(|sandbox| sandbox.folder.clone())
            .collect();
        for snapshot in self.store.snapshots::<SnapshotSpec>(Some(owner)).await? {
            // A seed is a cache: it is removed when its room is needed.
            if snapshot.spec.seed.is_none() {
                folders.push(self.settings.folder_of_snapshot(&snapshot.id));
            }
        }
        folders.extend(self.shapes.started_from(&templates));
        let machines = crate::blocking(move || {
            let log_files = logs.iter().flat_map(|folder| files_in(folder));
            let logs: u64 = log_files
                .map(|file| layout::allocated(file.metadata()))
                .sum();
            Ok(bytes_in(&folders) + logs)
        })
        .await?;

        let templates = templates.into();
        let measurement = Measurement {
            at,
            cost: at.elapsed(),
            written,
            machines,
            rest: bytes,
            templates,
        };
        self.quotas
            .book()
            .accounts
            .entry(owner.to_owned())
            .or_default()
            .measurement = Some(measurement.clone());
        Ok(measurement)
    }

    /// The last measurement, unless it is older than `shortest` and than `costs` times what it took.
    async fn measurement(
        &self,
        owner: &str,
        shortest: Duration,
        costs: u32,
    ) -> Result<Measurement, Error> {
        let last = self
            .quotas
            .book()
            .accounts
            .get(owner)
            .and_then(|account| account.measurement.clone());
        match last {
            Some(last) if last.at.elapsed() < shortest.max(last.cost * costs) => Ok(last),
            _ => self.measure(owner).await,
        }
    }

    /// In bytes, measured now.
    pub(super) async fn disk_used_by(&self, owner: &str) -> Result<u64, Error> {
        let Measurement { machines, rest, .. } = self.measure(owner).await?;
        Ok(machines + rest)
    }

    /// What is left of the owner's quota, in bytes. `None` if there is no quota.
    pub(crate) async fn disk_room(&self, owner: &str) -> Result<Option<u64>, Error> {
        let Some(quota) = self.disk_quota(owner) else {
            return Ok(None);
        };
        Ok(Some(quota.saturating_sub(self.disk_used_by(owner).await?)))
    }

    /// As [`Shared::disk_used_by`], for a watch that asks again and again.
    pub(super) async fn recent_disk_used_by(&self, owner: &str) -> Result<u64, Error> {
        let Measurement { machines, rest, .. } = self
            .measurement(owner, Duration::ZERO, KEPT_FOR_COSTS)
            .await?;
        Ok(machines + rest)
    }

    /// What the snapshot of a template with a start command may take, if the template is that of an owner with a quota.
    pub(crate) async fn room_for_shape(
        &self,
        owner: &str,
        template_digest: &str,
    ) -> Result<Option<u64>, Error> {
        let Some(quota) = self.disk_quota(owner) else {
            return Ok(None);
        };
        let Measurement {
            machines,
            rest,
            templates,
            ..
        } = self.measure(owner).await?;
        let is_own = templates.iter().any(|digest| digest == template_digest);
        Ok(is_own.then(|| quota.saturating_sub(machines + rest)))
    }

    /// Refuses to let the owner's sandboxes and snapshots take `bytes` more.
    pub(crate) async fn check_disk_quota(&self, owner: &str, bytes: u64) -> Result<(), Error> {
        let Some(quota) = self.disk_quota(owner) else {
            return Ok(());
        };
        let used = self.disk_used_by(owner).await?;
        if used < quota && used.saturating_add(bytes) <= quota {
            Ok(())
        } else {
            Err(refusal(used, bytes, quota))
        }
    }

    /// The error has what the owner uses.
    fn try_to_take(
        self: &Arc<Self>,
        owner: &str,
        bytes: u64,
        quota: u64,
        seen: &Measurement,
    ) -> Result<Pending, u64> {
        let mut book = self.quotas.book();
        let account = book.accounts.entry(owner.to_owned()).or_default();
        let usage = Usage {
            machines: seen.machines,
            rest: seen.rest + (account.written - seen.written) + account.pending,
        };
        if !account.grace.allows(usage, bytes, quota) {
            return Err(usage.total());
        }
        account.pending += bytes;
        Ok(Pending {
            shared: self.clone(),
            owner: owner.to_owned(),
            bytes,
        })
    }

    async fn take_from_quota(
        self: &Arc<Self>,
        owner: &str,
        bytes: u64,
    ) -> Result<Option<Pending>, Error> {
        let Some(quota) = self.disk_quota(owner) else {
            return Ok(None);
        };
        let recent = self.measurement(owner, KEPT_FOR, KEPT_FOR_COSTS).await?;
        if let Ok(pending) = self.try_to_take(owner, bytes, quota, &recent) {
            return Ok(Some(pending));
        }
        // What has been allowed since then was only an estimate.
        let has_estimates = self
            .quotas
            .book()
            .accounts
            .get(owner)
            .is_some_and(|account| account.written > recent.written);
        let costs = if has_estimates { 0 } else { REFUSAL_COSTS };
        let fresh = self.measurement(owner, Duration::ZERO, costs).await?;
        self.try_to_take(owner, bytes, quota, &fresh)
            .map(Some)
            .map_err(|used| refusal(used, bytes, quota))
    }
}

fn refusal(used: u64, bytes: u64, quota: u64) -> Error {
    if used >= quota {
        return Error::Quota(explain(used, quota));
    }
    Error::Quota(format!(
        "that needs {} MiB more; {}",
        bytes.div_ceil(1 << 20),
        explain(used, quota)
    ))
}

impl Sandboxes {
    /// Sets `bytes` aside for something that the server is about to store for the owner. It is refused past the
    /// owner's quota, and out of the host's reserve. A [`SMALL_WRITE`] may go a little further on both counts.
    pub async fn take_room(&self, owner: &str, bytes: u64) -> Result<Room, Error> {
        let on_host = if bytes <= SMALL_WRITE {
            self.shared.capacity.check_last_room()?;
            None
        } else {
            Some(self.shared.capacity.claim_disk(bytes)?)
        };
        Ok(Room {
            _on_host: on_host,
            _in_quota: self.shared.take_from_quota(owner, bytes.max(1)).await?,
        })
    }

    /// What is left of the owner's quota, in bytes. `None` if there is no quota.
    pub async fn disk_room(&self, owner: &str) -> Result<Option<u64>, Error> {
        self.shared.disk_room(owner).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const QUOTA: u64 = 100 * MIB;

    #[test]
    fn a_large_write_must_fit_the_quota() {
        let usage = Usage {
            machines: 50 * MIB,
            rest: 30 * MIB,
        };
        assert!(Grace::default().allows(usage, 20 * MIB, QUOTA));
        assert!(!Grace::default().allows(usage, 21 * MIB, QUOTA));
    }

    #[test]
    fn however_far_past_the_quota_small_writes_go_on_for_a_while() {
        let mut grace = Grace::default();
        let mut allows = |rest| {
            grace.allows(
                Usage {
                    machines: 5 * QUOTA,
                    rest,
                },
                100,
                QUOTA,
            )
        };
        assert!(allows(30 * MIB));
        assert!(allows(33 * MIB));
        assert!(!allows(34 * MIB));
    }

    #[test]
    fn a_shared_file_counts_once_and_only_for_whoever_has_every_link() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["first", "second"].map(|name| root.path().join(name));
        let template = root.path().join("template");
        std::fs::write(&template, vec![1; 1 << 20]).unwrap();
        for folder in &folders {
            std::fs::create_dir(folder).unwrap();
            std::fs::hard_link(&template, folder.join("template.sqfs")).unwrap();
        }
        assert_eq!(bytes_in(&folders), 0);
        let size = layout::allocated(template.metadata());
        std::fs::remove_file(template).unwrap();
        assert_eq!(bytes_in(&folders), size);
    }
}
