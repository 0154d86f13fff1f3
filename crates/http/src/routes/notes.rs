//! A memory's notes and their history. Each route takes `Dormouse-User`.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use dormouse_api::memory::{
    Backlink, Commit, Edited, FilePatch, Hit, MemoryEntry, Note, NoteEdit, Promoted,
};
use dormouse_api::units::timestamp;
use dormouse_memory::Author;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnMemory;
use crate::error::Result;
use crate::extract::Body;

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
struct Search {
    /// Words, and phrases in quotes.
    q: String,
    /// Up to 200. The default is 20.
    limit: Option<u32>,
}

/// Best first.
#[utoipa::path(get, path = "/api/v1/memory/search", params(Search), responses((status = 200, body = [Hit])))]
async fn search_notes(
    OwnMemory(memory, _): OwnMemory,
    Query(search): Query<Search>,
) -> Result<Json<Vec<Hit>>> {
    let hits = memory.search(&search.q, search.limit.unwrap_or(20)).await?;
    Ok(Json(
        hits.into_iter()
            .map(|hit| Hit {
                id: hit.id,
                path: hit.path,
                score: hit.score,
                snippet: hit.snippet,
            })
            .collect(),
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// From the repository's root.
    #[serde(default)]
    path: String,
}

/// Folders first.
#[utoipa::path(get, path = "/api/v1/memory/folder", params(Place), responses((status = 200, body = [MemoryEntry])))]
async fn list_notes(
    OwnMemory(memory, _): OwnMemory,
    Query(place): Query<Place>,
) -> Result<Json<Vec<MemoryEntry>>> {
    let entries = memory.folder(&place.path).await?;
    Ok(Json(
        entries
            .into_iter()
            .map(|entry| MemoryEntry {
                name: entry.name,
                folder: entry.is_folder,
            })
            .collect(),
    ))
}

/// A name that would do in a link does for its path too.
#[utoipa::path(get, path = "/api/v1/memory/note", params(Place), responses((status = 200, body = Note)))]
async fn get_note(
    OwnMemory(memory, _): OwnMemory,
    Query(Place { mut path }): Query<Place>,
) -> Result<Json<Note>> {
    let page = match memory.page(&path).await {
        Err(dormouse_memory::Error::Missing(_)) => {
            path = memory.locate(&path).await?;
            memory.page(&path).await?
        }
        page => page?,
    };
    let backlinks = page
        .backlinks
        .into_iter()
        .map(|(path, line)| Backlink { path, line })
        .collect();
    Ok(Json(Note {
        path,
        commit: page.commit,
        text: page.text,
        linked: page.linked,
        backlinks,
    }))
}

#[utoipa::path(put, path = "/api/v1/memory/note", params(Place), request_body = NoteEdit, responses((status = 200, body = Edited)))]
async fn put_note(
    OwnMemory(memory, by): OwnMemory,
    Query(place): Query<Place>,
    Body(edit): Body<NoteEdit>,
) -> Result<Json<Edited>> {
    Ok(Json(Edited {
        conflicts: memory
            .edit(
                Author::Person(&by),
                &place.path,
                Some(&edit.text),
                edit.base.as_deref(),
            )
            .await?,
    }))
}

/// It stays in history.
#[utoipa::path(delete, path = "/api/v1/memory/note", params(Place), responses((status = 204, description = "Removed")))]
async fn delete_note(
    OwnMemory(memory, by): OwnMemory,
    Query(place): Query<Place>,
) -> Result<StatusCode> {
    Ok(memory
        .edit(Author::Person(&by), &place.path, None, None)
        .await
        .map(|_| StatusCode::NO_CONTENT)?)
}

/// Any file's bytes. A picture is shown, and any other file is saved.
#[utoipa::path(get, path = "/api/v1/memory/file", params(Place), responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn get_attachment(
    OwnMemory(memory, _): OwnMemory,
    Query(place): Query<Place>,
) -> Result<impl IntoResponse> {
    let bytes = memory.file(&place.path).await?;
    Ok((super::files::saved_as(place.path.as_bytes(), &bytes), bytes))
}

/// Turns `id.md` into `id/_index.md`.
#[utoipa::path(post, path = "/api/v1/memory/promote", params(Place), responses((status = 200, body = Promoted)))]
async fn promote_note(
    OwnMemory(memory, by): OwnMemory,
    Query(place): Query<Place>,
) -> Result<Json<Promoted>> {
    Ok(Json(Promoted {
        path: memory.promote(&by, &place.path).await?,
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Stretch {
    /// Only those that changed this file or folder.
    path: Option<String>,
    skip: Option<u32>,
    /// Up to 1000. The default is 50.
    limit: Option<u32>,
    /// Leaves out the server's own.
    brief: Option<bool>,
}

/// Newest first, without merges.
#[utoipa::path(get, path = "/api/v1/memory/commits", params(Stretch), responses((status = 200, body = [Commit])))]
async fn list_commits(
    OwnMemory(memory, _): OwnMemory,
    Query(Stretch {
        path,
        skip,
        limit,
        brief,
    }): Query<Stretch>,
) -> Result<Json<Vec<Commit>>> {
    let commits = memory
        .log(
            path.as_deref(),
            skip.unwrap_or_default(),
            limit.unwrap_or(50),
            brief == Some(true),
        )
        .await?;
    let describe = |dormouse_memory::Commit {
                        id,
                        author,
                        by,
                        time,
                        subject,
                        paths,
                    }| Commit {
        id,
        author,
        by: by.into(),
        time: timestamp(time),
        subject,
        paths,
    };
    Ok(Json(commits.into_iter().map(describe).collect()))
}

#[utoipa::path(get, path = "/api/v1/memory/commits/{commit}", params(("commit" = String, Path)), responses((status = 200, body = [FilePatch])))]
async fn get_commit(
    OwnMemory(memory, _): OwnMemory,
    Path(commit): Path<String>,
) -> Result<Json<Vec<FilePatch>>> {
    Ok(Json(
        memory
            .show(&commit)
            .await?
            .into_iter()
            .map(|file| FilePatch {
                path: file.path,
                patch: file.patch,
            })
            .collect(),
    ))
}

/// Adds a commit that takes this one back.
#[utoipa::path(post, path = "/api/v1/memory/commits/{commit}/undo", params(("commit" = String, Path)),
    responses((status = 204, description = "Undone"), (status = 409, description = "The same lines have been changed since")))]
async fn undo_commit(
    OwnMemory(memory, by): OwnMemory,
    Path(commit): Path<String>,
) -> Result<StatusCode> {
    Ok(memory
        .undo(&by, &commit)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}
