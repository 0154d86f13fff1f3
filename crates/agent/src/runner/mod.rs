//! Runs each chat's turns, in stored order, in one task for each chat that has work.
//!
//! ```text
//!  signal ─▶ read the queue ── empty ─▶ the task ends
//!               ▲    │
//!               │    ▼
//!               │  started ──▶ set up ──▶ waking ──▶ delivered ◀─▶ waiting for an approval
//!               │    │       (repository)    │           │         (the sandbox may sleep)
//!               │    │                       │           ▼
//!               │    └─ cancelled or failed ─┴──────▶ saving memory, syncing the disk
//!               │                                        │
//!               ├──────────────────── ended ◀────────────┤
//!               └──────────────────── held up ◀──────────┘
//! ```
//!
//! A turn is *held up* if the database fails, if the host has no room for a turn that must not
//! fail, or if its sandbox falls asleep under it. The runner then drops what it has in RAM and
//! resumes from the stored cursor, just as a new server does after a crash. That is safe because
//! nothing is acknowledged before it is stored.

mod abandon;
mod start;
mod work;

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::ChatId;
use dormouse_chat::{Ending, StopReason, WorkSignals};
use dormouse_sandbox::Error::{DiskFull, NoRoom, Quota, ShuttingDown, Stalled};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::context::Context;
use crate::error::Error;
use crate::runner_table::Signals;
use crate::turn::Turn;
use crate::{repository, task_messages};

/// How long a turn that is held up waits before it is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long a shutdown waits for turns to record that they were cut short.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// Resumes the turns that an earlier server left, and from now on runs those that are queued.
pub async fn start(context: &Arc<Context>, mut signals: WorkSignals) -> Result<(), Error> {
    for chat in context.store.chats_with_work().await? {
        signal(context, chat);
    }
    let context = context.clone();
    tokio::spawn(async move {
        while let Some(chat) = signals.recv().await {
            signal(&context, chat);
        }
    });
    Ok(())
}

/// Lets the turns that a shutdown has cut short say so in their logs.
///
/// Call this once the sandboxes are asleep. The next server finishes what is left.
pub async fn shut_down(context: &Context) {
    let runners = futures_util::future::join_all(context.runners.take_all());
    let _ = tokio::time::timeout(SHUTDOWN_GRACE, runners).await;
}

fn signal(context: &Arc<Context>, chat: ChatId) {
    context.runners.signal_or_spawn(&chat, |signals| {
        tokio::spawn(run_chat(context.clone(), chat.clone(), signals))
    });
}

/// Runs the chat's turns until none is left.
async fn run_chat(context: Arc<Context>, chat: ChatId, mut signals: Signals) {
    loop {
        signals.mark_unchanged();
        // There is no span if the turn cannot even be read.
        let mut span = Span::none();
        let result = match Turn::next(&context, &chat, signals.clone()).await {
            Ok(Some(turn)) => {
                span = tracing::info_span!("turn", %chat, turn = turn.seq);
                run_turn(turn, &signals).instrument(span.clone()).await
            }
            Ok(None) if context.runners.try_retire(&chat, &signals) => return,
            Ok(None) => continue,
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => {}
            Err(Error::Sandbox(ShuttingDown)) => return,
            Err(error) => {
                span.in_scope(|| tracing::warn!(%chat, error = error.chain(), "turn is held up"));
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Takes a turn to its end, or as far as it can go for now.
async fn run_turn(mut turn: Turn<'_>, signals: &Signals) -> Result<(), Error> {
    let started = Instant::now();
    tracing::debug!(harness = %turn.chat.spec.agent.harness, resumed = turn.is_delivered(), "turn running");

    // The lease keeps the sandbox awake until the turn's end is stored.
    let mut lease = None;
    let ending = match work::run(&mut turn, &mut lease, signals).await {
        Ok(Some(ending)) => ending,
        Ok(None) => return Ok(()),
        Err(Error::Sandbox(Stalled | DiskFull | NoRoom | Quota(_)))
            if turn.is_cancelled().await? =>
        {
            // The work may have been dropped at any point, so only what it had stored counts.
            let Some(stored) = Turn::next(turn.context, &turn.chat.id, signals.clone()).await?
            else {
                return Ok(());
            };
            turn = stored;
            abandon::abandon_turn(&mut turn).await?
        }
        Err(error) => return Err(error),
    };
    end_turn(turn, ending, started).await
}

async fn end_turn(mut turn: Turn<'_>, ending: Ending, started: Instant) -> Result<(), Error> {
    let context = turn.context;
    if turn.chat.spec.checkout.is_some() {
        // A step of the set-up is still stored only if the cancel could not reach its process.
        if ending.reason == StopReason::Cancelled {
            abandon::abandon_set_up(&mut turn).await?;
        }
        repository::check_pull_soon(context, &turn.chat.id).await?;
    }
    task_messages::report(&mut turn, &ending).await?;

    let chat = turn.chat.clone();
    turn.end(ending.clone()).await?;
    log_ending(&ending, started.elapsed());
    context.memory.record(&chat).await;
    Ok(())
}

fn log_ending(ending: &Ending, elapsed: Duration) {
    let reason = ending.reason.as_str();
    if ending.reason == StopReason::Error {
        tracing::warn!(
            reason,
            error = ending.explanation(),
            ?elapsed,
            "turn failed"
        );
    } else {
        tracing::info!(reason, exit_code = ending.exit_code, ?elapsed, "turn ended");
    }
}
