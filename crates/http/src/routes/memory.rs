//! A memory as a whole: its state, its upkeep, importing and forgetting. Each route takes `Dormouse-User`.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use dormouse_api::memory::{
    Compacted, Forget, Forgotten, ForgottenIn, Imported, Memory, MemoryChange, Problem, Report,
};
use dormouse_api::units::timestamp;
use dormouse_memory::Survey;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnMemory;
use crate::error::{Error, Result};
use crate::extract::Body;

/// How many of the things that forgetting changes are listed. All of them are counted.
const MAX_LISTED: usize = 200;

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
        .merge(super::unsaved::routes())
}

fn describe(memory: &dormouse_memory::Memory) -> Json<Memory> {
    let status = memory.status();
    Json(Memory {
        id: memory.id.clone(),
        head: status.head,
        bytes: status.bytes,
        max_bytes: status.max_bytes,
        time_zone: status.zone,
        mirror: status.mirror,
        observations: status.observations,
        behind: status.is_behind,
        mirrored_at: status.mirrored_at.map(timestamp),
        problems: status.problems,
    })
}

/// A memory is made at its first use, from its mirror if it has one.
#[utoipa::path(get, path = "/api/v1/memory", responses((status = 200, body = Memory)))]
async fn get_memory(OwnMemory(memory, _): OwnMemory) -> Json<Memory> {
    describe(&memory)
}

#[utoipa::path(patch, path = "/api/v1/memory", request_body = MemoryChange, responses((status = 200, body = Memory)))]
async fn change_memory(
    OwnMemory(memory, _): OwnMemory,
    Body(change): Body<MemoryChange>,
) -> Result<Json<Memory>> {
    if let Some(zone) = change.time_zone {
        memory.set_zone(&zone).await?;
    }
    Ok(describe(&memory))
}

/// Broken links and broken conventions.
#[utoipa::path(get, path = "/api/v1/memory/check", responses((status = 200, body = Report)))]
async fn check_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<Report>> {
    let dormouse_memory::Report {
        notes,
        links,
        problems,
    } = memory.check().await?;
    let problem = |dormouse_memory::Problem {
                       path,
                       line,
                       kind,
                       message,
                   }| Problem {
        path,
        line,
        kind: kind.into(),
        message,
    };
    Ok(Json(Report {
        notes,
        links,
        problems: problems.into_iter().map(problem).collect(),
    }))
}

/// Takes a tar's files in as they are, as one commit.
#[utoipa::path(post, path = "/api/v1/memory/import", request_body(content_type = "application/x-tar"), responses((status = 200, body = Imported)))]
async fn import_memory(
    OwnMemory(memory, by): OwnMemory,
    body: axum::body::Body,
) -> Result<Json<Imported>> {
    let tar = SyncIoBridge::new(StreamReader::new(
        body.into_data_stream().map_err(std::io::Error::other),
    ));
    let dormouse_memory::Imported { files, replaced } = memory
        .import(&by, std::io::BufReader::with_capacity(1 << 18, tar))
        .await?;
    Ok(Json(Imported { files, replaced }))
}

/// Coarsens the timeline now, as is done every hour.
#[utoipa::path(post, path = "/api/v1/memory/compact", responses((status = 200, body = Compacted)))]
async fn compact_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<Compacted>> {
    Ok(Json(Compacted {
        notes: memory.compact().await?,
    }))
}

/// Makes the index again.
#[utoipa::path(post, path = "/api/v1/memory/reindex", responses((status = 200, body = Memory)))]
async fn reindex_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<Memory>> {
    Ok(memory.reindex().await.map(|()| describe(&memory))?)
}

/// Brings the mirror and the observations up to date now.
#[utoipa::path(post, path = "/api/v1/memory/mirror", responses((status = 200, body = Memory)))]
async fn mirror_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<Memory>> {
    Ok(memory.flush().await.map(|()| describe(&memory))?)
}

/// Merges the mirror into the repository.
#[utoipa::path(post, path = "/api/v1/memory/restore", responses((status = 200, body = Memory), (status = 404, description = "There is no mirror")))]
async fn restore_memory(OwnMemory(memory, _): OwnMemory) -> Result<Json<Memory>> {
    let missing = || {
        format!(
            "there is no mirror at {}; check storage.url, and that the user has the name that they had",
            memory.status().mirror
        )
    };
    memory
        .restore()
        .await?
        .then(|| describe(&memory))
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, missing()))
}

fn report(memory: &dormouse_memory::Memory, survey: Survey, dry_run: bool) -> Forgotten {
    let places = survey.places();
    let things = survey.changes.len();
    let mut changes = Vec::new();
    for ((kind, name), found) in survey.changes.into_iter().take(MAX_LISTED) {
        let sample = found.sample.filter(|_| dry_run);
        changes.push(ForgottenIn {
            kind: kind.into(),
            name,
            places: found.places,
            sample,
        });
    }
    let beyond_reach = survey.beyond_reach.into_iter().collect();
    Forgotten {
        memory: describe(memory).0,
        dry_run,
        places,
        things,
        changes,
        beyond_reach,
    }
}

/// Takes files and texts out of the memory with its history, mirror, observations, clones and unsaved work, and out of
/// chats and the log of calls. If the answer is `behind`, the storage has yet to follow.
#[utoipa::path(post, path = "/api/v1/memory/forget", request_body = Forget, responses((status = 200, body = Forgotten)))]
async fn forget(
    OwnMemory(memory, _): OwnMemory,
    State(app): State<App>,
    Body(Forget {
        paths,
        texts,
        dry_run,
    }): Body<Forget>,
) -> Result<Json<Forgotten>> {
    let what = dormouse_memory::Forget { paths, texts };
    let survey = if dry_run {
        dormouse_agent::forgetting::preview(&app.agent, &app.browsers, &memory, what).await?
    } else {
        // In a task of its own, it is finished even if the client goes away.
        let forgetting = tokio::spawn(dormouse_agent::forgetting::forget(
            app.agent.clone(),
            app.browsers.clone(),
            memory.clone(),
            what,
        ));
        forgetting
            .await
            .map_err(|error| dormouse_memory::Error::Other(error.into()))??
    };
    Ok(Json(report(&memory, survey, dry_run)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wanted {
    /// Words that a line must all have.
    q: Option<String>,
    /// Up to 1000. The default is 50.
    limit: Option<usize>,
}

/// Newest first. Each is a chat's event with its `chat` and `agent`, or a line that a sandbox has added.
#[utoipa::path(get, path = "/api/v1/memory/observations", params(Wanted), responses((status = 200, body = [Object])))]
async fn search_observations(
    OwnMemory(memory, _): OwnMemory,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Vec<Value>>> {
    let lines = memory
        .search_observations(&wanted.q.unwrap_or_default(), wanted.limit.unwrap_or(50))
        .await?;
    let read = |line: String| {
        serde_json::from_str(&line)
            .ok()
            .filter(Value::is_object)
            .unwrap_or_else(|| serde_json::json!({"text": line}))
    };
    Ok(Json(lines.into_iter().map(read).collect()))
}
