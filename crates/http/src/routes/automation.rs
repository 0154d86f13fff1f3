//! Schedules and webhooks.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::automation::{NewSchedule, NewWebhook, Schedule, Webhook};
use dormouse_api::chat::Accepted;
use dormouse_base::{EndUserId, TriggerId};
use dormouse_chat as chat;
use dormouse_store::{Trigger, TriggerSpec};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Acting, OwnChat, record_sender};
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::{self, Body, header};

const MAX_DELIVERY: usize = 1 << 20;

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

fn webhook(
    origin: &str,
    Trigger { id, chat, spec, .. }: Trigger<chat::Webhook>,
    end_user: Option<EndUserId>,
) -> Webhook {
    Webhook {
        url: format!("{origin}/hooks/{id}"),
        id: id.into(),
        chat: chat.into(),
        end_user: end_user.map(String::from),
        text: spec.text,
        secret: None,
    }
}

/// The triggers that the caller may see, each with its end user.
async fn visible<T: TriggerSpec>(
    app: &App,
    acting: &Acting,
) -> Result<Vec<(Trigger<T>, Option<EndUserId>)>> {
    let mut all = app
        .agent
        .triggers
        .list_with_end_users::<T>(&acting.user.id)
        .await?;
    all.retain(|(_, end_user)| acting.sees(end_user.as_deref()));
    Ok(all)
}

async fn remove<T: TriggerSpec>(app: &App, acting: &Acting, id: &TriggerId) -> Result<StatusCode> {
    match &acting.end_user {
        Some(end_user) => {
            app.agent
                .triggers
                .remove_of_end_user::<T>(&acting.user.id, &end_user.as_str().into(), id)
                .await?
        }
        None => app.agent.triggers.remove::<T>(&acting.user.id, id).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Sends the chat a message at each time that the pattern names. It is paused if the caller's key or device is revoked.
#[utoipa::path(post, path = "/api/v1/chats/{id}/schedules", params(("id" = String, Path)), request_body = NewSchedule, responses((status = 201, body = Schedule)))]
async fn add_schedule(
    OwnChat(chat): OwnChat,
    credential: Credential,
    State(app): State<App>,
    Body(new): Body<NewSchedule>,
) -> Result<(StatusCode, Json<Schedule>)> {
    record_sender(&app, &chat, &credential).await?;
    let added = dormouse_agent::triggers::add_schedule(
        &app.agent,
        &chat,
        chat::Schedule::new(
            &new.cron,
            new.time_zone.as_deref().unwrap_or("UTC"),
            new.text,
            false,
        ),
    )
    .await?;
    Ok((
        StatusCode::CREATED,
        Json(Schedule {
            end_user: chat.spec.end_user.map(String::from),
            ..chat::describe_schedule(added)
        }),
    ))
}

#[utoipa::path(get, path = "/api/v1/schedules", responses((status = 200, body = [Schedule])))]
async fn list_schedules(acting: Acting, State(app): State<App>) -> Result<Json<Vec<Schedule>>> {
    let all = visible::<chat::Schedule>(&app, &acting).await?;
    Ok(Json(
        all.into_iter()
            .map(|(row, end_user)| Schedule {
                end_user: end_user.map(String::from),
                ..chat::describe_schedule(row)
            })
            .collect(),
    ))
}

/// Lets a paused schedule go on, as the caller's. If it has missed any times, it sends one message at once.
#[utoipa::path(post, path = "/api/v1/schedules/{id}/resume", params(("id" = String, Path)), responses((status = 204, description = "It is not paused now")))]
async fn resume_schedule(
    acting: Acting,
    credential: Credential,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    let all = visible::<chat::Schedule>(&app, &acting).await?;
    let Some((row, _)) = all.into_iter().find(|(row, _)| row.id == id) else {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            format!("there is no schedule `{id}`"),
        ));
    };
    if row.paused {
        let chat = app.agent.chats.get(&row.owner, &row.chat).await?;
        record_sender(&app, &chat, &credential).await?;
        app.store
            .resume_schedule(&row.owner, &row.id, &credential.id)
            .await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

#[utoipa::path(delete, path = "/api/v1/schedules/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn remove_schedule(
    acting: Acting,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    remove::<chat::Schedule>(&app, &acting, &id).await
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
    record_sender(&app, &chat, &credential).await?;
    let row = app.agent.webhooks.add(&chat, new.text).await?;
    let added = webhook(&app.origin_for(&headers), row, chat.spec.end_user);
    app.store
        .set_webhook_issuer(&credential.owner, &added.id, &credential.id)
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(Webhook {
            secret: Some(app.agent.webhooks.secret(&added.id.as_str().into())),
            ..added
        }),
    ))
}

#[utoipa::path(get, path = "/api/v1/webhooks", responses((status = 200, body = [Webhook])))]
async fn list_webhooks(
    acting: Acting,
    State(app): State<App>,
    headers: HeaderMap,
) -> Result<Json<Vec<Webhook>>> {
    let origin = app.origin_for(&headers);
    let all = visible::<chat::Webhook>(&app, &acting).await?;
    Ok(Json(
        all.into_iter()
            .map(|(row, end_user)| webhook(&origin, row, end_user))
            .collect(),
    ))
}

#[utoipa::path(delete, path = "/api/v1/webhooks/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn remove_webhook(
    acting: Acting,
    State(app): State<App>,
    Path(id): Path<TriggerId>,
) -> Result<StatusCode> {
    remove::<chat::Webhook>(&app, &acting, &id).await
}

/// Takes up to 1 MiB, signed as Standard Webhooks do or with `X-Hub-Signature-256`. A replay stores nothing new.
#[utoipa::path(post, path = "/hooks/{id}", security(()), params(("id" = String, Path)), request_body(content_type = "application/octet-stream"), responses((status = 202, body = Accepted)))]
async fn deliver(
    State(app): State<App>,
    Path(id): Path<TriggerId>,
    headers: HeaderMap,
    request: Request,
) -> Result<(StatusCode, Json<Accepted>)> {
    let get = |name| header(&headers, name);
    let standard = || {
        Some([
            get("webhook-id")?,
            get("webhook-timestamp")?,
            get("webhook-signature")?,
        ])
    };
    let (standard, body_signature) = (standard(), get("x-hub-signature-256"));
    if standard.is_none() && body_signature.is_none() {
        return Err(chat::Error::Unsigned.into());
    }
    let body = extract::promptly(extract::read(request, MAX_DELIVERY)).await?;
    let delivery = chat::Delivery {
        body: &body,
        standard,
        body_signature,
    };
    Ok((
        StatusCode::ACCEPTED,
        Json(Accepted {
            seq: dormouse_agent::triggers::deliver_webhook(&app.agent, &id, delivery).await?,
        }),
    ))
}
