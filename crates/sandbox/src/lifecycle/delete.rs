//! Deletes a sandbox. The row goes last, so the next server repeats a delete that was cut short.

use std::io;
use std::path::Path;

use super::{Resources, Task};
use crate::error::{Error, host_io};
use crate::status::{Phase, State, Status};
use crate::{fault, layout};

impl Task {
    pub(super) async fn destroy(&mut self) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        if self.phase.is_provisional() {
            // No caller has been let in yet, so the memory's clone has nothing new.
            sandbox.mark_memory_settled();
        }
        // If the host's disk is full this cannot be stored. Deleting is then the way out, so it
        // goes ahead.
        self.phase.record(&sandbox, Phase::Deleting, None).await;
        sandbox.mark_deleting();
        fault::step("delete.stored")?;

        if let Some(running) = self.take_machine() {
            running.vm.kill("it was deleted").await;
        }
        self.resources = Resources::Nothing;
        sandbox.status.send_replace(Status::new(State::Cold));
        self.leave_disk_to_backup().await;
        fault::step("delete.killed")?;

        sandbox.release_disk().await?;
        let folder = sandbox.folder.clone();
        host_io(move || remove_folder(&folder)).await?;
        sandbox.audit.remove().await.map_err(Error::host)?;
        fault::step("delete.removed")?;

        sandbox.shared.store.remove_sandbox(&sandbox.id).await?;
        sandbox.shared.sandboxes.lock().remove(&sandbox.id);
        self.is_deleted = true;
        Ok(())
    }
}

/// Tries twice, since the quota's watch may write a file into the folder while it is emptied.
fn remove_folder(folder: &Path) -> io::Result<()> {
    let remove = || layout::ignore_missing(fs_err::remove_dir_all(folder));
    remove().or_else(|_| remove())
}
