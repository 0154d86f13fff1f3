//! Stores a sandbox's phase, from which the next server learns what this one meant to do.

use crate::error::{Error, host_io};
use crate::layout;
use crate::sandbox::Sandbox;
use crate::status::Phase;

/// The phase that is in a sandbox's row.
pub struct StoredPhase {
    current: Phase,
}

impl StoredPhase {
    pub fn new(current: Phase) -> Self {
        Self { current }
    }

    pub fn get(&self) -> Phase {
        self.current
    }

    /// Whether the sandbox has yet to run for its owner. Until then a crash discards its disk and
    /// RAM, so neither needs to be durable.
    pub fn is_provisional(&self) -> bool {
        matches!(self.current, Phase::Creating | Phase::New)
    }

    /// Stores the phase of a machine that is about to be used. For a provisional sandbox this
    /// first makes its files durable, and it must succeed.
    pub async fn commit(&mut self, sandbox: &Sandbox, phase: Phase) -> Result<(), Error> {
        if !self.is_provisional() {
            self.record(sandbox, phase, None).await;
            return Ok(());
        }
        let folder = sandbox.folder.clone();
        host_io(move || layout::make_durable(&folder)).await?;
        let store = &sandbox.shared.store;
        store
            .set_sandbox_phase(&sandbox.id, phase.name(), None)
            .await?;
        self.current = phase;
        Ok(())
    }

    /// Stores a phase if it can. A failure is no reason to stop, since the next server also looks
    /// at the files and processes.
    pub async fn record(&mut self, sandbox: &Sandbox, mut phase: Phase, failure: Option<&str>) {
        // Only a commit or a delete ends a provisional phase.
        if self.is_provisional() && phase != Phase::Deleting {
            phase = self.current;
        }
        if phase == self.current && failure.is_none() {
            return;
        }
        let store = &sandbox.shared.store;
        match store
            .set_sandbox_phase(&sandbox.id, phase.name(), failure)
            .await
        {
            Ok(()) => self.current = phase,
            Err(error) => tracing::warn!(phase = phase.name(), %error, "phase cannot be stored"),
        }
    }
}
