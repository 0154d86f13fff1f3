//! One lease: its browser, whose turn it is, and its end.
//!
//! Invariant: only [`Lease::keep`] ends it, once. A profile is saved only from a browser that has given its cookies.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dormouse_api::browser::{self as api, Released};
use dormouse_api::units::timestamp;
use dormouse_base::{fault, now};
use dormouse_store::{Store, Whose};
use tokio::sync::{Mutex, MutexGuard, RwLock, watch};

use crate::chromium::Chromium;
use crate::profiles::{self, Content};
use crate::attempt::Context;
use crate::{Agent, Error, Result, deny_rules};

/// A take-over outlasts its viewer by this much, since a phone drops its connections when its user looks for a code.
const ABSENCE: Duration = Duration::from_secs(300);
/// After a take-over, the agent has at least this long.
pub const AFTERWARDS_MS: i64 = 300_000;
const LAST_STEP: Duration = Duration::from_secs(5);

pub struct Lease {
    pub(crate) id: String,
    pub(crate) whose: Whose,
    pub(crate) profile: String,
    pub(crate) is_writable: bool,
    pub(crate) agent: Option<Agent>,
    pub(crate) chromium: Arc<Chromium>,
    pub(crate) control: watch::Sender<Control>,
    /// Whoever has it may look at pages and act on them.
    pub(crate) context: Mutex<Context>,
    /// Whether a look at what the user has typed is due already.
    pub(crate) is_learning: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Control {
    pub expires_at: i64,
    /// The size of the user's screen, while they have taken over.
    pub taken: Option<[u16; 2]>,
    pub hand_backs: u64,
    pub viewers: u32,
    /// Why the agent wants the user to take over.
    pub plea: Option<String>,
    /// Why it is to end.
    pub ending: Option<String>,
    pub released: Option<Released>,
}

impl Control {
    pub fn check(&self, id: &str) -> Result<()> {
        let Some(why) = &self.ending else {
            return Ok(());
        };
        let saved = match &self.released {
            Some(Released {
                problem: Some(problem),
                ..
            }) => format!(", and {problem}"),
            Some(Released { saved: true, .. }) => ", and its profile is saved".into(),
            _ => String::new(),
        };
        Err(Error::Missing(format!(
            "the lease {id} has ended: {why}{saved}; acquire another"
        )))
    }
}

impl Lease {
    pub fn describe(&self) -> api::Lease {
        let control = self.control.borrow();
        api::Lease {
            lease_id: self.id.clone(),
            profile: self.profile.clone(),
            writable: self.is_writable,
            agent: self.agent.as_ref().map(|agent| agent.name.clone()),
            chat: self.agent.as_ref().and_then(|agent| agent.chat.clone()),
            expires_at: timestamp(control.expires_at),
            taken_over: control.taken.is_some(),
        }
    }

    pub(crate) async fn until(&self, is_it: impl Fn(&Control) -> bool) -> Control {
        let mut controls = self.control.subscribe();
        controls
            .wait_for(is_it)
            .await
            .map(|control| control.clone())
            .unwrap_or_default()
    }

    /// Waits while the user has taken over.
    pub(crate) async fn turn(&self) -> Result<MutexGuard<'_, Context>> {
        loop {
            self.until(|control| control.taken.is_none() || control.ending.is_some())
                .await
                .check(&self.id)?;
            let context = self.context.lock().await;
            if self.control.borrow().taken.is_none() {
                return self.control.borrow().check(&self.id).map(|()| context);
            }
        }
    }

    /// Returns once the profile is saved, if it is to be.
    pub async fn end(&self, why: &str) -> Released {
        self.control
            .send_modify(|control| control.ending = control.ending.take().or(Some(why.into())));
        let released = self
            .until(|control| control.released.is_some())
            .await
            .released;
        released.unwrap_or(Released {
            saved: false,
            problem: None,
        })
    }

    async fn why_it_ends(&self) -> String {
        let mut controls = self.control.subscribe();
        let orphaned = async {
            match &self.agent {
                Some(agent) => agent.sandbox.deleted().await,
                None => std::future::pending().await,
            }
        };
        let unguarded = async {
            match &self.agent {
                Some(agent) => deny_rules::follow(&agent.sandbox, &self.chromium.home.sandbox).await,
                None => std::future::pending::<Error>().await,
            }
        };
        tokio::pin!(orphaned, unguarded);
        loop {
            let Control {
                expires_at,
                taken,
                viewers,
                ending,
                ..
            } = controls.borrow_and_update().clone();
            let left = Duration::from_millis((expires_at - now()).try_into().unwrap_or_default());
            tokio::select! {
                biased;
                Some(why) = std::future::ready(ending) => return why,
                Err(ended) = self.chromium.until(|_| None::<()>) => return ended.to_string(),
                error = &mut unguarded => return format!("its agent's deny rules cannot be applied to it: {error}"),
                _ = controls.changed() => {}
                () = &mut orphaned, if taken.is_none() => return "its agent's sandbox was deleted".into(),
                () = tokio::time::sleep(left), if taken.is_none() => return "it has expired".into(),
                () = tokio::time::sleep(ABSENCE), if taken.is_some() && viewers == 0 => self.hand_back(),
            }
        }
    }

    /// Runs for as long as the lease does. `saving` is the profile's, and holds up those who are about to load it.
    pub(crate) async fn keep(&self, store: &Store, saving: &RwLock<()>) -> Released {
        let why = self.why_it_ends().await;
        self.control
            .send_modify(|control| control.ending = Some(why));
        let mut released = Released {
            saved: false,
            problem: None,
        };
        if self.is_writable {
            let _alone = saving.write().await;
            let _last = tokio::time::timeout(LAST_STEP, self.context.lock()).await;
            released = match self.save(store).await {
                Ok(problem) => Released {
                    saved: true,
                    problem,
                },
                Err(error) => Released {
                    saved: false,
                    problem: Some(format!(
                        "the profile stays as it was before this lease, since {error}"
                    )),
                },
            };
        }
        if let Err(error) = self.chromium.home.sandbox.discard().await {
            tracing::warn!(
                "the sandbox of lease {} is left until the next start: {error}",
                self.id
            );
        }
        released
    }

    /// Returns what is not saved, if it is only a part.
    async fn save(&self, store: &Store) -> Result<Option<String>> {
        // Those with no expiry would not outlive the process.
        let cookies = self.chromium.cookies().await?;
        let (storage, problem) = match self.chromium.close().await {
            Ok(storage) => (storage.archive, storage.problem),
            Err(error) => (
                profiles::load(store, &self.whose, &self.profile)
                    .await?
                    .storage,
                Some(format!(
                    "its cookies are saved, but local storage and IndexedDB stay as they were: {error}"
                )),
            ),
        };
        fault::step("browser.saving").map_err(dormouse_store::Error::from)?;
        profiles::save(
            store,
            &self.whose,
            &self.profile,
            &Content { cookies, storage },
        )
        .await
        .map(|()| problem)
    }
}
