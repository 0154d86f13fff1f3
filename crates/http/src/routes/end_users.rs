//! A builder's end users: listing them, and exporting or erasing all that is held on one.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use dormouse_api::memory::EndUser;
use dormouse_base::EndUserId;
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::Result;
use dormouse_http_common::routes;
use dormouse_node::end_users;
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const EXPORT_CHUNK_BYTES: usize = 256 * 1024;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_end_users))
        .routes(routes!(export_end_user))
        .routes(routes!(erase_end_user))
}

/// Lists the end users who have a memory, a sandbox, a chat, a vault or a browser profile here.
#[utoipa::path(get, path = "/api/v1/end-users", responses((status = 200, body = [EndUser])))]
async fn list_end_users(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<EndUser>>> {
    let all = end_users::list(&app, &user.id).await?;
    Ok(Json(all))
}

/// Exports all that is held on an end user, as a tar.
///
/// The tar has their memory as a git bundle, their observations, their chats with those chats'
/// files, their calls of tools, and lists of their sandboxes, vault items and browser profiles.
#[utoipa::path(
    get,
    path = "/api/v1/end-users/{id}/export",
    params(("id" = String, Path)),
    responses((status = 200, content_type = "application/x-tar", description = "The archive"))
)]
async fn export_end_user(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(id): Path<EndUserId>,
) -> Result<Response> {
    let tar = end_users::export(&app, &user, &id).await?;

    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(tar), EXPORT_CHUNK_BYTES);
    let headers = [(CONTENT_TYPE, "application/x-tar")];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// Erases all that is held on an end user.
///
/// This deletes their sandboxes, snapshots, chats, calls of tools, vault and browser profiles, and
/// their memory with its mirror and observations. The request is safe to repeat, and should be
/// repeated if it fails.
#[utoipa::path(
    delete,
    path = "/api/v1/end-users/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Nothing is held on the end user"))
)]
async fn erase_end_user(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let id = end_users::check_end_user(&id)?;
    end_users::erase(&app, &user, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
