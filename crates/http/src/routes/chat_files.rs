//! The files that are sent in chats.

use std::io;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_LENGTH};
use axum::response::{IntoResponse, Response};
use dormouse_api::event::File;
use dormouse_base::ChatId;
use dormouse_http_common::auth::OwnChat;
use dormouse_http_common::downloads::saved_as;
use dormouse_http_common::error::Result;
use dormouse_http_common::{extract, routes};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_util::io::ReaderStream;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

/// A file's content never changes, so a client may keep it for a year.
const CACHE_POLICY: &str = "private, max-age=31536000, immutable";
const READ_BUFFER_BYTES: usize = 64 * 1024;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(add_file))
        .routes(routes!(get_chat_file))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct NameQuery {
    /// The name to give the file.
    #[serde(default)]
    name: String,
}

/// Stores a file of up to 25 MiB, which a message can then name.
///
/// Sending the same file again stores nothing new.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/files",
    params(("id" = String, Path), NameQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = 201, body = File))
)]
async fn add_file(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Query(query): Query<NameQuery>,
    request: Request,
) -> Result<(StatusCode, Json<File>)> {
    let content = extract::read(request, dormouse_chat::MAX_FILE).await?;
    let file =
        dormouse_agent::files::add(&app.agent, &chat.id, &query.name, content.into()).await?;
    Ok((StatusCode::CREATED, Json(file)))
}

/// Returns the content of a chat's file.
///
/// A browser shows a picture, and saves any other file. Reading wakes nothing.
#[utoipa::path(
    get,
    path = "/api/v1/chats/{id}/files/{file}",
    params(("id" = String, Path), ("file" = String, Path), NameQuery),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The content")
    )
)]
async fn get_chat_file(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Path((_chat, id)): Path<(ChatId, String)>,
    Query(query): Query<NameQuery>,
) -> Result<Response> {
    let file = app.agent.files.open(&chat.id, &id).await?;
    let response = download(file, &query.name)
        .await
        .map_err(dormouse_chat::Error::Files)?;
    Ok(response)
}

async fn download(file: tokio::fs::File, name: &str) -> io::Result<Response> {
    let size = file.metadata().await?.len();
    let mut file = BufReader::with_capacity(READ_BUFFER_BYTES, file);

    // The first bytes tell whether the file is a picture.
    let start = file.fill_buf().await?;
    let type_headers = saved_as(name.as_bytes(), start);
    let other_headers = [
        (CACHE_CONTROL, CACHE_POLICY.to_owned()),
        (CONTENT_LENGTH, size.to_string()),
    ];

    let body = Body::from_stream(ReaderStream::new(file));
    Ok((type_headers, other_headers, body).into_response())
}
