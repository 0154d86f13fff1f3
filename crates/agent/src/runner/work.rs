//! The part of a turn that needs its sandbox: running the harness, and making its work durable.

use dormouse_chat::{Ending, StopReason};
use dormouse_sandbox::Error::{DiskFull, NoRoom, Quota, ShuttingDown, Stalled};
use dormouse_sandbox::Lease;

use super::abandon::unless_cancelled_without_disk;
use super::start::run_harness;
use crate::error::Error;
use crate::repository;
use crate::runner_table::Signals;
use crate::turn::Turn;

/// Returns how the turn ends, or `None` if its sandbox has fallen asleep and it is not over.
///
/// An error means that the turn is held up. `held` gets the lease on the sandbox, if one is taken.
pub async fn run(
    turn: &mut Turn<'_>,
    held: &mut Option<Lease>,
    signals: &Signals,
) -> Result<Option<Ending>, Error> {
    let context = turn.context;
    let chat = turn.chat.id.clone();
    let running = run_harness(turn, held);
    let Some(result) = unless_cancelled_without_disk(context, &chat, signals, running).await else {
        return Err(Stalled.into());
    };
    let Some(lease) = held.as_ref() else {
        return Ok(Some(ending_of(turn, result).await?));
    };

    // A turn that is reported as ended must survive a VM that is killed the next moment.
    let saving = save_work(turn, lease);
    let saved = match unless_cancelled_without_disk(context, &chat, signals, saving).await {
        Some(saved) => saved,
        None => {
            turn.notice(
                "this turn's work is over, and its last writes reach the disk as soon as the host \
                 has room",
            );
            Ok(())
        }
    };
    if lease.guest.is_suspended() {
        tracing::info!("sandbox fell asleep during the turn");
        return Ok(None);
    }

    let ending = ending_of(turn, result).await?;
    let ending = account_for_sandbox(turn, lease, ending, saved);
    lease.sandbox.end_spent_grants().await?;
    let is_usable = lease.guest.why_stopping().is_none() && ending.reason != StopReason::Error;
    if turn.chat.spec.checkout.is_some() && is_usable {
        repository::follow_current_branch(context, &turn.chat).await?;
    }
    Ok(Some(ending))
}

/// Turns a harness's error into the turn's ending, unless the turn should be tried again.
async fn ending_of(turn: &Turn<'_>, result: Result<Ending, Error>) -> Result<Ending, Error> {
    match result {
        Ok(ending) => Ok(ending),
        Err(error) if holds_up(turn, &error).await? => Err(error),
        Err(error) => Ok(Ending::error(error.chain())),
    }
}

/// Whether the turn should wait for the cause of `error` to pass, rather than fail.
async fn holds_up(turn: &Turn<'_>, error: &Error) -> Result<bool, Error> {
    match error {
        Error::Store(_) | Error::Sandbox(ShuttingDown) => Ok(true),
        Error::Sandbox(Stalled) => Ok(turn.cursor.progress.begun),
        Error::Sandbox(NoRoom | Quota(_) | DiskFull) => {
            if turn.is_delivered() {
                return Ok(true);
            }
            Ok(turn.may_wait() && !turn.is_cancelled().await?)
        }
        _ => Ok(false),
    }
}

/// Brings the turn's notes to the host, and its files to the disk.
async fn save_work(turn: &mut Turn<'_>, lease: &Lease) -> Result<(), dormouse_sandbox::Error> {
    lease.set_waiting(false);
    let is_running = !lease.guest.is_suspended() && lease.guest.why_stopping().is_none();
    if turn.chat.spec.memory.is_some()
        && is_running
        && let Err(error) = turn.context.memory.save_after_turn(lease).await
    {
        turn.notice(format!(
            "what is new in /memory is not saved, and stays in the sandbox: {error}"
        ));
    }
    lease.guest.sync().await
}

/// Replaces the harness's ending if the sandbox stopped under it, or its files were not synced.
fn account_for_sandbox(
    turn: &mut Turn<'_>,
    lease: &Lease,
    ending: Ending,
    saved: Result<(), dormouse_sandbox::Error>,
) -> Ending {
    // The signal that ends a command before a sleep is not that command's answer.
    if let Some(reason) = lease.guest.why_stopping()
        && ending.exit_code != Some(0)
        && ending.reason != StopReason::Cancelled
    {
        // A harness that was cut short would go on with the old prompt when it wakes.
        if let Some(process) = &mut turn.cursor.process {
            process.ready = false;
        }
        return Ending::error(format!("the sandbox stopped during this turn: {reason}"));
    }
    match saved {
        Ok(()) => ending,
        Err(error) => Ending::error(format!("this turn's files may not be on disk: {error}")),
    }
}
