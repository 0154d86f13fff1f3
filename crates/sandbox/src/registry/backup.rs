//! Copies of sandboxes and snapshots that stay still while a backup reads them.

use std::io;
use std::path::Path;

use dormouse_store::SandboxRow;
use fs_err as fs;

use crate::owner::phase;
use crate::{Claim, Error, Sandboxes, ScratchFolder, Spec, blocking, layout};

/// For files that never change. Those that `to` has already, and those that go meanwhile, are passed over.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (entry, is_missing) = (entry?, |error: &io::Error| {
            error.kind() == io::ErrorKind::NotFound
        });
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        let linked = match entry.file_name().as_encoded_bytes() {
            [b'.', ..] => Ok(()), // It is being written.
            _ if from.is_dir() => link_tree(&from, &to),
            _ if to.exists() => Ok(()),
            _ => dormouse_image::link_or_copy(&from, &to),
        };
        linked.or_else(|error| {
            if is_missing(&error) {
                Ok(())
            } else {
                Err(error)
            }
        })?;
    }
    Ok(())
}

/// What a backup must hold of a sandbox.
pub enum Disks {
    /// It has never run, so it has only its read-only disks, which are in this folder.
    ReadOnly(ScratchFolder),
    All(Claim),
}

impl Sandboxes {
    /// On the home's disk. The next start removes it, if nothing else has.
    pub fn scratch(&self) -> Result<ScratchFolder, Error> {
        self.shared.scratch.folder()
    }

    /// Links the files of the home's folder `name` into the same place under `to`.
    pub async fn hold_folder(&self, name: &str, to: &Path) -> Result<(), Error> {
        let (from, to) = (self.shared.settings.home.join(name), to.join(name));
        blocking(move || layout::unless_missing(link_tree(&from, &to))).await
    }

    /// `None` if it has been deleted.
    pub async fn copy_snapshot(&self, id: &str) -> Result<Option<ScratchFolder>, Error> {
        let (_keep, from, copy) = (
            self.snapshots.read().await,
            self.snapshot_folder(id),
            self.scratch()?,
        );
        let to = copy.to_path_buf();
        Ok(
            blocking(move || from.exists().then(|| link_tree(&from, &to)).transpose())
                .await?
                .map(|()| copy),
        )
    }

    /// The disks of the sandbox that `row` describes, in a copy of the database. `claim` is the one from that copy's
    /// instant, if there is any; otherwise the disk is taken as it is now.
    pub fn disks_for_backup(
        &self,
        row: &SandboxRow<Spec>,
        claim: Option<Claim>,
    ) -> Result<Disks, Error> {
        if row.spec.throwaway || [phase::CREATING, phase::DELETING].contains(&&*row.phase) {
            return Err(Error::NotFound(row.id.to_string()));
        }
        if row.phase != phase::NEW {
            return Ok(Disks::All(
                claim.map_or_else(|| self.get(&row.id).map(Claim::new), Ok)?,
            ));
        }
        let sandbox = self.get(&row.id)?;
        let links = self.scratch()?;
        match layout::share_disks(&row.spec, &sandbox.folder, &links) {
            Ok(()) => Ok(Disks::ReadOnly(links)),
            Err(_) if *sandbox.doomed.borrow() => Err(sandbox.gone()),
            Err(error) => Err(Error::host(error)),
        }
    }
}
