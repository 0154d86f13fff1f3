//! Sandboxes that are made ahead of need and kept asleep, with some slow work already done in them.
//!
//! Unlike a shape, a spare is used once. So its programs share no random state or ids with another sandbox's, and it
//! can have its owner's placeholders and its own id from the start. Until it is used it is a folder with no row.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use dormouse_base::UserId;
use fs_err as fs;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::layout::{self, RAM};
use crate::quota::ledger::bytes_in;
use crate::registry::{self, Shared};
use crate::{Error, Lease, Sandbox, Sandboxes, Spec, State};

const ABOUT: &str = "spare.json";
/// In the saved RAM of a sandbox that was made from a spare, so that it goes at the first wake.
const UNTOUCHED: &str = "untouched";
/// How many purposes have spares. The oldest go first.
const MAX_PURPOSES: usize = 16;
/// Spares are made one at a time, so one that keeps failing would otherwise hold up everyone's.
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// A guest is quiet once its VMM takes less than a tenth of a CPU for this long.
const QUIET_FOR: Duration = Duration::from_millis(500);
const QUIET_PATIENCE: Duration = Duration::from_secs(60);

/// What a spare is wanted for.
pub struct Order {
    pub owner: UserId,
    /// A new spare replaces those of the same owner and purpose that differ from it.
    pub purpose: String,
    /// Its labels, metadata and memory play no part, and may differ between spare and sandbox.
    pub spec: Spec,
    /// Names the work that is done in it, and all that this depends on beside the spec.
    pub work: String,
}

#[derive(Serialize, Deserialize)]
struct About {
    id: String,
    machine_id: Option<String>,
    owner: UserId,
    purpose: String,
    key: String,
    made: SystemTime,
    /// What the work has left for whoever uses the spare.
    result: serde_json::Value,
}

struct Spare {
    folder: PathBuf,
    about: About,
}

impl Order {
    fn machine(&self) -> Spec {
        Spec {
            labels: Default::default(),
            metadata: Default::default(),
            memory: None,
            ..self.spec.clone()
        }
    }
}

impl Shared {
    fn spares_folder(&self) -> PathBuf {
        self.settings.home.join("spares")
    }

    /// The newest first. One that cannot be read is removed.
    fn spares(&self) -> Vec<Spare> {
        let mut all = Vec::new();
        for entry in fs::read_dir(self.spares_folder())
            .into_iter()
            .flatten()
            .flatten()
        {
            let folder = entry.path();
            let text = fs::read(folder.join(ABOUT)).unwrap_or_default();
            match serde_json::from_slice(&text) {
                Ok(about) => all.push(Spare { folder, about }),
                Err(_) => self.remove_spare(&folder),
            }
        }
        all.sort_by_key(|spare| std::cmp::Reverse(spare.about.made));
        all
    }

    fn remove_spare(&self, folder: &Path) {
        let _ = self.scratch.take(folder); // A new sandbox may have just taken it.
    }

    /// Removes those that are older than `age`, or past the limit. Returns how many.
    pub(crate) fn sweep_spares(&self, age: Duration) -> usize {
        let mut removed = 0;
        for (rank, spare) in self.spares().into_iter().enumerate() {
            let is_old = spare
                .about
                .made
                .elapsed()
                .is_ok_and(|elapsed| elapsed >= age);
            if is_old || rank >= MAX_PURPOSES * self.settings.spares {
                self.remove_spare(&spare.folder);
                removed += 1;
            }
        }
        removed
    }

    pub(crate) fn count_spares(&self) -> usize {
        self.spares().len()
    }

    /// Gives up the one that is being made, if any, so that a sandbox can have its RAM.
    pub(crate) async fn shed_spare(&self) -> bool {
        match self
            .everyone()
            .into_iter()
            .find(|sandbox| sandbox.spec.spare)
        {
            Some(spare) => spare.discard().await.is_ok(),
            None => false,
        }
    }

    /// Equal only for orders whose spares could stand in for each other.
    async fn key_of(&self, order: &Order) -> Result<String, Error> {
        let secrets = self
            .secrets
            .named(&order.owner, &order.spec.secrets)
            .await?;
        let placeholders: Vec<_> = secrets
            .iter()
            .map(|secret| (&secret.name, &secret.placeholder))
            .collect();
        let platform = self.platform.version().await?;
        let all = serde_json::json!([
            order.owner,
            order.machine(),
            order.work,
            placeholders,
            platform,
            self.gateway.ca_pem()
        ]);
        Ok(blake3::hash(all.to_string().as_bytes()).to_string())
    }
}

impl Sandboxes {
    fn keeps_spares(&self) -> bool {
        self.shared.settings.spares > 0 && self.has_vms()
    }

    /// Makes spares until there are enough, one at a time, and only in RAM that is free.
    /// Returns whether it has made any.
    pub async fn stock_spares<T, E, F>(
        &self,
        order: &Order,
        work: impl Fn(Lease) -> F,
    ) -> Result<bool, E>
    where
        T: Serialize,
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        if !self.keeps_spares() {
            return Ok(false);
        }
        let mut failures = self.stocking.lock().await;
        failures.retain(|_, failed| failed.elapsed() < RETRY_AFTER);
        let key = self.shared.key_of(order).await?;
        self.remove_spares_where(|about| {
            about.owner == order.owner && about.purpose == order.purpose && about.key != key
        });
        if failures.contains_key(&key) {
            return Ok(false);
        }
        // A spare that does not fit in its owner's quota would be removed as soon as it was made.
        let room = self.shared.disk_room(&order.owner).await?;
        if room.is_some_and(|room| (room >> 20) < order.spec.ram_mib) {
            return Ok(false);
        }
        let stocked = self
            .shared
            .spares()
            .iter()
            .filter(|spare| spare.about.key == key)
            .count();
        for _ in stocked..self.shared.settings.spares {
            let started = Instant::now();
            let spec = Spec {
                spare: true,
                throwaway: true,
                ..order.machine()
            };
            let sandbox = self.create(&order.owner, None, spec).await?;
            let mut closing = self.shared.closing.subscribe();
            let made = tokio::select! {
                made = self.make_spare(&sandbox, order, &key, &work) => made,
                _ = closing.wait_for(|&closing| closing) => Err(Error::ShuttingDown.into()),
            };
            // Its id must be free before a new sandbox can have it.
            let _ = sandbox.discard().await; // It may have been shed already.
            let folder = made.inspect_err(|_| {
                failures.insert(key.clone(), Instant::now());
            })?;
            let place = self.shared.spares_folder().join(&sandbox.id);
            fs::create_dir_all(self.shared.spares_folder()).map_err(Error::host)?;
            fs::rename(&*folder, place).map_err(Error::host)?;
            tracing::info!(purpose = order.purpose, elapsed = ?started.elapsed(), "a spare sandbox is ready");
        }
        self.shared.sweep_spares(self.shared.settings.cold_after);
        Ok(stocked < self.shared.settings.spares)
    }

    /// Returns the sandbox's folder, which it no longer has.
    async fn make_spare<T, E, F>(
        &self,
        sandbox: &Arc<Sandbox>,
        order: &Order,
        key: &str,
        work: impl Fn(Lease) -> F,
    ) -> Result<crate::ScratchFolder, E>
    where
        T: Serialize,
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let awake = sandbox.wake().await?;
        let result = work(Lease::new(sandbox.clone(), awake.guest.clone())).await?;
        // A program that has said that it is ready often goes on loading. What it does now, nobody waits for later.
        sandbox.wait_until_quiet().await;
        drop(awake);
        sandbox.sleep(false, false).await?;
        if sandbox.status().state != State::Asleep {
            return Err(Error::Lost("its RAM was not saved".into()).into());
        }

        let about = About {
            id: sandbox.id.to_string(),
            machine_id: sandbox.spec.machine_id.clone(),
            owner: order.owner.clone(),
            purpose: order.purpose.clone(),
            key: key.into(),
            made: SystemTime::now(),
            result: serde_json::json!(result),
        };
        let folder = self
            .shared
            .scratch
            .take(&sandbox.folder)
            .map_err(Error::host)?;
        fs::write(folder.join(ABOUT), serde_json::json!(about).to_string()).map_err(Error::host)?;
        Ok(folder)
    }

    /// Makes a sleeping sandbox of a spare, if there is one, and returns it with the result of the work.
    pub async fn create_from_spare<T: DeserializeOwned>(
        &self,
        order: &Order,
    ) -> Result<Option<(Arc<Sandbox>, T)>, Error> {
        let mut spares = if self.keeps_spares() {
            self.shared.spares()
        } else {
            Vec::new()
        };
        spares.retain(|spare| spare.about.owner == order.owner);
        if spares.is_empty() {
            return Ok(None);
        }
        let key = self.shared.key_of(order).await?;
        for Spare { folder, about } in spares.into_iter().filter(|spare| spare.about.key == key) {
            // Of those who want the same one, only one can move it.
            let Ok(folder) = self.shared.scratch.take(&folder) else {
                continue;
            };
            let Ok(result) = serde_json::from_value(about.result) else {
                continue;
            };
            // If a crash has undone its removal from here, it is a sandbox's already.
            if self.get(&about.id).is_ok() {
                continue;
            }
            let mut row = registry::new_row(&order.owner, None, order.spec.clone());
            row.id = about.id.into();
            row.spec.machine_id = about.machine_id;
            let fill = move |_: &Spec, to: &Path| {
                fs::remove_file(folder.join(ABOUT))?;
                fs::write(folder.join(RAM).join(UNTOUCHED), "")?;
                fs::rename(&*folder, to)?;
                layout::make_durable(to)
            };
            return Ok(Some((
                self.enrol(row, State::Asleep.name(), fill).await?,
                result,
            )));
        }
        Ok(None)
    }

    /// The owner and purpose of each spare, whether or not it still fits.
    pub fn purposes_of_spares(&self) -> BTreeSet<(UserId, String)> {
        self.shared
            .spares()
            .into_iter()
            .map(|spare| (spare.about.owner, spare.about.purpose))
            .collect()
    }

    /// For when nothing more will be made for that purpose.
    pub fn remove_spares(&self, owner: &str, purpose: &str) {
        self.remove_spares_where(|about| about.owner == owner && about.purpose == purpose);
    }

    /// Keeps the owner's newest spares that fit in `room` bytes, and removes the others. Returns the room that is left.
    pub fn trim_spares(&self, owner: &str, mut room: u64) -> u64 {
        for spare in self
            .shared
            .spares()
            .iter()
            .filter(|spare| spare.about.owner == owner)
        {
            let size = bytes_in(std::slice::from_ref(&spare.folder));
            if size <= room {
                room -= size;
            } else {
                self.shared.remove_spare(&spare.folder);
            }
        }
        room
    }

    fn remove_spares_where(&self, is_unwanted: impl Fn(&About) -> bool) {
        for spare in self
            .shared
            .spares()
            .iter()
            .filter(|spare| is_unwanted(&spare.about))
        {
            self.shared.remove_spare(&spare.folder);
        }
    }
}

impl Sandbox {
    /// Whether it was made from a spare and has not run since, so that nobody can have changed anything in it.
    pub fn is_untouched_spare(&self) -> bool {
        self.folder.join(RAM).join(UNTOUCHED).exists()
    }

    /// Returns once its guest takes little of a CPU, or is not running, or has stayed busy for a minute.
    pub async fn wait_until_quiet(&self) {
        let cpu_time = || {
            self.status()
                .vmm_pid
                .and_then(dormouse_vmm::usage_of)
                .unwrap_or_default()
                .cpu
        };
        let started = Instant::now();
        while started.elapsed() < QUIET_PATIENCE {
            let before = cpu_time();
            tokio::time::sleep(QUIET_FOR).await;
            if cpu_time().saturating_sub(before) < QUIET_FOR / 10 {
                return;
            }
        }
    }
}
