//! Creates sandboxes. The row is stored before the folder is made, so that the next server can
//! remove whatever a crash leaves.

use std::io;
use std::path::Path;
use std::sync::Arc;

use dormouse_base::{SandboxId, UserId, check_name};
use dormouse_store::SandboxRow;

use super::Sandboxes;
use crate::error::{Error, host_io};
use crate::sandbox::Sandbox;
use crate::spec::Spec;
use crate::status::{Phase, State, Status};
use crate::{fault, identity, layout};

/// What is added to a new sandbox's deadline while it starts, so that it does not expire then.
const START_ALLOWANCE_MS: i64 = 3_600_000;

/// The row of a sandbox that is about to be created.
pub fn new_row(owner: &UserId, name: Option<String>, mut spec: Spec) -> SandboxRow<Spec> {
    spec.machine_id = Some(identity::new_machine_id());
    SandboxRow {
        id: SandboxId::generate(),
        owner: owner.clone(),
        name,
        spec,
        phase: Phase::Creating.name().into(),
        failure: None,
        created_at: dormouse_base::now(),
    }
}

impl Sandboxes {
    /// Makes a sandbox that gets its disk and its machine at its first use.
    pub async fn create(
        &self,
        owner: &UserId,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        let link_disks = self.disk_linker();
        let fill = move |spec: &Spec, to: &Path| {
            link_disks(spec, to)?;
            layout::make_durable(to)
        };
        self.add(new_row(owner, name, spec), Phase::New, fill).await
    }

    /// Makes a sandbox that is running. If that fails, or the server crashes first, nothing is
    /// left of it.
    pub async fn create_awake(
        &self,
        owner: &UserId,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        self.create_awake_with(owner, name, spec, self.disk_linker())
            .await
    }

    /// A function that links a spec's read-only disks from the home's store into a folder.
    pub(super) fn disk_linker(&self) -> impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + use<> {
        let disks = self.shared.disks.clone();
        move |spec, to| layout::link_read_only_disks(spec, to, |digest| disks.path(digest))
    }

    /// Makes a running sandbox whose new and empty folder is filled by `fill`.
    pub(super) async fn create_awake_with(
        &self,
        owner: &UserId,
        name: Option<String>,
        mut spec: Spec,
        fill: impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        if let Some(lifetime) = &mut spec.lifetime {
            *lifetime = lifetime.running_for(lifetime.usual_ms + START_ALLOWANCE_MS);
        }
        let row = new_row(owner, name, spec);
        let sandbox = self.add(row, Phase::Creating, fill).await?;
        if let Err(error) = start_first_run(&sandbox).await {
            // The caller never learns the sandbox's id, so nobody else would delete it.
            delete_unfinished(&sandbox).await;
            return Err(error);
        }
        Ok(sandbox)
    }

    /// Stores a sandbox, makes its folder and starts its task. `fill` is given the new and empty
    /// folder, and `filled_phase` is stored once it has succeeded.
    pub(super) async fn add(
        &self,
        row: SandboxRow<Spec>,
        filled_phase: Phase,
        fill: impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        self.check_and_store(&row).await?;
        let filled = self.make_folder(&row, filled_phase, fill).await;

        // Even after a failure the sandbox gets a task, since that is what deletes it.
        let phase = if filled.is_ok() {
            filled_phase
        } else {
            Phase::Creating
        };
        let state = match phase {
            Phase::In(state) => state,
            _ => State::Cold,
        };
        let (sandbox, task) = self.register(row, phase, Status::new(state), Vec::new());
        task.spawn();

        let error = match filled {
            Err(error) => error,
            // A shutdown that began meanwhile has not seen this sandbox.
            Ok(()) if self.shared.is_shutting_down() => Error::ShuttingDown,
            Ok(()) => {
                tracing::info!(sandbox = %sandbox.id, user = %sandbox.owner, "sandbox created");
                return Ok(sandbox);
            }
        };
        delete_unfinished(&sandbox).await;
        Err(error)
    }

    async fn check_and_store(&self, row: &SandboxRow<Spec>) -> Result<(), Error> {
        if let Some(name) = &row.name {
            check_name(name)?;
        }
        self.check(&row.spec)?;
        self.shared.capacity.check_disk(0)?;
        self.shared.check_disk_quota(&row.owner, 0).await?;

        match self.shared.store.add_sandbox(row).await {
            Ok(()) => Ok(()),
            Err(dormouse_store::Error::Taken) => {
                Err(Error::NameTaken(row.name.clone().unwrap_or_default()))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn make_folder(
        &self,
        row: &SandboxRow<Spec>,
        filled_phase: Phase,
        fill: impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let folder = self.shared.settings.sandbox_folder(&row.id);
        let spec = row.spec.clone();
        host_io(move || {
            fs_err::create_dir(&folder)?;
            fill(&spec, &folder)
        })
        .await?;
        fault::step("create.filled")?;

        if filled_phase != Phase::Creating {
            let store = &self.shared.store;
            store
                .set_sandbox_phase(&row.id, filled_phase.name(), None)
                .await?;
        }
        Ok(())
    }
}

/// Wakes a new sandbox. Its lifetime counts from when it is up, however long that takes.
async fn start_first_run(sandbox: &Sandbox) -> Result<(), Error> {
    let _lease = sandbox.wake().await?;
    if sandbox.lifetime().is_some() {
        sandbox
            .change_lifetime(|lifetime| Ok(lifetime.running_for(lifetime.usual_ms)))
            .await?;
    }
    Ok(())
}

/// Deletes a sandbox whose creation has failed. That first error is the one to report, so a
/// failure here is only logged, and the next start sees to it.
async fn delete_unfinished(sandbox: &Sandbox) {
    if let Err(error) = sandbox.delete().await {
        tracing::warn!(sandbox = %sandbox.id, %error, "unfinished sandbox cannot be deleted");
    }
}
