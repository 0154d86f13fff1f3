//! The handle on one sandbox: its record, its status, and the ways of asking its task for something.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use dormouse_link::message::{CA_BUNDLE, CA_FILE, Process, Spawn};
use dormouse_store::{SandboxRow, SecretRow};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::plan::Request;
use crate::registry::Shared;
use crate::{Error, Guest, SecretSpec, Spec};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Starting,
    Awake,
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
    /// How long the boot took, when this server saw it.
    pub boot_ms: Option<u64>,
    /// Paused until the host's disk has room.
    pub stalled: bool,
    /// While it is awake. Using this keeps nothing awake.
    pub guest: Option<Guest>,
}

impl Status {
    pub(crate) fn new(state: State) -> Self {
        Self { state, failure: None, vmm_pid: None, boot_ms: None, stalled: false, guest: None }
    }
}

pub(crate) struct Ask {
    pub request: Request,
    pub sent: Instant,
    pub reply: oneshot::Sender<Result<Option<Lease>, Error>>,
}

pub struct Sandbox {
    pub id: String,
    pub owner: String,
    pub name: Option<String>,
    pub spec: Spec,
    pub created_at: i64,
    pub(crate) folder: PathBuf,
    pub(crate) shared: Arc<Shared>,
    pub(crate) status: watch::Sender<Status>,
    pub(crate) leases: watch::Sender<usize>,
    /// Set by a delete, so that it need not wait for a boot or a halt.
    pub(crate) doomed: watch::Sender<bool>,
    inbox: mpsc::Sender<Ask>,
}

impl Sandbox {
    pub(crate) fn new(shared: Arc<Shared>, row: SandboxRow<Spec>, status: Status) -> (Arc<Self>, mpsc::Receiver<Ask>) {
        let (inbox, asks) = mpsc::channel(64);
        let SandboxRow { id, owner, name, spec, created_at, .. } = row;
        let folder = shared.settings.folder.join(&id);
        let (status, leases, doomed) = (watch::Sender::new(status), watch::Sender::new(0), watch::Sender::new(false));
        (Arc::new(Self { id, owner, name, spec, created_at, folder, shared, status, leases, doomed, inbox }), asks)
    }

    /// Asking keeps nothing awake.
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Returns once the sandbox is paused for want of disk, which may be at once or never.
    pub async fn stalled(&self) {
        let _ = self.status.subscribe().wait_for(|status| status.stalled).await;
    }

    pub async fn unstalled(&self) {
        let _ = self.status.subscribe().wait_for(|status| !status.stalled).await;
    }

    /// Boots it if it is not running.
    pub async fn wake(&self) -> Result<Lease, Error> {
        self.ask(Request::Use).await?.ok_or_else(|| self.gone())
    }

    /// A lease if it is awake. Unlike [`Sandbox::wake`] this does not wait behind a sleep that has been asked for.
    pub fn hold(self: &Arc<Self>) -> Option<Lease> {
        self.status().guest.map(|guest| Lease::new(self.clone(), guest))
    }

    /// Waits a little for work in progress, and refuses if there still is some, unless `force` is set.
    pub async fn sleep(&self, force: bool) -> Result<(), Error> {
        self.ask(Request::Sleep { force }).await.map(drop)
    }

    pub async fn delete(&self) -> Result<(), Error> {
        self.doomed.send_replace(true);
        self.ask(Request::Delete).await.map(drop)
    }

    pub(crate) async fn ask(&self, request: Request) -> Result<Option<Lease>, Error> {
        let (reply, answer) = oneshot::channel();
        let asked = async {
            self.inbox.send(Ask { request, sent: Instant::now(), reply }).await.map_err(|_| self.gone())?;
            answer.await.unwrap_or_else(|_| Err(self.gone()))
        };
        tokio::select! {
            biased;
            () = self.stalled(), if request != Request::Delete => Err(Error::Stalled),
            answer = asked => answer,
        }
    }

    pub(crate) fn gone(&self) -> Error {
        Error::NotFound(self.name.clone().unwrap_or_else(|| self.id.clone()))
    }

    pub fn console(&self) -> Vec<u8> {
        dormouse_vmm::read_console(&self.folder)
    }

    /// Those of the secrets that it was given which exist now.
    pub async fn secrets(&self) -> Result<Vec<SecretRow<SecretSpec>>, Error> {
        if self.spec.secrets.is_empty() {
            return Ok(Vec::new());
        }
        let mut secrets = self.shared.store.secrets(&self.owner).await?;
        secrets.retain(|secret| self.spec.secrets.contains(&secret.name));
        Ok(secrets)
    }

    /// What every process gets. Nothing here comes from the server's own environment.
    async fn environment(&self) -> Result<BTreeMap<String, String>, Error> {
        let ours = [
            ("SSL_CERT_FILE", CA_BUNDLE),
            ("REQUESTS_CA_BUNDLE", CA_BUNDLE),
            ("NODE_EXTRA_CA_CERTS", CA_FILE),
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", &self.id),
            ("E2B_TEMPLATE_ID", &self.spec.template),
        ];
        let placeholders = self.secrets().await?.into_iter().map(|secret| (secret.name, secret.placeholder));
        Ok(ours
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .chain(placeholders)
            .chain(self.spec.env.clone())
            .collect())
    }
}

/// A running guest, which does not fall idle while this exists.
pub struct Lease {
    pub guest: Guest,
    pub sandbox: Arc<Sandbox>,
}

impl Lease {
    fn new(sandbox: Arc<Sandbox>, guest: Guest) -> Self {
        sandbox.leases.send_modify(|count| *count += 1);
        Self { guest, sandbox }
    }

    /// Starts a process with the sandbox's variables under its own. An empty `user` means the template's.
    pub async fn spawn(&self, mut spawn: Spawn) -> Result<Process, Error> {
        spawn.env = self.sandbox.environment().await?.into_iter().chain(spawn.env).collect();
        if spawn.user.is_empty() {
            spawn.user.clone_from(&self.sandbox.spec.user);
        }
        self.guest.spawn(spawn).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.sandbox.leases.send_modify(|count| *count -= 1);
    }
}
