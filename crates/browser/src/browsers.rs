//! Gives out leases: waits for a seat on the profile, makes the sandbox, and knows whose each lease is.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use dormouse_api::browser::{self as api, NewLease, Profile, Released};
use dormouse_base::{new_id, now};
use dormouse_gateway::Gateway;
use dormouse_sandbox::{END_USER, Policy, Sandboxes, Sizes};
use dormouse_store::{Store, Whose};
use dormouse_templates::{BROWSER, Library};
use futures_util::future::join_all;
use tokio::sync::{RwLock, watch};

use crate::chromium::Chromium;
use crate::lease::Control;
use crate::queue::{SEATS, Seats};
use crate::{Agent, Error, Guidance, Lease, Result, Vault, clip, deny_rules, lock, profiles};

/// On a lease's sandbox.
pub const LEASE_LABEL: &str = "browser-lease";
const ERASED: &str = "its user has been erased";
const DISK_MIB: u64 = 4096;
const USUAL_MINUTES: u64 = 20;
const MAX_MINUTES: u64 = 120;
const USUAL_WAIT: u64 = 300;
const MAX_WAIT: u64 = 3600;
const MAX_WAITING: usize = 50;
/// So many that have ended are remembered, to say why they did.
const ENDED: usize = 200;

pub struct Browsers {
    pub(crate) store: Store,
    sandboxes: Arc<Sandboxes>,
    library: Arc<Library>,
    gateway: Arc<Gateway>,
    pub vault: Vault,
    pub guidance: Guidance,
    lines: Mutex<HashMap<(Whose, String), Weak<Line>>>,
    leases: Mutex<Vec<Arc<Lease>>>,
    ended: Mutex<VecDeque<(Whose, String, Control)>>,
    is_closing: AtomicBool,
}

/// For one profile.
#[derive(Default)]
struct Line {
    seats: watch::Sender<Seats>,
    saving: RwLock<()>,
    /// Set once its user has been erased. Those who come later get a new line.
    is_closed: AtomicBool,
}

/// A place in a line, or a seat, until it is dropped.
struct Ticket(Arc<Line>, u64);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.seats.send_modify(|seats| seats.leave(self.1));
    }
}

fn expiry(minutes: Option<u64>) -> Result<i64> {
    match minutes.unwrap_or(USUAL_MINUTES) {
        minutes @ 1..=MAX_MINUTES => Ok(now() + minutes.cast_signed() * 60_000),
        _ => Err(Error::Invalid(format!(
            "a lease lasts from 1 to {MAX_MINUTES} minutes at a time"
        ))),
    }
}

fn is_held_by(lease: &Lease, agent: Option<&Agent>) -> bool {
    agent.is_none_or(|agent| {
        lease
            .agent
            .as_ref()
            .is_some_and(|holder| holder.sandbox.id == agent.sandbox.id)
    })
}

impl Browsers {
    /// A lease does not outlive its server, so the sandboxes of an earlier one's are deleted.
    pub async fn open(
        store: Store,
        sandboxes: Arc<Sandboxes>,
        library: Arc<Library>,
        gateway: Arc<Gateway>,
    ) -> Result<Arc<Self>> {
        for user in store.users().await? {
            for left in sandboxes
                .list(&user.id)
                .into_iter()
                .filter(|sandbox| sandbox.spec.labels.contains_key(LEASE_LABEL))
            {
                tokio::spawn(async move { left.discard().await });
            }
        }
        Ok(Arc::new(Self {
            vault: Vault::new(store.clone()),
            guidance: Guidance::new(store.clone()),
            store,
            sandboxes,
            library,
            gateway,
            lines: Mutex::default(),
            leases: Mutex::default(),
            ended: Mutex::default(),
            is_closing: AtomicBool::new(false),
        }))
    }

    fn line(&self, whose: &Whose, profile: &str) -> Arc<Line> {
        let mut lines = lock(&self.lines);
        lines.retain(|_, line| line.strong_count() > 0);
        let known = lines.entry((whose.clone(), profile.into())).or_default();
        let line = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&line);
        line
    }

    /// It must be seen through: the caller's task is not to be dropped.
    pub async fn acquire(
        self: &Arc<Self>,
        whose: &Whose,
        agent: Option<&Agent>,
        wanted: NewLease,
    ) -> Result<api::Lease> {
        let (profile, wait) = (
            profiles::name(wanted.profile.as_deref())?,
            wanted.timeout.unwrap_or(USUAL_WAIT).min(MAX_WAIT),
        );
        let (line, mut number) = (
            expiry(wanted.minutes).map(|_| self.line(whose, &profile))?,
            0,
        );
        line.seats
            .send_modify(|seats| number = seats.join(wanted.mode));
        let (ticket, mut seats) = (Ticket(line.clone(), number), line.seats.subscribe());
        if seats.borrow().waiting() > MAX_WAITING {
            return Err(Error::TooMany(format!(
                "{MAX_WAITING} are waiting for the profile `{profile}` already"
            )));
        }
        let seated = async {
            seats
                .wait_for(|seats| seats.may_write(number).is_some())
                .await
                .ok()?
                .may_write(number)
        };
        let is_writable = tokio::time::timeout(Duration::from_secs(wait), seated).await.ok().flatten().ok_or_else(|| {
            Error::Conflict(format!("after {wait} s the profile `{profile}` is still in use: it takes {SEATS} leases, of which one may write"))
        })?;

        let (id, is_accelerated) = (new_id('b'), self.sandboxes.accelerated());
        let sizes = Sizes {
            disk_mib: Some(DISK_MIB),
            ..Sizes::default()
        };
        let mut spec = self
            .library
            .template(&whose.owner, BROWSER)
            .await?
            .spec
            .machine(BROWSER, &sizes, is_accelerated);
        spec.policy = agent.map_or_else(Policy::open, |agent| {
            deny_rules::policy_for(agent.sandbox.policy())
        });
        (spec.throwaway, spec.labels) = (true, [(LEASE_LABEL.into(), id.clone())].into());
        spec.metadata
            .extend(whose.end_user.clone().map(|id| (END_USER.into(), id)));
        let sandbox = self
            .sandboxes
            .create_awake(&whose.owner, None, spec)
            .await?;
        let start = async {
            let (home, saved) = (sandbox.wake().await?, line.saving.read().await);
            let content = profiles::load(&self.store, whose, &profile).await?;
            drop(saved);
            let outlet = agent.map(|agent| agent.sandbox.outlet());
            Chromium::start(
                home,
                &content,
                &self.gateway.leaf_pin(),
                outlet,
                is_accelerated,
            )
            .await
        };
        let chromium = match start.await {
            Ok(chromium) => chromium,
            Err(error) => {
                let _ = sandbox.discard().await; // The first error is the one to report, and an idle one deletes itself.
                return Err(error);
            }
        };
        let control = watch::Sender::new(Control {
            expires_at: expiry(wanted.minutes)?,
            ..Control::default()
        });
        let (whose, agent) = (whose.clone(), agent.cloned());
        let lease = Arc::new(Lease {
            id,
            whose,
            profile,
            is_writable,
            agent,
            chromium,
            control,
            context: Default::default(),
            is_learning: AtomicBool::new(false),
        });
        let is_admitted = {
            let (mut leases, is_open) =
                (lock(&self.leases), !line.is_closed.load(Ordering::SeqCst));
            leases.extend(is_open.then(|| lease.clone()));
            is_open
        };
        if !is_admitted {
            sandbox.discard().await?;
            return Err(Error::Missing(ERASED.into()));
        }
        tokio::spawn(self.clone().see_out(lease.clone(), ticket));
        if self.is_closing.load(Ordering::SeqCst) {
            lease.end("the server is stopping").await;
        }
        lease.control.borrow().check(&lease.id)?;
        Ok(lease.describe())
    }

    async fn see_out(self: Arc<Self>, lease: Arc<Lease>, ticket: Ticket) {
        let released = lease.keep(&self.store, &ticket.0.saving).await;
        if let Some(problem) = &released.problem {
            // At an expiry or a crash nobody is waiting for the result.
            let text = format!(
                "The browser lease {} on `{}` has ended, and {problem}.",
                lease.id, lease.profile
            );
            match &lease.agent {
                Some(agent) => agent.sandbox.notify(text).await,
                None => tracing::warn!("{text}"),
            }
        }
        let last = Control {
            released: Some(released),
            ..lease.control.borrow().clone()
        };
        let mut ended = lock(&self.ended);
        ended.truncate(ENDED - 1);
        ended.push_front((lease.whose.clone(), lease.id.clone(), last.clone()));
        drop((ended, ticket));
        lock(&self.leases).retain(|other| other.id != lease.id);
        lease.control.send_replace(last);
    }

    /// Those that `agent` holds, or with none all of the user's.
    pub fn leases(&self, whose: &Whose, agent: Option<&Agent>) -> Vec<Arc<Lease>> {
        lock(&self.leases)
            .iter()
            .filter(|lease| lease.whose == *whose && is_held_by(lease, agent))
            .cloned()
            .collect()
    }

    /// With no `id`, the only one.
    pub fn lease(
        &self,
        whose: &Whose,
        agent: Option<&Agent>,
        id: Option<&str>,
    ) -> Result<Arc<Lease>> {
        let mut all = self.leases(whose, agent);
        all.retain(|lease| id.map_or(lease.control.borrow().ending.is_none(), |id| id == lease.id));
        match (all.pop(), all.len(), id) {
            (Some(lease), 0, _) => Ok(lease),
            (Some(_), more, _) => {
                Err(Error::Invalid(format!("you have {} leases; say which with `--lease`", more + 1)))
            }
            (None, _, None) => Err(Error::Missing(
                "you have no lease, or it has ended; get one with `tools cloud_browser_scheduler acquire`".into(),
            )),
            (None, _, Some(id)) => {
                let ended = lock(&self.ended);
                ended.iter().filter(|one| one.0 == *whose && one.1 == id).try_for_each(|one| one.2.check(id))?;
                Err(Error::Missing(format!(
                    "you have no lease {:?}; a restart of the server ends them all",
                    clip(id, 40)
                )))
            }
        }
    }

    /// An agent's release waits for a take-over to end.
    pub async fn release(
        &self,
        whose: &Whose,
        agent: Option<&Agent>,
        id: Option<&str>,
    ) -> Result<Released> {
        let lease = self.lease(whose, agent, id)?;
        lease
            .until(|control| agent.is_none() || control.taken.is_none() || control.ending.is_some())
            .await;
        Ok(lease
            .end(if agent.is_some() {
                "it was released"
            } else {
                "the user has ended it"
            })
            .await)
    }

    pub fn extend(
        &self,
        whose: &Whose,
        agent: Option<&Agent>,
        id: Option<&str>,
        minutes: Option<u64>,
    ) -> Result<api::Lease> {
        let (lease, until) = (self.lease(whose, agent, id)?, expiry(minutes)?);
        lease.control.borrow().check(&lease.id)?;
        lease
            .control
            .send_modify(|control| control.expires_at = until);
        Ok(lease.describe())
    }

    pub async fn profiles(&self, whose: &Whose) -> Result<Vec<Profile>> {
        profiles::list(&self.store, whose).await
    }

    pub async fn delete_profile(&self, whose: &Whose, name: &str) -> Result<()> {
        let name = profiles::name(Some(name))?;
        let line = self.line(whose, &name);
        let _alone = line.saving.write().await;
        if Arc::strong_count(&line) > 1 {
            return Err(Error::Conflict(format!(
                "the profile `{name}` is in use; release its leases first"
            )));
        }
        profiles::delete(&self.store, whose, &name).await
    }

    /// Their leases, profiles, vault, grants and guidance.
    pub async fn erase(&self, whose: &Whose) -> Result<()> {
        // A lease that is being made would else save their profile again.
        for (_, line) in lock(&self.lines).extract_if(|(other, _), _| other == whose) {
            line.upgrade()
                .inspect(|line| line.is_closed.store(true, Ordering::SeqCst));
        }
        join_all(
            self.leases(whose, None)
                .iter()
                .map(|lease| lease.end(ERASED)),
        )
        .await;
        Ok(self.store.erase_privates(whose).await?)
    }

    /// Saves every writable lease's profile.
    pub async fn shut_down(&self) {
        self.is_closing.store(true, Ordering::SeqCst);
        let all = lock(&self.leases).clone();
        join_all(all.iter().map(|lease| lease.end("the server has stopped"))).await;
    }
}
