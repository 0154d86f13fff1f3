//! Erases a text from everything that the server holds for a memory's owner.
//!
//! The order is such that nothing can bring the text back:
//!
//! 1. The clones in sandboxes hand over their work, so that it is erased with the rest.
//! 2. The chats and other records are rewritten, since the timeline is written from them.
//! 3. The memory itself is rewritten.
//! 4. Harnesses' sessions and the clones start over from the new history.

mod clones;
mod fields;
mod records;
mod rewriting;

use std::sync::Arc;

use dormouse_browser::Browsers;
use dormouse_memory::{Forget, Memory, Pass, Survey};

use self::clones::Clones;
use self::records::RecordsPass;
use crate::context::Context;
use crate::error::Result;
use crate::memory::has_memory;
use crate::unsaved;

/// The places that forgetting never reaches, which every survey lists.
const NEVER_REACHED: [&str; 3] = [
    "backups, your own clones, and old versions in a bucket that keeps them",
    "what model providers were sent, and what sandboxes have outside /memory",
    "the vault, browser profiles, skills, set-up scripts, and the hosts in sandboxes' audit logs",
];

/// Reports what [`forget`] would change. It changes nothing, and wakes nothing.
pub async fn preview(
    context: &Context,
    browsers: &Browsers,
    memory: &Memory,
    request: Forget,
) -> Result<Survey> {
    let eraser = memory.eraser(request.clone()).await?;
    let records = RecordsPass {
        context,
        browsers,
        memory,
        eraser: &eraser,
        pass: Pass::DryRun,
    };

    let mut survey = memory.survey(request).await?;
    if survey.places() > 0 {
        survey.merge(records.retire_sessions().await?);
    }
    survey.merge(records.erase().await?);
    survey.merge(Clones::of(context, memory).preview());
    survey.merge(copies_beyond_reach(context, memory).await?);
    Ok(survey)
}

/// Erases what the request names, and reports what has changed.
///
/// Do not drop the future halfway, since it stops chats on the way. If it fails it can be repeated.
pub async fn forget(
    context: Arc<Context>,
    browsers: Arc<Browsers>,
    memory: Arc<Memory>,
    request: Forget,
) -> Result<Survey> {
    let _lock = context.memory.lock(&memory.id).await;
    // A bad request is refused before anything is woken.
    memory.eraser(request.clone()).await?;

    unsaved::recover_disks_of(&context, &memory).await?;
    let clones = Clones::of(&context, &memory);
    let left_in_clones = clones.hand_over().await;

    // The eraser depends on the memory's notes, which the clones may just have added to.
    let eraser = memory.eraser(request.clone()).await?;
    let records = RecordsPass {
        context: &context,
        browsers: &browsers,
        memory: &memory,
        eraser: &eraser,
        pass: Pass::Apply,
    };
    let mut survey = records.erase().await?;
    survey.merge(left_in_clones);

    let in_memory = memory.survey(request.clone()).await?;
    memory.forget(request).await?;
    // If sessions were retired any earlier, a new one could be briefed from the old notes.
    if in_memory.places() > 0 {
        survey.merge(records.retire_sessions().await?);
    }
    survey.merge(in_memory);

    survey.merge(clones.start_over().await);
    survey.merge(purge_database(&context).await);
    survey.merge(copies_beyond_reach(&context, &memory).await?);
    tracing::info!(memory = %memory.id, places = survey.places(), "forgetting finished");
    Ok(survey)
}

/// Removes the old rows' traces from the database's files, and reports it if they remain.
async fn purge_database(context: &Context) -> Survey {
    let mut survey = Survey::default();
    let reason = match context.store.purge().await {
        Ok(true) => return survey,
        Ok(false) => "a backup or another long read is under way".to_owned(),
        Err(error) => error.to_string(),
    };
    tracing::warn!(%reason, "cannot purge the database after forgetting");
    survey.beyond_reach.insert(format!(
        "traces in the database's files; forget again later: {reason}"
    ));
    survey
}

/// Lists the snapshots that hold the memory, and the places that are never reached.
async fn copies_beyond_reach(context: &Context, memory: &Memory) -> Result<Survey> {
    let mut survey = Survey::default();
    for snapshot in context.sandboxes.snapshots(&memory.owner).await? {
        if has_memory(&snapshot.spec.spec, memory) {
            let name = snapshot.name.as_deref().unwrap_or(snapshot.id.as_str());
            let place = format!("snapshot {name}, until it is deleted");
            survey.beyond_reach.insert(place);
        }
    }
    survey.beyond_reach.extend(NEVER_REACHED.map(String::from));
    Ok(survey)
}
