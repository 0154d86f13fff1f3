//! What each user may take of the host: awake sandboxes, their RAM, and disk.

pub(crate) mod disk;
pub(crate) mod ledger;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dormouse_base::SandboxId;
use serde::{Deserialize, Serialize};

use crate::registry::Shared;
use crate::{Error, Sandbox, Sandboxes, State};

/// `None` is no limit. A stored format: add fields, and change none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub awake: Option<u64>,
    /// The sizes of the awake sandboxes together.
    pub ram_mib: Option<u64>,
    /// All that the server stores for the user.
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
    rising: Vec<SandboxId>,
    /// By owner.
    accounts: HashMap<String, ledger::Account>,
}

/// Counts a sandbox as awake for as long as it lasts.
pub struct Admission(Arc<Sandbox>);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0
            .shared
            .quotas
            .book()
            .rising
            .retain(|id| *id != self.0.id);
    }
}

impl Quotas {
    pub fn new(by_owner: HashMap<String, Quota>) -> Self {
        Self(Mutex::new(Book {
            by_owner,
            ..Book::default()
        }))
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn of(&self, owner: &str) -> Quota {
        self.book().by_owner.get(owner).copied().unwrap_or_default()
    }
}

impl Shared {
    fn owned_by(&self, owner: &str) -> Vec<Arc<Sandbox>> {
        self.everyone()
            .into_iter()
            .filter(|sandbox| sandbox.is_seen_by(owner))
            .collect()
    }

    /// How many are awake, and their RAM.
    fn running(&self, book: &Book, owner: &str) -> (u64, u64) {
        let counts = |sandbox: &&Arc<Sandbox>| {
            matches!(
                sandbox.status.borrow().state,
                State::Starting | State::Awake
            ) || book.rising.contains(&sandbox.id)
        };
        self.owned_by(owner)
            .iter()
            .filter(counts)
            .fold((0, 0), |(count, ram), one| {
                (count + 1, ram + one.spec.ram_mib)
            })
    }

    /// Lets a sandbox that is not awake wake, and puts others of its owner's to sleep if it must.
    pub(crate) async fn admit(&self, sandbox: &Arc<Sandbox>) -> Result<Option<Admission>, Error> {
        let (owner, size) = (&sandbox.owner, sandbox.spec.ram_mib);
        let quota = self.quotas.of(owner);
        let fits = |count: u64, ram: u64| {
            quota.awake.is_none_or(|most| count < most)
                && quota.ram_mib.is_none_or(|most| ram + size <= most)
        };
        // A spare takes no place from its owner's sandboxes, but must be one that the owner could wake.
        if sandbox.spec.spare {
            return if fits(0, 0) {
                Ok(None)
            } else {
                Err(Error::Quota("it is larger than its owner's quota".into()))
            };
        }
        self.limit_disk_for_wake(sandbox).await?;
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
                let next =
                    "wait for work to finish, put a sandbox to sleep, or ask the operator for more";
                return Err(Error::Quota(
                    match quota.awake.filter(|&most| count >= most) {
                        Some(most) => format!(
                            "your quota of awake sandboxes is {most}, and none can sleep now; {next}"
                        ),
                        None => {
                            let most = quota.ram_mib.unwrap_or_default();
                            format!(
                                "this sandbox needs {size} MiB of RAM, and {ram} of your quota of {most} are in use; {next}"
                            )
                        }
                    },
                ));
            }
        }
    }
}

impl Sandboxes {
    /// It counts from the next wake, and for disk at once.
    pub fn set_quota(&self, owner: &str, quota: Quota) {
        self.shared
            .quotas
            .book()
            .by_owner
            .insert(owner.to_owned(), quota);
        if quota.disk_mib.is_none() {
            self.shared
                .owned_by(owner)
                .iter()
                .for_each(|sandbox| sandbox.set_disk_limit(None));
        }
    }

    pub fn owners_with_disk_quota(&self) -> Vec<String> {
        let book = self.shared.quotas.book();
        book.by_owner
            .iter()
            .filter(|(_, quota)| quota.disk_mib.is_some())
            .map(|(owner, _)| owner.clone())
            .collect()
    }

    pub fn quota_of(&self, owner: &str) -> Quota {
        self.shared.quotas.of(owner)
    }

    pub async fn quota(&self, owner: &str) -> Result<(Quota, Used), Error> {
        let (awake, ram_mib) = self.shared.running(&self.shared.quotas.book(), owner);
        let disk_mib = self.shared.disk_used_by(owner).await? >> 20;
        Ok((
            self.shared.quotas.of(owner),
            Used {
                awake,
                ram_mib,
                disk_mib,
            },
        ))
    }
}
