//! A memory's notes and their history.
//!
//! Each route takes `Dormouse-User`, and then acts on that end user's memory.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dormouse_api::memory as api;
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::OwnMemory;
use dormouse_http_common::downloads::saved_as;
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_memory::LogFilter;
use dormouse_memory::{Author, AuthorKind, Commit, Entry, FileChange, Hit};
use dormouse_node::memories::{self, FoundNote};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const DEFAULT_HITS_LIMIT: u32 = 20;
const DEFAULT_COMMITS_LIMIT: u32 = 50;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(search_notes))
        .routes(routes!(list_notes))
        .routes(routes!(get_note, put_note, delete_note))
        .routes(routes!(get_attachment))
        .routes(routes!(promote_note))
        .routes(routes!(list_commits))
        .routes(routes!(get_commit))
        .routes(routes!(undo_commit))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SearchQuery {
    /// The words to search for. A phrase goes in quotes.
    q: String,
    /// The most notes to list, up to 200. The default is 20.
    limit: Option<u32>,
}

/// Searches the memory's notes, the best match first.
#[utoipa::path(
    get,
    path = "/api/v1/memory/search",
    params(SearchQuery),
    responses((status = 200, body = [api::Hit]))
)]
async fn search_notes(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<SearchQuery>,
) -> Result<Json<Vec<api::Hit>>> {
    let limit = query.limit.unwrap_or(DEFAULT_HITS_LIMIT);
    let hits = memory.search(&query.q, limit).await?;
    Ok(Json(hits.into_iter().map(describe_hit).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PathQuery {
    /// The path from the root of the memory's repository.
    #[serde(default)]
    path: String,
}

/// Lists what is in one of the memory's folders, with folders before files.
#[utoipa::path(
    get,
    path = "/api/v1/memory/folder",
    params(PathQuery),
    responses((status = 200, body = [api::MemoryEntry]))
)]
async fn list_notes(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<PathQuery>,
) -> Result<Json<Vec<api::MemoryEntry>>> {
    let entries = memory.folder(&query.path).await?;
    Ok(Json(entries.into_iter().map(describe_entry).collect()))
}

/// Returns a note, with its backlinks.
///
/// `path` may also be any name that would do in a link to the note.
#[utoipa::path(
    get,
    path = "/api/v1/memory/note",
    params(PathQuery),
    responses((status = 200, body = api::Note))
)]
async fn get_note(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<PathQuery>,
) -> Result<Json<api::Note>> {
    let note = memories::read_note(&memory, query.path).await?;
    Ok(Json(describe_note(note)))
}

/// Creates or replaces a note.
#[utoipa::path(
    put,
    path = "/api/v1/memory/note",
    params(PathQuery),
    request_body = api::NoteEdit,
    responses((status = 200, body = api::Edited))
)]
async fn put_note(
    OwnMemory(memory, user_name): OwnMemory,
    Query(query): Query<PathQuery>,
    Body(edit): Body<api::NoteEdit>,
) -> Result<Json<api::Edited>> {
    let author = Author::Person(&user_name);
    let base = edit.base.as_deref();
    let conflicts = memory
        .edit(author, &query.path, Some(&edit.text), base)
        .await?;
    Ok(Json(api::Edited { conflicts }))
}

/// Deletes a note. The note stays in the memory's history.
#[utoipa::path(
    delete,
    path = "/api/v1/memory/note",
    params(PathQuery),
    responses((status = 204, description = "Removed"))
)]
async fn delete_note(
    OwnMemory(memory, user_name): OwnMemory,
    Query(query): Query<PathQuery>,
) -> Result<StatusCode> {
    let author = Author::Person(&user_name);
    memory.edit(author, &query.path, None, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns the content of any file in the memory.
///
/// A browser shows a picture, and saves any other file.
#[utoipa::path(
    get,
    path = "/api/v1/memory/file",
    params(PathQuery),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The content")
    )
)]
async fn get_attachment(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<PathQuery>,
) -> Result<Response> {
    let content = memory.file(&query.path).await?;
    let headers = saved_as(query.path.as_bytes(), &content);
    Ok((headers, content).into_response())
}

/// Turns a note into a folder: `id.md` becomes `id/_index.md`.
#[utoipa::path(
    post,
    path = "/api/v1/memory/promote",
    params(PathQuery),
    responses((status = 200, body = api::Promoted))
)]
async fn promote_note(
    OwnMemory(memory, author): OwnMemory,
    Query(query): Query<PathQuery>,
) -> Result<Json<api::Promoted>> {
    let path = memory.promote(&author, &query.path).await?;
    Ok(Json(api::Promoted { path }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CommitsQuery {
    /// Lists only the commits that changed this file or folder.
    path: Option<String>,
    /// How many of the newest commits to leave out.
    skip: Option<u32>,
    /// The most commits to list, up to 1000. The default is 50.
    limit: Option<u32>,
    /// If true, the server's own commits are left out.
    brief: Option<bool>,
}

/// Lists the memory's commits, the newest first. Merges are left out.
#[utoipa::path(
    get,
    path = "/api/v1/memory/commits",
    params(CommitsQuery),
    responses((status = 200, body = [api::Commit]))
)]
async fn list_commits(
    OwnMemory(memory, _): OwnMemory,
    Query(query): Query<CommitsQuery>,
) -> Result<Json<Vec<api::Commit>>> {
    let skip = query.skip.unwrap_or(0);
    let limit = query.limit.unwrap_or(DEFAULT_COMMITS_LIMIT);
    let filter = if query.brief.unwrap_or(false) {
        LogFilter::WithoutServer
    } else {
        LogFilter::All
    };

    let commits = memory
        .log(query.path.as_deref(), skip, limit, filter)
        .await?;
    Ok(Json(commits.into_iter().map(describe_commit).collect()))
}

/// Returns a commit's changes, as a patch for each file.
#[utoipa::path(
    get,
    path = "/api/v1/memory/commits/{commit}",
    params(("commit" = String, Path)),
    responses((status = 200, body = [api::FilePatch]))
)]
async fn get_commit(
    OwnMemory(memory, _): OwnMemory,
    Path(commit): Path<String>,
) -> Result<Json<Vec<api::FilePatch>>> {
    let changes = memory.show(&commit).await?;
    Ok(Json(changes.into_iter().map(describe_change).collect()))
}

/// Undoes a commit, by adding one that reverts it.
#[utoipa::path(
    post,
    path = "/api/v1/memory/commits/{commit}/undo",
    params(("commit" = String, Path)),
    responses(
        (status = 204, description = "Undone"),
        (status = 409, description = "The same lines have been changed since")
    )
)]
async fn undo_commit(
    OwnMemory(memory, author): OwnMemory,
    Path(commit): Path<String>,
) -> Result<StatusCode> {
    memory.undo(&author, &commit).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe_hit(hit: Hit) -> api::Hit {
    api::Hit {
        id: hit.id,
        path: hit.path,
        score: hit.score,
        snippet: hit.snippet,
    }
}

fn describe_entry(entry: Entry) -> api::MemoryEntry {
    api::MemoryEntry {
        name: entry.name,
        folder: entry.is_folder,
    }
}

fn describe_note(FoundNote { path, page }: FoundNote) -> api::Note {
    let backlinks = page
        .backlinks
        .into_iter()
        .map(|(path, line)| api::Backlink { path, line })
        .collect();
    api::Note {
        path,
        commit: page.commit,
        text: page.text,
        linked: page.linked,
        backlinks,
    }
}

fn describe_commit(commit: Commit) -> api::Commit {
    let by = match commit.by {
        AuthorKind::Sandbox => api::AuthorKind::Sandbox,
        AuthorKind::Person => api::AuthorKind::Person,
        AuthorKind::Server => api::AuthorKind::Server,
    };
    api::Commit {
        id: commit.id,
        author: commit.author,
        by,
        time: timestamp(commit.time),
        subject: commit.subject,
        paths: commit.paths,
    }
}

fn describe_change(change: FileChange) -> api::FilePatch {
    api::FilePatch {
        path: change.path,
        patch: change.patch,
    }
}
