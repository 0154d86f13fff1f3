//! Schedules and webhooks.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::automation::{NewSchedule, NewWebhook, Schedule, Webhook};
use dormouse_api::chat::Accepted;
use dormouse_api::units::timestamp;
use dormouse_chat as chat;
use dormouse_store::Trigger;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, OwnChat};
use crate::credentials::Credential;
use crate::error::Result;
use crate::extract::{self, Body, header};

const MAX_DELIVERY: usize = 1 << 20;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(add_schedule))
        .routes(routes!(list_schedules))
        .routes(routes!(remove_schedule))
        .routes(routes!(add_webhook))
        .routes(routes!(list_webhooks))
        .routes(routes!(remove_webhook))
        .routes(routes!(deliver))
}

pub fn schedule(Trigger { id, chat, spec, due_at, .. }: Trigger<chat::Schedule>) -> Schedule {
    let (description, next_at) = (spec.in_words(), due_at.map(timestamp));
    Schedule { id, chat, cron: spec.cron, time_zone: spec.zone, description, text: spec.text, next_at }
}

fn webhook(origin: &str, Trigger { id, chat, spec, .. }: Trigger<chat::Webhook>) -> Webhook {
    Webhook { url: format!("{origin}/hooks/{id}"), id, chat, text: spec.text, secret: None }
}

/// Sends the chat a message at each time that the pattern names.
#[utoipa::path(post, path = "/api/v1/chats/{id}/schedules", params(("id" = String, Path)), request_body = NewSchedule, responses((status = 201, body = Schedule)))]
async fn add_schedule(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Body(new): Body<NewSchedule>,
) -> Result<(StatusCode, Json<Schedule>)> {
    let added =
        app.chats.add_schedule(&chat, &new.cron, new.time_zone.as_deref().unwrap_or("UTC"), new.text, false).await?;
    Ok((StatusCode::CREATED, Json(schedule(added))))
}

#[utoipa::path(get, path = "/api/v1/schedules", responses((status = 200, body = [Schedule])))]
async fn list_schedules(Caller(user): Caller, State(app): State<App>) -> Result<Json<Vec<Schedule>>> {
    Ok(Json(app.chats.triggers(&user.id).await?.into_iter().map(schedule).collect()))
}

#[utoipa::path(delete, path = "/api/v1/schedules/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn remove_schedule(Caller(user): Caller, State(app): State<App>, Path(id): Path<String>) -> Result<StatusCode> {
    Ok(app.chats.remove_trigger::<chat::Schedule>(&user.id, &id).await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Answers with the secret to sign with, which is not shown again. The webhook ends with the caller's key or device.
#[utoipa::path(post, path = "/api/v1/chats/{id}/webhooks", params(("id" = String, Path)), request_body = NewWebhook, responses((status = 201, body = Webhook)))]
async fn add_webhook(
    OwnChat(chat): OwnChat,
    credential: Credential,
    State(app): State<App>,
    headers: HeaderMap,
    Body(new): Body<NewWebhook>,
) -> Result<(StatusCode, Json<Webhook>)> {
    let added = webhook(&app.origin_for(&headers), app.chats.add_webhook(&chat, new.text).await?);
    app.store.set_webhook_issuer(&credential.owner, &added.id, &credential.id).await?;
    Ok((StatusCode::CREATED, Json(Webhook { secret: Some(app.chats.webhook_secret(&added.id)), ..added })))
}

#[utoipa::path(get, path = "/api/v1/webhooks", responses((status = 200, body = [Webhook])))]
async fn list_webhooks(Caller(user): Caller, State(app): State<App>, headers: HeaderMap) -> Result<Json<Vec<Webhook>>> {
    let origin = app.origin_for(&headers);
    Ok(Json(app.chats.triggers(&user.id).await?.into_iter().map(|row| webhook(&origin, row)).collect()))
}

#[utoipa::path(delete, path = "/api/v1/webhooks/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn remove_webhook(Caller(user): Caller, State(app): State<App>, Path(id): Path<String>) -> Result<StatusCode> {
    Ok(app.chats.remove_trigger::<chat::Webhook>(&user.id, &id).await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Takes up to 1 MiB, signed as Standard Webhooks do or with `X-Hub-Signature-256`. A replay stores nothing new.
#[utoipa::path(post, path = "/hooks/{id}", security(()), params(("id" = String, Path)), request_body(content_type = "application/octet-stream"), responses((status = 202, body = Accepted)))]
async fn deliver(
    State(app): State<App>,
    Path(id): Path<String>,
    headers: HeaderMap,
    request: Request,
) -> Result<(StatusCode, Json<Accepted>)> {
    let get = |name| header(&headers, name);
    let standard = || Some([get("webhook-id")?, get("webhook-timestamp")?, get("webhook-signature")?]);
    let (standard, of_body) = (standard(), get("x-hub-signature-256"));
    if standard.is_none() && of_body.is_none() {
        return Err(chat::Error::Unsigned.into());
    }
    let body = extract::promptly(extract::read(request, MAX_DELIVERY)).await?;
    let delivery = chat::Delivery { body: &body, standard, of_body };
    Ok((StatusCode::ACCEPTED, Json(Accepted { seq: app.chats.deliver(&id, delivery).await? })))
}
