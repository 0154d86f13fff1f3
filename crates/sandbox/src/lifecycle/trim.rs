//! Gives the room of deleted files back to the host, on a VMM that passes no discards on.
//!
//! The guest says which blocks are free, so the host parses nothing. A guest that lies harms only its own disk.

use super::Owner;
use crate::layout::DISK;
use crate::{Error, blocking};

/// Less than this is not worth a pause.
const MIN_WASTE: u64 = 32 << 20;

impl Owner {
    /// Freezes the sandbox for the purpose, if there is enough to gain.
    pub(super) async fn trim(&mut self) -> Result<(), Error> {
        if !self.is_worth_trimming().await {
            return Ok(());
        }
        let trimmed = async {
            self.flush(async |guest| guest.freeze(true).await).await?;
            self.punch_free_blocks().await
        };
        let trimmed = trimmed.await;
        if let Err(error) = self.resume().await {
            self.fail(&error.to_string()).await;
        }
        trimmed
    }

    /// For a disk that is frozen for a sleep. A failure costs only room, so it is not passed on.
    pub(super) async fn trim_frozen(&mut self) {
        if self.sandbox.disk_limit().is_some()
            && let Ok(bytes) = self.flush(async |guest| guest.disk_used().await).await
        {
            self.sandbox.record_size_of_files(bytes);
        }
        if self.is_worth_trimming().await
            && let Err(error) = self.punch_free_blocks().await
        {
            tracing::warn!(
                "sandbox {} keeps the room of its deleted files: {error}",
                self.sandbox.id
            );
        }
    }

    async fn is_worth_trimming(&mut self) -> bool {
        let size = self.sandbox.disk_used();
        let Ok(running) = self.running() else {
            return false;
        };
        if running.vm.machine.discards() || size < MIN_WASTE {
            return false;
        }
        let lasting_waste = running.lasting_waste;
        self.waste()
            .await
            .is_ok_and(|waste| waste >= lasting_waste + MIN_WASTE)
    }

    /// What the disk takes on the host beyond its files.
    async fn waste(&mut self) -> Result<u64, Error> {
        let used = self.flush(async |guest| guest.disk_used().await).await?;
        Ok(self.sandbox.disk_used().saturating_sub(used))
    }

    async fn punch_free_blocks(&mut self) -> Result<(), Error> {
        let extents = self.flush(async |guest| guest.free_extents().await).await?;
        let path = self.sandbox.folder.join(DISK);
        blocking(move || {
            let disk = fs_err::File::options().write(true).open(path)?;
            for extent in extents {
                dormouse_vmm::punch_hole(
                    &disk,
                    extent.offset..extent.offset.saturating_add(extent.length),
                );
            }
            Ok(())
        })
        .await?;
        self.running()?.lasting_waste = self.waste().await?;
        Ok(())
    }
}
