//! Flushes, freezes and thaws a guest, for the steps that need its disk to be at rest.

use std::time::Duration;

use super::Task;
use crate::error::Error;
use crate::guest::Guest;

/// How long a guest may take to flush its disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(120);

impl Task {
    /// Has the guest do something that may need it to flush its disk. A delete cuts this short.
    pub(super) async fn with_guest<T>(
        &mut self,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let sandbox = self.sandbox.clone();
        let vm = &mut self.running()?.vm;
        tokio::select! {
            result = vm.run_with_timeout(FLUSH_TIMEOUT, work) => result,
            () = sandbox.deleted() => Err(sandbox.not_found()),
        }
    }

    pub(super) async fn sync_guest(&mut self) -> Result<(), Error> {
        self.with_guest(async |guest| guest.sync().await).await
    }

    /// Stops the guest's processes and its disk, until [`Task::thaw`].
    pub(super) async fn freeze(&mut self) -> Result<(), Error> {
        self.with_guest(async |guest| guest.freeze_with_disk().await)
            .await
    }

    /// Lets a guest that was frozen run again, and sets its clock. If that cannot be done, the
    /// sandbox has failed.
    pub(super) async fn thaw(&mut self) -> Result<(), Error> {
        match self.try_thaw().await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.fail_with(error).await),
        }
    }

    async fn try_thaw(&mut self) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        self.running()?.vm.resume().await?;
        self.with_guest(async |guest| guest.configure(|| sandbox.identity()).await)
            .await
    }

    /// Thaws the guest after a step that has failed with `cause`. If the cause is that the guest
    /// is lost or being deleted, the sandbox fails instead.
    pub(super) async fn thaw_after_error(&mut self, cause: &Error) -> Result<(), Error> {
        if matches!(cause, Error::Lost(_) | Error::NotFound(_)) {
            return Err(self.fail_with(cause.clone()).await);
        }
        self.thaw().await
    }
}
