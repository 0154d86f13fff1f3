//! Built-in templates, and harnesses. Every user may use them; only the operator may change them.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use dormouse_api::host::{Harness, Progress};
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::{ActingAsSelf, Operator};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::query_values;
use dormouse_http_common::routes;
use dormouse_node::library::{self, HarnessInstall, TemplateBuild};
use dormouse_templates::HarnessSpec;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::bodies;
use super::progress::run_and_report;
use crate::App;

const DEFAULT_HARNESS_TIMEOUT_SECONDS: u64 = 30;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(build_template))
        .routes(routes!(list_harnesses))
        .routes(routes!(add_harness, delete_harness))
        .routes(routes!(install_harness))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BuildQuery {
    /// If true, the build uses today's packages in place of the cache's copy.
    #[serde(default)]
    fresh: bool,
}

/// Builds a built-in template, and fetches the kernel. Only the operator may do this.
#[utoipa::path(
    post,
    path = "/api/v1/templates/{name}/build",
    params(("name" = String, Path), BuildQuery),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress))
)]
async fn build_template(
    _: Operator,
    ActingAsSelf(operator): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(query): Query<BuildQuery>,
) -> Result<Response> {
    let build = TemplateBuild::check(&app, operator.id, name, query.fresh).await?;
    let node = app.node().clone();
    Ok(run_and_report(|progress| build.run(node, progress)))
}

/// Lists the installed harnesses. Only the operator may do this.
#[utoipa::path(get, path = "/api/v1/harnesses", responses((status = 200, body = [Harness])))]
async fn list_harnesses(_: Operator, State(app): State<App>) -> Result<Json<Vec<Harness>>> {
    let harnesses = app.library.harnesses().await?;
    Ok(Json(harnesses.into_iter().map(describe).collect()))
}

/// Installs `claude-code`, `codex` or `opencode` from its makers' package.
///
/// Only the operator may do this.
#[utoipa::path(
    post,
    path = "/api/v1/harnesses/{name}/install",
    params(("name" = String, Path)),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress))
)]
async fn install_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Response> {
    let install = HarnessInstall::check(name)?;
    let node = app.node().clone();
    Ok(run_and_report(|progress| install.run(node, progress)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct HarnessQuery {
    /// How long the harness may take over each step of starting or resuming. The default is 30.
    timeout_seconds: Option<u64>,
    /// Whether the harness may be started, and a session opened in it, before a chat needs that.
    start_ahead: Option<bool>,
}

/// Adds or replaces a harness.
///
/// The body is a tar of one folder, which sandboxes see at `/opt/harness`. Only the operator may
/// do this.
#[utoipa::path(
    put,
    path = "/api/v1/harnesses/{name}",
    params(
        ("name" = String, Path),
        ("command" = Vec<String>, Query, description = "Given once for each word of the command"),
        HarnessQuery
    ),
    request_body(content_type = "application/x-tar"),
    responses((status = 201, body = Harness))
)]
async fn add_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(query): Query<HarnessQuery>,
    uri: Uri,
    body: Body,
) -> Result<(StatusCode, Json<Harness>)> {
    let spec = parse_spec(&query, &uri);
    let tar = bodies::blocking_reader(body);

    let harness = library::add_harness(&app, &name, spec, tar).await?;
    Ok((StatusCode::CREATED, Json(describe(harness))))
}

/// Deletes a harness. Chats that use it keep their copy. Only the operator may do this.
#[utoipa::path(
    delete,
    path = "/api/v1/harnesses/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_harness(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    library::remove_harness(&app, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn parse_spec(query: &HarnessQuery, uri: &Uri) -> HarnessSpec {
    // `Query` cannot read a parameter that is repeated.
    let command = query_values(uri.query(), "command")
        .map(|word| String::from_utf8_lossy(&word).into_owned())
        .collect();
    HarnessSpec {
        command,
        timeout_seconds: query
            .timeout_seconds
            .unwrap_or(DEFAULT_HARNESS_TIMEOUT_SECONDS),
        start_ahead: query.start_ahead.unwrap_or_default(),
        ..HarnessSpec::default()
    }
}

fn describe(harness: dormouse_templates::Harness) -> Harness {
    let spec = harness.spec;
    let (host, secret) = spec.api.map(|api| (api.host, api.secret)).unzip();
    Harness {
        name: harness.name,
        command: spec.command,
        package: spec.package,
        secret,
        host,
        bytes: spec.bytes,
        digest: spec.digest,
        created_at: timestamp(harness.created_at),
    }
}
