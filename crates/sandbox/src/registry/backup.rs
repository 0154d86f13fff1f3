//! Gives a backup files that stay still while it reads them.
//!
//! The disks of many sandboxes are fixed as of one instant, without being copied all at once:
//!
//! 1. The gate closes. No sandbox's task begins another step, so no turn starts.
//! 2. Each sandbox that has a chat or a memory reports a standstill. One at work freezes first.
//! 3. The backup takes its snapshot of the database and of the memories.
//! 4. The backup claims the disks of those sandboxes, and the gate opens.
//!
//! A frozen sandbox then copies its disk and goes on. Any other does so only if it is used before
//! the backup has read its disk. So a disk never shows a turn, or a change of its memory, that the
//! backup's records lack.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use dormouse_base::{SandboxId, SnapshotId};
use dormouse_store::SandboxRow;
use fs_err as fs;
use futures_util::future::join_all;

use super::Sandboxes;
use crate::error::{Error, host_io};
use crate::layout;
use crate::plan::Request;
use crate::sandbox::{BackupClaim, Gate, Sandbox, Shared};
use crate::scratch::ScratchFolder;
use crate::spec::Spec;
use crate::status::Phase;

/// What a backup must hold of a sandbox.
pub enum Disks {
    /// The sandbox has never run, so it has only its read-only disks, which are in this folder.
    ReadOnly(ScratchFolder),
    All(BackupClaim),
}

/// Keeps the gate closed for as long as it exists.
pub struct ClosedGate {
    shared: Arc<Shared>,
}

impl ClosedGate {
    /// Claims the disks, and opens the gate. Call this after the snapshot of the database.
    pub async fn claim_disks(self) -> Result<HashMap<SandboxId, BackupClaim>, Error> {
        // A sandbox that has got its first chat since the gate closed has begun no turn, since
        // that takes a step.
        let mut claims = HashMap::new();
        for sandbox in sandboxes_to_stop(&self.shared).await? {
            claims.insert(sandbox.id.clone(), BackupClaim::new(sandbox));
        }
        Ok(claims)
    }
}

impl Drop for ClosedGate {
    fn drop(&mut self) {
        self.shared.gate.send_replace(Gate::Open);
    }
}

impl Sandboxes {
    /// Waits for the steps that are under way in the sandboxes that a backup must stop. This
    /// holds no other caller up.
    pub async fn wait_for_steps(&self) -> Result<(), Error> {
        let sandboxes = sandboxes_to_stop(&self.shared).await?;
        join_all(
            sandboxes
                .iter()
                .map(|sandbox| sandbox.request(Request::Wait)),
        )
        .await;
        Ok(())
    }

    /// Closes the gate, and returns once no turn can make progress in any sandbox.
    ///
    /// That may take as long as a boot, and every caller waits meanwhile, so give it a timeout.
    /// Only one backup may call this at a time.
    pub async fn stand_still(&self) -> Result<ClosedGate, Error> {
        let shared = &self.shared;
        shared.gate.send_replace(Gate::Closed);
        let standstill = ClosedGate {
            shared: shared.clone(),
        };

        let sandboxes = sandboxes_to_stop(shared).await?;
        let with_turns = shared.store.sandboxes_with_work().await?;
        let with_turns: HashSet<_> = with_turns.into_iter().collect();
        let mut wanted = HashMap::new();
        for sandbox in &sandboxes {
            wanted.insert(sandbox.id.clone(), with_turns.contains(&sandbox.id));
        }
        shared.gate.send_replace(Gate::Holding(Arc::new(wanted)));

        for sandbox in sandboxes {
            wait_for_standstill(&sandbox).await?;
        }
        Ok(standstill)
    }

    /// Links the files of the home's folder `name` into the same place under `to`.
    pub async fn hold_folder(&self, name: &str, to: &Path) -> Result<(), Error> {
        let from = self.shared.settings.home.join(name);
        let to = to.join(name);
        host_io(move || layout::ignore_missing(link_tree(&from, &to))).await
    }

    /// Links a snapshot's files into a scratch folder. Returns `None` if it has been deleted.
    pub async fn copy_snapshot(&self, id: &SnapshotId) -> Result<Option<ScratchFolder>, Error> {
        let _reading = self.snapshot_lock.read().await;
        let from = self.shared.settings.snapshot_folder(id);
        if !from.exists() {
            return Ok(None);
        }
        let copy = self.scratch()?;
        let to = copy.to_path_buf();
        host_io(move || link_tree(&from, &to)).await?;
        Ok(Some(copy))
    }

    /// The disks of the sandbox that `row` describes, in a copy of the database. `claim` is the
    /// one from that copy's instant, if there is one. Otherwise the disk is taken as it is now.
    pub fn disks_for_backup(
        &self,
        row: &SandboxRow<Spec>,
        claim: Option<BackupClaim>,
    ) -> Result<Disks, Error> {
        let phase = Phase::parse(&row.phase);
        if row.spec.throwaway || matches!(phase, Phase::Creating | Phase::Deleting) {
            return Err(Error::NotFound(row.id.to_string()));
        }
        if phase == Phase::New {
            return Ok(Disks::ReadOnly(self.link_read_only_disks_of(row)?));
        }
        match claim {
            Some(claim) => Ok(Disks::All(claim)),
            None => Ok(Disks::All(BackupClaim::new(self.get(&row.id)?))),
        }
    }

    fn link_read_only_disks_of(&self, row: &SandboxRow<Spec>) -> Result<ScratchFolder, Error> {
        let sandbox = self.get(&row.id)?;
        let links = self.scratch()?;
        match layout::share_read_only_disks(&row.spec, &sandbox.folder, &links) {
            Ok(()) => Ok(links),
            Err(_) if sandbox.is_being_deleted() => Err(sandbox.not_found()),
            Err(error) => Err(Error::host(error)),
        }
    }
}

/// The sandboxes whose disks must agree with a backup's other records.
async fn sandboxes_to_stop(shared: &Shared) -> Result<Vec<Arc<Sandbox>>, Error> {
    let with_chats = shared.store.sandboxes_with_chats().await?;
    let with_chats: HashSet<_> = with_chats.into_iter().collect();
    let mut sandboxes = shared.all_sandboxes();
    sandboxes.retain(|sandbox| sandbox.spec.memory.is_some() || with_chats.contains(&sandbox.id));
    sandboxes.retain(|sandbox| !sandbox.spec.throwaway && !sandbox.spec.spare);
    Ok(sandboxes)
}

/// Waits for a sandbox's task to report from the gate.
async fn wait_for_standstill(sandbox: &Sandbox) -> Result<(), Error> {
    let mut reports = sandbox.standstill.subscribe();
    tokio::select! {
        biased;
        () = sandbox.deleted() => Ok(()),
        () = sandbox.stalled() => Err(Error::Stalled),
        Ok(report) = reports.wait_for(Option::is_some) => report.clone().unwrap_or(Ok(())),
    }
}

/// Links a tree of files that never change. It skips those that `to` has already, and those that
/// are removed meanwhile.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let name = entry.file_name();
        // A name that starts with a dot is that of a file which is being written.
        if name.as_encoded_bytes().starts_with(b".") {
            continue;
        }

        let source = entry.path();
        let target = to.join(name);
        if source.is_dir() {
            layout::ignore_missing(link_tree(&source, &target))?;
        } else if !target.exists() {
            layout::ignore_missing(dormouse_image::link_or_copy(&source, &target))?;
        }
    }
    Ok(())
}
