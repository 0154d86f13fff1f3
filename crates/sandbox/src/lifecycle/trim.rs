//! Gives the room of deleted files back to the host, on a VM that passes no discards on.
//!
//! The guest says which blocks are free, so the host parses nothing. A guest that lies harms only
//! its own disk.

use super::Task;
use crate::error::{Error, host_io};
use crate::layout::DISK;

/// Less waste than this is not worth a pause.
const MIN_WASTE: u64 = 32 << 20;

impl Task {
    /// Freezes the guest and trims its disk, if there is enough to gain.
    pub(super) async fn trim(&mut self) -> Result<(), Error> {
        if !self.is_worth_trimming().await {
            return Ok(());
        }
        let trimmed = self.freeze_and_trim().await;
        // A failure shows in the sandbox's status.
        let _ = self.thaw().await;
        trimmed
    }

    async fn freeze_and_trim(&mut self) -> Result<(), Error> {
        self.freeze().await?;
        self.punch_free_blocks().await
    }

    /// Trims a disk that is frozen for a sleep. A failure costs only room, so it is not passed on.
    pub(super) async fn trim_frozen(&mut self) {
        if self.sandbox.disk_limit().is_some()
            && let Ok(bytes) = self.size_of_files().await
        {
            self.sandbox.record_size_of_files(bytes);
        }
        if self.is_worth_trimming().await
            && let Err(error) = self.punch_free_blocks().await
        {
            tracing::warn!(%error, "sandbox keeps the room of its deleted files");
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
        let threshold = running.waste_after_trim + MIN_WASTE;
        self.waste().await.is_ok_and(|waste| waste >= threshold)
    }

    async fn size_of_files(&mut self) -> Result<u64, Error> {
        self.with_guest(async |guest| guest.disk_used().await).await
    }

    /// What the disk takes on the host beyond its files.
    async fn waste(&mut self) -> Result<u64, Error> {
        let files = self.size_of_files().await?;
        Ok(self.sandbox.disk_used().saturating_sub(files))
    }

    async fn punch_free_blocks(&mut self) -> Result<(), Error> {
        let extents = self
            .with_guest(async |guest| guest.free_extents().await)
            .await?;
        let path = self.sandbox.folder.join(DISK);
        host_io(move || {
            let disk = fs_err::File::options().write(true).open(path)?;
            for extent in extents {
                let end = extent.offset.saturating_add(extent.length);
                dormouse_vmm::punch_hole(&disk, extent.offset..end);
            }
            Ok(())
        })
        .await?;

        let waste = self.waste().await?;
        self.running()?.waste_after_trim = waste;
        Ok(())
    }
}
