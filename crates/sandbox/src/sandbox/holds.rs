//! Holds keep a sandbox from falling asleep by itself, for work that nobody is attached to. Each expires.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use dormouse_link::message::{Process, Selector};
pub use dormouse_store::HoldRow as Hold;

use crate::{Error, Sandbox};

const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_HOLDS: usize = 64;

impl Sandbox {
    fn all_holds(&self) -> MutexGuard<'_, Vec<Hold>> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those that have not expired.
    pub fn holds(&self) -> Vec<Hold> {
        self.all_holds()
            .iter()
            .filter(|hold| hold.expires_at > dormouse_base::now())
            .cloned()
            .collect()
    }

    /// Wakes the sandbox. With a `pid`, the hold also ends when that command does.
    pub async fn add_hold(
        self: &Arc<Self>,
        time: Duration,
        pid: Option<u32>,
    ) -> Result<Hold, Error> {
        if !(Duration::from_secs(1)..=LONGEST).contains(&time) {
            return Err(Error::Invalid(
                "a hold lasts from a second to 7 days".into(),
            ));
        }
        let lease = self.wake().await?;
        let process = match pid {
            Some(pid) => Some(
                lease
                    .guest
                    .attach(Selector::Pid(pid), None)
                    .await?
                    .process
                    .id
                    .chars()
                    .take(64)
                    .collect(),
            ),
            None => None,
        };
        self.prune_holds(&lease.guest.processes().await?).await;
        if self.all_holds().len() >= MAX_HOLDS {
            return Err(Error::Invalid(format!(
                "a sandbox may have {MAX_HOLDS} holds at most"
            )));
        }
        let expires_at = dormouse_base::now() + i64::try_from(time.as_millis()).unwrap_or_default();
        let hold = Hold {
            id: dormouse_base::new_id('h'),
            sandbox: self.id.clone(),
            process,
            expires_at,
        };
        self.shared.store.add_hold(&self.owner, &hold).await?;
        self.all_holds().push(hold.clone());
        Ok(hold)
    }

    pub async fn release_hold(&self, id: &str) -> Result<(), Error> {
        if !self.holds().iter().any(|hold| hold.id == id) {
            return Err(Error::Missing(format!(
                "the sandbox has no hold `{}`; it may have expired",
                id.escape_debug()
            )));
        }
        self.shared.store.remove_hold(id).await?;
        self.all_holds().retain(|hold| hold.id != id);
        Ok(())
    }

    /// Drops those that have expired or whose command has ended. Returns how long the rest last, if any are left.
    pub(crate) async fn prune_holds(&self, processes: &[Process]) -> Option<Duration> {
        let now = dormouse_base::now();
        let runs = |id: &String| {
            processes
                .iter()
                .any(|process| process.running && process.id == *id)
        };
        self.drop_holds(|hold| hold.expires_at <= now || !hold.process.as_ref().is_none_or(runs))
            .await;
        self.all_holds()
            .iter()
            .map(|hold| Duration::from_millis(hold.expires_at.abs_diff(now)))
            .max()
    }

    pub(crate) async fn drop_holds(&self, is_over: impl Fn(&Hold) -> bool) {
        let over: Vec<_> = self
            .all_holds()
            .extract_if(.., |hold| is_over(hold))
            .collect();
        for hold in over {
            let _ = self.shared.store.remove_hold(&hold.id).await; // A later server finds it over too, or lets it expire.
        }
    }
}
