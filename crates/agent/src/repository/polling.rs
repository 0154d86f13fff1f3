//! Polls chats' pull requests, and sends each chat its failed checks and review comments.
//!
//! The host asks the forge, rather than wait for a webhook. That needs no right to the repository's
//! settings, and works for a server that the forge cannot reach. Polling wakes no sandbox.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{clip, now};
use dormouse_chat::{Chat, Message, Sender};
use dormouse_forge::{Error as ForgeError, Feedback, Pull, PullState};
use dormouse_store::Trigger;
use futures_util::{StreamExt, stream};

use super::watch::{self, Watch};
use crate::context::Context;
use crate::error::Error;
use crate::files;

/// How often the store is asked which watches are due.
const TICK: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_POLLS: usize = 4;
/// The wait between polls is the time for which the chat has been idle, divided by this.
const IDLE_DIVISOR: i64 = 20;
/// A chat that has long been idle is polled this many times less often than an active one.
const MAX_SLOWDOWN: i64 = 15;
/// How many times in a row failed checks may wake a chat. An agent that cannot mend a check would
/// otherwise go on trying for ever.
const MAX_CHECK_WAKES: u32 = 5;
const MAX_MESSAGE_BYTES: usize = 64 * 1024;

/// Polls pull requests for as long as the server runs.
///
/// `interval` is the time between polls for a chat that has just been active.
pub async fn watch_pulls(context: Arc<Context>, interval: Duration) {
    let interval_ms = i64::try_from(interval.as_millis()).unwrap_or(i64::MAX);
    loop {
        // If the store fails, the next tick asks again.
        let due = context
            .store
            .triggers_due::<Watch>(now())
            .await
            .unwrap_or_default();
        stream::iter(due)
            .for_each_concurrent(MAX_CONCURRENT_POLLS, |trigger| {
                poll_or_warn(&context, trigger, interval_ms)
            })
            .await;
        tokio::time::sleep(TICK).await;
    }
}

async fn poll_or_warn(context: &Context, trigger: Trigger<Watch>, interval_ms: i64) {
    if let Err(error) = poll(context, &trigger, interval_ms).await {
        tracing::warn!(chat = %trigger.chat, error = error.chain(), "cannot poll a pull request");
    }
}

/// Polls one chat's pull request, stores what was found, and sets the time of the next poll.
async fn poll(context: &Context, polled: &Trigger<Watch>, interval_ms: i64) -> Result<(), Error> {
    let chat = context.chats.get(&polled.owner, &polled.chat).await?;
    let finding = match poll_pull_request(context, &chat, &polled.spec).await {
        Ok(Some(pull)) => Finding::Pull(pull),
        Ok(None) => Finding::Nothing,
        Err(Error::Forge(ForgeError::Unreachable { .. })) => Finding::Unreachable,
        Err(error) if polled.spec.open_pull().is_some() => Finding::Failed(error.chain()),
        // The chat has no open pull request, so it would make nothing of this error.
        Err(_) => Finding::Nothing,
    };
    let is_unreachable = matches!(finding, Finding::Unreachable);
    let idle_ms = now() - chat.updated_at;
    let wait_ms = (idle_ms / IDLE_DIVISOR).clamp(interval_ms, MAX_SLOWDOWN * interval_ms);

    watch::update(context, &chat.id, |trigger| {
        let notice = finding.record_in(&mut trigger.spec);
        // If the time has changed, someone has asked for another poll meanwhile.
        if trigger.due_at == polled.due_at {
            trigger.due_at = if is_unreachable || trigger.spec.open_pull().is_some() {
                Some(now() + wait_ms)
            } else {
                None
            };
        }
        notice
    })
    .await
}

/// What a poll has found.
enum Finding {
    Pull(Pull),
    Nothing,
    /// The forge did not answer. That tends to pass, so the chat is not told.
    Unreachable,
    /// An open pull request could not be read, for this reason.
    Failed(String),
}

impl Finding {
    /// Updates the watch, and returns a notice for the chat if there is something new.
    fn record_in(self, watch: &mut Watch) -> Option<String> {
        match self {
            Self::Pull(pull) => {
                watch.last_error = None;
                watch.set_pull(pull)
            }
            Self::Nothing => {
                watch.last_error = None;
                None
            }
            Self::Unreachable => None,
            Self::Failed(reason) if watch.last_error.as_ref() == Some(&reason) => None,
            Self::Failed(reason) => {
                let notice = format!("the pull request cannot be watched: {reason}");
                watch.last_error = Some(reason);
                Some(notice)
            }
        }
    }
}

/// Delivers any new feedback, and returns the pull request as it is now, if there is one.
async fn poll_pull_request(
    context: &Context,
    chat: &Chat,
    watch: &Watch,
) -> Result<Option<Pull>, Error> {
    let Some(checkout) = &chat.spec.checkout else {
        return Ok(None);
    };
    let forge = context.forges.client(&chat.owner, &checkout.forge).await?;
    let Some(known) = watch.open_pull() else {
        return Ok(forge.find_pull(checkout.name(), &watch.branch).await?);
    };

    let pull = forge.pull(checkout.name(), known.number).await?;
    if watch.wakes && pull.state == PullState::Open {
        let mut feedback = forge.feedback(checkout.name(), &pull).await?;
        feedback.retain(|item| !watch.seen.contains(&item.id));
        if !feedback.is_empty() {
            deliver(context, chat, watch, &pull, feedback).await?;
        }
    }
    Ok(Some(pull))
}

/// Sends the feedback to the chat, unless checks have woken it too often, and marks it as seen.
async fn deliver(
    context: &Context,
    chat: &Chat,
    watch: &Watch,
    pull: &Pull,
    feedback: Vec<Feedback>,
) -> Result<(), Error> {
    let has_comment = feedback.iter().any(|item| !item.is_check);
    let wakes_chat = has_comment || watch.check_failures < MAX_CHECK_WAKES;
    tracing::info!(chat = %chat.id, pull = pull.number, wakes_chat, "pull request has feedback");
    if wakes_chat {
        let message = compose_message(context, chat, pull, &feedback).await?;
        context.queue.push(&chat.id, message).await?;
    }

    watch::update(context, &chat.id, |trigger| {
        let watch = &mut trigger.spec;
        watch.seen.extend(feedback.into_iter().map(|item| item.id));
        if has_comment {
            watch.check_failures = 0;
            return None;
        }
        watch.check_failures += 1;
        // The chat is told only of the first failure that does not wake it.
        if watch.check_failures != MAX_CHECK_WAKES + 1 {
            return None;
        }
        Some(format!(
            "a check has failed again after {MAX_CHECK_WAKES} tries, \
             so only a comment wakes this chat now"
        ))
    })
    .await
}

async fn compose_message(
    context: &Context,
    chat: &Chat,
    pull: &Pull,
    feedback: &[Feedback],
) -> Result<Message, Error> {
    let ids: Vec<&str> = feedback.iter().map(|item| item.id.as_str()).collect();
    let ids_hash = blake3::hash(ids.join("\n").as_bytes());
    let key = format!("pull {} {ids_hash}", pull.number);

    let texts: Vec<&str> = feedback.iter().map(|item| item.text.as_str()).collect();
    let report = format!(
        "News of pull request #{} ({}):\n\n{}",
        pull.number,
        pull.url,
        texts.join("\n\n")
    );
    let report = clip(&report, MAX_MESSAGE_BYTES);

    if !chat.spec.harness.is_shell() {
        let text = report + "\n\nDeal with this, and push the result.";
        return Ok(Message::automatic(Sender::PullRequest, key, text));
    }
    // A shell runs a message as a command, which other people's words must never be.
    let file = files::add(context, &chat.id, "news.txt", report.into_bytes()).await?;
    Ok(Message {
        files: vec![file],
        ..Message::automatic(Sender::PullRequest, key, r#"cat "$1""#.into())
    })
}
