//! The handle on one sandbox: its record, its status, and the ways of asking its task for a step.
//!
//! A handle never starts or ends a machine itself. It sends a [`Request`] to the task in
//! `lifecycle`, of which it knows only the inbox. The parts of this module each add one subject
//! to [`Sandbox`], and `shared` has what all the handles of a home have in common.

mod abandoned;
mod claim;
mod egress;
mod holds;
mod hooks;
mod ingress;
mod lease;
mod lifetime;
mod memory;
mod policy;
mod services;
mod shared;
mod usage;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dormouse_base::{CredentialId, SandboxId, UserId};
use dormouse_gateway::audit;
use dormouse_link::message::Identity;
use dormouse_store::SandboxRow;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::Instant;

pub use self::claim::BackupClaim;
use self::claim::CopySlot;
pub use self::holds::Hold;
pub use self::hooks::{HookError, Hooks, MemorySync, Observer};
pub use self::ingress::Visit;
pub use self::lease::Lease;
pub use self::memory::KEPT_DISK_LABEL;
pub use self::policy::PolicyDraft;
use self::policy::PolicyState;
pub use self::services::{GuestConnection, GuestListener, HostService, MEMORY_HOST, STORAGE_HOST};
use self::shared::DiskLimit;
pub use self::shared::{Gate, PooledVm, QuotaReservation, SMALL_WRITE, ShapeSpec, Shared};
use self::usage::History;
pub use self::usage::Sample;
use crate::error::{Error, MAX_VISITS};
use crate::layout::{RAM, UNTOUCHED};
use crate::plan::Request;
use crate::spec::{Lifetime, Spec};
use crate::status::{State, Status};
use crate::{disk_usage, environment, identity};

const INBOX_SIZE: usize = 64;

/// How [`Sandbox::sleep`] stops a sandbox.
#[derive(Debug, Clone, Copy)]
pub struct SleepOptions {
    /// Whether work in progress is cut short. Otherwise the sleep waits a little for that work,
    /// and is refused if some remains.
    pub force: bool,
    /// Whether the sandbox discards its RAM and keeps only its disk.
    pub cold: bool,
}

/// A request on its way to a sandbox's task.
pub(crate) struct Message {
    pub request: Request,
    /// Where the files go, for [`Request::Copy`] and [`Request::Lend`].
    pub destination: Option<Destination>,
    pub sent_at: Instant,
    pub reply: oneshot::Sender<Result<Reply, Error>>,
}

/// An empty folder that is to be filled with a sandbox's files.
pub(crate) struct Destination {
    pub folder: PathBuf,
    pub with_ram: bool,
}

impl Destination {
    pub fn disks_only(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            with_ram: false,
        }
    }
}

/// What a sandbox's task answers. Each field belongs to one kind of request.
#[derive(Default)]
pub(crate) struct Reply {
    /// The lease on the running guest, if the request was to use the sandbox.
    pub lease: Option<Lease>,
    /// What went wrong while the sandbox woke, if a request to use it had to wake it.
    pub notice: Option<String>,
    /// How long the guest's processes were frozen, if the request was to copy the sandbox.
    pub paused: Duration,
}

pub struct Sandbox {
    pub id: SandboxId,
    pub owner: UserId,
    pub name: Option<String>,
    /// The stored spec, with its policy and lifetime left empty since those can change. Ask
    /// [`Sandbox::policy`] and [`Sandbox::lifetime`] for them.
    pub spec: Spec,
    pub audit: Arc<audit::Log>,
    pub created_at: i64,
    pub(crate) folder: PathBuf,
    pub(crate) shared: Arc<Shared>,
    pub(crate) status: watch::Sender<Status>,
    /// How many leases are keeping the sandbox awake.
    pub(crate) leases: watch::Sender<usize>,
    /// Set while the task waits at a backup's gate: whether the sandbox has come to a standstill.
    pub(crate) standstill: watch::Sender<Option<Result<(), Error>>>,
    inbox: mpsc::Sender<Message>,
    /// Set at the start of a delete, so that the delete need not wait for a boot or a halt.
    deleting: watch::Sender<bool>,
    policy: PolicyState,
    lifetime: watch::Sender<Option<Lifetime>>,
    /// Held through each change of the lifetime, so that a deadline and a request never cross.
    changing_lifetime: tokio::sync::Mutex<()>,
    /// A permit for each further connection to the sandbox's ports.
    visits: Arc<Semaphore>,
    /// Alive while a backup has yet to read the disk as it is now.
    backup_claim: Mutex<Weak<CopySlot>>,
    disk_limit: watch::Sender<Option<DiskLimit>>,
    holds: Mutex<Vec<Hold>>,
    /// The ids of the processes that are to be ended as soon as the sandbox runs.
    abandoned: watch::Sender<Vec<String>>,
    history: Mutex<History>,
    /// Whether the work in the sandbox's clone of its memory is on the host or has been given up,
    /// so that the disk may be removed.
    is_memory_settled: AtomicBool,
    last_used: Mutex<Instant>,
    last_visitor: Mutex<Option<CredentialId>>,
}

impl Sandbox {
    /// Makes the handle, and the inbox for its task.
    pub(crate) fn new(
        shared: Arc<Shared>,
        row: SandboxRow<Spec>,
        status: Status,
        holds: Vec<Hold>,
    ) -> (Arc<Self>, mpsc::Receiver<Message>) {
        let (sender, inbox) = mpsc::channel(INBOX_SIZE);
        let mut spec = row.spec;
        let policy = std::mem::take(&mut spec.policy);
        let lifetime = spec.lifetime.take();
        let audit = audit::Log::new(shared.settings.audit_folder(&row.id));
        let folder = shared.settings.sandbox_folder(&row.id);
        let sandbox = Self {
            id: row.id,
            owner: row.owner,
            name: row.name,
            spec,
            audit,
            created_at: row.created_at,
            folder,
            shared,
            status: watch::Sender::new(status),
            leases: watch::Sender::new(0),
            standstill: watch::Sender::new(None),
            inbox: sender,
            deleting: watch::Sender::new(false),
            policy: PolicyState::new(policy),
            lifetime: watch::Sender::new(lifetime),
            changing_lifetime: tokio::sync::Mutex::default(),
            visits: Arc::new(Semaphore::new(MAX_VISITS)),
            backup_claim: Mutex::default(),
            disk_limit: watch::Sender::new(None),
            holds: Mutex::new(holds),
            abandoned: watch::Sender::default(),
            history: Mutex::default(),
            is_memory_settled: AtomicBool::new(false),
            last_used: Mutex::new(Instant::now()),
            last_visitor: Mutex::default(),
        };
        (Arc::new(sandbox), inbox)
    }

    pub(crate) fn is_visible_to(&self, user: &UserId) -> bool {
        self.owner == *user && !self.spec.spare
    }

    fn name_or_id(&self) -> &str {
        self.name.as_deref().unwrap_or(self.id.as_str())
    }

    /// The error for a request that finds the sandbox deleted.
    pub(crate) fn not_found(&self) -> Error {
        Error::NotFound(self.name_or_id().to_owned())
    }

    /// The sandbox's status. Asking does not keep it awake.
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub(crate) fn state(&self) -> State {
        self.status.borrow().state
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.status.borrow().stalled
    }

    pub(crate) fn is_leased(&self) -> bool {
        *self.leases.borrow() > 0
    }

    pub(crate) fn is_being_deleted(&self) -> bool {
        *self.deleting.borrow()
    }

    pub(crate) fn mark_deleting(&self) {
        self.deleting.send_replace(true);
    }

    /// The sandbox's deadline, if it follows E2B's rules.
    pub fn lifetime(&self) -> Option<Lifetime> {
        *self.lifetime.borrow()
    }

    /// The bytes of the host's disk that the sandbox's writable disk takes.
    pub fn disk_used(&self) -> u64 {
        disk_usage::of_disk(&self.folder)
    }

    /// Whether the sandbox was made from a spare and has not run since, so that nobody can have
    /// changed anything in it.
    pub fn is_untouched_spare(&self) -> bool {
        self.folder.join(RAM).join(UNTOUCHED).exists()
    }

    /// What the guest has printed on its console.
    pub fn console(&self) -> Vec<u8> {
        dormouse_vmm::read_console(&self.folder)
    }

    pub(crate) fn last_used(&self) -> Instant {
        *self.last_used.lock()
    }

    pub(crate) fn mark_used(&self) {
        *self.last_used.lock() = Instant::now();
    }

    /// The key or device that last worked in the sandbox directly, as in a terminal.
    pub fn last_visitor(&self) -> Option<CredentialId> {
        self.last_visitor.lock().clone()
    }

    /// Sets [`Sandbox::last_visitor`], which is not stored.
    pub fn set_last_visitor(&self, credential: Option<&CredentialId>) {
        *self.last_visitor.lock() = credential.cloned();
    }

    /// Returns once the sandbox is paused for want of disk, which may be at once or never.
    pub async fn stalled(&self) {
        self.wait_for_status(|status| status.stalled).await;
    }

    /// Returns once the sandbox is not paused for want of disk.
    pub async fn unstalled(&self) {
        self.wait_for_status(|status| !status.stalled).await;
    }

    /// Returns once the sandbox is in any state but [`State::Asleep`], which may be at once or
    /// never.
    pub async fn no_longer_asleep(&self) {
        self.wait_for_status(|status| status.state != State::Asleep)
            .await;
    }

    /// Returns once the sandbox is awake, and its guest is open to callers.
    pub(crate) async fn guest_available(&self) {
        self.wait_for_status(|status| status.guest.is_some()).await;
    }

    async fn wait_for_status(&self, is_reached: fn(&Status) -> bool) {
        // This cannot fail, since the sandbox holds the sender.
        let _ = self.status.subscribe().wait_for(is_reached).await;
    }

    /// Returns once the sandbox is being deleted.
    pub async fn deleted(&self) {
        let _ = self
            .deleting
            .subscribe()
            .wait_for(|&deleting| deleting)
            .await;
    }

    /// Sets the status. If the state changes, the [`Observer`] hears of that first.
    pub(crate) async fn announce(&self, status: Status) {
        // The state does not change for an adopted sandbox, which was awake all along.
        if status.state != self.state() {
            self.shared.observer.changed(&self.id, &status).await;
        }
        self.status.send_replace(status);
    }

    /// Tells the sandbox's owner of a problem, in its chat if it has one.
    pub async fn notify(&self, text: String) {
        tracing::warn!(sandbox = %self.id, notice = %text, "owner notified");
        self.shared.observer.notice(&self.id, text).await;
    }

    /// Takes a lease. If the sandbox is not running, this restores or boots it first.
    pub async fn wake(&self) -> Result<Lease, Error> {
        let reply = self.request(Request::Use).await?;
        let mut lease = reply.lease.ok_or_else(|| self.not_found())?;
        lease.notice = reply.notice;
        Ok(lease)
    }

    /// Takes a lease if the sandbox is awake. Unlike [`Sandbox::wake`], this does not queue behind
    /// a sleep that has been requested.
    pub fn hold(self: &Arc<Self>) -> Option<Lease> {
        let guest = self.status().guest?;
        Some(Lease::new(self.clone(), guest))
    }

    /// Puts the sandbox to sleep, and ends its holds.
    pub async fn sleep(&self, options: SleepOptions) -> Result<(), Error> {
        let SleepOptions { force, cold } = options;
        self.request(Request::Sleep { force, cold }).await?;
        Ok(())
    }

    /// Fills the empty `folder` with the sandbox's files as they are at one instant. Returns how
    /// long its processes were frozen.
    pub(crate) async fn copy_into(&self, folder: &Path, with_ram: bool) -> Result<Duration, Error> {
        // Nobody would end an abandoned process in the copy.
        if with_ram && self.has_abandoned_processes() {
            self.wake_for_new_work().await?;
        }
        let destination = Destination {
            folder: folder.to_owned(),
            with_ram,
        };
        let reply = self.request_into(Request::Copy, Some(destination)).await?;
        Ok(reply.paused)
    }

    /// Deletes the sandbox. What is new in its memory is saved first, or else kept.
    pub async fn delete(&self) -> Result<(), Error> {
        self.settle_memory_before_delete().await;
        self.request_delete().await
    }

    /// Deletes the sandbox with nothing saved.
    pub async fn discard(&self) -> Result<(), Error> {
        self.mark_memory_settled();
        self.request_delete().await
    }

    async fn request_delete(&self) -> Result<(), Error> {
        self.mark_deleting();
        self.request(Request::Delete).await?;
        Ok(())
    }

    /// Sends a request to the sandbox's task, and waits for the reply.
    pub(crate) async fn request(&self, request: Request) -> Result<Reply, Error> {
        self.request_into(request, None).await
    }

    /// A stalled sandbox may not answer for a long time, so only a delete waits for it.
    async fn request_into(
        &self,
        request: Request,
        destination: Option<Destination>,
    ) -> Result<Reply, Error> {
        tokio::select! {
            biased;
            () = self.stalled(), if request != Request::Delete => Err(Error::Stalled),
            reply = self.send_and_wait(request, destination) => reply,
        }
    }

    async fn send_and_wait(
        &self,
        request: Request,
        destination: Option<Destination>,
    ) -> Result<Reply, Error> {
        let (reply, receiver) = oneshot::channel();
        let message = Message {
            request,
            destination,
            sent_at: Instant::now(),
            reply,
        };
        // The task ends only when the sandbox has been deleted.
        if self.inbox.send(message).await.is_err() {
            return Err(self.not_found());
        }
        receiver.await.unwrap_or_else(|_| Err(self.not_found()))
    }

    /// Those of the secrets named in the spec that exist now.
    pub async fn secrets(&self) -> Result<Vec<dormouse_secrets::Secret>, Error> {
        let secrets = &self.shared.secrets;
        Ok(secrets.named(&self.owner, &self.spec.secrets).await?)
    }

    /// The variables that every process gets. None comes from the server's own environment.
    pub async fn environment(&self) -> Result<BTreeMap<String, String>, Error> {
        let secrets = self.secrets().await?;

        // Each group overrides those before it.
        let mut variables = environment::of_image(&self.spec.image);
        variables.insert("E2B_SANDBOX".into(), "true".into());
        variables.insert("E2B_SANDBOX_ID".into(), self.id.to_string());
        variables.insert("E2B_TEMPLATE_ID".into(), self.spec.template.clone());
        if self.may_be_inspected() {
            environment::add_java_trust(&mut variables);
        }
        for secret in secrets {
            variables.insert(secret.name, secret.placeholder);
        }
        variables.extend(self.spec.env.clone());
        Ok(variables)
    }

    /// What the guest is told as it boots or resumes. It includes the time, so send it at once.
    pub(crate) fn identity(&self) -> Identity {
        let hostname = self.name_or_id().replace(['_', '.'], "-");
        Identity {
            machine_id: self.spec.machine_id.clone(),
            disk_limit: self.disk_limit(),
            ..identity::anonymous(&hostname, &self.shared.gateway)
        }
    }
}
