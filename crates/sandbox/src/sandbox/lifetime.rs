//! E2B's rules: a sandbox runs until its deadline, idle or not, and is then deleted or paused.
//!
//! A paused sandbox stays so until it is resumed. Paused is not the same as asleep: a sandbox that
//! `dormouse down` has put to sleep still counts as running.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::now;
use tokio::time::{sleep, timeout};

use super::{Sandbox, SleepOptions};
use crate::error::Error;
use crate::spec::{AtEnd, Lifetime, Spec};

/// The least time that traffic resumes a sandbox for.
const MIN_AUTO_RESUME_MS: i64 = 300_000;
const RETRY_DELAY: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// The clock is read at least this often, since a timer stands still while the host is suspended.
const MAX_WAIT: Duration = Duration::from_secs(60);

impl Sandbox {
    /// Whether E2B's rules say that the sandbox should be running just now.
    pub(crate) fn is_before_deadline(&self) -> bool {
        self.lifetime()
            .is_some_and(|lifetime| !lifetime.paused && lifetime.ends_at > now())
    }

    /// Whether E2B's clients see the sandbox as running.
    pub fn is_running(&self) -> bool {
        if self.is_being_deleted() {
            return false;
        }
        match self.lifetime() {
            Some(lifetime) => !lifetime.paused,
            None => self.state().is_up(),
        }
    }

    async fn store_lifetime(&self, lifetime: Lifetime) -> Result<(), Error> {
        // The policy is in the same record, so it must not change meanwhile.
        let draft = self.draft_policy().await;
        let spec = Spec {
            policy: draft.policy.clone(),
            lifetime: Some(lifetime),
            ..self.spec.clone()
        };
        let mut tx = self.shared.store.begin().await?;
        tx.set_sandbox_spec(&self.id, &spec).await?;
        tx.commit().await?;
        self.lifetime.send_replace(Some(lifetime));
        Ok(())
    }

    /// Changes the sandbox's deadline or its retention.
    pub async fn change_lifetime(
        &self,
        change: impl FnOnce(Lifetime) -> Result<Lifetime, Error>,
    ) -> Result<(), Error> {
        let _changing = self.changing_lifetime.lock().await;
        let Some(before) = self.lifetime() else {
            return Err(Error::Conflict(
                "this sandbox was not made with a timeout, so it has none: \
                 it sleeps when it is idle"
                    .into(),
            ));
        };
        let after = change(before)?;
        self.store_lifetime(after).await
    }

    /// Pauses the sandbox. Returns false if it was paused already, or has no lifetime.
    ///
    /// Commands that clients are following lose those clients, and go on after a resume.
    pub async fn pause(&self, keep_ram: bool) -> Result<bool, Error> {
        let _changing = self.changing_lifetime.lock().await;
        let Some(lifetime) = self.lifetime() else {
            return Ok(false);
        };
        if lifetime.paused {
            return Ok(false);
        }
        self.pause_locked(lifetime, keep_ram).await?;
        Ok(true)
    }

    /// The caller holds the lock on the lifetime, whose value is `before`.
    async fn pause_locked(&self, before: Lifetime, keep_ram: bool) -> Result<(), Error> {
        // The pause is stored first, so that no traffic wakes the sandbox meanwhile.
        let paused = Lifetime {
            paused: true,
            ends_at: now(),
            ..before
        };
        self.store_lifetime(paused).await?;

        let options = SleepOptions {
            force: true,
            cold: !keep_ram,
        };
        if let Err(error) = self.sleep(options).await {
            self.store_lifetime(before).await?;
            return Err(error);
        }
        Ok(())
    }

    /// Wakes the sandbox, for at least `millis` from now. Returns whether it was paused.
    pub async fn resume(&self, millis: i64) -> Result<bool, Error> {
        let _changing = self.changing_lifetime.lock().await;
        let _lease = self.wake().await?;
        let Some(before) = self.lifetime() else {
            return Ok(false);
        };

        let new_run = before.running_for(millis);
        if before.paused {
            self.store_lifetime(new_run).await?;
        } else if new_run.ends_at > before.ends_at {
            let extended = Lifetime {
                ends_at: new_run.ends_at,
                ..before
            };
            self.store_lifetime(extended).await?;
        }
        Ok(before.paused)
    }

    /// Whether the sandbox is awake, and its init does not answer in time.
    pub async fn is_silent(self: &Arc<Self>) -> bool {
        let Some(lease) = self.hold() else {
            return false;
        };
        let answer = timeout(PING_TIMEOUT, lease.guest.ping()).await;
        !matches!(answer, Ok(Ok(())))
    }

    /// Call this before a request goes to the sandbox's processes, files or ports. A paused
    /// sandbox is resumed if its lifetime allows that, and otherwise refuses the request.
    pub async fn admit_traffic(&self) -> Result<(), Error> {
        let Some(lifetime) = self.lifetime() else {
            return Ok(());
        };
        if !lifetime.paused {
            return Ok(());
        }
        if !lifetime.auto_resume {
            return Err(Error::Paused(self.id.to_string()));
        }
        self.resume(lifetime.usual_ms.max(MIN_AUTO_RESUME_MS))
            .await?;
        Ok(())
    }

    /// Pauses or deletes the sandbox when that is due. Runs until the sandbox is deleted, or the
    /// server stops.
    pub(crate) async fn enforce_lifetime(self: Arc<Self>) {
        let mut changes = self.lifetime.subscribe();
        loop {
            let lifetime = *changes.borrow_and_update();
            let due_at = lifetime.and_then(|lifetime| lifetime.due_at());
            let wait = due_at.map_or(MAX_WAIT, time_until).min(MAX_WAIT);
            tokio::select! {
                () = self.deleted() => return,
                () = self.shared.shutting_down() => return,
                _ = changes.changed() => continue,
                () = sleep(wait), if due_at.is_some() => {}
            }
            if let Err(error) = self.end_if_due().await {
                tracing::warn!(%error, "sandbox runs past its deadline");
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn end_if_due(&self) -> Result<(), Error> {
        let _changing = self.changing_lifetime.lock().await;
        let Some(lifetime) = self.lifetime() else {
            return Ok(());
        };
        if lifetime.due_at().is_none_or(|due_at| due_at > now()) {
            return Ok(());
        }

        // What is due for a paused sandbox is the end of its retention.
        let action = if lifetime.paused {
            AtEnd::Delete
        } else {
            lifetime.at_end
        };
        tracing::info!(?action, "sandbox has reached its deadline");
        if action == AtEnd::Delete {
            return self.delete().await;
        }
        let keep_ram = action == AtEnd::Pause;
        self.pause_locked(lifetime, keep_ram).await
    }
}

/// How long it is until a time in Unix milliseconds, which is zero if that has passed.
fn time_until(time: i64) -> Duration {
    let millis = time.saturating_sub(now());
    Duration::from_millis(millis.try_into().unwrap_or_default())
}
