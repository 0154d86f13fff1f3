//! Looking after a server. All of it is the operator's alone.

use std::time::Duration;

use axum::Json;
use axum::extract::{Extension, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dormouse_api::host::Cleaned;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::Operator;
use crate::config::Config;
use crate::devices::Paired;
use crate::error::{Error, Result};
use crate::{App, backup, cleanup};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_backup))
        .routes(routes!(clean))
        .routes(routes!(reload))
}

/// The whole home, as a stream. One that fails breaks off, and the status then says why. Operator only, by key.
#[utoipa::path(get, path = "/api/v1/backup", responses((status = 200, content_type = "application/zstd", description = "The backup")))]
async fn get_backup(
    _: Operator,
    paired: Option<Extension<Paired>>,
    State(app): State<App>,
) -> Result<impl IntoResponse> {
    if paired.is_some() {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "a backup opens every secret, so a device's cookie cannot take one",
        ));
    }
    Ok(([(CONTENT_TYPE, "application/zstd")], backup::start(app)?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Age {
    /// In the place of `sandbox.keep_unused`.
    unused_seconds: Option<u64>,
}

/// Removes now what the server would within the hour. Operator only.
#[utoipa::path(post, path = "/api/v1/clean", params(Age), responses((status = 200, body = Cleaned)))]
async fn clean(
    _: Operator,
    State(app): State<App>,
    Query(age): Query<Age>,
) -> Result<Json<Cleaned>> {
    cleanup::clean(
        &app,
        age.unused_seconds
            .map_or(app.keep_unused, Duration::from_secs),
    )
    .await
    .map(Json)
}

/// Starts the server's program afresh, with its sandboxes left running. Operator only.
#[utoipa::path(post, path = "/api/v1/reload", responses((status = 202, description = "It has begun")))]
async fn reload(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    Config::check(&app.home)
        .map_err(|error| Error::invalid(format!("nothing was reloaded: {error:#}")))?;
    app.reload.notify_one();
    Ok(StatusCode::ACCEPTED)
}
