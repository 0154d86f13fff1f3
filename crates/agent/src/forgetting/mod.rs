//! Forgets in everything that the server holds for a memory's owner, in an order in which nothing can bring it back.
//!
//! The clones first hand over their work, so that it is erased with the rest. Then come the chats, from which the
//! timeline is written, then the memory itself, and last the harnesses' sessions and the clones start over from the new
//! history.

use std::sync::Arc;

use dormouse_memory::{Forget, Found, Memory, Pass, Survey};
use dormouse_sandbox::{Lease, Sandbox, State};
use futures_util::future::join_all;

mod records;
mod rewriting;

use self::records::Records;
use crate::context::Context;
use crate::error::Result;
use crate::unsaved;
use dormouse_browser::Browsers;

/// How many sandboxes are woken at once.
const AT_ONCE: usize = 4;
const ELSEWHERE: [&str; 3] = [
    "backups, your own clones, and old versions in a bucket that keeps them",
    "what model providers were sent, and what sandboxes have outside /memory",
    "the vault, browser profiles, skills, set-up scripts, and the hosts in sandboxes' audit logs",
];

fn has_memory(spec: &dormouse_sandbox::Spec, memory: &Memory) -> bool {
    spec.memory
        .as_ref()
        .is_some_and(|grant| grant.id == memory.id)
}

/// A sandbox that has a clone of the memory.
struct Holder {
    sandbox: Arc<Sandbox>,
    /// What it goes back to afterwards.
    state: State,
}

impl Holder {
    async fn wake(&self) -> Result<Lease, String> {
        if self
            .sandbox
            .lifetime()
            .is_some_and(|lifetime| lifetime.paused)
        {
            return Err("it is paused".into());
        }
        self.sandbox.wake().await.map_err(|error| error.to_string())
    }

    async fn hand_over(&self, context: &Context) -> Result<(), String> {
        if !self.sandbox.may_have_unsaved_memory() {
            return Ok(());
        }
        let lease = self.wake().await?;
        context.memory.hand_over(&lease).await
    }

    async fn start_over(&self, context: &Context) -> Result<(), String> {
        let lease = self.wake().await?;
        let synced = context.memory.refresh(&lease).await;
        let flushed = lease.guest.sync().await.map_err(|error| error.to_string());
        drop(lease);
        if !matches!(self.state, State::Awake | State::Starting) {
            // It stays awake if someone has begun to use it meanwhile.
            let _ = self.sandbox.sleep(false, self.state != State::Asleep).await;
        }
        synced.and(flushed)
    }

    fn count_in(&self, survey: &mut Survey) {
        survey.add(
            "clone",
            &self.sandbox.id,
            Found {
                places: 1,
                ..Found::default()
            },
        );
    }
}

fn holders(context: &Context, memory: &Memory) -> Vec<Holder> {
    let mut sandboxes = context.sandboxes.list(&memory.owner);
    sandboxes.retain(|sandbox| has_memory(&sandbox.spec, memory) && sandbox.has_clone());
    sandboxes
        .into_iter()
        .map(|sandbox| Holder {
            state: sandbox.status().state,
            sandbox,
        })
        .collect()
}

async fn note_copies(context: &Context, memory: &Memory, survey: &mut Survey) -> Result<()> {
    for snapshot in context.sandboxes.snapshots(&memory.owner).await? {
        if has_memory(&snapshot.spec.spec, memory) {
            let name = snapshot.name.unwrap_or(snapshot.id.into());
            survey
                .beyond_reach
                .insert(format!("snapshot {name}, until it is deleted"));
        }
    }
    survey.beyond_reach.extend(ELSEWHERE.map(String::from));
    Ok(())
}

/// What [`forget`] would change. It changes nothing, and wakes nothing.
pub async fn preview(
    context: &Context,
    browsers: &Browsers,
    memory: &Memory,
    what: Forget,
) -> Result<Survey> {
    let eraser = memory.eraser(what.clone()).await?;
    let mut survey = memory.survey(what).await?;
    let records = Records {
        context,
        browsers,
        memory,
        eraser: &eraser,
        pass: Pass::DryRun,
    };
    if survey.places() > 0 {
        survey.merge(records.retire_sessions().await?);
    }
    survey.merge(records.erase().await?);
    for holder in holders(context, memory) {
        holder.count_in(&mut survey);
    }
    note_copies(context, memory, &mut survey).await?;
    Ok(survey)
}

/// Returns what it has changed. Run it to its end: it stops chats on the way. If it fails it can be repeated.
pub async fn forget(
    context: Arc<Context>,
    browsers: Arc<Browsers>,
    memory: Arc<Memory>,
    what: Forget,
) -> Result<Survey> {
    let _alone = context.memory.lock(&memory.id).await;
    // A bad request is refused before anything is woken.
    memory.eraser(what.clone()).await?;
    unsaved::recover_disks_of(&context, &memory).await?;
    let holders = holders(&context, &memory);
    let mut left = Survey::default();
    for some in holders.chunks(AT_ONCE) {
        let mut handing_over = Vec::new();
        for holder in some {
            handing_over.push(holder.hand_over(&context));
        }
        for (holder, outcome) in some.iter().zip(join_all(handing_over).await) {
            if let Err(why) = outcome {
                let id = &holder.sandbox.id;
                left.beyond_reach.insert(format!(
                    "unsaved work in sandbox {id}; forget again once it can run: {why}"
                ));
            }
        }
    }

    let eraser = memory.eraser(what.clone()).await?;
    let records = Records {
        context: &context,
        browsers: &browsers,
        memory: &memory,
        eraser: &eraser,
        pass: Pass::Apply,
    };
    let mut survey = records.erase().await?;
    survey.merge(left);
    let in_memory = memory.survey(what.clone()).await?;
    memory.forget(what).await?;
    // Any earlier, a new session could be briefed from the old notes.
    if in_memory.places() > 0 {
        survey.merge(records.retire_sessions().await?);
    }
    survey.merge(in_memory);

    for some in holders.chunks(AT_ONCE) {
        let mut starting_over = Vec::new();
        for holder in some {
            starting_over.push(holder.start_over(&context));
        }
        for (holder, outcome) in some.iter().zip(join_all(starting_over).await) {
            match outcome {
                Ok(()) => holder.count_in(&mut survey),
                Err(why) => {
                    let id = &holder.sandbox.id;
                    survey.beyond_reach.insert(format!(
                        "the clone in sandbox {id}, until its next wake or turn: {why}"
                    ));
                }
            }
        }
    }
    let unpurged = match context.store.purge().await {
        Ok(true) => None,
        Ok(false) => Some("a backup or another long read is under way".to_owned()),
        Err(error) => Some(error.to_string()),
    };
    survey.beyond_reach.extend(
        unpurged.map(|why| format!("traces in the database's files; forget again later: {why}")),
    );
    note_copies(&context, &memory, &mut survey).await?;
    Ok(survey)
}
