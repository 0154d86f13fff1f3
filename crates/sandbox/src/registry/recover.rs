//! Picks up the sandboxes and snapshots that an earlier server left.
//!
//! The files and the processes say how far that server got, and the stored phase says what it
//! meant to do.

use std::collections::HashMap;

use dormouse_base::SandboxId;
use dormouse_store::SandboxRow;
use dormouse_vmm::Machine;
use tracing::Instrument;

use super::Sandboxes;
use crate::error::Error;
use crate::sandbox::Hold;
use crate::spec::{SnapshotSpec, Spec};
use crate::status::{Phase, State, Status};
use crate::{layout, lifecycle};

impl Sandboxes {
    pub(super) async fn recover(&self) -> Result<(), Error> {
        self.recover_snapshots().await?;

        let store = &self.shared.store;
        let mut holds = HashMap::<SandboxId, Vec<Hold>>::new();
        for hold in store.all_holds().await? {
            holds.entry(hold.sandbox.clone()).or_default().push(hold);
        }
        for row in store.all_sandboxes::<Spec>().await? {
            let its_holds = holds.remove(&row.id).unwrap_or_default();
            self.recover_sandbox(row, its_holds).await?;
        }
        for (id, process) in store.all_abandoned_processes().await? {
            if let Ok(sandbox) = self.get(&id) {
                sandbox.remember_abandoned(process);
            }
        }
        Ok(())
    }

    /// Forgets the snapshots that a crash left half made or half deleted.
    async fn recover_snapshots(&self) -> Result<(), Error> {
        let settings = &self.shared.settings;
        let store = &self.shared.store;
        fs_err::create_dir_all(settings.snapshots_folder()).map_err(Error::host)?;
        for row in store.snapshots::<SnapshotSpec>(None).await? {
            if !settings.snapshot_folder(&row.id).exists() {
                store.remove_snapshot(&row.id).await?;
            }
        }
        Ok(())
    }

    async fn recover_sandbox(&self, row: SandboxRow<Spec>, holds: Vec<Hold>) -> Result<(), Error> {
        let mut phase = Phase::parse(&row.phase);
        let machine = self.recover_folder(&row, phase).await?;
        if row.spec.spare || (row.spec.throwaway && machine.is_none()) {
            phase = Phase::Deleting;
        }

        let has_ram = layout::has_ram(&self.shared.settings.sandbox_folder(&row.id));
        let state = match &machine {
            Some(_) if phase == Phase::In(State::Starting) => State::Starting,
            Some(_) => State::Awake,
            // If a sleeping sandbox's RAM has gone missing, the next wake says so.
            None if has_ram || phase == Phase::In(State::Asleep) => State::Asleep,
            None if row.failure.is_some() => State::Failed,
            None => State::Cold,
        };
        let mut status = Status::new(state);
        status.vmm_pid = machine.as_ref().map(Machine::pid);
        if state == State::Failed {
            status.failure.clone_from(&row.failure);
        }

        let is_phase_outdated = match phase {
            Phase::In(stored) => stored != state,
            Phase::Stopping => true,
            Phase::Creating | Phase::New | Phase::Deleting => false,
        };
        if machine.is_none() && is_phase_outdated {
            self.record_ended_machine(&row.id, &status).await;
            phase = Phase::In(state);
        }

        let (sandbox, task) = self.register(row, phase, status, holds);
        task.spawn_recovered(machine);

        // The job that a hold or a deadline is for goes on after a restart.
        let is_held = !sandbox.holds().is_empty() || sandbox.is_before_deadline();
        if state == State::Asleep && is_held {
            let span = lifecycle::span(&sandbox);
            let wake = async move {
                if let Err(error) = sandbox.wake().await {
                    tracing::warn!(%error, "held sandbox stays asleep after the restart");
                }
            };
            tokio::spawn(wake.instrument(span));
        }
        Ok(())
    }

    /// Clears a sandbox's folder of what is half done. Returns its machine, if that should go on.
    async fn recover_folder(
        &self,
        row: &SandboxRow<Spec>,
        phase: Phase,
    ) -> Result<Option<Machine>, Error> {
        let folder = self.shared.settings.sandbox_folder(&row.id);
        let mut machine = dormouse_vmm::adopt(&folder).await?;

        // A machine that stands beside its saved RAM has been paused since that was saved or
        // loaded, and that of a new sandbox has done no work. Neither has anything to lose.
        let is_disposable = layout::has_ram(&folder) || phase == Phase::New;
        if is_disposable && let Some(disposable) = machine.take() {
            disposable.kill().await;
        }
        if let Some(machine) = &machine
            && let Err(error) = machine.reapply_limits(row.spec.cpus, row.spec.ram_mib)
        {
            tracing::warn!(sandbox = %row.id, %error, "no cgroup limits until the next wake");
        }

        layout::discard_unpublished_ram(&folder);
        if phase == Phase::New {
            layout::reset(&folder).map_err(Error::host)?;
        }
        Ok(machine)
    }

    /// Stores and reports the status of a sandbox whose machine ended while no server was there,
    /// as it does when the host restarts.
    async fn record_ended_machine(&self, id: &SandboxId, status: &Status) {
        let state = status.state.name();
        tracing::info!(sandbox = %id, state, "sandbox changed while no server was running");
        let store = &self.shared.store;
        if let Err(error) = store
            .set_sandbox_phase(id, state, status.failure.as_deref())
            .await
        {
            tracing::warn!(sandbox = %id, %error, "phase cannot be stored");
        }
        self.shared.observer.changed(id, status).await;
    }
}
