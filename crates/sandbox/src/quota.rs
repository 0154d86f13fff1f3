//! What each user may take of the host: awake sandboxes, their RAM, and disk.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::layout::{self, DISK, RAM};
use crate::registry::Shared;
use crate::{Error, Sandbox, Sandboxes, SnapshotSpec, State};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How far a disk may grow while its owner is over: enough to boot, and to delete something.
const DISK_SLACK: u64 = 64 << 20;

/// `None` is no limit. A stored format: add fields, and change none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub awake: Option<u64>,
    /// The sizes of the awake sandboxes together.
    pub ram_mib: Option<u64>,
    /// What sandboxes and snapshots take of the host's disk, saved RAM too.
    pub disk_mib: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Used {
    pub awake: u64,
    pub ram_mib: u64,
    pub disk_mib: u64,
}

#[derive(Default)]
pub struct Quotas(Mutex<Book>);

#[derive(Default)]
struct Book {
    by_owner: HashMap<String, Quota>,
    /// Sandboxes that have been let in, and may not show as awake yet.
    rising: Vec<String>,
}

/// Counts a sandbox as awake for as long as it lasts.
pub struct Admission(Arc<Sandbox>);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.shared.quotas.book().rising.retain(|id| *id != self.0.id);
    }
}

impl Quotas {
    pub fn new(by_owner: HashMap<String, Quota>) -> Self {
        Self(Mutex::new(Book { by_owner, rising: Vec::new() }))
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn of(&self, owner: &str) -> Quota {
        self.book().by_owner.get(owner).copied().unwrap_or_default()
    }
}

/// Saved RAM that is shared with a template or a fork is left out.
fn bytes_in(folder: &Path) -> u64 {
    let ram = std::fs::read_dir(folder.join(RAM)).into_iter().flatten().flatten().flat_map(|file| file.metadata());
    let own: u64 = ram.filter(|about| about.nlink() == 1).map(|about| layout::allocated(Ok(about))).sum();
    own + layout::allocated(std::fs::metadata(folder.join(DISK)))
}

fn over_disk(used: u64, most: u64) -> String {
    format!(
        "your sandboxes and snapshots take {used} MiB of disk, and your quota is {most} MiB; delete files, sandboxes or \
         snapshots, or ask the operator for more"
    )
}

impl Shared {
    fn owned_by(&self, owner: &str) -> Vec<Arc<Sandbox>> {
        self.everyone().into_iter().filter(|sandbox| sandbox.is_seen_by(owner)).collect()
    }

    /// How many are awake, and their RAM.
    fn running(&self, book: &Book, owner: &str) -> (u64, u64) {
        let counts = |sandbox: &&Arc<Sandbox>| {
            matches!(sandbox.status.borrow().state, State::Starting | State::Awake) || book.rising.contains(&sandbox.id)
        };
        self.owned_by(owner).iter().filter(counts).fold((0, 0), |(count, ram), one| (count + 1, ram + one.spec.ram_mib))
    }

    async fn disk_mib(&self, owner: &str) -> Result<u64, Error> {
        let snapshots = self.store.snapshots::<SnapshotSpec>(Some(owner)).await?;
        let snapshots = snapshots.iter().map(|snapshot| self.settings.folder_of_snapshot(&snapshot.id));
        let folders: Vec<_> = snapshots.chain(self.owned_by(owner).iter().map(|one| one.folder.clone())).collect();
        crate::blocking(move || Ok(folders.iter().map(|folder| bytes_in(folder)).sum::<u64>() >> 20)).await
    }

    /// Refuses to let the owner have `bytes` more of disk.
    pub(crate) async fn check_disk_quota(&self, owner: &str, bytes: u64) -> Result<(), Error> {
        let Some(most) = self.quotas.of(owner).disk_mib else { return Ok(()) };
        match self.disk_mib(owner).await? {
            used if used + (bytes >> 20) < most => Ok(()),
            used if used < most => {
                Err(Error::Quota(format!("that needs {} MiB more; {}", bytes >> 20, over_disk(used, most))))
            }
            used => Err(Error::Quota(over_disk(used, most))),
        }
    }

    /// Lets a sandbox that is not awake wake, and puts others of its owner's to sleep if it must.
    pub(crate) async fn admit(&self, sandbox: &Arc<Sandbox>) -> Result<Option<Admission>, Error> {
        let (owner, size) = (&sandbox.owner, sandbox.spec.ram_mib);
        let quota = self.quotas.of(owner);
        let fits = |count: u64, ram: u64| {
            quota.awake.is_none_or(|most| count < most) && quota.ram_mib.is_none_or(|most| ram + size <= most)
        };
        // A spare takes no place from its owner's sandboxes, but must be one that the owner could wake.
        if sandbox.spec.spare {
            return if fits(0, 0) { Ok(None) } else { Err(Error::Quota("it is larger than its owner's quota".into())) };
        }
        // Over the quota it may still wake, so that files can be deleted in it.
        if let Some(most) = quota.disk_mib
            && let used = self.disk_mib(owner).await?
            && used > most.saturating_mul(2)
        {
            return Err(Error::Quota(format!("nothing wakes past twice the quota: {}", over_disk(used, most))));
        }
        if quota.awake.is_none() && quota.ram_mib.is_none() {
            return Ok(None);
        }
        loop {
            let (count, ram) = {
                let mut book = self.quotas.book();
                let (count, ram) = self.running(&book, owner);
                if fits(count, ram) {
                    book.rising.push(sandbox.id.clone());
                    return Ok(Some(Admission(sandbox.clone())));
                }
                (count, ram)
            };
            if !fits(0, 0) || !self.rest_one(self.owned_by(owner)).await {
                let next = "wait for work to finish, put a sandbox to sleep, or ask the operator for more";
                return Err(Error::Quota(match quota.awake.filter(|&most| count >= most) {
                    Some(most) => format!("your quota of awake sandboxes is {most}, and none can sleep now; {next}"),
                    None => {
                        let most = quota.ram_mib.unwrap_or_default();
                        format!(
                            "this sandbox needs {size} MiB of RAM, and {ram} of your quota of {most} are in use; {next}"
                        )
                    }
                }));
            }
        }
    }
}

impl Sandboxes {
    /// It counts from the next wake, and for disk at once.
    pub fn set_quota(&self, owner: &str, quota: Quota) {
        self.shared.quotas.book().by_owner.insert(owner.to_owned(), quota);
    }

    pub fn quota_of(&self, owner: &str) -> Quota {
        self.shared.quotas.of(owner)
    }

    pub async fn quota(&self, owner: &str) -> Result<(Quota, Used), Error> {
        let (awake, ram_mib) = self.shared.running(&self.shared.quotas.book(), owner);
        Ok((self.shared.quotas.of(owner), Used { awake, ram_mib, disk_mib: self.shared.disk_mib(owner).await? }))
    }
}

/// Stops sandboxes that go on writing while their owner is over. Runs for as long as the sandboxes are open.
pub(crate) async fn keep_watch(shared: Weak<Shared>) {
    // The size at which each running machine is stopped.
    let mut ceilings = HashMap::<(String, Option<u32>), u64>::new();
    while let Some(shared) = shared.upgrade() {
        let (quotas, mut kept) = (shared.quotas.book().by_owner.clone(), HashMap::new());
        for (owner, most) in quotas.into_iter().filter_map(|(owner, quota)| Some((owner, quota.disk_mib?))) {
            let mut awake = shared.owned_by(&owner);
            awake.retain(|sandbox| sandbox.status.borrow().state == State::Awake);
            if awake.is_empty() {
                continue;
            }
            let Some(used) = shared.disk_mib(&owner).await.ok().filter(|&used| used > most) else { continue };
            for sandbox in awake {
                let (size, id) = (sandbox.disk_used(), (sandbox.id.clone(), sandbox.status().vmm_pid));
                let mut ceiling = ceilings.get(&id).copied().unwrap_or(size + DISK_SLACK);
                if size > ceiling {
                    ceiling = u64::MAX;
                    tokio::spawn(async move {
                        sandbox.shared.metrics.trouble("over_quota");
                        sandbox
                            .notify(format!("the sandbox is stopped, with its files kept: {}", over_disk(used, most)))
                            .await;
                        sandbox.sleep(true, true).await
                    });
                }
                kept.insert(id, ceiling);
            }
        }
        ceilings = kept;
        drop(shared);
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
