//! Chats: messages in, and the event log out.

use axum::Json;
use axum::extract::{Extension, Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_agent::chats::{self, Start};
use dormouse_agent::repository::Wanted;
use dormouse_api::chat::{
    Accepted, Answer, Approval, Chat, ChatChange, Latest, NewChat, NewMessage,
};
use dormouse_api::event::LoggedEvent;
use dormouse_api::units::timestamp;
use dormouse_base::ApprovalId;
use dormouse_chat::Entry;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::idempotency::Attempt;
use crate::auth::{Acting, OwnChat, record_sender};
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::Body;
use crate::{App, events};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_chat))
        .routes(routes!(list_chats))
        .routes(routes!(get_chat, change_chat, delete_chat))
        .routes(routes!(send_message))
        .routes(routes!(get_events))
        .routes(routes!(cancel_turn))
        .routes(routes!(answer_approval))
}

pub async fn describe(app: &App, chat: dormouse_chat::Chat) -> Result<Chat> {
    let waiting = app.agent.queue.waiting(&chat.id).await?.len();
    let open = app.agent.approvals.all_open(&chat.id).await?;
    let sandbox = app.agent.sandbox_of(&chat);
    let approval = |open: dormouse_chat::Approval| {
        let dormouse_api::approval::Question {
            title,
            detail,
            options,
            rule,
            image,
        } = open.question;

        Approval {
            approval: open.id.into(),
            title,
            detail,
            options,
            rule,
            image,
        }
    };
    let latest = dormouse_chat::Latest::of(&chat)
        .and_then(|latest| serde_json::from_value::<Latest>(serde_json::json!(latest)).ok());
    Ok(Chat {
        latest,
        parent: chat.spec.parent().map(Into::into),
        task: chat.spec.task.as_ref().map(|task| task.name.clone()),
        repository: super::repositories::checkout_of(app, &chat).await?,
        unread: chat.news_seq > chat.read_seq,
        end_user: chat.spec.end_user.map(String::from),
        harness: chat.spec.agent.harness.into(),
        title: chat.title,
        sandbox_state: sandbox.map(|sandbox| sandbox.status().state.name().into()),
        id: chat.id.into(),
        agent: chat.agent,
        sandbox: chat.sandbox.map(String::from).unwrap_or_default(),
        last_seq: chat.last_seq,
        waiting,
        approvals: open.into_iter().map(approval).collect(),
        created_at: timestamp(chat.created_at),
        updated_at: timestamp(chat.updated_at),
    })
}

/// A new sandbox does not run until the first message. A repository chat's is made only then.
#[utoipa::path(post, path = "/api/v1/agents/{name}/chats", params(("name" = String, Path)), request_body = NewChat, responses((status = 201, body = Chat)))]
async fn create_chat(
    Acting { user, end_user }: Acting,
    State(app): State<App>,
    Path(name): Path<String>,
    attempt: Option<Extension<Attempt>>,
    Body(new): Body<Option<NewChat>>,
) -> Result<(StatusCode, Json<Chat>)> {
    if let Some(Extension(attempt)) = &attempt
        && attempt.is_resumed
        && let Some(chat) = app.agent.chats.created_by(&user.id, &attempt.id).await?
    {
        return Ok((StatusCode::CREATED, Json(describe(&app, chat).await?)));
    }
    let NewChat {
        sandbox,
        repository,
    } = new.unwrap_or_default();
    let start = match (&sandbox, repository) {
        (None, None) => Start::Empty,
        (Some(sandbox), None) => Start::Sandbox(sandbox),
        (None, Some(new)) => Start::Repository(Wanted {
            forge: new.forge,
            name: new.name,
            branch: new.branch,
        }),
        (Some(_), Some(_)) => {
            return Err(Error::invalid(
                "a repository chat gets a new sandbox, so it cannot name one",
            ));
        }
    };
    let request_id = attempt.map(|Extension(attempt)| attempt.id);
    let new = chats::NewChat {
        owner: &user.id,
        end_user: end_user.map(Into::into),
        agent: &name,
        start,
        request_id,
    };
    let chat = chats::create(&app.agent, new).await?;
    Ok((StatusCode::CREATED, Json(describe(&app, chat).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    agent: Option<String>,
}

/// The one that was last active first.
#[utoipa::path(get, path = "/api/v1/chats", params(Filter), responses((status = 200, body = [Chat])))]
async fn list_chats(
    acting: Acting,
    State(app): State<App>,
    Query(filter): Query<Filter>,
) -> Result<Json<Vec<Chat>>> {
    let mut described = Vec::new();
    for chat in app.agent.chats.list(&acting.user.id).await? {
        if acting.sees(chat.spec.end_user.as_deref())
            && filter
                .agent
                .as_ref()
                .is_none_or(|agent| *agent == chat.agent)
        {
            described.push(describe(&app, chat).await?);
        }
    }
    Ok(Json(described))
}

#[utoipa::path(get, path = "/api/v1/chats/{id}", params(("id" = String, Path)), responses((status = 200, body = Chat)))]
async fn get_chat(OwnChat(chat): OwnChat, State(app): State<App>) -> Result<Json<Chat>> {
    describe(&app, chat).await.map(Json)
}

/// Renames it, marks it as read, or says whether its pull request wakes it.
#[utoipa::path(patch, path = "/api/v1/chats/{id}", params(("id" = String, Path)), request_body = ChatChange,
    responses((status = 204, description = "Changed")))]
async fn change_chat(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Body(change): Body<ChatChange>,
) -> Result<StatusCode> {
    if let Some(title) = &change.title {
        app.agent.chats.rename(&chat, title).await?;
    }
    if let Some(wakes) = change.watch {
        dormouse_agent::repository::set_wakes(&app.agent, &chat, wakes).await?;
    }
    if let Some(seq) = change.read {
        app.agent.chats.mark_read(&chat, seq).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes its log, its files, its task agents, and a sandbox that was made for a chat once no other uses it.
#[utoipa::path(delete, path = "/api/v1/chats/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_chat(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
) -> Result<(StatusCode, HeaderMap)> {
    dormouse_agent::chats::delete(&app.agent, &chat).await?;
    Ok((
        StatusCode::NO_CONTENT,
        crate::unsaved::notice(&app, chat.sandbox.as_ref(), chat.spec.memory.as_ref()).await,
    ))
}

/// Answers once the message is stored. The same `Idempotency-Key` again stores nothing new.
#[utoipa::path(post, path = "/api/v1/chats/{id}/messages", params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    request_body = NewMessage, responses((status = 202, body = Accepted)))]
async fn send_message(
    OwnChat(chat): OwnChat,
    credential: Credential,
    State(app): State<App>,
    headers: HeaderMap,
    Body(message): Body<NewMessage>,
) -> Result<(StatusCode, Json<Accepted>)> {
    let key = headers
        .get("idempotency-key")
        .map(|key| String::from_utf8_lossy(key.as_bytes()));

    record_sender(&app, &chat, &credential).await?;
    let seq = app
        .agent
        .queue
        .send(&chat.id, message.text, &message.files, key.as_deref())
        .await?;
    Ok((StatusCode::ACCEPTED, Json(Accepted { seq: Some(seq) })))
}

/// Stops the current turn, and the task agents below the chat. Your messages behind it still get theirs.
#[utoipa::path(post, path = "/api/v1/chats/{id}/cancel", params(("id" = String, Path)), responses((status = 202, body = Accepted)))]
async fn cancel_turn(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
) -> Result<(StatusCode, Json<Accepted>)> {
    Ok((
        StatusCode::ACCEPTED,
        Json(Accepted {
            seq: dormouse_agent::cancel::cancel(&app.agent, &chat).await?,
        }),
    ))
}

#[utoipa::path(post, path = "/api/v1/chats/{id}/approvals/{approval}", params(("id" = String, Path), ("approval" = String, Path)),
    request_body = Answer,
    responses((status = 204, description = "Stored"), (status = 409, description = "It has an outcome already")))]
async fn answer_approval(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Path((_, approval)): Path<(String, ApprovalId)>,
    Body(answer): Body<Answer>,
) -> Result<StatusCode> {
    Ok(
        dormouse_agent::approvals::answer(&app.agent, &chat, &approval, &answer.option)
            .await
            .map(|()| StatusCode::NO_CONTENT)?,
    )
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// False ends the stream at the newest event.
    follow: Option<bool>,
    /// The same as `Last-Event-ID`, which wins.
    after: Option<i64>,
    /// The stream ends with this event, or at the newest.
    until: Option<i64>,
}

/// Server-sent events, from the start or after `Last-Event-ID`, and then live. Reading wakes nothing.
#[utoipa::path(get, path = "/api/v1/chats/{id}/events", params(("id" = String, Path), ("Last-Event-ID" = Option<i64>, Header), Reading),
    responses((status = 200, content_type = "text/event-stream", body = LoggedEvent)))]
async fn get_events(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    headers: HeaderMap,
    Query(reading): Query<Reading>,
) -> Result<Response> {
    let after = events::last_id(&headers)?.or(reading.after).unwrap_or(0);
    let grown = (reading.follow.unwrap_or(true) && reading.until.is_none())
        .then(|| app.agent.log.watch(&chat.id));
    let number = |Entry { seq, time, body }| {
        (
            seq,
            LoggedEvent {
                seq,
                time: timestamp(time),
                event: body,
            },
        )
    };
    let until = reading.until.unwrap_or(i64::MAX);
    let is_wanted = move |entry: &Entry| entry.seq <= until;
    let read = move |after| {
        let (app, chat) = (app.clone(), chat.id.clone());
        async move {
            Ok(app
                .agent
                .log
                .read(&chat, after)
                .await?
                .into_iter()
                .filter(is_wanted)
                .map(number)
                .collect())
        }
    };
    Ok(events::respond(after, grown, read))
}
