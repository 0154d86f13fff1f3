//! Building templates, on E2B's routes: ask for a build, upload its files, start it, and follow it.

use std::io;

use axum::Json;
use axum::extract::{Extension, Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use dormouse_api::template::{Build, BuildStatus, NewBuild, Recipe, Requested, Status, UploadLink};
use dormouse_api::units::timestamp;
use dormouse_sandbox::{Sizes, Spec};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::templates::{build_of, missing, tags_of};
use crate::App;
use crate::auth::Caller;
use crate::credentials::Credential;
use crate::cutoff::Cutoff;
use crate::e2b::{self, Page, Paging};
use crate::error::{Error, Result};
use crate::extract::{Body, header, query_values};

const LINK_LIFE_MS: i64 = 24 * 3_600_000;
const CHUNKS_AHEAD: usize = 4;
const MAX_LOG_PAGE: usize = 1000;
/// An upload holds a thread, so each user has one at a time.
const UPLOAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(request_build))
        .routes(routes!(get_upload_link))
        .routes(routes!(put_upload))
        .routes(routes!(start_build))
        .routes(routes!(get_build_status))
        .routes(routes!(list_builds))
        .routes(routes!(cancel_builds))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// The template keeps what it has until the build has succeeded.
#[utoipa::path(post, path = "/v3/templates", request_body = NewBuild, responses((status = 202, body = Requested)))]
async fn request_build(
    Caller(user): Caller,
    State(app): State<App>,
    headers: HeaderMap,
    Body(new): Body<NewBuild>,
) -> Result<(StatusCode, Json<Requested>)> {
    e2b::refuse_team(&headers, &new.name)?;
    e2b::refuse("", &new.others)?;
    let sizes = Sizes {
        cpus: new.cpu_count,
        ram_mib: new.ram_mib,
        ..Sizes::default()
    };
    let disk_mib = Spec::new("", "", "", &sizes, false).disk_mib;
    if new.min_free_disk_mb.is_some_and(|wanted| wanted > disk_mib) {
        return Err(Error::invalid(format!(
            "`minFreeDiskMb` may be {disk_mib} at most"
        )));
    }
    let build = app
        .builds
        .request(&user.id, &new.name, new.tags, sizes)
        .await?;
    let names = vec![build.spec.template.clone()];
    let requested = Requested {
        template: build.spec.template,
        build: build.name,
        public: user.operator,
        aliases: names.clone(),
        names,
        tags: build.spec.tags,
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

/// A user's uploads serve all their templates. The hash is only a name, of letters and digits.
#[utoipa::path(get, path = "/templates/{name}/files/{hash}", params(("name" = String, Path), ("hash" = String, Path)),
    responses((status = 201, body = UploadLink)))]
async fn get_upload_link(
    Caller(user): Caller,
    credential: Credential,
    State(app): State<App>,
    Path((name, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<UploadLink>)> {
    if app
        .builds
        .list(&user.id)
        .await?
        .iter()
        .all(|build| build.spec.template != name)
    {
        return Err(missing(&name));
    }
    if hash.len() > 128 || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::invalid("a hash is up to 128 letters and digits"));
    }
    // The way by which the caller came is the one that is known to work for them.
    let scheme = if header(&headers, "x-forwarded-proto") == Some("https") {
        "https"
    } else {
        "http"
    };
    let origin =
        header(&headers, "host").map_or(app.url.clone(), |host| format!("{scheme}://{host}"));
    let upload = format!(
        "{}.{hash}.{}",
        credential.id,
        dormouse_base::now() + LINK_LIFE_MS
    );
    let url = format!(
        "{origin}/api/v1/uploads/{upload}?signature={}",
        app.store.token(&format!("upload {upload}"))
    );
    let present = blocking(move || app.builds.has_upload(&user.id, &hash)).await?;
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

/// Where an upload's link leads.
#[utoipa::path(put, path = "/api/v1/uploads/{upload}", params(("upload" = String, Path), ("signature" = String, Query)), security(()),
    request_body(content_type = "application/x-tar"), responses((status = 200, description = "Kept")))]
async fn put_upload(
    State(app): State<App>,
    Path(upload): Path<String>,
    Extension(cutoff): Extension<Cutoff>,
    uri: Uri,
    body: axum::body::Body,
) -> Result<()> {
    let is_signed = query_values(uri.query(), "signature")
        .any(|token| app.store.is_token(&format!("upload {upload}"), &token));
    let (issuer, hash) = match upload.split('.').collect::<Vec<_>>()[..] {
        [issuer, hash, expiry]
            if is_signed
                && expiry
                    .parse()
                    .is_ok_and(|expiry: i64| expiry > dormouse_base::now()) =>
        {
            (app.credentials.get(issuer), hash.to_owned())
        }
        _ => {
            return Err(Error::new(
                StatusCode::UNAUTHORIZED,
                "this link is wrong, or has expired",
            ));
        }
    };
    let Some(Credential { owner, revoked, .. }) = issuer else {
        return Err(Error::new(
            StatusCode::UNAUTHORIZED,
            "the key or device that made this link has been revoked",
        ));
    };
    cutoff.arm(&revoked);
    app.sandboxes.check_room(&owner, 0).await?;
    let _turn = app.creating.lock(owner.clone()).await;
    let room = app.sandboxes.disk_room(&owner).await?;
    let tar = read_ahead(body);
    Ok(blocking(move || app.builds.keep_upload(&owner, &hash, tar, room)).await??)
}

/// Receives the next chunks while a thread stores the last. Only the body's own end reads as the end.
fn read_ahead(body: axum::body::Body) -> impl io::Read + Send {
    let (ahead, arrived) = tokio::sync::mpsc::channel(CHUNKS_AHEAD);
    tokio::spawn(async move {
        let mut chunks = body.into_data_stream();
        loop {
            let chunk = tokio::time::timeout(UPLOAD_PATIENCE, chunks.try_next()).await;
            let chunk = chunk
                .map_err(io::Error::from)
                .and_then(|chunk| chunk.map_err(io::Error::other));
            let is_last = !matches!(chunk, Ok(Some(_)));
            if ahead.send(chunk).await.is_err() || is_last {
                break;
            }
        }
    });
    let chunks = futures_util::stream::try_unfold(arrived, async |mut arrived| {
        let chunk = arrived.recv().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        io::Result::Ok(chunk.map(|chunk| (chunk, arrived)))
    });
    SyncIoBridge::new(StreamReader::new(Box::pin(chunks)))
}

#[utoipa::path(post, path = "/v2/templates/{name}/builds/{build}", params(("name" = String, Path), ("build" = String, Path)),
    request_body = Recipe, responses((status = 202, description = "Started")))]
async fn start_build(
    Caller(user): Caller,
    State(app): State<App>,
    Path((_, build)): Path<(String, String)>,
    Body(recipe): Body<Recipe>,
) -> Result<StatusCode> {
    app.builds.get(&user.id, &build).await?;
    e2b::refuse("", &recipe.others)?;
    Ok(app
        .builds
        .start(&user.id, &build, recipe)
        .await
        .map(|()| StatusCode::ACCEPTED)?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Only {
    /// With none, all that are under way.
    build: Option<String>,
}

/// Ours. The template keeps what it has, and the steps that were done stay cached.
#[utoipa::path(post, path = "/api/v1/templates/{name}/cancel", params(("name" = String, Path), Only),
    responses((status = 204, description = "They have ended")))]
async fn cancel_builds(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(only): Query<Only>,
) -> Result<StatusCode> {
    Ok(app
        .builds
        .cancel(&user.id, &name, only.build.as_deref())
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct LogPage {
    logs_offset: Option<usize>,
    /// Up to 1000, which is the default.
    limit: Option<usize>,
}

#[utoipa::path(get, path = "/templates/{name}/builds/{build}/status", params(("name" = String, Path), ("build" = String, Path), LogPage),
    responses((status = 200, body = BuildStatus)))]
async fn get_build_status(
    Caller(user): Caller,
    State(app): State<App>,
    Path((_, build)): Path<(String, String)>,
    Query(page): Query<LogPage>,
) -> Result<Json<BuildStatus>> {
    let (record, limit) = (
        app.builds.get(&user.id, &build).await?.spec,
        page.limit.unwrap_or(MAX_LOG_PAGE).min(MAX_LOG_PAGE),
    );
    let log_entries = app
        .builds
        .log(
            &user.id,
            &build,
            page.logs_offset.unwrap_or_default(),
            limit,
        )
        .await?;
    let logs = log_entries
        .iter()
        .map(|entry| entry.message.clone())
        .collect();
    Ok(Json(BuildStatus {
        template: record.template,
        build,
        status: record.status,
        logs,
        log_entries,
        reason: record.reason,
    }))
}

/// Each is a list with commas.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    statuses: Option<String>,
    tags: Option<String>,
}

/// Newest first.
#[utoipa::path(get, path = "/templates/{name}/builds", params(("name" = String, Path), Filter, Paging), responses((status = 200, body = [Build])))]
async fn list_builds(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Build>> {
    let (real, versions) = (
        app.library.real_name(&user.id, &name).await?,
        app.library.versions(&user.id).await?,
    );
    let describe = |build: dormouse_templates::Build| {
        let (machine, time) = (
            Spec::new("", "", "", &build.spec.sizes, app.sandboxes.accelerated()),
            timestamp(build.spec.updated_at),
        );
        Build {
            status: build.spec.status,
            created_at: timestamp(build.created_at),
            finished_at: matches!(build.spec.status, Status::Ready | Status::Error)
                .then(|| time.clone()),
            updated_at: time,
            cpu_count: machine.cpus,
            ram_mib: machine.ram_mib,
            tags: tags_of(&real, &build.name, &versions),
            id: build.name,
        }
    };
    let mut all: Vec<_> = app
        .builds
        .list(&user.id)
        .await?
        .into_iter()
        .filter(|build| build.spec.template == real)
        .map(describe)
        .collect();
    for version in versions.iter().filter(|version| version.name == real) {
        all.extend(
            all.iter()
                .all(|build| build.id != version.build())
                .then(|| build_of(&app, version, &versions)),
        );
    }
    if all.is_empty() {
        return Err(missing(&name));
    }
    let has = |list: &Option<String>, words: &[String]| {
        list.as_ref().is_none_or(|list| {
            list.split(',')
                .any(|wanted| words.iter().any(|word| word == wanted))
        })
    };
    all.retain(|build| {
        has(
            &filter.statuses,
            &[format!("{:?}", build.status).to_lowercase()],
        ) && has(&filter.tags, &build.tags)
    });
    paging.page(
        all.into_iter()
            .map(|build| (format!("{}-{}", build.created_at, build.id), build)),
        true,
    )
}
