//! One lease: its browser, who controls it, and its end.
//!
//! ```text
//!             take_over
//!   agent  ─────────────▶  user
//!     │    ◀─────────────    │
//!     │       hand_back      │
//!     └──▶ ending ◀──────────┘    `end_reason` is set, and no new step starts
//!            │
//!            ▼
//!         released                the profile is saved, and the sandbox is deleted
//! ```
//!
//! Invariant: only [`Lease::supervise`] shuts a lease down, and only once. A profile is saved only
//! from a browser that has given its cookies.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dormouse_api::browser::{self as api, Released};
use dormouse_api::units::timestamp;
use dormouse_base::{LeaseId, clip, fault, now};
use dormouse_store::{Principal, Store};
use serde_json::json;
use tokio::sync::{Mutex, MutexGuard, RwLock, watch};
use tokio::time::{sleep, timeout};

use crate::chromium::Chromium;
use crate::client::{Agent, Client, Outcome};
use crate::context::LeaseContext;
use crate::profiles::{self, ProfileContent};
use crate::{Error, Result, deny_rules};

/// How long a takeover lasts with no viewer. A phone drops its connections while its user looks
/// for a code.
const UNWATCHED_TAKEOVER_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the user has to answer an agent's request to take over.
const TAKEOVER_REQUEST_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// After a takeover, the lease lasts at least this long.
const MIN_MS_AFTER_TAKEOVER: i64 = 300_000;
/// How long saving waits for a step that is under way.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REASON_BYTES: usize = 300;
const NOT_SAVED: Released = Released {
    saved: false,
    problem: None,
};

pub struct Lease {
    pub(crate) id: LeaseId,
    pub(crate) principal: Principal,
    pub(crate) profile: String,
    /// Whether the lease saves its changes to the profile when it ends.
    pub(crate) is_writable: bool,
    /// The agent that holds the lease, or `None` if the user does.
    pub(crate) agent: Option<Agent>,
    pub(crate) chromium: Arc<Chromium>,
    pub(crate) control: watch::Sender<Control>,
    /// Only the holder of this lock may read pages or act on them.
    pub(crate) context: Mutex<LeaseContext>,
    /// Whether a scan for secrets that the user has typed is scheduled already.
    pub(crate) is_scan_scheduled: AtomicBool,
}

/// Who controls a lease, and how far it is from its end.
#[derive(Clone, Default)]
pub struct Control {
    /// When the lease expires, in milliseconds since 1970.
    pub expires_at: i64,
    /// The size of the user's screen, for as long as they have taken over.
    pub takeover: Option<Viewport>,
    pub finished_takeovers: u64,
    /// How many live views are open.
    pub viewers: u32,
    /// Why the agent wants the user to take over.
    pub takeover_request: Option<String>,
    /// Why the lease is ending or has ended, in words for its holder.
    pub end_reason: Option<String>,
    /// What has become of the profile. This is set once the lease has ended.
    pub released: Option<Released>,
}

/// The size of a browser's window, in CSS pixels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Viewport {
    pub width: u16,
    pub height: u16,
}

impl Control {
    /// Fails if the lease is ending or has ended.
    pub fn check_running(&self, id: &LeaseId) -> Result<()> {
        match self.describe_end() {
            Some(end) => Err(Error::Missing(format!(
                "the lease {id} has ended: {end}; acquire another"
            ))),
            None => Ok(()),
        }
    }

    /// Says why the lease ends, and what has become of its profile if that is known yet.
    pub fn describe_end(&self) -> Option<String> {
        let reason = self.end_reason.as_ref()?;
        let description = match &self.released {
            Some(Released {
                problem: Some(problem),
                ..
            }) => format!("{reason}, and {problem}"),
            Some(Released { saved: true, .. }) => format!("{reason}, and its profile is saved"),
            _ => reason.clone(),
        };
        Some(description)
    }

    fn extend_to(&mut self, time: i64) {
        self.expires_at = self.expires_at.max(time);
    }
}

impl Lease {
    pub fn describe(&self) -> api::Lease {
        let control = self.control.borrow();
        api::Lease {
            lease_id: self.id.to_string(),
            profile: self.profile.clone(),
            writable: self.is_writable,
            agent: self.agent.as_ref().map(|agent| agent.name.clone()),
            chat: self
                .agent
                .as_ref()
                .and_then(|agent| agent.chat.as_ref().map(String::from)),
            expires_at: timestamp(control.expires_at),
            taken_over: control.takeover.is_some(),
        }
    }

    /// Whether an agent may use this lease. The user, who is `None`, may use every one of theirs.
    pub(crate) fn is_usable_by(&self, agent: Option<&Agent>) -> bool {
        match (agent, &self.agent) {
            (None, _) => true,
            (Some(agent), Some(holder)) => agent.sandbox.id == holder.sandbox.id,
            (Some(_), None) => false,
        }
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        self.control.borrow().check_running(&self.id)
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.control.borrow().end_reason.is_some()
    }

    fn is_taken_over(&self) -> bool {
        self.control.borrow().takeover.is_some()
    }

    pub(crate) fn finished_takeovers(&self) -> u64 {
        self.control.borrow().finished_takeovers
    }

    /// Waits until `condition` holds, and returns the state in which it did.
    pub(crate) async fn wait_until(&self, condition: impl Fn(&Control) -> bool) -> Control {
        let mut controls = self.control.subscribe();
        // Waiting cannot fail, since `self` owns the sender.
        let control = controls.wait_for(condition).await;
        control.map(|control| control.clone()).unwrap_or_default()
    }

    /// Waits until the user is not in control, or the lease is ending.
    pub(crate) async fn wait_out_takeover(&self) -> Control {
        self.wait_until(|control| control.takeover.is_none() || control.end_reason.is_some())
            .await
    }

    /// Waits until no other step runs and the user is not in control.
    pub(crate) async fn lock_for_step(&self) -> Result<MutexGuard<'_, LeaseContext>> {
        loop {
            self.wait_out_takeover().await.check_running(&self.id)?;
            let context = self.context.lock().await;
            // The user may have taken over again while the lock was awaited.
            if !self.is_taken_over() {
                self.check_running()?;
                return Ok(context);
            }
        }
    }

    /// Asks the user to take over, and returns once they have handed the browser back.
    pub(crate) async fn request_takeover(
        &self,
        client: &dyn Client,
        reason: &str,
    ) -> Result<Outcome> {
        let takeovers_before = self.finished_takeovers();
        client
            .send_link("Take over the browser", &format!("live/{}", self.id))
            .await?;

        let answer_by = now() + TAKEOVER_REQUEST_TIMEOUT.as_secs().cast_signed() * 1000;
        self.control.send_modify(|control| {
            control.takeover_request = Some(clip(reason, MAX_REASON_BYTES));
            control.extend_to(answer_by + MIN_MS_AFTER_TAKEOVER);
        });

        let is_over = |control: &Control| {
            control.finished_takeovers > takeovers_before || control.end_reason.is_some()
        };
        let answered = self.wait_until(|control| control.takeover.is_some() || is_over(control));
        if timeout(TAKEOVER_REQUEST_TIMEOUT, answered).await.is_err() {
            self.control
                .send_modify(|control| control.takeover_request = None);
            return Err(Error::Conflict(
                "the user has not taken over in 15 minutes".into(),
            ));
        }

        self.wait_until(is_over).await.check_running(&self.id)?;
        Ok(Outcome::new(
            "The user has handed the browser back. Look at the page again.",
            json!({}),
        ))
    }

    /// Gives the user control, once a step that is under way has finished.
    pub(crate) async fn take_over(&self, viewport: Viewport) {
        tracing::info!(lease = %self.id, "the user takes over");
        self.control
            .send_modify(|control| control.takeover = Some(viewport));

        let mut context = self.context.lock().await;
        context.change_count += 1;
        // The user may have handed back while the lock was awaited.
        let is_taken_over = self.is_taken_over();
        self.chromium
            .update(|state| state.is_taken_over = is_taken_over);
    }

    /// Ends the takeover, if there is one.
    pub(crate) fn hand_back(&self) {
        if !self.is_taken_over() {
            return;
        }
        tracing::info!(lease = %self.id, "the takeover has ended");
        self.chromium.update(|state| {
            state.is_taken_over = false;
            state.problem = None;
        });
        self.send_to_all_tabs("Emulation.clearDeviceMetricsOverride");
        self.control.send_modify(|control| {
            control.takeover = None;
            control.takeover_request = None;
            control.finished_takeovers += 1;
            control.extend_to(now() + MIN_MS_AFTER_TAKEOVER);
        });
    }

    pub(crate) fn send_to_all_tabs(&self, method: &str) {
        let state = self.chromium.state.borrow();
        for tab in &state.tabs {
            self.chromium.send(&tab.session, method, json!({}));
        }
    }

    /// Asks the lease to end, and returns once its profile is saved, if it is to be.
    pub async fn end(&self, reason: &str) -> Released {
        self.control.send_modify(|control| {
            if control.end_reason.is_none() {
                control.end_reason = Some(reason.into());
            }
        });
        let control = self.wait_until(|control| control.released.is_some()).await;
        control.released.unwrap_or(NOT_SAVED)
    }

    /// Waits for a reason to end the lease, and then saves its profile and deletes its sandbox.
    ///
    /// `profile_storage` is locked while saving, which holds up leases that are about to load it.
    pub(crate) async fn supervise(&self, store: &Store, profile_storage: &RwLock<()>) -> Released {
        let reason = self.wait_for_end_reason().await;
        tracing::info!(%reason, "lease ending");
        self.control
            .send_modify(|control| control.end_reason = Some(reason));

        let released = if self.is_writable {
            let _saving = profile_storage.write().await;
            let _no_more_steps = timeout(LAST_STEP_TIMEOUT, self.context.lock()).await;
            self.save_profile(store)
                .await
                .unwrap_or_else(|error| Released {
                    saved: false,
                    problem: Some(format!(
                        "the profile stays as it was before this lease, since {error}"
                    )),
                })
        } else {
            NOT_SAVED
        };

        if let Err(error) = self.chromium.vm.sandbox.discard().await {
            tracing::warn!(%error, "the lease's sandbox is left until the next start");
        }
        released
    }

    async fn wait_for_end_reason(&self) -> String {
        let mut controls = self.control.subscribe();
        let agent_deleted = self.wait_for_agent_deletion();
        let mirroring_failed = self.mirror_deny_rules();
        tokio::pin!(agent_deleted, mirroring_failed);

        loop {
            let control = controls.borrow_and_update().clone();
            if let Some(reason) = control.end_reason {
                return reason;
            }
            let is_taken_over = control.takeover.is_some();
            let is_unwatched = is_taken_over && control.viewers == 0;
            let ms_left = u64::try_from(control.expires_at - now()).unwrap_or_default();
            let time_left = Duration::from_millis(ms_left);

            tokio::select! {
                biased;
                error = self.chromium.exited() => return error.to_string(),
                error = &mut mirroring_failed => {
                    return format!("its agent's deny rules cannot be applied to it: {error}");
                }
                _ = controls.changed() => {}
                () = &mut agent_deleted, if !is_taken_over => {
                    return "its agent's sandbox was deleted".into();
                }
                () = sleep(time_left), if !is_taken_over => return "it has expired".into(),
                () = sleep(UNWATCHED_TAKEOVER_TIMEOUT), if is_unwatched => self.hand_back(),
            }
        }
    }

    async fn wait_for_agent_deletion(&self) {
        match &self.agent {
            Some(agent) => agent.sandbox.deleted().await,
            None => pending().await,
        }
    }

    /// Keeps the agent's deny rules applied to the browser. Returns only if that fails.
    async fn mirror_deny_rules(&self) -> Error {
        match &self.agent {
            Some(agent) => deny_rules::mirror(&agent.sandbox, &self.chromium.vm.sandbox).await,
            None => pending().await,
        }
    }

    /// Closes the browser and saves the profile. The cookies are saved even if the storage is lost.
    async fn save_profile(&self, store: &Store) -> Result<Released> {
        // The cookies are read first, since those with no expiry do not outlive the process.
        let cookies = self.chromium.cookies().await?;
        let (storage, problem) = match self.chromium.close().await {
            Ok(storage) => (storage.archive, storage.problem),
            Err(error) => {
                let previous = profiles::load(store, &self.principal, &self.profile).await?;
                let problem = format!(
                    "its cookies are saved, but local storage and IndexedDB stay as they were: \
                     {error}"
                );
                (previous.storage, Some(problem))
            }
        };

        fault::step("browser.saving").map_err(dormouse_store::Error::from)?;
        let content = ProfileContent { cookies, storage };
        profiles::save(store, &self.principal, &self.profile, &content).await?;
        Ok(Released {
            saved: true,
            problem,
        })
    }
}
