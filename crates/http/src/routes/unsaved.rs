//! Work that sandboxes could not save to a memory. Each route takes `Dormouse-User`.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use dormouse_api::memory::{Edited, RestoreUnsaved, Unsaved, UnsavedFile};
use dormouse_api::units::timestamp;
use dormouse_memory::Memory;
use dormouse_sandbox::Snapshot;
use serde::Deserialize;
use tokio_util::io::ReaderStream;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnMemory;
use crate::error::{Error, Result};
use crate::extract::Body;
use dormouse_agent::unsaved::{kept_disks, recover_disk};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_unsaved))
        .routes(routes!(get_unsaved_file))
        .routes(routes!(restore_unsaved))
        .routes(routes!(discard_unsaved))
}

fn describe(work: dormouse_memory::Unsaved) -> Unsaved {
    Unsaved {
        id: work.id,
        sandbox: work.sandbox,
        time: timestamp(work.time),
        reason: work.reason,
        files: work
            .files
            .into_iter()
            .map(|file| UnsavedFile {
                path: file.path,
                size: file.size,
            })
            .collect(),
        on_disk: false,
    }
}

fn describe_disk(disk: Snapshot) -> Unsaved {
    Unsaved {
        id: disk.id.into(),
        sandbox: disk.spec.sandbox,
        time: timestamp(disk.created_at),
        reason: "the sandbox could not run when it was deleted, so its disk is kept until it can"
            .into(),
        files: Vec::new(),
        on_disk: true,
    }
}

async fn find_disk(app: &App, memory: &Memory, id: &str) -> Result<Option<Snapshot>> {
    Ok(kept_disks(&app.agent, memory)
        .await?
        .into_iter()
        .find(|disk| disk.id == id))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct UnsavedPage {
    /// Up to 1000. The default is 100.
    limit: Option<usize>,
    /// The id of the last one of the page before.
    cursor: Option<String>,
}

/// What sandboxes had in `/memory` that could not be saved, in the order of its ids.
#[utoipa::path(get, path = "/api/v1/memory/unsaved", params(UnsavedPage), responses((status = 200, body = [Unsaved])))]
async fn list_unsaved(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Query(page): Query<UnsavedPage>,
) -> Result<Json<Vec<Unsaved>>> {
    let limit = page.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Error::invalid(format!("`limit` is from 1 to {MAX_LIMIT}")));
    }
    let disks = kept_disks(&app.agent, &memory).await?;
    let mut all: Vec<Unsaved> = disks.into_iter().map(describe_disk).collect();
    all.extend(memory.unsaved()?.into_iter().map(describe));
    let cursor = page.cursor.unwrap_or_default();
    all.retain(|work| work.id > cursor);
    all.sort_by(|first, second| first.id.cmp(&second.id));
    all.truncate(limit);
    Ok(Json(all))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WhichFile {
    path: String,
}

/// One file's bytes.
#[utoipa::path(get, path = "/api/v1/memory/unsaved/{id}/file", params(("id" = String, Path), WhichFile),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn get_unsaved_file(
    OwnMemory(memory, _): OwnMemory,
    Path(id): Path<String>,
    Query(which): Query<WhichFile>,
) -> Result<impl IntoResponse> {
    let file = tokio::fs::File::from_std(memory.open_unsaved(&id, &which.path)?);
    Ok((
        super::files::saved_as(which.path.as_bytes(), &[]),
        axum::body::Body::from_stream(ReaderStream::new(file)),
    ))
}

/// Merges its files into the memory. Work that is on a disk is read from it, and what still cannot be saved is then
/// listed with its files.
#[utoipa::path(post, path = "/api/v1/memory/unsaved/{id}/restore", params(("id" = String, Path)),
    request_body = RestoreUnsaved, responses((status = 200, body = Edited)))]
async fn restore_unsaved(
    OwnMemory(memory, by): OwnMemory,
    State(app): State<App>,
    Path(id): Path<String>,
    Body(wanted): Body<RestoreUnsaved>,
) -> Result<Json<Edited>> {
    let Some(disk) = find_disk(&app, &memory, &id).await? else {
        return Ok(Json(Edited {
            conflicts: memory.restore_unsaved(&by, &id, &wanted.paths).await?,
        }));
    };
    if !wanted.paths.is_empty() {
        return Err(Error::invalid(
            "work that is on a disk is restored whole; name no paths",
        ));
    }
    recover_disk(&app.agent, &disk).await?;
    Ok(Json(Edited::default()))
}

#[utoipa::path(delete, path = "/api/v1/memory/unsaved/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "Discarded for good")))]
async fn discard_unsaved(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    match find_disk(&app, &memory, &id).await? {
        Some(disk) => app.sandboxes.delete_snapshot(&disk).await?,
        None => memory.discard_unsaved(&id).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}
