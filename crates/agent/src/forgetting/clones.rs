//! Takes the clones of a memory through forgetting: they hand over their work before the memory is
//! rewritten, and start over from its new history afterwards.

use std::sync::Arc;

use dormouse_memory::{Found, Memory, Survey};
use dormouse_sandbox::{Lease, Sandbox, SleepOptions, State};
use futures_util::future::join_all;

use crate::context::Context;
use crate::memory::{MemorySyncError, has_memory};

/// How many sandboxes are woken at once.
const MAX_CONCURRENT_WAKES: usize = 4;

/// The sandboxes that have a clone of one memory.
pub struct Clones<'a> {
    context: &'a Context,
    holders: Vec<Holder>,
}

/// A sandbox that has a clone.
struct Holder {
    sandbox: Arc<Sandbox>,
    /// The state that the sandbox was found in, and goes back to afterwards.
    original_state: State,
}

impl<'a> Clones<'a> {
    pub fn of(context: &'a Context, memory: &Memory) -> Self {
        let mut holders = Vec::new();
        for sandbox in context.sandboxes.list(&memory.owner) {
            if has_memory(&sandbox.spec, memory) && sandbox.has_clone() {
                holders.push(Holder {
                    original_state: sandbox.status().state,
                    sandbox,
                });
            }
        }
        Self { context, holders }
    }

    /// Reports the clones that [`Self::start_over`] would change. It wakes nothing.
    pub fn preview(&self) -> Survey {
        let mut survey = Survey::default();
        for holder in &self.holders {
            holder.add_to(&mut survey);
        }
        survey
    }

    /// Brings every clone's unsaved work to the host, and reports where that has failed.
    pub async fn hand_over(&self) -> Survey {
        let mut survey = Survey::default();
        for group in self.holders.chunks(MAX_CONCURRENT_WAKES) {
            let mut pending = Vec::new();
            for holder in group {
                pending.push(holder.hand_over(self.context));
            }
            let results = join_all(pending).await;

            for (holder, result) in group.iter().zip(results) {
                if let Err(reason) = result {
                    let id = &holder.sandbox.id;
                    tracing::warn!(sandbox = %id, "clone has not handed over its work");
                    survey.beyond_reach.insert(format!(
                        "unsaved work in sandbox {id}; forget again once it can run: {reason}"
                    ));
                }
            }
        }
        survey
    }

    /// Has every clone take the memory's new history, and reports which did and which did not.
    pub async fn start_over(&self) -> Survey {
        let mut survey = Survey::default();
        for group in self.holders.chunks(MAX_CONCURRENT_WAKES) {
            let mut pending = Vec::new();
            for holder in group {
                pending.push(holder.start_over(self.context));
            }
            let results = join_all(pending).await;

            for (holder, result) in group.iter().zip(results) {
                match result {
                    Ok(()) => holder.add_to(&mut survey),
                    Err(reason) => {
                        let id = &holder.sandbox.id;
                        tracing::warn!(sandbox = %id, "clone still has the old history");
                        survey.beyond_reach.insert(format!(
                            "the clone in sandbox {id}, until its next wake or turn: {reason}"
                        ));
                    }
                }
            }
        }
        survey
    }
}

impl Holder {
    async fn hand_over(&self, context: &Context) -> Result<(), MemorySyncError> {
        if !self.sandbox.may_have_unsaved_memory() {
            return Ok(());
        }
        let lease = self.wake().await?;
        context.memory.hand_over(&lease).await
    }

    async fn start_over(&self, context: &Context) -> Result<(), MemorySyncError> {
        let lease = self.wake().await?;
        let refreshed = context.memory.refresh(&lease).await;
        let flushed = lease.guest.sync().await;
        drop(lease);
        self.restore_state().await;

        refreshed?;
        Ok(flushed?)
    }

    async fn wake(&self) -> Result<Lease, MemorySyncError> {
        let is_paused = self
            .sandbox
            .lifetime()
            .is_some_and(|lifetime| lifetime.paused);
        if is_paused {
            return Err(MemorySyncError::Paused);
        }
        Ok(self.sandbox.wake().await?)
    }

    /// Puts the sandbox back to sleep, if it was not running before.
    async fn restore_state(&self) {
        if matches!(self.original_state, State::Awake | State::Starting) {
            return;
        }
        let options = SleepOptions {
            force: false,
            cold: self.original_state != State::Asleep,
        };
        // This is refused if someone has begun to use the sandbox meanwhile, and it stays awake.
        let _ = self.sandbox.sleep(options).await;
    }

    fn add_to(&self, survey: &mut Survey) {
        let found = Found {
            places: 1,
            ..Found::default()
        };
        survey.add("clone", &self.sandbox.id, found);
    }
}
