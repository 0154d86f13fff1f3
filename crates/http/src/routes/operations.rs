//! Routes with which the operator looks after a server: backup, cleanup and reload.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dormouse_api::host::Cleaned;
use dormouse_http_common::auth::{Operator, PairedDevice};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::routes;
use dormouse_node::config::Config;
use dormouse_node::{backup, cleanup};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::state::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_backup))
        .routes(routes!(clean))
        .routes(routes!(reload))
}

/// Streams a backup of the server's whole home folder. Operator only, and only with a key.
///
/// If the backup fails, the stream breaks off, and the server's status then says why.
#[utoipa::path(
    get,
    path = "/api/v1/backup",
    responses((status = 200, content_type = "application/zstd", description = "The backup")),
)]
async fn get_backup(
    _: Operator,
    paired: Option<Extension<PairedDevice>>,
    State(app): State<App>,
) -> Result<impl IntoResponse> {
    if paired.is_some() {
        let message = "a backup opens every secret, so a device's cookie cannot take one";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    let body = Body::from_stream(backup::stream(app.node())?);
    Ok(([(CONTENT_TYPE, "application/zstd")], body))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CleanOptions {
    /// How long something must have gone unused to be removed. The default is the setting
    /// `sandbox.keep_unused`.
    unused_seconds: Option<u64>,
}

/// Runs the server's hourly cleanup now. Operator only.
#[utoipa::path(
    post,
    path = "/api/v1/clean",
    params(CleanOptions),
    responses((status = 200, body = Cleaned)),
)]
async fn clean(
    _: Operator,
    State(app): State<App>,
    Query(options): Query<CleanOptions>,
) -> Result<Json<Cleaned>> {
    let unused_for = match options.unused_seconds {
        Some(seconds) => Duration::from_secs(seconds),
        None => app.keep_unused,
    };
    Ok(Json(cleanup::clean(app.node(), unused_for).await?))
}

/// Restarts the server's program, and leaves its sandboxes running. Operator only.
#[utoipa::path(
    post,
    path = "/api/v1/reload",
    responses((status = 202, description = "The reload has begun")),
)]
async fn reload(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    Config::check(&app.home)
        .map_err(|error| Error::invalid(format!("nothing was reloaded: {error:#}")))?;
    app.reload.notify_one();
    Ok(StatusCode::ACCEPTED)
}
