//! E2B's rules: a sandbox runs until its deadline, idle or not, and is then deleted or paused. One that is paused stays
//! so until it is resumed. Paused is not the same as asleep: one that `down` has put to sleep is still running.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::now;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::{Error, Sandbox, Spec, State};

/// The least that traffic resumes a sandbox for.
const RESUMED_FOR_MS: i64 = 300_000;
const RETRY: Duration = Duration::from_secs(5);
/// The host may be suspended, and a timer stands still meanwhile.
const LONGEST_NAP: Duration = Duration::from_secs(60);
const NO_RAM: &str = "the `container` driver has no RAM snapshots, so a pause would end the sandbox's processes; to \
    keep only its files, pause it with `keep_memory` false";

/// Times are in Unix milliseconds. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    /// Of this run, or of the last one if it is paused.
    pub started_at: i64,
    pub ends_at: i64,
    pub paused: bool,
    pub at_end: AtEnd,
    /// Whether traffic resumes it.
    pub auto_resume: bool,
    /// The time that it was made with.
    pub usual_ms: i64,
    /// How long it is kept once it is paused. `None` is for ever.
    pub retention_ms: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AtEnd {
    Delete,
    Pause,
    /// Keeps only its disk.
    PauseCold,
}

impl Lifetime {
    /// When a paused one is deleted.
    pub fn expires_at(&self) -> Option<i64> {
        self.retention_ms
            .filter(|_| self.paused)
            .map(|kept| self.ends_at.saturating_add(kept))
    }

    fn due_at(&self) -> Option<i64> {
        if self.paused {
            self.expires_at()
        } else {
            Some(self.ends_at)
        }
    }

    pub fn running_for(self, millis: i64) -> Self {
        Self {
            started_at: now(),
            ends_at: now().saturating_add(millis),
            paused: false,
            ..self
        }
    }
}

pub(crate) struct Clock {
    current: watch::Sender<Option<Lifetime>>,
    /// Held through each change, so that a deadline and a request never cross.
    changing: Mutex<()>,
}

impl Clock {
    pub fn new(lifetime: Option<Lifetime>) -> Self {
        Self {
            current: watch::Sender::new(lifetime),
            changing: Mutex::default(),
        }
    }
}

impl Sandbox {
    pub fn lifetime(&self) -> Option<Lifetime> {
        *self.clock.current.borrow()
    }

    /// Whether it is meant to be running just now, by E2B's rules.
    pub(crate) fn is_timed(&self) -> bool {
        self.lifetime()
            .is_some_and(|lifetime| !lifetime.paused && lifetime.ends_at > now())
    }

    /// As E2B's clients see it.
    pub fn is_running(&self) -> bool {
        let is_up = || matches!(self.status().state, State::Starting | State::Awake);
        !*self.doomed.borrow()
            && self
                .lifetime()
                .map_or_else(is_up, |lifetime| !lifetime.paused)
    }

    async fn store_lifetime(&self, lifetime: Lifetime) -> Result<(), Error> {
        // The policy is in the same record.
        let draft = self.draft_policy().await;
        let spec = Spec {
            policy: draft.policy.clone(),
            lifetime: Some(lifetime),
            ..self.spec.clone()
        };
        let mut tx = self.shared.store.begin().await?;
        tx.set_sandbox_spec(&self.id, &spec).await?;
        tx.commit().await?;
        self.clock.current.send_replace(Some(lifetime));
        Ok(())
    }

    /// For its deadline and its retention.
    pub async fn change_lifetime(
        &self,
        change: impl FnOnce(Lifetime) -> Result<Lifetime, Error>,
    ) -> Result<(), Error> {
        let _alone = self.clock.changing.lock().await;
        let ours = || {
            Error::Conflict(
                "this sandbox was not made with a timeout, so it has none: it sleeps when it is idle".into(),
            )
        };
        self.store_lifetime(change(self.lifetime().ok_or_else(ours)?)?)
            .await
    }

    /// Commands that clients are following lose those clients, and go on after a resume. False if it was paused already.
    pub async fn pause(&self, keep_ram: bool) -> Result<bool, Error> {
        let _alone = self.clock.changing.lock().await;
        self.pause_now(keep_ram).await
    }

    async fn pause_now(&self, keep_ram: bool) -> Result<bool, Error> {
        let Some(before) = self.lifetime().filter(|lifetime| !lifetime.paused) else {
            return Ok(false);
        };
        // It is stored first, so that no traffic wakes it meanwhile.
        self.store_lifetime(Lifetime {
            paused: true,
            ends_at: now(),
            ..before
        })
        .await?;
        if let Err(error) = self.sleep(true, !keep_ram).await {
            return self.store_lifetime(before).await.and(Err(error));
        }
        Ok(true)
    }

    /// Wakes it, for at least `millis` from now. Returns whether it was paused.
    pub async fn resume(&self, millis: i64) -> Result<bool, Error> {
        let _alone = self.clock.changing.lock().await;
        let (_lease, Some(before)) = (self.wake().await?, self.lifetime()) else {
            return Ok(false);
        };
        match before.running_for(millis) {
            after if before.paused => self.store_lifetime(after).await?,
            Lifetime { ends_at, .. } if ends_at > before.ends_at => {
                self.store_lifetime(Lifetime { ends_at, ..before }).await?
            }
            _ => {}
        }
        Ok(before.paused)
    }

    /// Whether it is awake, and its init takes too long to answer.
    pub async fn is_silent(self: &Arc<Self>) -> bool {
        let Some(lease) = self.hold() else {
            return false;
        };
        !matches!(
            tokio::time::timeout(RETRY, lease.guest.ping()).await,
            Ok(Ok(_))
        )
    }

    /// Call it before a request goes to its processes, files or ports.
    pub async fn admit_traffic(&self) -> Result<(), Error> {
        match self.lifetime().filter(|lifetime| lifetime.paused) {
            None => Ok(()),
            Some(Lifetime {
                auto_resume: true,
                usual_ms,
                ..
            }) => self.resume(usual_ms.max(RESUMED_FOR_MS)).await.map(drop),
            Some(_) => Err(Error::Paused(self.id.to_string())),
        }
    }

    async fn end_if_due(&self) -> Result<(), Error> {
        let _alone = self.clock.changing.lock().await;
        match self
            .lifetime()
            .filter(|lifetime| lifetime.due_at().is_some_and(|due| due <= now()))
        {
            None => Ok(()),
            Some(
                Lifetime { paused: true, .. }
                | Lifetime {
                    at_end: AtEnd::Delete,
                    ..
                },
            ) => self.delete().await,
            Some(Lifetime { at_end, .. }) => self.pause_now(at_end == AtEnd::Pause).await.map(drop),
        }
    }
}

impl crate::Sandboxes {
    /// Refuses a pause that promises to keep processes, where none can.
    pub fn check_keeps_ram(&self) -> Result<(), Error> {
        self.shared
            .platform
            .driver()
            .is_vm()
            .then_some(())
            .ok_or_else(|| Error::Invalid(NO_RAM.into()))
    }
}

/// Runs until the sandbox is deleted, or the server stops.
pub(crate) async fn keep_time(sandbox: Arc<Sandbox>) {
    let (mut changes, mut closing) = (
        sandbox.clock.current.subscribe(),
        sandbox.shared.closing.subscribe(),
    );
    loop {
        let due = changes
            .borrow_and_update()
            .and_then(|lifetime| lifetime.due_at());
        let left = Duration::from_millis(
            due.unwrap_or_default()
                .saturating_sub(now())
                .try_into()
                .unwrap_or_default(),
        );
        tokio::select! {
            () = sandbox.deleted() => return,
            () = async { drop(closing.wait_for(|&closing| closing).await) } => return,
            _ = changes.changed() => continue,
            () = tokio::time::sleep(left.min(LONGEST_NAP)), if due.is_some() => {}
        }
        if let Err(error) = sandbox.end_if_due().await {
            tracing::warn!("sandbox {} runs past its deadline: {error}", sandbox.id);
            tokio::time::sleep(RETRY).await;
        }
    }
}
