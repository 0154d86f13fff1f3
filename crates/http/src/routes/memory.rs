//! A memory as a whole: its state, its upkeep, importing and forgetting.
//!
//! Each route takes `Dormouse-User`, and then acts on that end user's memory.

use std::io::BufReader;

use axum::Json;
use axum::extract::{Query, State};
use dormouse_api::memory as api;
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::OwnMemory;
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_memory::{Forget, Memory, Problem, ProblemKind, Survey};
use dormouse_node::memories;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::bodies;
use crate::App;

/// How many of the things that forgetting changes are listed. All of them are counted.
const MAX_CHANGES_LISTED: usize = 200;
const DEFAULT_OBSERVATIONS_LIMIT: usize = 50;
const IMPORT_BUFFER_BYTES: usize = 256 * 1024;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_memory, change_memory))
        .routes(routes!(check_memory))
        .routes(routes!(import_memory))
        .routes(routes!(compact_memory))
        .routes(routes!(reindex_memory))
        .routes(routes!(mirror_memory))
        .routes(routes!(restore_memory))
        .routes(routes!(forget))
        .routes(routes!(search_observations))
}

/// Returns the state of the memory.
///
/// A memory is made at its first use, from its mirror if it has one.
#[utoipa::path(get, path = "/api/v1/memory", responses((status = 200, body = api::Memory)))]
async fn get_memory(OwnMemory(memory, _): OwnMemory) -> Json<api::Memory> {
    Json(describe(&memory))
}

/// Changes the memory's time zone.
#[utoipa::path(
    patch,
    path = "/api/v1/memory",
    request_body = api::MemoryChange,
    responses((status = 200, body = api::Memory))
)]
async fn change_memory(
    OwnMemory(memory, _): OwnMemory,
    Body(change): Body<api::MemoryChange>,
) -> Result<Json<api::Memory>> {
    if let Some(time_zone) = change.time_zone {
        memory.set_zone(&time_zone).await?;
    }
    Ok(Json(describe(&memory)))
}

/// Lists the memory's broken links, and the notes that break its conventions.
#[utoipa::path(get, path = "/api/v1/memory/check", responses((status = 200, body = api::Report)))]
async fn check_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<api::Report>> {
    let report = memory.check().await?;
    Ok(Json(api::Report {
        notes: report.notes,
        links: report.links,
        problems: report.problems.into_iter().map(describe_problem).collect(),
    }))
}

/// Imports the files of a tar as they are, in one commit.
#[utoipa::path(
    post,
    path = "/api/v1/memory/import",
    request_body(content_type = "application/x-tar"),
    responses((status = 200, body = api::Imported))
)]
async fn import_memory(
    OwnMemory(memory, author): OwnMemory,
    body: axum::body::Body,
) -> Result<Json<api::Imported>> {
    let tar = BufReader::with_capacity(IMPORT_BUFFER_BYTES, bodies::blocking_reader(body));
    let imported = memory.import(&author, tar).await?;
    Ok(Json(api::Imported {
        files: imported.files,
        replaced: imported.replaced,
    }))
}

/// Compacts the memory's timeline now. The server also does this every hour.
#[utoipa::path(
    post,
    path = "/api/v1/memory/compact",
    responses((status = 200, body = api::Compacted))
)]
async fn compact_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<api::Compacted>> {
    let notes = memory.compact().await?;
    Ok(Json(api::Compacted { notes }))
}

/// Rebuilds the memory's index.
#[utoipa::path(
    post,
    path = "/api/v1/memory/reindex",
    responses((status = 200, body = api::Memory))
)]
async fn reindex_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<api::Memory>> {
    memory.reindex().await?;
    Ok(Json(describe(&memory)))
}

/// Brings the memory's mirror and observations up to date now.
#[utoipa::path(post, path = "/api/v1/memory/mirror", responses((status = 200, body = api::Memory)))]
async fn mirror_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<api::Memory>> {
    memory.flush().await?;
    Ok(Json(describe(&memory)))
}

/// Merges the memory's mirror into its repository.
#[utoipa::path(
    post,
    path = "/api/v1/memory/restore",
    responses(
        (status = 200, body = api::Memory),
        (status = 404, description = "There is no mirror")
    )
)]
async fn restore_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<api::Memory>> {
    memories::restore_from_mirror(&memory).await?;
    Ok(Json(describe(&memory)))
}

/// Forgets files and texts.
///
/// They are taken out of the memory with its history, mirror, observations, clones and unsaved
/// work, and out of chats and the log of calls. If the response has `behind`, the storage has yet
/// to follow.
#[utoipa::path(
    post,
    path = "/api/v1/memory/forget",
    request_body = api::Forget,
    responses((status = 200, body = api::Forgotten))
)]
async fn forget(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Body(body): Body<api::Forget>,
) -> Result<Json<api::Forgotten>> {
    let what = Forget {
        paths: body.paths,
        texts: body.texts,
    };
    let survey = if body.dry_run {
        memories::preview_forgetting(&app, &memory, what).await?
    } else {
        memories::forget(&app, memory.clone(), what).await?
    };
    Ok(Json(describe_forgetting(&memory, survey, body.dry_run)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ObservationsQuery {
    /// Lists only the observations that have all of these words.
    q: Option<String>,
    /// The most observations to list, up to 1000. The default is 50.
    limit: Option<usize>,
}

/// Searches the memory's observations, the newest first.
///
/// An observation is a chat's event with its `chat` and `agent`, or a line that a sandbox has
/// added.
#[utoipa::path(
    get,
    path = "/api/v1/memory/observations",
    params(ObservationsQuery),
    responses((status = 200, body = [Object]))
)]
async fn search_observations(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<ObservationsQuery>,
) -> Result<Json<Vec<Value>>> {
    let words = query.q.unwrap_or_default();
    let limit = query.limit.unwrap_or(DEFAULT_OBSERVATIONS_LIMIT);

    let lines = memory.search_observations(&words, limit).await?;
    Ok(Json(lines.into_iter().map(describe_observation).collect()))
}

fn describe(memory: &Memory) -> api::Memory {
    let status = memory.status();
    api::Memory {
        id: memory.id.to_string(),
        head: status.head,
        bytes: status.bytes,
        max_bytes: status.max_bytes,
        time_zone: status.zone,
        mirror: status.mirror,
        observations: status.observations,
        behind: status.is_behind,
        mirrored_at: status.mirrored_at.map(timestamp),
        problems: status.problems,
    }
}

fn describe_problem(problem: Problem) -> api::Problem {
    let kind = match problem.kind {
        ProblemKind::BrokenLink => api::ProblemKind::BrokenLink,
        ProblemKind::BrokenAnchor => api::ProblemKind::BrokenAnchor,
        ProblemKind::Frontmatter => api::ProblemKind::Frontmatter,
        ProblemKind::Id => api::ProblemKind::Id,
        ProblemKind::DuplicateId => api::ProblemKind::DuplicateId,
        ProblemKind::Status => api::ProblemKind::Status,
        ProblemKind::Name => api::ProblemKind::Name,
        ProblemKind::Conflict => api::ProblemKind::Conflict,
    };
    api::Problem {
        path: problem.path,
        line: problem.line,
        kind,
        message: problem.message,
    }
}

fn describe_forgetting(memory: &Memory, survey: Survey, dry_run: bool) -> api::Forgotten {
    let places = survey.places();
    let things = survey.changes.len();

    let mut changes = Vec::new();
    for ((kind, name), found) in survey.changes.into_iter().take(MAX_CHANGES_LISTED) {
        changes.push(api::ForgottenIn {
            kind: kind.into(),
            name,
            places: found.places,
            // What has really been forgotten is not quoted back.
            sample: if dry_run { found.sample } else { None },
        });
    }

    api::Forgotten {
        memory: describe(memory),
        dry_run,
        places,
        things,
        changes,
        beyond_reach: survey.beyond_reach.into_iter().collect(),
    }
}

/// A sandbox may add any line. One that is not a JSON object is wrapped in one, as its `text`.
fn describe_observation(line: String) -> Value {
    match serde_json::from_str::<Value>(&line) {
        Ok(object) if object.is_object() => object,
        _ => json!({"text": line}),
    }
}
