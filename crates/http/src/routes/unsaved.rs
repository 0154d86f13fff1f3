//! Work that sandboxes could not save to a memory.
//!
//! Each route takes `Dormouse-User`, and then acts on that end user's memory.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dormouse_api::memory as api;
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::OwnMemory;
use dormouse_http_common::downloads::saved_as;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_memory::{Unsaved, UnsavedFile};
use dormouse_node::memories::{self, UnsavedWork};
use dormouse_sandbox::Snapshot;
use serde::Deserialize;
use tokio_util::io::ReaderStream;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;
const KEPT_DISK_REASON: &str =
    "the sandbox could not run when it was deleted, so its disk is kept until it can";

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_unsaved))
        .routes(routes!(get_unsaved_file))
        .routes(routes!(restore_unsaved))
        .routes(routes!(discard_unsaved))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PageQuery {
    /// The most entries to list, up to 1000. The default is 100.
    limit: Option<usize>,
    /// The id of the last entry of the previous page.
    cursor: Option<String>,
}

/// Lists the work in sandboxes' `/memory` that could not be saved, in the order of its ids.
#[utoipa::path(
    get,
    path = "/api/v1/memory/unsaved",
    params(PageQuery),
    responses((status = 200, body = [api::Unsaved]))
)]
async fn list_unsaved(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Vec<api::Unsaved>>> {
    let cursor = query.cursor.unwrap_or_default();
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Error::invalid(format!("`limit` is from 1 to {MAX_LIMIT}")));
    }

    let page = memories::list_unsaved(&app, &memory, &cursor, limit).await?;
    Ok(Json(page.into_iter().map(describe).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FileQuery {
    /// The file's path, as the list of unsaved work gives it.
    path: String,
}

/// Returns the content of one file of unsaved work.
#[utoipa::path(
    get,
    path = "/api/v1/memory/unsaved/{id}/file",
    params(("id" = String, Path), FileQuery),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The content")
    )
)]
async fn get_unsaved_file(
    OwnMemory(memory, _): OwnMemory,
    Path(id): Path<String>,
    Query(query): Query<FileQuery>,
) -> Result<Response> {
    let file = memory.open_unsaved(&id, &query.path)?;

    let headers = saved_as(query.path.as_bytes(), &[]);
    let chunks = ReaderStream::new(tokio::fs::File::from_std(file));
    Ok((headers, axum::body::Body::from_stream(chunks)).into_response())
}

/// Merges the files of unsaved work into the memory.
///
/// Work that is on a disk is read from that disk. Whatever still cannot be saved is then listed
/// again, with its files.
#[utoipa::path(
    post,
    path = "/api/v1/memory/unsaved/{id}/restore",
    params(("id" = String, Path)),
    request_body = api::RestoreUnsaved,
    responses((status = 200, body = api::Edited))
)]
async fn restore_unsaved(
    OwnMemory(memory, author): OwnMemory,
    State(app): State<App>,
    Path(id): Path<String>,
    Body(body): Body<api::RestoreUnsaved>,
) -> Result<Json<api::Edited>> {
    let conflicts = memories::restore_unsaved(&app, &memory, &author, &id, &body.paths).await?;
    Ok(Json(api::Edited { conflicts }))
}

/// Discards unsaved work.
#[utoipa::path(
    delete,
    path = "/api/v1/memory/unsaved/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Discarded for good"))
)]
async fn discard_unsaved(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    memories::discard_unsaved(&app, &memory, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(work: UnsavedWork) -> api::Unsaved {
    match work {
        UnsavedWork::Files(files) => describe_files(*files),
        UnsavedWork::Disk(disk) => describe_disk(*disk),
    }
}

fn describe_files(work: Unsaved) -> api::Unsaved {
    api::Unsaved {
        id: work.id.into(),
        sandbox: work.sandbox.into(),
        time: timestamp(work.time),
        reason: work.reason,
        files: work.files.into_iter().map(describe_file).collect(),
        on_disk: false,
    }
}

fn describe_file(file: UnsavedFile) -> api::UnsavedFile {
    api::UnsavedFile {
        path: file.path,
        size: file.size,
    }
}

fn describe_disk(disk: Snapshot) -> api::Unsaved {
    api::Unsaved {
        id: disk.id.into(),
        sandbox: disk.spec.sandbox.into(),
        time: timestamp(disk.created_at),
        reason: KEPT_DISK_REASON.into(),
        files: Vec::new(),
        on_disk: true,
    }
}
