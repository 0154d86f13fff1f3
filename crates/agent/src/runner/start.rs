//! Gets a turn's sandbox ready, and hands the turn to its harness.

use std::sync::Arc;

use dormouse_chat::{Ending, Harness};
use dormouse_sandbox::{Lease, Sandbox, State};

use crate::error::Error;
use crate::harness::{acp, builtin, shell};
use crate::turn::Turn;
use crate::{files, recipes, repository, spares};

/// Runs the turn's harness to its end. `held` gets the lease on the sandbox, if one is taken.
pub async fn run_harness(turn: &mut Turn<'_>, held: &mut Option<Lease>) -> Result<Ending, Error> {
    if let Some(ending) = Box::pin(repository::prepare(turn, held)).await? {
        return Ok(ending);
    }
    let sandbox = find_or_replace_sandbox(turn).await?;
    // The harnesses' futures are large, and boxing keeps them out of every caller's.
    match turn.chat.spec.harness.clone() {
        Harness::Builtin => Box::pin(builtin::run(turn, sandbox, held)).await,
        Harness::Shell => match enter_sandbox(turn, &sandbox, held).await? {
            Entry::Ready(lease) => Box::pin(shell::run(turn, lease)).await,
            Entry::Ended(ending) => Ok(ending),
        },
        Harness::Acp(harness) => match enter_sandbox(turn, &sandbox, held).await? {
            Entry::Ready(lease) => {
                spares::restock_when_quiet(turn.context, &turn.chat, sandbox);
                Box::pin(acp::run(turn, lease, &harness)).await
            }
            Entry::Ended(ending) => Ok(ending),
        },
    }
}

async fn find_or_replace_sandbox(turn: &mut Turn<'_>) -> Result<Arc<Sandbox>, Error> {
    let context = turn.context;
    if let Some(sandbox) = context.sandbox_of(&turn.chat) {
        return Ok(sandbox);
    }
    let spec = recipes::sandbox_for_chat(context, &mut turn.chat).await?;
    let sandbox = context
        .sandboxes
        .create(&turn.chat.owner, None, spec)
        .await?;
    turn.chat.sandbox = Some(sandbox.id.clone());
    context
        .store
        .set_chat_sandbox(&turn.chat.id, &sandbox.id, &turn.chat.spec)
        .await?;
    tracing::info!(sandbox = %sandbox.id, "deleted sandbox replaced");
    turn.notice("this chat's sandbox had been deleted, so it has a new and empty one");
    turn.commit().await?;
    Ok(sandbox)
}

/// The result of waking the sandbox for a harness that runs inside it.
enum Entry<'a> {
    Ready(&'a Lease),
    /// The turn was cancelled, or its process is gone.
    Ended(Ending),
}

async fn enter_sandbox<'a>(
    turn: &mut Turn<'_>,
    sandbox: &Sandbox,
    held: &'a mut Option<Lease>,
) -> Result<Entry<'a>, Error> {
    // A sandbox that sleeps while its harness waits for an approval stays asleep until the answer.
    while sandbox.status().state == State::Asleep && turn.awaits_answer().await? {
        tokio::select! {
            () = turn.signalled() => {}
            () = sandbox.no_longer_asleep() => {}
        }
    }
    if turn.is_delivered() && matches!(sandbox.status().state, State::Cold | State::Failed) {
        return Ok(Entry::Ended(processes_lost()));
    }
    // A spare's harness has not seen what anyone has changed in the sandbox since it started.
    if let Some(process) = &mut turn.cursor.process
        && process.unused_session.is_some()
    {
        process.ready = sandbox.is_untouched_spare();
    }

    let Some(lease) = turn.wake(sandbox).await? else {
        return Ok(Entry::Ended(Ending::cancelled()));
    };
    let lease = &*held.insert(lease);
    let boot_id = lease.guest.boot_id();
    turn.cursor
        .process
        .take_if(|process| process.boot_id != boot_id);

    if !turn.is_delivered() {
        bring_inputs(turn, lease).await?;
    } else if turn.cursor.process.is_none() {
        return Ok(Entry::Ended(processes_lost()));
    }
    Ok(Entry::Ready(lease))
}

/// Copies the message's files into the sandbox, and updates its clone of the memory.
async fn bring_inputs(turn: &mut Turn<'_>, lease: &Lease) -> Result<(), Error> {
    files::copy_into_sandbox(turn.context, &turn.chat, &turn.files, lease).await?;
    if turn.chat.spec.memory.is_some()
        && let Err(error) = turn.context.memory.refresh(lease).await
    {
        turn.notice(format!("/memory is not up to date: {error}"));
    }
    Ok(())
}

fn processes_lost() -> Ending {
    Ending::error("the sandbox's processes ended during this turn; its files are kept")
}
