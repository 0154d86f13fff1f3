//! Spares: sandboxes that are made ahead of need and kept asleep, with some slow work done in them.
//!
//! Unlike a shape, a spare is used once. So its programs share no random state or ids with another
//! sandbox's, and it can have its owner's placeholders and its own id from the start. Until it is
//! used, it is a folder with no row.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use dormouse_base::{SandboxId, UserId, canonical_json};
use fs_err as fs;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::create::new_row;
use crate::disk_usage;
use crate::error::Error;
use crate::layout::{self, RAM, UNTOUCHED};
use crate::plan::Request;
use crate::sandbox::{Lease, Sandbox, Shared};
use crate::scratch::ScratchFolder;
use crate::spec::Spec;
use crate::status::{Phase, State};

/// The file in a spare's folder that holds its [`Record`].
const RECORD_FILE: &str = "spare.json";
/// How many purposes have spares. The oldest spares go first.
const MAX_PURPOSES: usize = 16;
/// How long a spare that has failed is not tried again. Spares are made one at a time, so one that
/// keeps failing would otherwise hold up everyone's.
const RETRY_DELAY: Duration = Duration::from_secs(600);

/// What a spare is wanted for.
pub struct SpareRequest {
    pub owner: UserId,
    /// A new spare replaces those of the same owner and purpose that differ from it.
    pub purpose: String,
    /// The spec's labels, metadata and memory play no part, and may differ between the spare and
    /// the sandbox that is made from it.
    pub spec: Spec,
    /// Names the work that is done in the spare, and all that this depends on beside the spec.
    pub work: String,
}

impl SpareRequest {
    /// The order's spec without the parts that a spare does not depend on.
    fn machine_spec(&self) -> Spec {
        Spec {
            labels: BTreeMap::new(),
            metadata: BTreeMap::new(),
            memory: None,
            ..self.spec.clone()
        }
    }
}

/// What is stored about a spare, in place of a row.
#[derive(Serialize, Deserialize)]
struct Record {
    id: SandboxId,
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
    record: Record,
}

/// All spares, the newest first. One whose record cannot be read is removed.
fn list(shared: &Shared) -> Vec<Spare> {
    let Ok(entries) = fs::read_dir(shared.settings.spares_folder()) else {
        return Vec::new();
    };
    let mut spares = Vec::new();
    for entry in entries.flatten() {
        let folder = entry.path();
        let json = fs::read(folder.join(RECORD_FILE)).unwrap_or_default();
        match serde_json::from_slice(&json) {
            Ok(record) => spares.push(Spare { folder, record }),
            Err(_) => remove(shared, &folder),
        }
    }
    spares.sort_by_key(|spare| Reverse(spare.record.made));
    spares
}

fn remove(shared: &Shared, folder: &Path) {
    // This fails if a new sandbox has just taken the spare.
    let _ = shared.scratch.take(folder);
}

pub fn count(shared: &Shared) -> usize {
    list(shared).len()
}

/// Removes the spares that are older than saved RAM may be, or past the limit. Returns how many.
pub fn sweep(shared: &Shared) -> usize {
    let max_age = shared.settings.cold_after;
    let max_count = MAX_PURPOSES * shared.settings.spares;
    let mut removed = 0;
    for (rank, spare) in list(shared).into_iter().enumerate() {
        let is_old = spare.record.made.elapsed().is_ok_and(|age| age >= max_age);
        if is_old || rank >= max_count {
            remove(shared, &spare.folder);
            removed += 1;
        }
    }
    removed
}

impl Sandboxes {
    fn keeps_spares(&self) -> bool {
        self.shared.settings.spares > 0 && self.has_vms()
    }

    /// A key that is equal only for orders whose spares could stand in for each other.
    async fn spare_key(&self, request: &SpareRequest) -> Result<String, Error> {
        let shared = &self.shared;
        let secrets = shared
            .secrets
            .named(&request.owner, &request.spec.secrets)
            .await?;
        let placeholders: Vec<_> = secrets
            .iter()
            .map(|secret| (&secret.name, &secret.placeholder))
            .collect();
        let platform = shared.platform.version().await?;
        let inputs = (
            &request.owner,
            request.machine_spec(),
            &request.work,
            placeholders,
            platform,
            shared.gateway.ca_pem(),
        );
        Ok(blake3::hash(canonical_json(&inputs).as_bytes()).to_string())
    }

    /// Makes spares until there are enough, one at a time, and only in RAM that is free. `work`
    /// runs in each. Returns whether any was made.
    pub async fn stock_spares<T, E, F>(
        &self,
        request: &SpareRequest,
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
        let mut failures = self.failed_spares.lock().await;
        failures.retain(|_, failed_at| failed_at.elapsed() < RETRY_DELAY);
        let key = self.spare_key(request).await?;
        self.remove_spares_where(|record| {
            record.owner == request.owner && record.purpose == request.purpose && record.key != key
        });
        if failures.contains_key(&key) || !self.has_quota_for_spare(request).await? {
            return Ok(false);
        }

        let missing = self.missing_spares(&key);
        for _ in 0..missing {
            let started = Instant::now();
            let spec = Spec {
                spare: true,
                throwaway: true,
                ..request.machine_spec()
            };
            let sandbox = self.create(&request.owner, None, spec).await?;
            let made = tokio::select! {
                made = self.make_spare(&sandbox, request, &key, &work) => made,
                () = self.shared.shutting_down() => Err(Error::ShuttingDown.into()),
            };
            // The id must be free before a new sandbox can have it. This fails if the spare has
            // been evicted already.
            let _ = sandbox.discard().await;

            if made.is_err() {
                failures.insert(key.clone(), Instant::now());
            }
            self.add_to_stock(&sandbox.id, made?)?;
            let elapsed = started.elapsed();
            tracing::info!(
                purpose = request.purpose,
                ?elapsed,
                "a spare sandbox is ready"
            );
        }
        sweep(&self.shared);
        Ok(missing > 0)
    }

    /// A spare that does not fit in its owner's quota would be removed as soon as it was made.
    async fn has_quota_for_spare(&self, request: &SpareRequest) -> Result<bool, Error> {
        let room = self.shared.disk_room(&request.owner).await?;
        Ok(room.is_none_or(|room| (room >> 20) >= request.spec.ram_mib))
    }

    /// How many more spares with this key there should be.
    fn missing_spares(&self, key: &str) -> usize {
        let spares = list(&self.shared);
        let stocked = spares
            .iter()
            .filter(|spare| spare.record.key == key)
            .count();
        self.shared.settings.spares.saturating_sub(stocked)
    }

    /// Does the work in `sandbox` and puts it to sleep. Returns its folder, which is taken away
    /// from it.
    async fn make_spare<T, E, F>(
        &self,
        sandbox: &Arc<Sandbox>,
        request: &SpareRequest,
        key: &str,
        work: impl Fn(Lease) -> F,
    ) -> Result<ScratchFolder, E>
    where
        T: Serialize,
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let lease = sandbox.wake().await?;
        let result = work(Lease::new(sandbox.clone(), lease.guest.clone())).await?;
        // A program that has said that it is ready often goes on loading. What it does now, nobody
        // has to wait for later.
        sandbox.wait_until_quiet().await;
        drop(lease);

        let sleep = Request::Sleep {
            force: false,
            cold: false,
        };
        sandbox.request(sleep).await?;
        if sandbox.state() != State::Asleep {
            return Err(Error::Lost("its RAM was not saved".into()).into());
        }

        let record = Record {
            id: sandbox.id.clone(),
            machine_id: sandbox.spec.machine_id.clone(),
            owner: request.owner.clone(),
            purpose: request.purpose.clone(),
            key: key.into(),
            made: SystemTime::now(),
            result: serde_json::json!(result),
        };
        let folder = self
            .shared
            .scratch
            .take(&sandbox.folder)
            .map_err(Error::host)?;
        fs::write(folder.join(RECORD_FILE), canonical_json(&record)).map_err(Error::host)?;
        Ok(folder)
    }

    fn add_to_stock(&self, id: &SandboxId, folder: ScratchFolder) -> Result<(), Error> {
        let stock = self.shared.settings.spares_folder();
        fs::create_dir_all(&stock).map_err(Error::host)?;
        fs::rename(&*folder, stock.join(id)).map_err(Error::host)
    }

    /// Turns a spare into a sleeping sandbox, if there is one for the order. Returns the sandbox
    /// with the result of the work that was done in it.
    pub async fn create_from_spare<T: DeserializeOwned>(
        &self,
        request: &SpareRequest,
    ) -> Result<Option<(Arc<Sandbox>, T)>, Error> {
        if !self.keeps_spares() {
            return Ok(None);
        }
        let mut spares = list(&self.shared);
        spares.retain(|spare| spare.record.owner == request.owner);
        if spares.is_empty() {
            return Ok(None);
        }
        let key = self.spare_key(request).await?;
        spares.retain(|spare| spare.record.key == key);

        for Spare { folder, record } in spares {
            // Of the callers that want the same spare, only one can move it.
            let Ok(folder) = self.shared.scratch.take(&folder) else {
                continue;
            };
            let Ok(result) = serde_json::from_value(record.result) else {
                continue;
            };
            // If a crash has undone the spare's removal from the stock, it is a sandbox already.
            if self.get(&record.id).is_ok() {
                continue;
            }

            let mut row = new_row(&request.owner, None, request.spec.clone());
            row.id = record.id;
            row.spec.machine_id = record.machine_id;
            let fill = move |_: &Spec, to: &Path| {
                fs::remove_file(folder.join(RECORD_FILE))?;
                fs::write(folder.join(RAM).join(UNTOUCHED), "")?;
                fs::rename(&*folder, to)?;
                layout::make_durable(to)
            };
            let sandbox = self.add(row, Phase::In(State::Asleep), fill).await?;
            return Ok(Some((sandbox, result)));
        }
        Ok(None)
    }

    /// The owner and purpose of each spare, whether or not it still fits an order.
    pub fn purposes_of_spares(&self) -> BTreeSet<(UserId, String)> {
        list(&self.shared)
            .into_iter()
            .map(|spare| (spare.record.owner, spare.record.purpose))
            .collect()
    }

    /// Removes the spares of a purpose for which no more sandboxes will be made.
    pub fn remove_spares(&self, owner: &UserId, purpose: &str) {
        self.remove_spares_where(|record| record.owner == *owner && record.purpose == purpose);
    }

    /// Keeps the owner's newest spares that fit in `room` bytes, and removes the others. Returns
    /// the room that is left.
    pub fn trim_spares(&self, owner: &UserId, mut room: u64) -> u64 {
        for spare in list(&self.shared) {
            if spare.record.owner != *owner {
                continue;
            }
            let size = disk_usage::of_folders(std::slice::from_ref(&spare.folder));
            if size <= room {
                room -= size;
            } else {
                remove(&self.shared, &spare.folder);
            }
        }
        room
    }

    fn remove_spares_where(&self, is_unwanted: impl Fn(&Record) -> bool) {
        for spare in list(&self.shared) {
            if is_unwanted(&spare.record) {
                remove(&self.shared, &spare.folder);
            }
        }
    }
}
