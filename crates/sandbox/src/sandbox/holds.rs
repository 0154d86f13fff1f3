//! Holds keep a sandbox from falling asleep by itself, for work that no client is attached to.
//! Every hold expires.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{HoldId, now};
use dormouse_link::message::{Process, Selector};
pub use dormouse_store::HoldRow as Hold;

use super::Sandbox;
use crate::error::Error;
use crate::guest::Guest;

const MIN_DURATION: Duration = Duration::from_secs(1);
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_HOLDS: usize = 64;
const MAX_PROCESS_ID_CHARS: usize = 64;

impl Sandbox {
    /// The holds that have not expired.
    pub fn holds(&self) -> Vec<Hold> {
        let holds = self.holds.lock();
        let unexpired = holds.iter().filter(|hold| hold.expires_at > now());
        unexpired.cloned().collect()
    }

    /// Wakes the sandbox, and holds it for `time`. With a `pid`, the hold also ends when that
    /// command does.
    pub async fn add_hold(
        self: &Arc<Self>,
        time: Duration,
        pid: Option<u32>,
    ) -> Result<Hold, Error> {
        if !(MIN_DURATION..=MAX_DURATION).contains(&time) {
            return Err(Error::Invalid(
                "a hold lasts from a second to 7 days".into(),
            ));
        }
        let lease = self.wake().await?;
        let process = match pid {
            Some(pid) => Some(process_id(&lease.guest, pid).await?),
            None => None,
        };

        let processes = lease.guest.processes().await?;
        self.prune_holds(&processes).await;
        if self.holds.lock().len() >= MAX_HOLDS {
            return Err(Error::Invalid(format!(
                "a sandbox may have {MAX_HOLDS} holds at most"
            )));
        }

        let hold = Hold {
            id: HoldId::generate(),
            sandbox: self.id.clone(),
            process,
            expires_at: now() + i64::try_from(time.as_millis()).unwrap_or_default(),
        };
        self.shared.store.add_hold(&self.owner, &hold).await?;
        self.holds.lock().push(hold.clone());
        Ok(hold)
    }

    pub async fn release_hold(&self, id: &HoldId) -> Result<(), Error> {
        if !self.holds().iter().any(|hold| hold.id == *id) {
            return Err(Error::Missing(format!(
                "the sandbox has no hold `{}`; it may have expired",
                id.escape_debug()
            )));
        }
        self.shared.store.remove_hold(id).await?;
        self.holds.lock().retain(|hold| hold.id != *id);
        Ok(())
    }

    /// Drops the holds that have expired, or whose command has ended. Returns how long the others
    /// last, if any are left.
    pub(crate) async fn prune_holds(&self, processes: &[Process]) -> Option<Duration> {
        let now = now();
        self.drop_holds(|hold| hold.expires_at <= now || has_command_ended(hold, processes))
            .await;
        let last_expiry = self.holds.lock().iter().map(|hold| hold.expires_at).max()?;
        Some(Duration::from_millis(last_expiry.abs_diff(now)))
    }

    pub(crate) async fn drop_all_holds(&self) {
        self.drop_holds(|_| true).await;
    }

    async fn drop_holds(&self, is_over: impl Fn(&Hold) -> bool) {
        let dropped: Vec<_> = self
            .holds
            .lock()
            .extract_if(.., |hold| is_over(hold))
            .collect();
        for hold in dropped {
            // If the row stays, a later server finds the hold over too, or lets it expire.
            if let Err(error) = self.shared.store.remove_hold(&hold.id).await {
                tracing::warn!(sandbox = %self.id, %error, "a hold that is over stays stored");
            }
        }
    }
}

/// The id of the process with this pid. The guest supplies it, so its length is bounded.
async fn process_id(guest: &Guest, pid: u32) -> Result<String, Error> {
    let attachment = guest.attach(Selector::Pid(pid), None).await?;
    let id = &attachment.process.id;
    Ok(id.chars().take(MAX_PROCESS_ID_CHARS).collect())
}

fn has_command_ended(hold: &Hold, processes: &[Process]) -> bool {
    let Some(id) = &hold.process else {
        return false;
    };
    !processes
        .iter()
        .any(|process| process.running && process.id == *id)
}
