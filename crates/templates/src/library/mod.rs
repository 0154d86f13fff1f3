//! Keeps disks under names, and removes the disks that no name leads to.
//!
//! Invariant: whoever makes a disk holds [`Library::pin_disks`] until that disk has its name.

mod built_in;
mod harnesses;
mod names;
mod skills;

use std::path::PathBuf;

use dormouse_base::{UserId, blocking};
use dormouse_image::{Cache, Disks};
use dormouse_store::{Store, Table};
use serde::Serialize;
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};

pub use self::harnesses::Harness;
use crate::Error;

pub struct Library {
    pub(crate) store: Store,
    pub(crate) disks: Disks,
    cache: Cache,
    /// The user who owns what is built in or installed, which every user may use.
    operator: UserId,
    /// Held for reading by builds, and for writing by a sweep.
    sweep_lock: RwLock<()>,
    /// Has a folder of skills' archives for each user.
    skills_folder: PathBuf,
    /// Held from reading a user's skills until the change to them is stored.
    skills_lock: Mutex<()>,
}

impl Library {
    pub fn new(
        store: Store,
        cache: Cache,
        disks: Disks,
        operator: UserId,
        skills_folder: PathBuf,
    ) -> Self {
        Self {
            store,
            disks,
            cache,
            operator,
            sweep_lock: RwLock::default(),
            skills_folder,
            skills_lock: Mutex::default(),
        }
    }

    pub fn is_operator(&self, user: &UserId) -> bool {
        *user == self.operator
    }

    /// Keeps sweeps from removing any disk until the guard is dropped.
    pub(crate) async fn pin_disks(&self) -> RwLockReadGuard<'_, ()> {
        self.sweep_lock.read().await
    }

    /// Runs `make` on a thread that may block, and stores its result as the operator's.
    async fn build_shared<T: Serialize + Send + 'static>(
        &self,
        table: Table,
        name: &str,
        make: impl FnOnce(&Cache, &Disks) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<(), Error> {
        let pinned = self.pin_disks().await;
        let cache = self.cache.clone();
        let disks = self.disks.clone();
        let span = tracing::info_span!("build", build = name);
        let make_in_span = move || span.in_scope(|| log_build(|| make(&cache, &disks)));

        let spec = blocking(make_in_span)
            .await
            .map_err(|source| Error::Build {
                name: name.to_owned(),
                source,
            })?;
        self.store
            .upsert(table, &self.operator, name, &spec)
            .await?;

        drop(pinned);
        self.sweep().await?;
        Ok(())
    }

    /// Removes the disks that have no name, and returns how many.
    ///
    /// While a build is under way this does nothing, since that build will sweep when it ends.
    pub async fn sweep(&self) -> Result<usize, Error> {
        let Ok(_sweeping) = self.sweep_lock.try_write() else {
            return Ok(0);
        };
        let named = self.named_digests().await?;
        let removed = self
            .disks
            .keep_only(&named)
            .map_err(dormouse_store::Error::from)?;
        Ok(removed)
    }

    async fn named_digests(&self) -> Result<Vec<String>, Error> {
        let mut digests = Vec::new();
        for harness in self.harnesses().await? {
            digests.push(harness.spec.digest);
        }
        for user in self.store.users().await? {
            for version in self.own_versions(&user.id).await? {
                digests.push(version.spec.digest);
                digests.extend(version.spec.weights.map(|weights| weights.digest));
            }
            let skills = self.skills(&user.id).await?;
            digests.extend(skills.digest);
        }
        Ok(digests)
    }
}

fn log_build<T>(build: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    tracing::info!("build started");
    let result = build();
    match &result {
        Ok(_) => tracing::info!("build done"),
        // The causes may quote a registry's address with the operator's credentials in it.
        Err(_) => tracing::warn!("build failed"),
    }
    result
}
