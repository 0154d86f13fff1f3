//! The handle on one sandbox: its record, its status, and the ways of asking its task for something.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use dormouse_base::{SandboxId, UserId};
use dormouse_gateway::audit;
use dormouse_link::message::{CA_BUNDLE, CA_FILE, JAVA_TRUST, Process, Spawn};
use dormouse_store::SandboxRow;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::ingress::MAX_VISITS;
use crate::instant::Slot;
use crate::lifetime::Clock;
use crate::plan::Request;
use crate::quota::disk::DiskLimit;
use crate::registry::Shared;
use crate::rules::Rules;
use crate::usage::History;
use crate::{Attachment, Error, Guest, Hold, Spec};

/// For programs that bring roots of their own: these take the place of those roots, and the next add to them.
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
const CA_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Starting,
    Awake,
    /// Its RAM is saved, and it has no process.
    Asleep,
    /// Only the disk exists.
    Cold,
    /// Cold, because the VM did not boot or ended by itself. The next use boots it again.
    Failed,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Awake => "awake",
            Self::Asleep => "asleep",
            Self::Cold => "cold",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone)]
pub struct Status {
    pub state: State,
    pub failure: Option<String>,
    pub vmm_pid: Option<u32>,
    /// How long it took to come up, when this server saw it.
    pub boot_ms: Option<u64>,
    /// Whether that was from saved RAM.
    pub restored: bool,
    /// Why it was not, if it should have been.
    pub notice: Option<String>,
    /// Paused until the host's disk has room.
    pub stalled: bool,
    /// While it is awake. Using this keeps nothing awake.
    pub guest: Option<Guest>,
}

impl Status {
    pub(crate) fn new(state: State) -> Self {
        Self {
            state,
            failure: None,
            vmm_pid: None,
            boot_ms: None,
            restored: false,
            notice: None,
            stalled: false,
            guest: None,
        }
    }
}

pub(crate) struct Ask {
    pub request: Request,
    /// For [`Request::Copy`].
    pub destination: Option<Destination>,
    pub sent: Instant,
    pub reply: oneshot::Sender<Result<Answer, Error>>,
}

pub(crate) struct Destination {
    pub folder: PathBuf,
    pub ram: bool,
}

#[derive(Default)]
pub(crate) struct Answer {
    pub lease: Option<Lease>,
    pub notice: Option<String>,
    pub paused: Duration,
}

pub struct Sandbox {
    pub id: SandboxId,
    pub owner: UserId,
    pub name: Option<String>,
    /// Its policy and its lifetime are left empty, since those can change: ask [`Sandbox::policy`] and
    /// [`Sandbox::lifetime`].
    pub spec: Spec,
    pub audit: Arc<audit::Log>,
    pub(crate) rules: Rules,
    pub(crate) clock: Clock,
    pub(crate) visits: Arc<Semaphore>,
    pub created_at: i64,
    pub(crate) folder: PathBuf,
    pub(crate) shared: Arc<Shared>,
    pub(crate) status: watch::Sender<Status>,
    pub(crate) leases: watch::Sender<usize>,
    /// Set by a delete, so that it need not wait for a boot or a halt.
    pub(crate) doomed: watch::Sender<bool>,
    /// While its task waits at a backup's gate: whether it is still, and so frozen if need be.
    pub(crate) stillness: watch::Sender<Option<Result<(), Error>>>,
    /// Alive while a backup has yet to read its disk as that is now.
    pub(crate) claim: Mutex<Weak<Slot>>,
    pub(crate) disk_limit: watch::Sender<Option<DiskLimit>>,
    pub(crate) holds: Mutex<Vec<Hold>>,
    /// The ids of processes that are to be ended as soon as it runs.
    pub(crate) abandoned: watch::Sender<Vec<String>>,
    pub(crate) history: Mutex<History>,
    /// Whether the work in its clone of a memory is on the host, or has been given up, so that its disk may go.
    pub(crate) is_memory_settled: AtomicBool,
    last_used: Mutex<Instant>,
    last_visitor: Mutex<Option<String>>,
    inbox: mpsc::Sender<Ask>,
}

impl Sandbox {
    pub(crate) fn new(
        shared: Arc<Shared>,
        row: SandboxRow<Spec>,
        status: Status,
        holds: Vec<Hold>,
    ) -> (Arc<Self>, mpsc::Receiver<Ask>) {
        let (inbox, asks) = mpsc::channel(64);
        let SandboxRow {
            id,
            owner,
            name,
            mut spec,
            created_at,
            ..
        } = row;
        let sandbox = Self {
            audit: audit::Log::new(shared.settings.folder_of_audit(&id)),
            rules: Rules::new(std::mem::take(&mut spec.policy)),
            clock: Clock::new(spec.lifetime.take()),
            visits: Arc::new(Semaphore::new(MAX_VISITS)),
            folder: shared.settings.folder_of(&id),
            status: watch::Sender::new(status),
            leases: watch::Sender::new(0),
            doomed: watch::Sender::new(false),
            stillness: watch::Sender::new(None),
            claim: Mutex::default(),
            disk_limit: watch::Sender::new(None),
            holds: Mutex::new(holds),
            abandoned: watch::Sender::default(),
            history: Mutex::default(),
            is_memory_settled: AtomicBool::new(false),
            last_used: Mutex::new(Instant::now()),
            last_visitor: Mutex::default(),
            id,
            owner,
            name,
            spec,
            created_at,
            shared,
            inbox,
        };
        (Arc::new(sandbox), asks)
    }

    pub(crate) fn is_seen_by(&self, user: &str) -> bool {
        self.owner == user && !self.spec.spare
    }

    /// Records the key or device that is working in the sandbox directly, as in a terminal. It is not stored.
    pub fn set_last_visitor(&self, credential: Option<&str>) {
        *self
            .last_visitor
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = credential.map(Into::into);
    }

    pub fn last_visitor(&self) -> Option<String> {
        self.last_visitor
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Asking keeps nothing awake.
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Returns once the sandbox is paused for want of disk, which may be at once or never.
    pub async fn stalled(&self) {
        let _ = self
            .status
            .subscribe()
            .wait_for(|status| status.stalled)
            .await;
    }

    pub async fn unstalled(&self) {
        let _ = self
            .status
            .subscribe()
            .wait_for(|status| !status.stalled)
            .await;
    }

    /// Returns once it is no longer asleep, which may be at once or never.
    pub async fn stirred(&self) {
        let _ = self
            .status
            .subscribe()
            .wait_for(|status| status.state != State::Asleep)
            .await;
    }

    /// Returns once it is being deleted.
    pub async fn deleted(&self) {
        let _ = self.doomed.subscribe().wait_for(|&doomed| doomed).await;
    }

    pub(crate) fn last_used(&self) -> Instant {
        *self
            .last_used
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mark_used(&self) {
        *self
            .last_used
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub(crate) async fn announce(&self, status: Status) {
        // An adopted sandbox was awake all along.
        if status.state != self.status().state {
            self.shared.observer.changed(&self.id, &status).await;
        }
        self.status.send_replace(status);
    }

    /// Tells its owner, in its chat if it has one.
    pub async fn notify(&self, text: String) {
        tracing::warn!("sandbox {}: {text}", self.id);
        self.shared.observer.notice(&self.id, text).await;
    }

    /// Restores or boots it if it is not running.
    pub async fn wake(&self) -> Result<Lease, Error> {
        let Answer { lease, notice, .. } = self.ask(Request::Use).await?;
        let mut lease = lease.ok_or_else(|| self.gone())?;
        lease.notice = notice;
        Ok(lease)
    }

    /// A lease if it is awake. Unlike [`Sandbox::wake`] this does not wait behind a sleep that has been asked for.
    pub fn hold(self: &Arc<Self>) -> Option<Lease> {
        self.status()
            .guest
            .map(|guest| Lease::new(self.clone(), guest))
    }

    /// Waits a little for work in progress, and refuses if there still is some, unless `force` is set. With `cold` it
    /// keeps only its disk. Its holds end.
    pub async fn sleep(&self, force: bool, cold: bool) -> Result<(), Error> {
        self.ask(Request::Sleep { force, cold }).await.map(drop)
    }

    /// Fills the empty `folder` with its disk and RAM as they are at one instant. Returns how long it stood still.
    pub(crate) async fn copy_into(&self, folder: &Path, ram: bool) -> Result<Duration, Error> {
        // Nobody would end an abandoned process in the copy.
        if ram && !self.abandoned.borrow().is_empty() {
            self.wake_for_new_work().await?;
        }
        Ok(self
            .ask_with(
                Request::Copy,
                Some(Destination {
                    folder: folder.to_owned(),
                    ram,
                }),
            )
            .await?
            .paused)
    }

    /// What is new in its memory is saved first, or else kept.
    pub async fn delete(&self) -> Result<(), Error> {
        self.save_before_deleting().await;
        self.destroy().await
    }

    /// Deletes it with nothing saved.
    pub async fn discard(&self) -> Result<(), Error> {
        self.mark_memory_settled();
        self.destroy().await
    }

    async fn destroy(&self) -> Result<(), Error> {
        self.doomed.send_replace(true);
        self.ask(Request::Delete).await.map(drop)
    }

    pub(crate) async fn ask(&self, request: Request) -> Result<Answer, Error> {
        self.ask_with(request, None).await
    }

    pub(crate) async fn ask_with(
        &self,
        request: Request,
        destination: Option<Destination>,
    ) -> Result<Answer, Error> {
        let (reply, answer) = oneshot::channel();
        let asked = async {
            self.inbox
                .send(Ask {
                    request,
                    destination,
                    sent: Instant::now(),
                    reply,
                })
                .await
                .map_err(|_| self.gone())?;
            answer.await.unwrap_or_else(|_| Err(self.gone()))
        };
        tokio::select! {
            biased;
            () = self.stalled(), if request != Request::Delete => Err(Error::Stalled),
            answer = asked => answer,
        }
    }

    pub(crate) fn gone(&self) -> Error {
        Error::NotFound(self.name.clone().unwrap_or_else(|| self.id.to_string()))
    }

    pub fn console(&self) -> Vec<u8> {
        dormouse_vmm::read_console(&self.folder)
    }

    /// Those of the secrets that it was given which exist now.
    pub async fn secrets(&self) -> Result<Vec<dormouse_secrets::Secret>, Error> {
        Ok(self
            .shared
            .secrets
            .named(&self.owner, &self.spec.secrets)
            .await?)
    }

    /// What every process gets. Nothing here comes from the server's own environment.
    pub async fn environment(&self) -> Result<BTreeMap<String, String>, Error> {
        let e2b = [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", &self.id),
            ("E2B_TEMPLATE_ID", &self.spec.template),
        ];
        let placeholders = self
            .secrets()
            .await?
            .into_iter()
            .map(|secret| (secret.name, secret.placeholder));
        Ok(variables_of(&self.spec.image)
            .chain(e2b.map(|(name, value)| (name.into(), value.into())))
            .chain(self.may_be_inspected().then(java_trust))
            .chain(placeholders)
            .chain(self.spec.env.clone())
            .collect())
    }
}

/// Java announces this variable at every start, so it is set only where it is needed.
pub(crate) fn java_trust() -> (String, String) {
    (
        "JAVA_TOOL_OPTIONS".into(),
        format!("-Djavax.net.ssl.trustStore={JAVA_TRUST}"),
    )
}

/// What the processes of every sandbox of a template get.
pub(crate) fn variables_of(image: &crate::Image) -> impl Iterator<Item = (String, String)> + use<> {
    let trust = BUNDLE_VARIABLES
        .map(|name| (name, CA_BUNDLE))
        .into_iter()
        .chain(CA_VARIABLES.map(|name| (name, CA_FILE)));
    trust
        .map(|(name, value)| (name.into(), value.into()))
        .chain(image.env.clone())
}

/// A running guest, which does not fall idle while this exists.
pub struct Lease {
    pub guest: Guest,
    pub sandbox: Arc<Sandbox>,
    /// For the one whose request woke it: why its processes are gone.
    pub notice: Option<String>,
    working: AtomicBool,
}

impl Lease {
    pub(crate) fn new(sandbox: Arc<Sandbox>, guest: Guest) -> Self {
        sandbox.leases.send_modify(|count| *count += 1);
        Self {
            guest,
            sandbox,
            notice: None,
            working: AtomicBool::new(true),
        }
    }

    /// Lets the sandbox sleep while its holder waits for a person, if the work would go on after that.
    pub fn set_waiting(&self, waiting: bool) {
        self.set_working(!(waiting && self.guest.keeps_ram));
    }

    /// While it is not working it keeps nothing awake, and its guest may be suspended at any time.
    fn set_working(&self, working: bool) {
        if self.working.swap(working, Ordering::SeqCst) != working {
            self.sandbox
                .leases
                .send_modify(|count| *count = if working { *count + 1 } else { *count - 1 });
        }
    }

    /// Starts a process with the sandbox's variables under its own. An empty `user` means the template's.
    pub async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        self.guest.spawn(self.complete(spawn).await?).await
    }

    /// The same, with its output from the start.
    pub async fn spawn_attached(&self, spawn: Spawn) -> Result<Attachment, Error> {
        self.guest.spawn_attached(self.complete(spawn).await?).await
    }

    async fn complete(&self, mut spawn: Spawn) -> Result<Spawn, Error> {
        spawn.env = self
            .sandbox
            .environment()
            .await?
            .into_iter()
            .chain(spawn.env)
            .collect();
        spawn.cwd = spawn.cwd.or(self.sandbox.spec.image.workdir.clone());
        if spawn.user.is_empty() {
            spawn.user.clone_from(&self.sandbox.spec.user);
        }
        Ok(spawn)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set_working(false);
    }
}
