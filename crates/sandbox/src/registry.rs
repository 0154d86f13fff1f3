//! All of a home's sandboxes: makes them, finds them, and picks them up again when a server starts.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dormouse_gateway::Gateway;
use dormouse_image::Disks;
use dormouse_store::{SandboxRow, Store};
use dormouse_vmm::Machine;
use fs_err as fs;

use crate::owner::Owner;
use crate::plan::Request;
use crate::{Error, Observer, Platform, Sandbox, SecretSpec, Spec, State, Status, check_name};

/// Stored phases beside the states' names: what a task was doing, should the server end before it has finished.
const CREATING: &str = "creating";
pub(crate) const STOPPING: &str = "stopping";
pub(crate) const DELETING: &str = "deleting";

pub struct Settings {
    /// Holds a folder for each sandbox.
    pub folder: PathBuf,
    pub idle: Duration,
    pub boot_timeout: Duration,
}

pub(crate) struct Shared {
    pub settings: Settings,
    pub store: Store,
    pub platform: Arc<Platform>,
    pub gateway: Arc<Gateway>,
    pub observer: Arc<dyn Observer>,
    all: Mutex<HashMap<String, Arc<Sandbox>>>,
}

impl Shared {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Arc<Sandbox>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self, id: &str) {
        self.all().remove(id);
    }
}

pub struct Sandboxes {
    shared: Arc<Shared>,
    disks: Disks,
    shutting_down: AtomicBool,
}

/// The files in a sandbox's folder, in the order of its drives: the writable disk, the template, the extra disks.
pub(crate) fn disk_files(spec: &Spec) -> impl Iterator<Item = String> {
    let extra = (0..spec.extra_disks.len()).map(|index| format!("extra-{index}.sqfs"));
    ["disk.ext4".to_owned(), "template.sqfs".to_owned()].into_iter().chain(extra)
}

impl Sandboxes {
    /// Adopts the machines that an earlier server left running, and finishes what it left half done.
    pub async fn open(
        settings: Settings,
        store: Store,
        disks: Disks,
        platform: Arc<Platform>,
        gateway: Arc<Gateway>,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, Error> {
        fs::create_dir_all(&settings.folder).map_err(Error::host)?;
        let shared = Arc::new(Shared { settings, store, platform, gateway, observer, all: Mutex::default() });
        let sandboxes = Self { shared: shared.clone(), disks, shutting_down: AtomicBool::new(false) };
        for row in shared.store.all_sandboxes::<Spec>().await? {
            let machine =
                shared.platform.driver().adopt(&shared.settings.folder.join(&row.id)).await.map_err(Error::host)?;
            let unfinished = match row.phase.as_str() {
                CREATING | DELETING => Some(Request::Delete),
                _ if row.spec.throwaway && machine.is_none() => Some(Request::Delete),
                STOPPING => Some(Request::Sleep { force: true }),
                _ => None,
            };
            let state = match &machine {
                Some(_) if row.phase == State::Starting.name() => State::Starting,
                Some(_) => State::Awake,
                None if row.failure.is_some() => State::Failed,
                None => State::Cold,
            };
            let status = Status {
                failure: row.failure.clone(),
                vmm_pid: machine.as_ref().map(|machine| machine.pid()),
                ..Status::new(state)
            };
            // Its VM ended while no server was there: with the host, say.
            if state == State::Cold && unfinished != Some(Request::Delete) && row.phase != state.name() {
                shared.store.set_sandbox_phase(&row.id, state.name(), None).await.ok();
                shared.observer.changed(&row.spec, &status).await;
            }
            sandboxes.admit(row, status, machine, unfinished);
        }
        Ok(sandboxes)
    }

    fn admit(
        &self,
        row: SandboxRow<Spec>,
        status: Status,
        machine: Option<Box<dyn Machine>>,
        unfinished: Option<Request>,
    ) -> Arc<Sandbox> {
        let (sandbox, asks) = Sandbox::new(self.shared.clone(), row, status);
        self.shared.all().insert(sandbox.id.clone(), sandbox.clone());
        tokio::spawn(Owner::new(sandbox.clone()).run(asks, machine, unfinished));
        sandbox
    }

    pub fn accelerated(&self) -> bool {
        self.shared.platform.driver().accelerated()
    }

    /// Refuses a name that is not one of the owner's secrets.
    pub async fn check_secrets(&self, owner: &str, names: &[String]) -> Result<(), Error> {
        let secrets = self.shared.store.secrets::<SecretSpec>(owner).await?;
        match names.iter().find(|&name| !secrets.iter().any(|secret| secret.name == *name)) {
            Some(name) => Err(Error::Invalid(format!(
                "there is no secret named `{name}`; make it with `dormouse secret set {name} --host HOST`"
            ))),
            None => Ok(()),
        }
    }

    /// Makes a cold sandbox.
    pub async fn create(&self, owner: &str, name: Option<String>, spec: Spec) -> Result<Arc<Sandbox>, Error> {
        name.as_deref().map(check_name).transpose()?;
        spec.check()?;
        let (id, created_at) = (dormouse_store::new_id('s'), dormouse_store::now());
        let row =
            SandboxRow { id, owner: owner.to_owned(), name, spec, phase: CREATING.into(), failure: None, created_at };
        let store = &self.shared.store;
        store.add_sandbox(&row).await.map_err(|error| match error {
            dormouse_store::Error::Taken => Error::NameTaken(row.name.clone().unwrap_or_default()),
            error => error.into(),
        })?;

        let (folder, spec, disks) = (self.shared.settings.folder.join(&row.id), row.spec.clone(), self.disks.clone());
        let made = async {
            tokio::task::spawn_blocking(move || make_disks(&folder, &spec, &disks))
                .await
                .map_err(Error::host)?
                .map_err(Error::host)?;
            Ok(store.set_sandbox_phase(&row.id, State::Cold.name(), None).await?)
        };
        let made = made.await;
        let sandbox = self.admit(row, Status::new(State::Cold), None, None);
        // A shutdown that began meanwhile has not seen this one.
        let refused = self.shutting_down.load(Ordering::SeqCst).then_some(Error::ShuttingDown);
        if let Some(error) = made.err().or(refused) {
            let _ = sandbox.delete().await; // If this fails too, the next start sees to it.
            return Err(error);
        }
        Ok(sandbox)
    }

    /// By id, whoever owns it.
    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>, Error> {
        self.shared.all().get(id).cloned().ok_or_else(|| Error::NotFound(id.to_owned()))
    }

    /// By id or name. Another user's is not found.
    pub fn find(&self, owner: &str, id_or_name: &str) -> Result<Arc<Sandbox>, Error> {
        let by_name = || self.list(owner).into_iter().find(|sandbox| sandbox.name.as_deref() == Some(id_or_name));
        let found = self.get(id_or_name).ok().filter(|sandbox| sandbox.owner == owner).or_else(by_name);
        found.ok_or_else(|| Error::NotFound(id_or_name.to_owned()))
    }

    /// Oldest first.
    pub fn list(&self, owner: &str) -> Vec<Arc<Sandbox>> {
        let mut owned: Vec<_> = self.shared.all().values().filter(|sandbox| sandbox.owner == owner).cloned().collect();
        owned.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        owned
    }

    /// Puts every sandbox to sleep. One that cannot flush for want of disk is left for the next server to adopt.
    pub async fn shut_down(&self) {
        self.shutting_down.store(true, Ordering::SeqCst);
        let all: Vec<_> = self.shared.all().values().cloned().collect();
        futures_util::future::join_all(all.iter().map(async |sandbox| {
            if let Err(error @ Error::Stalled) = sandbox.ask(Request::Shutdown).await {
                tracing::warn!("sandbox {} is left running: {error}", sandbox.id);
            }
        }))
        .await;
    }
}

fn make_disks(folder: &std::path::Path, spec: &Spec, disks: &Disks) -> anyhow::Result<()> {
    fs::create_dir(folder)?;
    let mut files = disk_files(spec).map(|file| folder.join(file));
    files.next().iter().try_for_each(|file| dormouse_image::blank_disk(file, spec.disk_mib << 20))?;
    let digests = std::iter::once(&spec.template_digest).chain(spec.extra_disks.iter().map(|disk| &disk.digest));
    for (digest, file) in digests.zip(files) {
        dormouse_image::link_or_copy(&disks.path(digest), &file)?;
    }
    Ok(folder.ancestors().take(2).try_for_each(|folder| fs::File::open(folder)?.sync_all())?)
}
