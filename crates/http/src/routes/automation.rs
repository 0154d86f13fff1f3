//! Schedules and webhooks, which send a chat messages while its owner is away.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::automation as api;
use dormouse_api::chat::Accepted;
use dormouse_base::TriggerId;
use dormouse_chat::{Delivery, Schedule, Webhook};
use dormouse_http_common::auth::{ActingUser, Authenticated, OwnChat};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::{self, Body, header};
use dormouse_http_common::links::origin_for;
use dormouse_http_common::routes;
use dormouse_node::triggers::{self, TriggerWithEndUser};
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const DEFAULT_TIME_ZONE: &str = "UTC";
const MAX_DELIVERY_BYTES: usize = 1 << 20;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(add_schedule))
        .routes(routes!(list_schedules))
        .routes(routes!(resume_schedule))
        .routes(routes!(remove_schedule))
        .routes(routes!(add_webhook))
        .routes(routes!(list_webhooks))
        .routes(routes!(remove_webhook))
        .routes(routes!(deliver))
}

/// Adds a schedule, which sends the chat a message at each time that the pattern names.
///
/// The schedule is paused if the caller's key or device is revoked.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/schedules",
    params(("id" = String, Path)),
    request_body = api::NewSchedule,
    responses((status = 201, body = api::Schedule))
)]
async fn add_schedule(
    OwnChat(chat): OwnChat,
    Authenticated(issuer): Authenticated,
    State(app): State<App>,
    Body(body): Body<api::NewSchedule>,
) -> Result<(StatusCode, Json<api::Schedule>)> {
    let added = triggers::add_schedule(&app, &chat, &issuer, parse_schedule(body)).await?;
    Ok((StatusCode::CREATED, Json(describe_schedule(added))))
}

/// Lists the schedules of the caller's chats.
#[utoipa::path(get, path = "/api/v1/schedules", responses((status = 200, body = [api::Schedule])))]
async fn list_schedules(
    acting: ActingUser,
    State(app): State<App>,
) -> Result<Json<Vec<api::Schedule>>> {
    let end_user = acting.end_user.as_ref();
    let schedules = triggers::list::<Schedule>(&app, &acting.user.id, end_user).await?;
    Ok(Json(schedules.into_iter().map(describe_schedule).collect()))
}

/// Resumes a paused schedule, and ties it to the caller's key or device.
///
/// If the schedule has missed any times, it sends one message at once.
#[utoipa::path(
    post,
    path = "/api/v1/schedules/{id}/resume",
    params(("id" = String, Path)),
    responses((status = 204, description = "The schedule is not paused now"))
)]
async fn resume_schedule(
    acting: ActingUser,
    Authenticated(issuer): Authenticated,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    triggers::resume_schedule(&app, &issuer, acting.end_user.as_ref(), &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes a schedule.
#[utoipa::path(
    delete,
    path = "/api/v1/schedules/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn remove_schedule(
    acting: ActingUser,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    triggers::remove::<Schedule>(&app, &acting.user.id, acting.end_user.as_ref(), &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Adds a webhook, whose deliveries become messages to the chat.
///
/// The response has the secret to sign with, which is not shown again. The webhook ends if the
/// caller's key or device is revoked.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/webhooks",
    params(("id" = String, Path)),
    request_body = api::NewWebhook,
    responses((status = 201, body = api::Webhook))
)]
async fn add_webhook(
    OwnChat(chat): OwnChat,
    Authenticated(issuer): Authenticated,
    State(app): State<App>,
    headers: HeaderMap,
    Body(body): Body<api::NewWebhook>,
) -> Result<(StatusCode, Json<api::Webhook>)> {
    let added = triggers::add_webhook(&app, &chat, &issuer, body.text).await?;

    let mut webhook = describe_webhook(added.webhook, &origin_for(&app, &headers));
    webhook.secret = Some(added.secret);
    Ok((StatusCode::CREATED, Json(webhook)))
}

/// Lists the webhooks of the caller's chats, without their secrets.
#[utoipa::path(get, path = "/api/v1/webhooks", responses((status = 200, body = [api::Webhook])))]
async fn list_webhooks(
    acting: ActingUser,
    State(app): State<App>,
    headers: HeaderMap,
) -> Result<Json<Vec<api::Webhook>>> {
    let end_user = acting.end_user.as_ref();
    let webhooks = triggers::list::<Webhook>(&app, &acting.user.id, end_user).await?;

    let origin = origin_for(&app, &headers);
    let described = webhooks
        .into_iter()
        .map(|webhook| describe_webhook(webhook, &origin))
        .collect();
    Ok(Json(described))
}

/// Deletes a webhook.
#[utoipa::path(
    delete,
    path = "/api/v1/webhooks/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn remove_webhook(
    acting: ActingUser,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    triggers::remove::<Webhook>(&app, &acting.user.id, acting.end_user.as_ref(), &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delivers up to 1 MiB to a webhook.
///
/// The delivery must be signed as Standard Webhooks do, or with `X-Hub-Signature-256`. A replay
/// stores nothing new.
#[utoipa::path(
    post,
    path = "/hooks/{id}",
    security(()),
    params(("id" = String, Path)),
    request_body(content_type = "application/octet-stream"),
    responses((status = 202, body = Accepted))
)]
async fn deliver(
    State(app): State<App>,
    Path(id): Path<TriggerId>,
    headers: HeaderMap,
    request: Request,
) -> Result<(StatusCode, Json<Accepted>)> {
    let standard = standard_webhook_headers(&headers);
    let body_signature = header(&headers, "x-hub-signature-256");
    // Anybody may call this route, so the body of an unsigned request is not even read.
    if standard.is_none() && body_signature.is_none() {
        return Err(dormouse_chat::Error::Unsigned.into());
    }
    let body = extract::promptly(extract::read(request, MAX_DELIVERY_BYTES)).await?;
    let delivery = Delivery {
        body: &body,
        standard,
        body_signature,
    };

    let seq = dormouse_agent::triggers::deliver_webhook(&app.agent, &id, delivery).await?;
    Ok((StatusCode::ACCEPTED, Json(Accepted { seq })))
}

/// The id, timestamp and signature of a Standard Webhooks delivery, if the request has all three.
fn standard_webhook_headers(headers: &HeaderMap) -> Option<[&str; 3]> {
    Some([
        header(headers, "webhook-id")?,
        header(headers, "webhook-timestamp")?,
        header(headers, "webhook-signature")?,
    ])
}

fn parse_schedule(body: api::NewSchedule) -> Schedule {
    let time_zone = body.time_zone.as_deref().unwrap_or(DEFAULT_TIME_ZONE);
    let fires_once = false;
    Schedule::new(&body.cron, time_zone, body.text, fires_once)
}

fn describe_schedule(schedule: TriggerWithEndUser<Schedule>) -> api::Schedule {
    api::Schedule {
        end_user: schedule.end_user.map(String::from),
        ..dormouse_chat::describe_schedule(schedule.trigger)
    }
}

fn describe_webhook(webhook: TriggerWithEndUser<Webhook>, origin: &str) -> api::Webhook {
    let trigger = webhook.trigger;
    api::Webhook {
        url: format!("{origin}/hooks/{}", trigger.id),
        id: trigger.id.into(),
        chat: trigger.chat.into(),
        end_user: webhook.end_user.map(String::from),
        text: trigger.spec.text,
        secret: None,
    }
}
