//! Fires schedules and takes webhooks' deliveries, within their owners' quotas.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::TriggerId;
use dormouse_chat::{AcceptedDelivery, Chat, Delivery, Schedule};
use dormouse_store::Trigger;

use crate::context::Context;
use crate::error::Error;
use crate::files;

/// Schedules are polled, since the clock may be set and the host suspended during a longer wait.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn add_schedule(
    context: &Context,
    chat: &Chat,
    schedule: Schedule,
) -> Result<Trigger<Schedule>, Error> {
    // A terminal or a command may be adding it, rather than the chat's last message.
    let visitor = context
        .sandbox_of(chat)
        .and_then(|sandbox| sandbox.last_visitor());
    Ok(context
        .schedules
        .add(chat, schedule, visitor.as_ref())
        .await?)
}

/// Fires schedules when they are due, for as long as the server runs.
pub async fn run_schedules(context: Arc<Context>) {
    loop {
        if let Err(error) = fire_due(&context).await {
            tracing::warn!(error = error.chain(), "cannot read the schedules");
        }
        if let Err(error) = context.schedules.announce_pauses().await {
            tracing::warn!(%error, "cannot read the paused schedules");
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn fire_due(context: &Context) -> Result<(), Error> {
    for schedule in context.schedules.due().await? {
        let id = schedule.id.clone();
        if let Err(error) = fire(context, schedule).await {
            tracing::warn!(trigger = %id, error = error.chain(), "schedule is held up");
        }
    }
    Ok(())
}

async fn fire(context: &Context, schedule: Trigger<Schedule>) -> Result<(), Error> {
    let size = schedule.spec.text.len() as u64;
    let reservation = context
        .sandboxes
        .reserve_storage(&schedule.owner, size)
        .await;
    // A one-time schedule is removed as it fires, so it needs no more room than it has.
    if reservation.is_err() && !schedule.spec.once {
        return Ok(context
            .schedules
            .skip(schedule, "its owner has no room")
            .await?);
    }
    Ok(context.schedules.fire(schedule).await?)
}

/// Verifies a request to a webhook, and sends its message.
///
/// Returns the message's number, which for a replay is the first delivery's. A ping sends none.
pub async fn deliver_webhook(
    context: &Context,
    id: &TriggerId,
    delivery: Delivery<'_>,
) -> Result<Option<i64>, Error> {
    let payload = match context.webhooks.accept(id, delivery).await? {
        AcceptedDelivery::Ping => return Ok(None),
        AcceptedDelivery::Replay(turn) => return Ok(Some(turn)),
        AcceptedDelivery::New(payload) => payload,
    };
    let body = files::add(
        context,
        &payload.webhook.chat,
        payload.file_name,
        delivery.body.to_vec(),
    )
    .await?;
    Ok(Some(context.webhooks.send(payload, body).await?))
}
