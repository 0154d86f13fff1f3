//! Built-in templates, and harnesses. Every user may use them; only the operator may change them.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dormouse_api::host::{Harness, Progress};
use dormouse_api::units::timestamp;
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, Operator};
use crate::error::{Error, Result};
use crate::extract::query_values;

/// The part of a template's progress that fetching the kernel stands for.
const KERNEL_SHARE: f32 = 0.1;
const DEFAULT_PATIENCE_SECONDS: u64 = 30;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(build_template))
        .routes(routes!(list_harnesses))
        .routes(routes!(add_harness, delete_harness))
        .routes(routes!(install_harness))
}

/// Runs a build to its end whatever the client does, and answers with a line of JSON each time that it gets further.
pub fn report<F: Future<Output = Result<()>> + Send + 'static>(
    build: impl FnOnce(dormouse_templates::Progress) -> F,
) -> Response {
    let (latest, watcher) = watch::channel(Progress::Done);
    let working = latest.clone();
    let build = build(Arc::new(move |fraction, step| {
        drop(working.send_replace(Progress::Working {
            fraction,
            step: step.into(),
        }))
    }));
    tokio::spawn(async move {
        latest.send_replace(build.await.map_or_else(
            |error| Progress::Failed {
                message: error.message,
            },
            |()| Progress::Done,
        ))
    });
    let lines = futures_util::stream::unfold(watcher, async |mut watcher| {
        watcher.changed().await.ok()?;
        let line = format!("{}\n", serde_json::json!(*watcher.borrow_and_update()));
        Some((Ok::<_, Infallible>(line), watcher))
    });
    (
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines),
    )
        .into_response()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Build {
    /// Use today's packages, not the cache's copy.
    #[serde(default)]
    fresh: bool,
}

/// Builds a built-in template, and fetches the kernel. Operator only.
#[utoipa::path(post, path = "/api/v1/templates/{name}/build", params(("name" = String, Path), Build),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress)))]
async fn build_template(
    _: Operator,
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(build): Query<Build>,
) -> Result<Response> {
    if !dormouse_templates::BUILT_IN.contains(&&*name) {
        return Err(dormouse_templates::Error::NotBuiltIn(name).into());
    }
    if app.library.find(&user.id, &name).await?.is_none()
        && app
            .sandboxes
            .find_snapshot(&user.id, &name)
            .await?
            .is_some()
    {
        return Err(dormouse_templates::Error::Conflict(format!(
            "`{name}` is a snapshot of your own; remove it first"
        ))
        .into());
    }
    Ok(report(async move |progress| {
        progress(0.0, "fetching the kernel");
        app.platform.prepare().await?;
        let last = progress.clone();
        let rest = Arc::new(move |fraction: f32, step: &str| {
            progress(KERNEL_SHARE + fraction * (1.0 - KERNEL_SHARE), step)
        });
        app.library.build_template(&name, build.fresh, rest).await?;
        app.sandboxes.sweep().await;
        let machine = app
            .library
            .template(&user.id, &name)
            .await?
            .machine(&Default::default(), app.sandboxes.accelerated());
        if machine.image.start.is_some() {
            last(1.0, "running its start command");
            app.sandboxes.prepare(&machine, None).await?;
        }
        Ok(())
    }))
}

fn describe(harness: dormouse_templates::Harness) -> Harness {
    let (host, secret) = harness.spec.api.map(|api| (api.host, api.secret)).unzip();
    let dormouse_templates::HarnessSpec {
        command,
        package,
        bytes,
        digest,
        ..
    } = harness.spec;
    Harness {
        name: harness.name,
        command,
        package,
        secret,
        host,
        bytes,
        digest,
        created_at: timestamp(harness.created_at),
    }
}

/// Operator only.
#[utoipa::path(get, path = "/api/v1/harnesses", responses((status = 200, body = [Harness])))]
async fn list_harnesses(_: Operator, State(app): State<App>) -> Result<Json<Vec<Harness>>> {
    Ok(Json(
        app.library
            .harnesses()
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

/// Installs `claude-code`, `codex` or `opencode` from its makers' package. Operator only.
#[utoipa::path(post, path = "/api/v1/harnesses/{name}/install", params(("name" = String, Path)),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress)))]
async fn install_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Response> {
    if !dormouse_templates::installable().contains(&name.as_str()) {
        return Err(dormouse_templates::Error::NoRecipe(name).into());
    }
    Ok(report(async move |progress| {
        Ok(app.library.install_harness(&name, progress).await?)
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Add {
    /// How long it may take over each step of starting or resuming. The default is 30.
    timeout_seconds: Option<u64>,
    /// Whether it may be started, and a session opened in it, before a chat needs that.
    start_ahead: Option<bool>,
}

/// Makes or replaces a harness. The body is a tar of one folder, which sandboxes see at `/opt/harness`. Operator only.
#[utoipa::path(put, path = "/api/v1/harnesses/{name}",
    params(("name" = String, Path), ("command" = Vec<String>, Query, description = "Once for each word"), Add),
    request_body(content_type = "application/x-tar"), responses((status = 201, body = Harness)))]
async fn add_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(add): Query<Add>,
    uri: Uri,
    tar: Body,
) -> Result<(StatusCode, Json<Harness>)> {
    dormouse_base::check_name(&name)?;
    if !matches!(
        dormouse_chat::HarnessName::from(name.clone()),
        dormouse_chat::HarnessName::Acp(_)
    ) {
        return Err(Error::invalid(format!("the name `{name}` is reserved")));
    }
    let command: Vec<_> = query_values(uri.query(), "command")
        .map(|word| String::from_utf8_lossy(&word).into_owned())
        .collect();
    let patience = add.timeout_seconds.unwrap_or(DEFAULT_PATIENCE_SECONDS);
    if command.is_empty() || !(1..=3600).contains(&patience) {
        return Err(Error::invalid(
            "a harness needs a command, and a time limit of from a second to an hour",
        ));
    }
    let tar = SyncIoBridge::new(StreamReader::new(
        tar.into_data_stream().map_err(std::io::Error::other),
    ));
    let start_ahead = add.start_ahead.unwrap_or_default();
    let spec = dormouse_templates::HarnessSpec {
        command,
        timeout_seconds: patience,
        start_ahead,
        ..Default::default()
    };
    app.library.add_harness(&name, spec, tar).await?;
    Ok((
        StatusCode::CREATED,
        Json(describe(app.library.harness(&name).await?)),
    ))
}

/// Chats that use it keep their copy. Operator only.
#[utoipa::path(delete, path = "/api/v1/harnesses/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.library.remove_harness(&name).await?;
    app.sandboxes.sweep().await;
    Ok(StatusCode::NO_CONTENT)
}
