//! Makes a repository chat's sandbox ready, as the first part of a turn: from the repository's snapshot if it has one,
//! and else by a clone and the set-up script, of which a snapshot is then taken. No agent has run in it by then.

use std::sync::Arc;

use dormouse_link::message::Status;
use dormouse_sandbox::{Lease, Sandbox, Seed};
use tokio::sync::OwnedMutexGuard;

use super::scripts::{BRANCH, CLONE, OUTDATED, SETUP};
use super::step::{self, Outcome};
use super::{Checkout, subject};
use crate::CHAT_LABEL;
use crate::context::Context;
use crate::error::Error;
use crate::turn::Turn;
use crate::turn::{Preparation, Stage};
use dormouse_chat::Ending;

/// A snapshot holds the record of what the script left, so it is good only for the code that wrote that record.
fn version(script: &str) -> String {
    const RECORD_FORMAT: u32 = 2;
    format!("{RECORD_FORMAT}-{}", blake3::hash(script.as_bytes()))
}

/// Returns how the turn ends, if it cannot go on.
pub(crate) async fn prepare(
    turn: &mut Turn<'_>,
    held: &mut Option<Lease>,
) -> Result<Option<Ending>, Error> {
    let context = turn.context;
    let Some(mut checkout) = turn.chat.spec.checkout.clone() else {
        return Ok(None);
    };
    let known = context.require_sandbox(&turn.chat).ok();
    let preparation = turn
        .cursor
        .preparation
        .as_ref()
        .filter(|preparation| Some(&preparation.sandbox) == turn.chat.sandbox.as_ref());
    let is_borrowed = |sandbox: &Sandbox| {
        sandbox.spec.labels.get(CHAT_LABEL).map(String::as_str) != Some(&turn.chat.id)
    };
    if known
        .as_ref()
        .is_some_and(|sandbox| preparation.map_or(is_borrowed(sandbox), Preparation::is_done))
    {
        return Ok(None);
    }
    let is_under_way = preparation.is_some();
    // A new sandbox goes on from the branch that the last one was on.
    checkout.branch = super::watch::watch(context, &turn.chat.id)
        .await?
        .map_or(checkout.branch, |watch| watch.branch);

    let owner = turn.chat.owner.clone();
    let forge = context.forges.client(&owner, &checkout.forge).await?;
    forge.repository(checkout.name()).await?;
    let start = forge.check_branch(checkout.name(), &checkout.base).await?;
    let subject = subject(&checkout.forge, checkout.name());
    let Some(alone) = wait_for_others(context, turn, &subject).await? else {
        return Ok(Some(Ending::cancelled()));
    };
    let script = super::setup_script(context, &owner, &checkout.forge, checkout.name()).await?;
    let seed = Seed {
        subject,
        version: version(&script),
    };
    let sandbox = match known {
        Some(sandbox) if is_under_way => sandbox,
        _ => begin(context, turn, &seed, start).await?,
    };
    let Some(lease) = turn.wake(&sandbox).await? else {
        return Ok(Some(Ending::cancelled()));
    };
    let (lease, mut alone) = (&*held.insert(lease), Some(alone));

    let outdated = OUTDATED.to_string();
    let variables = [
        ("NAME", forge.account.name.as_str()),
        ("EMAIL", forge.account.email.as_str()),
        ("PLACEHOLDER", checkout.placeholder.as_str()),
        ("OUTDATED", outdated.as_str()),
    ];
    while let Some(Preparation {
        stage, script: ran, ..
    }) = turn.cursor.preparation.clone()
    {
        let (title, spawn, next) = match stage {
            Stage::Clone => (
                format!("Clone {}", checkout.name()),
                super::spawn_script(&checkout, CLONE, &variables),
                Stage::Setup,
            ),
            Stage::Setup if !script.is_empty() => (
                "Run the set-up script".into(),
                super::spawn_script(&checkout, SETUP, &[("SCRIPT", &script)]),
                Stage::Snapshot,
            ),
            Stage::Setup | Stage::Snapshot => {
                if ran == seed.version
                    && context
                        .sandboxes
                        .find_seed(&owner, &seed, &sandbox.spec)
                        .await?
                        .is_none()
                    && let Err(error) = context.sandboxes.take_seed(&sandbox, seed.clone()).await
                {
                    turn.notice(format!(
                        "the next chat will be set up again, since no snapshot could be taken: {error}"
                    ));
                }
                advance(turn, Stage::Branch, &ran).await?;
                continue;
            }
            Stage::Branch => {
                drop(alone.take());
                (
                    format!("Start {} from {}", checkout.branch, checkout.base),
                    super::spawn_script(&checkout, BRANCH, &variables),
                    Stage::Done,
                )
            }
            Stage::Done => break,
        };
        let ending = match step::run(turn, lease, &title, spawn).await? {
            Outcome::Done => {
                // A stage is stored as done only once it would outlast a crash of the machine.
                lease.guest.sync().await?;
                advance(
                    turn,
                    next,
                    if stage == Stage::Clone {
                        &seed.version
                    } else {
                        &ran
                    },
                )
                .await?;
                continue;
            }
            Outcome::Cancelled => Ending::cancelled(),
            Outcome::Failed {
                status: Status::Code(OUTDATED),
                ..
            } if stage == Stage::Branch => {
                // No agent has run here yet, so this sandbox can make the next snapshot.
                context
                    .sandboxes
                    .forget_seeds(&owner, |other| *other == seed)
                    .await?;
                advance(turn, Stage::Clone, &ran).await?;
                continue;
            }
            Outcome::Failed { how, .. } => Ending::error(complaint(&checkout, stage, &how)),
        };
        advance(turn, stage.retry_from(), &ran).await?;
        return Ok(Some(ending));
    }
    Ok(None)
}

/// `None` if the turn is cancelled first.
async fn wait_for_others(
    context: &Context,
    turn: &mut Turn<'_>,
    subject: &str,
) -> Result<Option<OwnedMutexGuard<()>>, Error> {
    let key = format!("{} {subject}", turn.chat.owner);
    turn.unless_cancelled(context.setup_locks.lock(key)).await
}

/// Makes the chat's sandbox. `start` is the newest commit of the base branch.
async fn begin(
    context: &Context,
    turn: &mut Turn<'_>,
    seed: &Seed,
    start: Option<String>,
) -> Result<Arc<Sandbox>, Error> {
    if let Some(checkout) = &mut turn.chat.spec.checkout {
        checkout.start = start;
    }
    let (spec, owner) = (
        crate::recipes::sandbox_for_chat(context, &mut turn.chat).await?,
        turn.chat.owner.clone(),
    );
    let (sandbox, stage) = match context.sandboxes.find_seed(&owner, seed, &spec).await? {
        Some(snapshot) => match context
            .sandboxes
            .create_from_seed(&snapshot, spec.clone())
            .await
        {
            // The seed has just been removed, to make room in the owner's quota.
            Err(dormouse_sandbox::Error::Missing(_)) => (
                context.sandboxes.create(&owner, None, spec).await?,
                Stage::Clone,
            ),
            created => (created?, Stage::Branch),
        },
        None => (
            context.sandboxes.create(&owner, None, spec).await?,
            Stage::Clone,
        ),
    };
    if turn.chat.sandbox.replace(sandbox.id.clone()).is_some() {
        turn.notice(
            "this chat's sandbox had been deleted, so it has a new one, with what had been pushed",
        );
    }
    turn.cursor.preparation = Some(Preparation {
        sandbox: sandbox.id.clone(),
        stage,
        script: seed.version.clone(),
        step: None,
    });
    turn.commit().await?;
    context
        .store
        .set_chat_sandbox(&turn.chat.id, &sandbox.id, &turn.chat.spec)
        .await?;
    Ok(sandbox)
}

async fn advance(turn: &mut Turn<'_>, stage: Stage, script: &str) -> Result<(), Error> {
    if let Some(preparation) = &mut turn.cursor.preparation {
        (preparation.stage, preparation.script, preparation.step) = (stage, script.into(), None);
    }
    turn.commit().await
}

fn complaint(checkout: &Checkout, stage: Stage, how: &str) -> String {
    let name = checkout.name();
    match stage {
        Stage::Setup => format!(
            "the set-up script {how}; change it on this chat's Changes page or with `dormouse repo setup {name}`, or \
             allow what it was refused, and then send your message again"
        ),
        _ => format!(
            "git {how}; check that the token may read the code of {name}, and then send your message again"
        ),
    }
}
