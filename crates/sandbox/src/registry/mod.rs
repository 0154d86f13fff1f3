//! All of a home's sandboxes: makes them, finds them, and picks them up again when a server starts.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dormouse_api::home::SCRATCH;
use dormouse_base::{SandboxId, check_name};
use dormouse_gateway::Gateway;
use dormouse_image::Disks;
use dormouse_secrets::Secrets;
use dormouse_store::{SandboxRow, Store};
use dormouse_vmm::Machine;
use fs_err as fs;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::sync::{RwLock, watch};

use crate::capacity::{self, Capacity, Limits};
use crate::metrics::Metrics;
use crate::owner::{Owner, phase};
use crate::plan::Request;
use crate::quota::{self, Quota, Quotas};
use crate::scratch::Scratch;
use crate::shapes::{self, Shapes};
use crate::{
    Error, GuestConnection, GuestListener, Hold, MemorySync, Observer, Platform, Sandbox, Spec,
    State, Status, blocking, fault, identity, layout,
};

/// How many sandboxes save their RAM at once when the server stops.
const SLEEP_AT_ONCE: usize = 16;
/// How long a shutdown waits for a sandbox that is paused for want of disk. A stall outlasts its cause by up to 1.25 s.
const STALL_PATIENCE: Duration = Duration::from_secs(2);
const RISING_MS: i64 = 3_600_000;

pub struct Settings {
    /// Its folders `sandboxes`, `snapshots`, `shapes`, `spares`, `audit` and `scratch` are this crate's.
    pub home: PathBuf,
    pub idle: Duration,
    /// How long after its last use a guest's own work may keep it awake.
    pub background: Duration,
    pub cold_after: Duration,
    pub boot_timeout: Duration,
    /// Machines kept ready for each shape in use.
    pub pool: usize,
    /// Sleeping sandboxes kept ready for each purpose.
    pub spares: usize,
    pub limits: Limits,
    /// By user.
    pub quotas: HashMap<String, Quota>,
    pub meter: Arc<dyn crate::Meter>,
}

impl Settings {
    pub(crate) fn folder_of(&self, sandbox: &str) -> PathBuf {
        self.home.join("sandboxes").join(sandbox)
    }

    pub(crate) fn folder_of_audit(&self, sandbox: &str) -> PathBuf {
        self.home.join("audit").join(sandbox)
    }

    pub(crate) fn folder_of_snapshot(&self, snapshot: &str) -> PathBuf {
        self.home.join("snapshots").join(snapshot)
    }
}

pub(crate) struct Shared {
    pub settings: Settings,
    pub store: Store,
    pub platform: Arc<Platform>,
    pub gateway: Arc<Gateway>,
    pub observer: Arc<dyn Observer>,
    pub memory_sync: Arc<dyn MemorySync>,
    pub secrets: Secrets,
    pub guest_connections: mpsc::UnboundedSender<GuestConnection>,
    pub scratch: Scratch,
    pub shapes: Shapes,
    pub capacity: Capacity,
    pub quotas: Quotas,
    pub metrics: Metrics,
    /// True once the server is shutting down.
    pub closing: watch::Sender<bool>,
    pub gate: watch::Sender<crate::instant::Gate>,
    all: Mutex<HashMap<String, Arc<Sandbox>>>,
}

impl Shared {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Arc<Sandbox>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn everyone(&self) -> Vec<Arc<Sandbox>> {
        self.all().values().cloned().collect()
    }

    pub fn forget(&self, id: &str) {
        self.all().remove(id);
    }
}

/// What a sandbox's task calls, and waits for, as the sandbox starts and stops.
pub struct Hooks {
    pub observer: Arc<dyn Observer>,
    pub memory_sync: Arc<dyn MemorySync>,
}

pub struct Sandboxes {
    pub(crate) shared: Arc<Shared>,
    pub(crate) disks: Disks,
    /// Shared while a named snapshot is being copied from.
    pub(crate) snapshots: Arc<RwLock<()>>,
    /// Held while spares are being made. It has the keys of those that have failed lately, and when.
    pub(crate) stocking: tokio::sync::Mutex<HashMap<String, Instant>>,
}

pub(crate) fn new_row(owner: &str, name: Option<String>, spec: Spec) -> SandboxRow<Spec> {
    SandboxRow {
        id: SandboxId::generate(),
        owner: owner.into(),
        name,
        spec: Spec {
            machine_id: Some(identity::new_machine_id()),
            ..spec
        },
        phase: phase::CREATING.into(),
        failure: None,
        created_at: dormouse_base::now(),
    }
}

impl Sandboxes {
    /// Adopts the machines that an earlier server left running, and finishes or undoes what it left half done.
    pub async fn open(
        settings: Settings,
        store: Store,
        disks: Disks,
        platform: Arc<Platform>,
        gateway: Arc<Gateway>,
        hooks: Hooks,
    ) -> Result<(Self, GuestListener), Error> {
        let (guest_connections, listener) = mpsc::unbounded_channel();
        fs::create_dir_all(settings.folder_of("")).map_err(Error::host)?;
        let scratch = Scratch::open(settings.home.join(SCRATCH)).await?;
        let shared = Arc::new(Shared {
            shapes: Shapes::open(settings.home.join("shapes"), disks.clone(), settings.pool)?,
            capacity: Capacity::new(
                settings.limits,
                scratch.path().to_owned(),
                platform.cgroups.clone(),
            ),
            quotas: Quotas::new(settings.quotas.clone()),
            metrics: Metrics::default(),
            closing: watch::Sender::new(false),
            gate: watch::Sender::default(),
            all: Mutex::default(),
            guest_connections,
            secrets: Secrets::new(store.clone()),
            settings,
            store,
            platform,
            gateway,
            observer: hooks.observer,
            memory_sync: hooks.memory_sync,
            scratch,
        });
        let sandboxes = Self {
            shared: shared.clone(),
            disks,
            snapshots: Arc::default(),
            stocking: Default::default(),
        };
        sandboxes.recover_snapshots().await?;
        let mut holds = HashMap::<_, Vec<_>>::new();
        for hold in shared.store.all_holds().await? {
            holds.entry(hold.sandbox.clone()).or_default().push(hold);
        }
        for row in shared.store.all_sandboxes::<Spec>().await? {
            let holds = holds.remove(&row.id).unwrap_or_default();
            sandboxes.recover(row, holds).await?;
        }
        for (id, process) in shared.store.all_abandoned_processes().await? {
            if let Ok(sandbox) = sandboxes.get(&id) {
                sandbox.abandoned.send_modify(|all| all.push(process));
            }
        }
        tokio::spawn(capacity::keep_watch(Arc::downgrade(&shared)));
        tokio::spawn(quota::disk::keep_watch(Arc::downgrade(&shared)));
        tokio::spawn(shapes::keep_tidy(Arc::downgrade(&shared)));
        Ok((sandboxes, listener))
    }

    /// The files and the processes say how far an earlier server got; the stored phase says what it meant to do.
    async fn recover(&self, mut row: SandboxRow<Spec>, holds: Vec<Hold>) -> Result<(), Error> {
        let folder = self.shared.settings.folder_of(&row.id);
        let (saved, is_new) = (folder.join(layout::RAM).exists(), row.phase == phase::NEW);
        let mut machine = dormouse_vmm::adopt(&folder).await?;
        // One that stands beside its saved RAM has been paused since that was saved, or since it was loaded.
        if let Some(paused) = machine.take_if(|_| saved || is_new) {
            paused.kill().await;
        }
        if let Some(Err(error)) = machine
            .as_ref()
            .map(|machine| machine.reapply_limits(row.spec.cpus, row.spec.ram_mib))
        {
            tracing::warn!(
                "sandbox {} has no cgroup limits until its next wake: {error}",
                row.id
            );
        }
        layout::discard_unpublished(&folder);
        if is_new {
            layout::uproot(&folder).map_err(Error::host)?;
        }
        if row.spec.spare || (row.spec.throwaway && machine.is_none()) {
            row.phase = phase::DELETING.into();
        }
        let state = match &machine {
            Some(_) if row.phase == State::Starting.name() => State::Starting,
            Some(_) => State::Awake,
            // If its RAM has gone missing, the next wake says so.
            None if (saved && !is_new) || row.phase == State::Asleep.name() => State::Asleep,
            None if row.failure.is_some() => State::Failed,
            None => State::Cold,
        };
        let vmm_pid = machine.as_ref().map(Machine::pid);
        let status = Status {
            failure: row.failure.clone().filter(|_| state == State::Failed),
            vmm_pid,
            ..Status::new(state)
        };
        // Its VM ended while no server was there: with the host, say.
        let settled = [state.name(), phase::NEW, phase::CREATING, phase::DELETING]
            .contains(&row.phase.as_str());
        if machine.is_none() && !settled {
            self.shared
                .store
                .set_sandbox_phase(&row.id, state.name(), status.failure.as_deref())
                .await
                .ok();
            self.shared.observer.changed(&row.id, &status).await;
            row.phase = state.name().into();
        }
        let (sandbox, owner) = self.admit(row, status, holds);
        tokio::spawn(owner.take_over(machine));
        // The job that a hold is for goes on after a restart.
        if state == State::Asleep && (!sandbox.holds().is_empty() || sandbox.is_timed()) {
            tokio::spawn(async move { sandbox.wake().await.map(drop) });
        }
        Ok(())
    }

    fn admit(
        &self,
        row: SandboxRow<Spec>,
        status: Status,
        holds: Vec<Hold>,
    ) -> (Arc<Sandbox>, Owner) {
        let phase = row.phase.clone();
        let (sandbox, asks) = Sandbox::new(self.shared.clone(), row, status, holds);
        self.shared
            .all()
            .insert(sandbox.id.to_string(), sandbox.clone());
        if sandbox.lifetime().is_some() {
            tokio::spawn(crate::lifetime::keep_time(sandbox.clone()));
        }
        (sandbox.clone(), Owner::new(sandbox, asks, phase))
    }

    pub fn has_vms(&self) -> bool {
        self.shared.platform.driver().is_vm()
    }

    pub fn accelerated(&self) -> bool {
        self.shared.platform.driver().accelerated()
    }

    /// Refuses a spec that is past a limit, the driver's included.
    pub fn check(&self, spec: &Spec) -> Result<(), Error> {
        self.shared.platform.check_cpus(spec.cpus)?;
        spec.check()
    }

    /// Makes a sandbox that gets its disk and its machine at its first use.
    pub async fn create(
        &self,
        owner: &str,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        let link = self.link_disks();
        let fill =
            move |spec: &Spec, to: &Path| link(spec, to).and_then(|()| layout::make_durable(to));
        self.enrol(new_row(owner, name, spec), phase::NEW, fill)
            .await
    }

    /// Makes a sandbox that is running. If that fails or the server crashes first, nothing is left of it.
    pub async fn create_awake(
        &self,
        owner: &str,
        name: Option<String>,
        spec: Spec,
    ) -> Result<Arc<Sandbox>, Error> {
        self.create_awake_with(owner, name, spec, self.link_disks())
            .await
    }

    pub(crate) fn link_disks(&self) -> impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + use<> {
        let disks = self.disks.clone();
        move |spec, to| layout::link_disks(spec, to, |_, digest| disks.path(digest))
    }

    pub(crate) async fn create_awake_with(
        &self,
        owner: &str,
        name: Option<String>,
        spec: Spec,
        fill: impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        // Its time counts from when it is up, however long that takes.
        let lifetime = spec
            .lifetime
            .map(|lifetime| lifetime.running_for(lifetime.usual_ms + RISING_MS));
        let sandbox = self
            .enrol(
                new_row(owner, name, Spec { lifetime, ..spec }),
                phase::CREATING,
                fill,
            )
            .await?;
        let rise = async {
            let _lease = sandbox.wake().await?;
            if lifetime.is_some() {
                sandbox
                    .change_lifetime(|lifetime| Ok(lifetime.running_for(lifetime.usual_ms)))
                    .await?;
            }
            Ok(())
        };
        if let Err(error) = rise.await {
            let _ = sandbox.delete().await; // The caller never learns its id, and the first error is the one to report.
            return Err(error);
        }
        Ok(sandbox)
    }

    /// `fill` is given the new and empty folder. It is stored as `next` once that has been filled.
    pub(crate) async fn enrol(
        &self,
        mut row: SandboxRow<Spec>,
        next: &str,
        fill: impl FnOnce(&Spec, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Sandbox>, Error> {
        row.name.as_deref().map(check_name).transpose()?;
        self.check(&row.spec)?;
        self.shared.capacity.check_disk(0)?;
        self.shared.check_disk_quota(&row.owner, 0).await?;
        let store = &self.shared.store;
        store.add_sandbox(&row).await.map_err(|error| match error {
            dormouse_store::Error::Taken => Error::NameTaken(row.name.clone().unwrap_or_default()),
            error => error.into(),
        })?;

        let (folder, spec) = (self.shared.settings.folder_of(&row.id), row.spec.clone());
        let made = async {
            blocking(move || fs::create_dir(&folder).and_then(|()| fill(&spec, &folder))).await?;
            fault::step("create.filled")?;
            if next != row.phase {
                store.set_sandbox_phase(&row.id, next, None).await?;
                row.phase = next.into();
            }
            Ok(())
        };
        let made: Result<(), Error> = made.await;
        let state = if row.phase == State::Asleep.name() {
            State::Asleep
        } else {
            State::Cold
        };
        let (sandbox, owner) = self.admit(row, Status::new(state), Vec::new());
        tokio::spawn(owner.run());
        // A shutdown that began meanwhile has not seen this one.
        let refused = self.shared.closing.borrow().then_some(Error::ShuttingDown);
        if let Some(error) = made.err().or(refused) {
            let _ = sandbox.delete().await; // If this fails too, the next start sees to it.
            return Err(error);
        }
        Ok(sandbox)
    }

    /// By id, whoever owns it.
    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>, Error> {
        self.shared
            .all()
            .get(id)
            .cloned()
            .ok_or_else(|| Error::NotFound(id.to_owned()))
    }

    /// By id or name. Another user's is not found, and an end user's is found only by its id.
    pub fn find(&self, owner: &str, id_or_name: &str) -> Result<Arc<Sandbox>, Error> {
        self.find_for(owner, None, id_or_name)
    }

    /// Like [`Self::find`], but with an end user it finds only theirs. Each end user has names of their own.
    pub fn find_for(
        &self,
        owner: &str,
        end_user: Option<&str>,
        id_or_name: &str,
    ) -> Result<Arc<Sandbox>, Error> {
        let all = self.shared.all();
        let by_id = all
            .get(id_or_name)
            .filter(|sandbox| end_user.is_none() || sandbox.spec.end_user() == end_user);
        let by_name = all.values().filter(|sandbox| {
            sandbox.name.as_deref() == Some(id_or_name) && sandbox.spec.end_user() == end_user
        });
        let found = by_id
            .into_iter()
            .chain(by_name)
            .find(|sandbox| sandbox.is_seen_by(owner));
        found
            .cloned()
            .ok_or_else(|| Error::NotFound(id_or_name.to_owned()))
    }

    /// Whoever owns it.
    pub fn search(&self, is_it: impl Fn(&Sandbox) -> bool) -> Option<Arc<Sandbox>> {
        self.shared
            .everyone()
            .into_iter()
            .find(|sandbox| is_it(sandbox))
    }

    /// Oldest first.
    pub fn list(&self, owner: &str) -> Vec<Arc<Sandbox>> {
        let mut owned: Vec<_> = self
            .shared
            .all()
            .values()
            .filter(|sandbox| sandbox.is_seen_by(owner))
            .cloned()
            .collect();
        owned.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        owned
    }

    /// Frees the booted snapshots and the spares that no new sandbox is likely to have. Returns how many.
    pub async fn sweep(&self) -> usize {
        self.shared.sweep_shapes().await + self.shared.sweep_spares(self.shared.settings.cold_after)
    }

    /// Puts every sandbox to sleep. One that cannot flush for want of disk is left for the next server to adopt.
    /// Returns a line for the operator about each that has not stopped cleanly.
    pub async fn shut_down(&self) -> Vec<String> {
        self.shared.closing.send_replace(true);
        let (busy, idle): (Vec<_>, Vec<_>) = self
            .shared
            .everyone()
            .into_iter()
            .partition(|one| *one.leases.borrow() > 0);
        // Those with work spend most of their time waiting for it.
        let busy = futures_util::future::join_all(busy.into_iter().map(stop));
        let idle = futures_util::stream::iter(idle)
            .map(stop)
            .buffer_unordered(SLEEP_AT_ONCE)
            .collect::<Vec<_>>();
        let (busy, idle, ..) = tokio::join!(
            busy,
            idle,
            self.shared.shapes.pool.drain(None),
            self.shared.shapes.settle()
        );
        self.flush_audit().await;
        busy.into_iter().chain(idle).flatten().collect()
    }

    /// All that a server must do before it leaves its machines running for the next one.
    pub async fn flush_audit(&self) {
        for sandbox in self.shared.everyone() {
            sandbox.audit.flush().await;
        }
    }
}

/// Stops a sandbox for a shutdown. If that does not go cleanly, returns its name with the cause and the next step.
async fn stop(sandbox: Arc<Sandbox>) -> Option<String> {
    let was_awake = sandbox.status().state == State::Awake;
    let mut stopped = sandbox.ask(Request::Shutdown).await.map(drop);
    let is_stalled = matches!(stopped, Err(Error::Stalled));
    if is_stalled
        && tokio::time::timeout(STALL_PATIENCE, sandbox.unstalled())
            .await
            .is_ok()
    {
        stopped = sandbox.ask(Request::Shutdown).await.map(drop);
    }
    // A disk that is about to be deleted needs no flush, and so no room.
    let is_disposable = sandbox.spec.throwaway && !sandbox.may_have_unsaved_memory();
    let is_doomed = *sandbox.doomed.borrow();
    if stopped.is_err() && (is_disposable || is_doomed) {
        stopped = sandbox.delete().await;
    }

    let status = sandbox.status();
    let what = match stopped {
        Err(Error::Stalled) if status.vmm_pid.is_some() => {
            "is left running, with nothing lost: the host's disk is full or down to its reserve, so it cannot write out \
             its files; free some space, then run `dormouse up` and `dormouse down`"
                .to_owned()
        }
        Err(error) if status.vmm_pid.is_some() => {
            format!("is left running: {error}; to try again, run `dormouse up` and `dormouse down`")
        }
        _ if was_awake && status.state == State::Failed => {
            let failure = status.failure.unwrap_or_default();
            format!("has stopped, but keeps only the files that it had synced: {failure}; it boots at its next use")
        }
        _ => return None,
    };
    let line = match &sandbox.name {
        Some(name) => format!("sandbox `{name}` ({}) {what}", sandbox.id),
        None => format!("sandbox {} {what}", sandbox.id),
    };
    tracing::warn!("{line}");
    Some(line)
}
