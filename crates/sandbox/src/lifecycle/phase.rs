//! The phase that is stored for a sandbox: a state's name, or what its task was doing should the server end first.

use crate::{Error, Sandbox, blocking, layout};

/// Nobody has been told of it yet, so a new server deletes it.
pub const CREATING: &str = "creating";
/// It has never run, and has no disk to keep.
pub const NEW: &str = "new";
pub const STOPPING: &str = "stopping";
pub const DELETING: &str = "deleting";

pub struct Phase(pub String);

impl Phase {
    /// While this is true a crash discards its disk and RAM, so neither needs to be durable.
    pub fn is_provisional(&self) -> bool {
        [CREATING, NEW].contains(&self.0.as_str())
    }

    /// Ends that, for a sandbox whose machine is about to be someone's.
    pub async fn commit(&mut self, sandbox: &Sandbox, phase: &str) -> Result<(), Error> {
        if !self.is_provisional() {
            self.record(sandbox, phase, None).await;
            return Ok(());
        }
        let folder = sandbox.folder.clone();
        blocking(move || layout::make_durable(&folder)).await?;
        sandbox
            .shared
            .store
            .set_sandbox_phase(&sandbox.id, phase, None)
            .await?;
        self.0 = phase.into();
        Ok(())
    }

    /// A phase that cannot be stored is no reason to stop: the next start looks at what is really there.
    pub async fn record(&mut self, sandbox: &Sandbox, phase: &str, failure: Option<&str>) {
        let phase = if self.is_provisional() && phase != DELETING {
            self.0.clone()
        } else {
            phase.to_owned()
        };
        if phase == self.0 && failure.is_none() {
            return;
        }
        match sandbox
            .shared
            .store
            .set_sandbox_phase(&sandbox.id, &phase, failure)
            .await
        {
            Ok(()) => self.0 = phase,
            Err(error) => tracing::warn!(
                "cannot store that sandbox {} is {phase}: {error}",
                sandbox.id
            ),
        }
    }
}
