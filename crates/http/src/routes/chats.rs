//! Chats: messages in, and the event log out.
//!
//! This file is the example for new routes. It has the table of its routes, then the handlers, and
//! last the conversions between the API's bodies and the domain's types. A handler's extractors
//! check who is asking: `OwnChat` finds the chat that the path names only if it is the caller's.

use axum::Json;
use axum::extract::{Extension, Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_agent::chats::Start;
use dormouse_agent::repository::RepositoryRequest;
use dormouse_api::chat as api;
use dormouse_api::event::LoggedEvent;
use dormouse_api::sandbox::SandboxState;
use dormouse_api::units::timestamp;
use dormouse_base::{ApprovalId, ChatId};
use dormouse_chat::{Approval, Entry, Latest, Log};
use dormouse_http_common::auth::{ActingUser, Authenticated, OwnChat};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::{events, notice, routes};
use dormouse_node::chats::{self, NewChat, Summary};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::repositories::describe_checkout;
use crate::App;
use crate::idempotency::Attempt;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_chat))
        .routes(routes!(list_chats))
        .routes(routes!(get_chat, change_chat, delete_chat))
        .routes(routes!(send_message))
        .routes(routes!(cancel_turn))
        .routes(routes!(answer_approval))
        .routes(routes!(get_events))
}

/// Creates a chat with an agent.
///
/// A new sandbox does not run until the first message. A repository chat's sandbox is made only
/// then.
#[utoipa::path(
    post,
    path = "/api/v1/agents/{name}/chats",
    params(("name" = String, Path)),
    request_body = api::NewChat,
    responses((status = 201, body = api::Chat))
)]
async fn create_chat(
    acting: ActingUser,
    State(app): State<App>,
    Path(agent): Path<String>,
    attempt: Option<Extension<Attempt>>,
    Body(body): Body<Option<api::NewChat>>,
) -> Result<(StatusCode, Json<api::Chat>)> {
    let body = body.unwrap_or_default();
    let new = NewChat {
        owner: &acting.user.id,
        end_user: acting.end_user,
        agent: &agent,
        start: parse_start(&body)?,
        is_retry: attempt.as_ref().is_some_and(|attempt| attempt.is_resumed),
        request_id: attempt.map(|Extension(attempt)| attempt.id),
    };

    let summary = chats::create(&app, new).await?;
    Ok((StatusCode::CREATED, Json(describe(summary))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ChatsQuery {
    /// Lists only the chats with the agent of this name.
    agent: Option<String>,
}

/// Lists the caller's chats, the most recently active first.
#[utoipa::path(
    get,
    path = "/api/v1/chats",
    params(ChatsQuery),
    responses((status = 200, body = [api::Chat]))
)]
async fn list_chats(
    acting: ActingUser,
    State(app): State<App>,
    Query(query): Query<ChatsQuery>,
) -> Result<Json<Vec<api::Chat>>> {
    let end_user = acting.end_user.as_ref();
    let summaries = chats::list(&app, &acting.user.id, end_user, query.agent.as_deref()).await?;
    Ok(Json(summaries.into_iter().map(describe).collect()))
}

/// Returns a chat, with its open approvals.
#[utoipa::path(
    get,
    path = "/api/v1/chats/{id}",
    params(("id" = String, Path)),
    responses((status = 200, body = api::Chat))
)]
async fn get_chat(OwnChat(chat): OwnChat, State(app): State<App>) -> Result<Json<api::Chat>> {
    let summary = chats::summarize(&app, chat).await?;
    Ok(Json(describe(summary)))
}

/// Renames a chat, marks it as read, or sets whether its pull request wakes it.
#[utoipa::path(
    patch,
    path = "/api/v1/chats/{id}",
    params(("id" = String, Path)),
    request_body = api::ChatChange,
    responses((status = 204, description = "Changed"))
)]
async fn change_chat(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Body(change): Body<api::ChatChange>,
) -> Result<StatusCode> {
    chats::change(&app, &chat, change).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes a chat with its log, its files and its task agents.
///
/// A sandbox that was made for a chat is deleted too, once no other chat uses it.
#[utoipa::path(
    delete,
    path = "/api/v1/chats/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_chat(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
) -> Result<(StatusCode, HeaderMap)> {
    dormouse_agent::chats::delete(&app.agent, &chat).await?;

    let headers = notice::unsaved(&app, chat.sandbox.as_ref(), chat.spec.memory.as_ref()).await;
    Ok((StatusCode::NO_CONTENT, headers))
}

/// Sends a message to a chat.
///
/// The response comes once the message is stored. A repeat with the same `Idempotency-Key` stores
/// nothing new.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/messages",
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    request_body = api::NewMessage,
    responses((status = 202, body = api::Accepted))
)]
async fn send_message(
    OwnChat(chat): OwnChat,
    Authenticated(sender): Authenticated,
    State(app): State<App>,
    headers: HeaderMap,
    Body(message): Body<api::NewMessage>,
) -> Result<(StatusCode, Json<api::Accepted>)> {
    let key = headers
        .get("idempotency-key")
        .map(|key| String::from_utf8_lossy(key.as_bytes()));

    let seq = chats::send_message(&app, &chat, &sender, message, key.as_deref()).await?;
    Ok((StatusCode::ACCEPTED, Json(api::Accepted { seq: Some(seq) })))
}

/// Stops a chat's current turn, and the task agents below the chat.
///
/// Your messages that wait behind the turn still get turns of their own.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/cancel",
    params(("id" = String, Path)),
    responses((status = 202, body = api::Accepted))
)]
async fn cancel_turn(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
) -> Result<(StatusCode, Json<api::Accepted>)> {
    let seq = dormouse_agent::cancel::cancel(&app.agent, &chat).await?;
    Ok((StatusCode::ACCEPTED, Json(api::Accepted { seq })))
}

/// Answers an open approval with one of its options.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/approvals/{approval}",
    params(("id" = String, Path), ("approval" = String, Path)),
    request_body = api::Answer,
    responses(
        (status = 204, description = "Stored"),
        (status = 409, description = "The approval has an outcome already")
    )
)]
async fn answer_approval(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Path((_chat, approval)): Path<(ChatId, ApprovalId)>,
    Body(answer): Body<api::Answer>,
) -> Result<StatusCode> {
    dormouse_agent::approvals::answer(&app.agent, &chat, &approval, &answer.option).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct EventsQuery {
    /// If false, the stream ends at the newest event.
    follow: Option<bool>,
    /// The stream starts after the event with this number. `Last-Event-ID` overrides it.
    after: Option<i64>,
    /// The stream ends with the event with this number, or at the newest if that comes first.
    until: Option<i64>,
}

/// Streams a chat's log as server-sent events.
///
/// The stream starts at the first event or after `Last-Event-ID`, and then goes on live. Reading
/// wakes nothing.
#[utoipa::path(
    get,
    path = "/api/v1/chats/{id}/events",
    params(("id" = String, Path), ("Last-Event-ID" = Option<i64>, Header), EventsQuery),
    responses((status = 200, content_type = "text/event-stream", body = LoggedEvent))
)]
async fn get_events(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    headers: HeaderMap,
    Query(query): Query<EventsQuery>,
) -> Result<Response> {
    let after = events::last_id(&headers)?.or(query.after).unwrap_or(0);
    let until = query.until.unwrap_or(i64::MAX);
    let is_live = query.follow.unwrap_or(true) && query.until.is_none();

    let log = app.agent.log.clone();
    let new_events = is_live.then(|| log.watch(&chat.id));
    let read_page = move |after| read_events(log.clone(), chat.id.clone(), after, until);
    Ok(events::respond(after, new_events, read_page))
}

/// Reads the next page of a chat's log, and pairs each event with its number.
async fn read_events(
    log: Log,
    chat: ChatId,
    after: i64,
    until: i64,
) -> anyhow::Result<Vec<(i64, LoggedEvent)>> {
    let entries = log.read(&chat, after).await?;
    let page = entries
        .into_iter()
        .filter(|entry| entry.seq <= until)
        .map(|entry| (entry.seq, describe_event(entry)))
        .collect();
    Ok(page)
}

fn parse_start(body: &api::NewChat) -> Result<Start<'_>> {
    match (&body.sandbox, &body.repository) {
        (None, None) => Ok(Start::Empty),
        (Some(sandbox), None) => Ok(Start::Sandbox(sandbox)),
        (None, Some(repository)) => Ok(Start::Repository(RepositoryRequest {
            forge: repository.forge.clone(),
            name: repository.name.clone(),
            branch: repository.branch.clone(),
        })),
        (Some(_), Some(_)) => Err(Error::invalid(
            "a repository chat gets a new sandbox, so it cannot name one",
        )),
    }
}

pub fn describe(summary: Summary) -> api::Chat {
    let Summary {
        chat,
        waiting,
        open_approvals,
        sandbox_state,
        watch,
    } = summary;
    let latest = Latest::of(&chat).map(describe_latest);
    let parent = chat.spec.parent().map(String::from);
    let checkout = chat.spec.checkout;

    api::Chat {
        id: chat.id.into(),
        agent: chat.agent,
        end_user: chat.spec.end_user.map(String::from),
        harness: chat.spec.agent.harness.into(),
        title: chat.title,
        latest,
        unread: chat.notifiable_seq > chat.read_seq,
        sandbox: chat.sandbox.map(String::from).unwrap_or_default(),
        sandbox_state: sandbox_state.map(SandboxState::from),
        repository: checkout.map(|checkout| describe_checkout(checkout, watch)),
        parent,
        task: chat.spec.task.map(|task| task.name),
        last_seq: chat.last_seq,
        waiting,
        approvals: open_approvals.into_iter().map(describe_approval).collect(),
        created_at: timestamp(chat.created_at),
        updated_at: timestamp(chat.updated_at),
    }
}

fn describe_latest(latest: Latest) -> api::Latest {
    api::Latest {
        kind: latest.kind,
        text: latest.text,
    }
}

fn describe_approval(approval: Approval) -> api::Approval {
    let question = approval.question;
    api::Approval {
        approval: approval.id.into(),
        title: question.title,
        detail: question.detail,
        options: question.options,
        rule: question.rule,
        image: question.image,
    }
}

fn describe_event(entry: Entry) -> LoggedEvent {
    LoggedEvent {
        seq: entry.seq,
        time: timestamp(entry.time),
        event: entry.body,
    }
}
