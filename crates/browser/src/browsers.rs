//! The crate's entry point: starts leases, finds them, runs steps on them, and ends them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dormouse_api::browser::{self as api, NewLease, Profile, Released, SiteGrant};
use dormouse_base::{LeaseId, UserId, clip, now};
use dormouse_gateway::Gateway;
use dormouse_sandbox::{END_USER, Policy, Sandbox, Sandboxes, Sizes};
use dormouse_store::{Principal, Store};
use dormouse_templates::{BROWSER, Library};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use crate::actions::Step;
use crate::chromium::Chromium;
use crate::client::{Agent, Client, Outcome};
use crate::grants::GrantStore;
use crate::guidance::Guidance;
use crate::lease::{Control, Lease};
use crate::profile_locks::{ProfileLock, ProfileLocks, Ticket};
use crate::queue::Role;
use crate::steps::StepRunner;
use crate::vault::Vault;
use crate::{Error, Result, deny_rules, profiles};

/// The label that marks a sandbox as a lease's. Its value is the lease's id.
pub const LEASE_LABEL: &str = "browser-lease";
const USER_ERASED: &str = "its user has been erased";
const DISK_MIB: u64 = 4096;
const DEFAULT_MINUTES: u64 = 20;
const MAX_MINUTES: u64 = 120;
const DEFAULT_WAIT_SECONDS: u64 = 300;
const MAX_WAIT_SECONDS: u64 = 3600;
const MAX_ENDED_LEASES: usize = 200;

pub struct Browsers {
    pub vault: Vault,
    pub guidance: Guidance,
    grants: GrantStore,
    store: Store,
    sandboxes: Arc<Sandboxes>,
    library: Arc<Library>,
    gateway: Arc<Gateway>,
    profile_locks: ProfileLocks,
    leases: Mutex<Vec<Arc<Lease>>>,
    /// The leases that have ended last, newest first.
    ended: Mutex<VecDeque<EndedLease>>,
    is_shutting_down: AtomicBool,
}

/// What is kept of a lease, in order to tell a later caller why it has ended.
struct EndedLease {
    principal: Principal,
    id: LeaseId,
    control: Control,
}

impl Browsers {
    /// Deletes the sandboxes of an earlier server's leases, since no lease outlives its server.
    pub async fn open(
        store: Store,
        sandboxes: Arc<Sandboxes>,
        library: Arc<Library>,
        gateway: Arc<Gateway>,
    ) -> Result<Arc<Self>> {
        for user in store.users().await? {
            for sandbox in sandboxes.list(&user.id) {
                if sandbox.spec.labels.contains_key(LEASE_LABEL) {
                    tokio::spawn(async move { discard(&sandbox).await });
                }
            }
        }
        Ok(Arc::new(Self {
            vault: Vault::new(store.clone()),
            guidance: Guidance::new(store.clone()),
            grants: GrantStore::new(store.clone()),
            store,
            sandboxes,
            library,
            gateway,
            profile_locks: ProfileLocks::default(),
            leases: Mutex::default(),
            ended: Mutex::default(),
            is_shutting_down: AtomicBool::new(false),
        }))
    }

    /// Waits for room on a profile, and starts a browser with it.
    ///
    /// This is not safe to cancel: the caller must run it to its end.
    pub async fn acquire(
        self: &Arc<Self>,
        principal: &Principal,
        agent: Option<&Agent>,
        wanted: NewLease,
    ) -> Result<api::Lease> {
        let id = LeaseId::generate();
        let chat = agent.and_then(|agent| agent.chat.as_deref());
        // The lease outlives the call that acquires it, so its span has no parent.
        let span =
            tracing::info_span!(parent: None, "lease", lease = %id, user = %principal.owner, chat);
        self.start_lease(id, principal, agent, wanted)
            .instrument(span)
            .await
    }

    async fn start_lease(
        self: &Arc<Self>,
        id: LeaseId,
        principal: &Principal,
        agent: Option<&Agent>,
        wanted: NewLease,
    ) -> Result<api::Lease> {
        let profile = profiles::normalize_name(wanted.profile.as_deref())?;
        let duration_ms = lease_duration_ms(wanted.minutes)?;
        let wait_seconds = wanted
            .timeout
            .unwrap_or(DEFAULT_WAIT_SECONDS)
            .min(MAX_WAIT_SECONDS);
        let (ticket, role) = self
            .profile_locks
            .admit(principal, &profile, wanted.mode, wait_seconds)
            .await?;

        let sandbox = self.create_sandbox(&id, principal, agent).await?;
        let started = self
            .start_chromium(&sandbox, principal, agent, &profile, &ticket.lock)
            .await;
        let chromium = match started {
            Ok(chromium) => chromium,
            Err(error) => {
                tracing::warn!(%error, "the browser has not started");
                discard(&sandbox).await;
                return Err(error);
            }
        };

        let lease = Arc::new(Lease {
            id,
            principal: principal.clone(),
            profile,
            is_writable: role == Role::Writer,
            agent: agent.cloned(),
            chromium,
            control: watch::Sender::new(Control {
                expires_at: now() + duration_ms,
                ..Control::default()
            }),
            context: tokio::sync::Mutex::default(),
            is_scan_scheduled: AtomicBool::new(false),
        });
        if !self.register(&lease, &ticket.lock) {
            sandbox.discard().await?;
            return Err(Error::Missing(USER_ERASED.into()));
        }
        tracing::info!(sandbox = %sandbox.id, ?role, "lease started");
        tokio::spawn(
            self.clone()
                .run_lease(lease.clone(), ticket)
                .in_current_span(),
        );

        if self.is_shutting_down.load(Ordering::SeqCst) {
            lease.end("the server is stopping").await;
        }
        lease.check_running()?;
        Ok(lease.describe())
    }

    async fn create_sandbox(
        &self,
        lease_id: &LeaseId,
        principal: &Principal,
        agent: Option<&Agent>,
    ) -> Result<Arc<Sandbox>> {
        let template = self.library.template(&principal.owner, BROWSER).await?;
        let sizes = Sizes {
            disk_mib: Some(DISK_MIB),
            ..Sizes::default()
        };
        let mut spec = template
            .spec
            .machine(BROWSER, &sizes, self.sandboxes.accelerated());
        spec.policy = match agent {
            Some(agent) => deny_rules::browser_policy(agent.sandbox.policy()),
            None => Policy::open(),
        };
        spec.throwaway = true;
        spec.labels = [(LEASE_LABEL.into(), String::from(lease_id))].into();
        if let Some(end_user) = &principal.end_user {
            spec.metadata.insert(END_USER.into(), end_user.into());
        }
        Ok(self
            .sandboxes
            .create_awake(&principal.owner, None, spec)
            .await?)
    }

    async fn start_chromium(
        &self,
        sandbox: &Arc<Sandbox>,
        principal: &Principal,
        agent: Option<&Agent>,
        profile: &str,
        lock: &ProfileLock,
    ) -> Result<Arc<Chromium>> {
        let vm = sandbox.wake().await?;

        let loading = lock.storage.read().await;
        let content = profiles::load(&self.store, principal, profile).await?;
        drop(loading);

        let pin = self.gateway.leaf_pin();
        let egress = agent.map(|agent| agent.sandbox.egress());
        Chromium::start(vm, &content, &pin, egress, self.sandboxes.accelerated()).await
    }

    /// Lists a new lease, and returns true, unless its user has been erased while it started.
    fn register(&self, lease: &Arc<Lease>, lock: &ProfileLock) -> bool {
        // With the list locked first, `erase` either finds the lease or has set the mark by now.
        let mut leases = self.leases.lock();
        if lock.is_erased() {
            return false;
        }
        leases.push(lease.clone());
        true
    }

    /// The task of one lease. It runs until the lease has ended.
    async fn run_lease(self: Arc<Self>, lease: Arc<Lease>, ticket: Ticket) {
        let released = lease.supervise(&self.store, &ticket.lock.storage).await;
        tracing::info!(saved = released.saved, "lease ended");
        if let Some(problem) = &released.problem {
            report_problem(&lease, problem).await;
        }

        let mut control = lease.control.borrow().clone();
        control.released = Some(released);
        self.remember_ended(&lease, control.clone());
        drop(ticket);
        self.leases.lock().retain(|other| other.id != lease.id);
        // Those who wait for the end are woken last, when the profile is free again.
        lease.control.send_replace(control);
    }

    fn remember_ended(&self, lease: &Lease, control: Control) {
        let mut ended = self.ended.lock();
        ended.truncate(MAX_ENDED_LEASES - 1);
        ended.push_front(EndedLease {
            principal: lease.principal.clone(),
            id: lease.id.clone(),
            control,
        });
    }

    /// Runs one action in a lease's browser. This may ask the user, and wait for their answer.
    pub async fn step(&self, client: &dyn Client, step: Step) -> Result<Outcome> {
        let lease = self.lease(client.principal(), client.agent(), step.lease.as_ref())?;
        let span = tracing::info_span!("step", lease = %lease.id, user = %lease.principal.owner);
        let runner = StepRunner {
            lease: &lease,
            client,
            vault: &self.vault,
            grants: &self.grants,
        };
        runner.run(&step).instrument(span).await
    }

    /// The leases that `agent` holds, or with no agent all of the user's.
    pub fn leases(&self, principal: &Principal, agent: Option<&Agent>) -> Vec<Arc<Lease>> {
        let leases = self.leases.lock();
        leases
            .iter()
            .filter(|lease| lease.principal == *principal && lease.is_usable_by(agent))
            .cloned()
            .collect()
    }

    /// Finds a lease by its id. With no id, the caller must have just one that is running.
    pub fn lease(
        &self,
        principal: &Principal,
        agent: Option<&Agent>,
        id: Option<&LeaseId>,
    ) -> Result<Arc<Lease>> {
        let mut leases = self.leases(principal, agent);
        if let Some(id) = id {
            return match leases.into_iter().find(|lease| lease.id == *id) {
                Some(lease) => Ok(lease),
                None => Err(self.explain_missing(principal, id)),
            };
        }

        leases.retain(|lease| !lease.is_ending());
        match leases.as_slice() {
            [lease] => Ok(lease.clone()),
            [] => Err(Error::Missing(
                "you have no lease, or it has ended; get one with `tools cloud_browser_scheduler \
                 acquire`"
                    .into(),
            )),
            several => Err(Error::Invalid(format!(
                "you have {} leases; say which with `--lease`",
                several.len()
            ))),
        }
    }

    fn explain_missing(&self, principal: &Principal, id: &LeaseId) -> Error {
        let ended = self.ended.lock();
        if let Some(lease) = ended
            .iter()
            .find(|lease| lease.principal == *principal && lease.id == *id)
            && let Err(error) = lease.control.check_running(id)
        {
            return error;
        }
        Error::Missing(format!(
            "you have no lease {:?}; a restart of the server ends them all",
            clip(id, 40)
        ))
    }

    /// Ends a lease. An agent's release first waits for a takeover to end.
    pub async fn release(
        &self,
        principal: &Principal,
        agent: Option<&Agent>,
        id: Option<&LeaseId>,
    ) -> Result<Released> {
        let lease = self.lease(principal, agent, id)?;
        if agent.is_none() {
            return Ok(lease.end("the user has ended it").await);
        }
        lease.wait_out_takeover().await;
        Ok(lease.end("it was released").await)
    }

    /// Makes a lease expire `minutes` from now.
    pub fn extend(
        &self,
        principal: &Principal,
        agent: Option<&Agent>,
        id: Option<&LeaseId>,
        minutes: Option<u64>,
    ) -> Result<api::Lease> {
        let lease = self.lease(principal, agent, id)?;
        let expires_at = now() + lease_duration_ms(minutes)?;
        lease.check_running()?;
        lease
            .control
            .send_modify(|control| control.expires_at = expires_at);
        Ok(lease.describe())
    }

    pub async fn profiles(&self, principal: &Principal) -> Result<Vec<Profile>> {
        profiles::list(&self.store, principal).await
    }

    pub async fn delete_profile(&self, principal: &Principal, name: &str) -> Result<()> {
        let name = profiles::normalize_name(Some(name))?;
        let lock = self.profile_locks.get(principal, &name);
        let _deleting = lock.storage.write().await;
        // Every lease, and every request that waits for one, has a reference to the lock.
        if Arc::strong_count(&lock) > 1 {
            return Err(Error::Conflict(format!(
                "the profile `{name}` is in use; release its leases first"
            )));
        }
        profiles::delete(&self.store, principal, &name).await
    }

    pub async fn grants(&self, principal: &Principal) -> Result<Vec<SiteGrant>> {
        self.grants.list(principal).await
    }

    /// Stores a grant, or revokes it if it has no access.
    pub async fn set_grant(&self, principal: &Principal, grant: SiteGrant) -> Result<()> {
        self.grants.set(principal, grant).await
    }

    /// Revokes the grants that an owner and their end users have given an agent, so that a later
    /// agent of the same name starts with none.
    pub async fn forget_agent(&self, owner: &UserId, agent: &str) -> Result<()> {
        self.grants.forget_agent(owner, agent).await
    }

    /// Ends a user's leases, and erases their profiles, vault, grants and guidance.
    pub async fn erase(&self, principal: &Principal) -> Result<()> {
        // Otherwise a lease that is still starting would save the profile again.
        self.profile_locks.erase(principal);
        end_all(self.leases(principal, None), USER_ERASED).await;
        self.store.erase_sealed_records(principal).await?;
        Ok(())
    }

    /// Ends all leases, and returns once the writable ones have saved their profiles.
    pub async fn shut_down(&self) {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        let leases = self.leases.lock().clone();
        end_all(leases, "the server has stopped").await;
    }
}

fn lease_duration_ms(minutes: Option<u64>) -> Result<i64> {
    let minutes = minutes.unwrap_or(DEFAULT_MINUTES);
    if !(1..=MAX_MINUTES).contains(&minutes) {
        return Err(Error::Invalid(format!(
            "a lease lasts from 1 to {MAX_MINUTES} minutes at a time"
        )));
    }
    Ok(minutes.cast_signed() * 60_000)
}

async fn end_all(leases: Vec<Arc<Lease>>, reason: &str) {
    let mut endings = Vec::new();
    for lease in &leases {
        endings.push(lease.end(reason));
    }
    join_all(endings).await;
}

/// Deletes a browser's sandbox. If that fails, the sandbox deletes itself once it is idle.
async fn discard(sandbox: &Sandbox) {
    if let Err(error) = sandbox.discard().await {
        tracing::warn!(sandbox = %sandbox.id, %error, "cannot delete a browser's sandbox");
    }
}

/// Tells of a profile that was not saved in full. After an expiry or a crash, no caller is waiting
/// for the result.
async fn report_problem(lease: &Lease, problem: &str) {
    tracing::warn!(problem, "the profile was not saved in full");
    if let Some(agent) = &lease.agent {
        let notice = format!(
            "The browser lease {} on `{}` has ended, and {problem}.",
            lease.id, lease.profile
        );
        agent.sandbox.notify(notice).await;
    }
}
