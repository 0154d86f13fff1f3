//! Brings the storage into line with a memory, and says how far behind it is.

use std::time::{Duration, Instant};

use super::mirror::UnrelatedHistory;
use super::{Job, Memory};
use crate::error::Result;
use crate::unsaved::Unsaved;

pub struct Status {
    pub head: String,
    pub bytes: u64,
    pub max_bytes: u64,
    pub zone: String,
    /// The URL or folder of the mirror.
    pub mirror: String,
    /// The URL or folder of the observations.
    pub observations: String,
    /// Whether the storage lacks a commit or an observation, or has something forgotten.
    pub is_behind: bool,
    /// When the mirror was last replaced, in Unix milliseconds.
    pub mirrored_at: Option<i64>,
    pub problems: Vec<String>,
}

impl Memory {
    pub fn status(&self) -> Status {
        let mut problems = self.problems();
        match self.unsaved() {
            Ok(unsaved) => problems.extend(unsaved.iter().map(Unsaved::notice)),
            Err(error) => problems.push(format!("the unsaved work cannot be listed: {error}")),
        }
        Status {
            head: self.head(),
            bytes: self.repository.size(),
            max_bytes: self.repository.max_size,
            zone: self.zone().iana_name().unwrap_or("UTC").to_owned(),
            mirror: self.storage().url(&self.mirror_prefix()),
            observations: self.storage().url(&self.observations_prefix()),
            is_behind: self.is_behind(),
            mirrored_at: self.record().mirrored.map(|(_commit, time)| time),
            problems,
        }
    }

    pub(crate) fn is_behind(&self) -> bool {
        let mirrored = self.record().mirrored;
        let is_mirrored = mirrored.is_some_and(|(commit, _time)| commit == self.head());
        !is_mirrored || self.has_unsent_observations() || self.is_forgetting()
    }

    /// Whether the storage has been behind for long enough. The first poll that finds it behind
    /// starts the wait.
    pub(crate) fn poll_mirror_due(&self) -> bool {
        if !self.is_behind() {
            self.runtime.lock().mirror_due = None;
            return false;
        }
        let scheduled = self.runtime.lock().mirror_due;
        let due = scheduled.unwrap_or_else(|| Instant::now() + self.mirror_delay());
        self.runtime.lock().mirror_due = Some(due);
        due <= Instant::now()
    }

    /// Each upload is the whole history, so a large one waits longer: a second for each MiB.
    fn mirror_delay(&self) -> Duration {
        let for_size = Duration::from_secs(self.repository.size() >> 20);
        self.settings.mirror_after.max(for_size)
    }

    /// Joins small packs, and updates the index ahead of the next search.
    pub(crate) async fn repack_and_index(&self) -> Result<()> {
        let repacked = self.repository.repack().await;
        let indexed = self.update_index().await;
        self.track(Job::Repository, repacked.and(indexed))
    }

    /// Brings the storage up to date now: observations, what is to be forgotten, and the mirror.
    pub async fn flush(&self) -> Result<()> {
        let storage = self.storage_lock.lock().await;
        let result = if storage.is_erased {
            Ok(())
        } else {
            self.update_storage().await
        };
        let result = self.track(Job::Mirror, result);
        self.runtime.lock().mirror_due = None;
        result
    }

    async fn update_storage(&self) -> Result<()> {
        let forgetting = self.forget_on_host().await?;
        self.send_observations().await?;
        self.update_mirror().await?;
        if let Some(plan) = forgetting {
            self.finish_forgetting(&plan).await?;
        }
        Ok(())
    }

    /// Merges what the mirror has into the repository, whether or not the two are related. Returns
    /// whether there is a mirror.
    pub async fn restore(&self) -> Result<bool> {
        let _storage = self.storage_lock.lock().await;
        self.forget_on_host().await?;
        self.merge_mirror(UnrelatedHistory::Merge).await
    }
}
