//! The list of chats as it changes, and the files that are sent in them.

use std::collections::HashSet;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_LENGTH};
use axum::response::{IntoResponse, Response};
use dormouse_api::chat::Changes;
use dormouse_api::event::File;
use dormouse_base::{ChatId, UserId};
use futures_util::stream;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::chats::describe;
use super::files::saved_as;
use crate::auth::{Caller, OwnChat};
use crate::error::Result;
use crate::{App, events, extract};

/// A streaming answer changes its chat many times a second.
const GATHER: Duration = Duration::from_millis(150);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(follow_chats))
        .routes(routes!(add_file))
        .routes(routes!(get_file))
}

struct Feed {
    app: App,
    owner: UserId,
    touched: Receiver<ChatId>,
    /// `None` until the whole list has been sent.
    known: Option<HashSet<ChatId>>,
}

impl Feed {
    /// The ids of chats that have changed, whoever's they are. `None` if some were missed.
    async fn gather(&mut self, deadline: tokio::time::Instant) -> Option<HashSet<ChatId>> {
        let mut ids = match tokio::time::timeout_at(deadline, self.touched.recv()).await {
            Err(_silence) => return Some(HashSet::new()),
            Ok(Err(RecvError::Lagged(_) | RecvError::Closed)) => return None,
            Ok(Ok(id)) => HashSet::from([id]),
        };
        tokio::time::sleep(GATHER).await;
        loop {
            match self.touched.try_recv() {
                Ok(id) => ids.extend([id]),
                Err(error) => return (error == TryRecvError::Empty).then_some(ids),
            }
        }
    }

    /// With nothing in it after a while of no change.
    async fn next(&mut self) -> Result<Changes> {
        let (deadline, mut changes) = (
            tokio::time::Instant::now() + events::KEEPALIVE,
            Changes::default(),
        );
        while !changes.whole
            && changes.chats.is_empty()
            && changes.deleted.is_empty()
            && tokio::time::Instant::now() < deadline
        {
            let ids = if self.known.is_some() {
                self.gather(deadline).await
            } else {
                None
            };
            let (known, mut chats) = (self.known.get_or_insert_default(), Vec::new());
            if ids.is_none() {
                (changes.whole, chats) = (true, self.app.agent.chats.list(&self.owner).await?);
            }
            for id in ids.into_iter().flatten() {
                match self.app.agent.chats.get(&self.owner, &id).await {
                    Err(dormouse_chat::Error::NoChat(_)) => {
                        changes.deleted.extend(known.take(&id).map(String::from))
                    }
                    found => chats.push(found?),
                }
            }
            for chat in chats {
                known.insert(chat.id.clone());
                changes.chats.push(describe(&self.app, chat).await?);
            }
        }
        Ok(changes)
    }
}

/// Server-sent events: first all of the caller's chats, and then those that change. Reading wakes nothing.
#[utoipa::path(get, path = "/api/v1/inbox", responses((status = 200, content_type = "text/event-stream", body = Changes)))]
async fn follow_chats(Caller(user): Caller, State(app): State<App>) -> Response {
    let feed = Feed {
        touched: app.agent.log.subscribe_to_changes(),
        app,
        owner: user.id,
        known: None,
    };
    events::stream(stream::try_unfold(feed, async |mut feed| {
        let changes = feed
            .next()
            .await
            .map_err(|error| anyhow::anyhow!(error.message))?;
        Ok(Some((
            format!("data: {}\n\n", serde_json::json!(changes)),
            feed,
        )))
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Named {
    /// What to call it.
    #[serde(default)]
    name: String,
}

/// Stores a file of up to 25 MiB, for a message to name. Sending it again stores nothing new.
#[utoipa::path(post, path = "/api/v1/chats/{id}/files", params(("id" = String, Path), Named),
    request_body(content_type = "application/octet-stream"), responses((status = 201, body = File)))]
async fn add_file(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Query(named): Query<Named>,
    request: Request,
) -> Result<(StatusCode, Json<File>)> {
    let content = extract::read(request, dormouse_chat::MAX_FILE).await?;
    let dormouse_chat::File {
        id,
        name,
        size,
        image,
    } = dormouse_agent::files::add(&app.agent, &chat.id, &named.name, content.into()).await?;
    Ok((
        StatusCode::CREATED,
        Json(File {
            id,
            name,
            size,
            image,
        }),
    ))
}

/// A picture is shown, and any other file is saved. It wakes nothing.
#[utoipa::path(get, path = "/api/v1/chats/{id}/files/{file}", params(("id" = String, Path), ("file" = String, Path), Named),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn get_file(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Path((_, id)): Path<(String, String)>,
    Query(named): Query<Named>,
) -> Result<Response> {
    let file = app.agent.files.open(&chat.id, &id).await?;
    let size = file
        .metadata()
        .await
        .map_err(dormouse_chat::Error::from)?
        .len();
    let mut file = BufReader::with_capacity(64 * 1024, file);
    let headers = saved_as(
        named.name.as_bytes(),
        file.fill_buf().await.map_err(dormouse_chat::Error::from)?,
    );
    let more = [
        (
            CACHE_CONTROL,
            "private, max-age=31536000, immutable".to_owned(),
        ),
        (CONTENT_LENGTH, size.to_string()),
    ];
    Ok((
        headers,
        more,
        axum::body::Body::from_stream(tokio_util::io::ReaderStream::new(file)),
    )
        .into_response())
}
