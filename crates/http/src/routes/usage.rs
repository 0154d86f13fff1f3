//! The holds that keep sandboxes awake, and the metrics of what sandboxes take of the host.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dormouse_api::units::timestamp;
use dormouse_api::usage::{Hold, NewHold};
use dormouse_base::HoldId;
use dormouse_http_common::auth::{Operator, OwnSandbox};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_holds, add_hold))
        .routes(routes!(release_hold))
        .routes(routes!(get_metrics))
}

/// Lists the holds that keep a sandbox awake.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/holds",
    params(("id" = String, Path)),
    responses((status = 200, body = [Hold]))
)]
async fn list_holds(OwnSandbox(sandbox): OwnSandbox) -> Json<Vec<Hold>> {
    Json(sandbox.holds().into_iter().map(describe).collect())
}

/// Adds a hold, which wakes the sandbox and keeps it from falling asleep by itself.
#[utoipa::path(
    post,
    path = "/api/v1/sandboxes/{id}/holds",
    params(("id" = String, Path)),
    request_body = NewHold,
    responses((status = 201, body = Hold))
)]
async fn add_hold(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<NewHold>,
) -> Result<(StatusCode, Json<Hold>)> {
    let duration = Duration::from_secs(new.seconds);
    let hold = sandbox.add_hold(duration, new.pid).await?;
    Ok((StatusCode::CREATED, Json(describe(hold))))
}

/// Releases a hold before it expires.
#[utoipa::path(
    delete,
    path = "/api/v1/sandboxes/{id}/holds/{hold}",
    params(("id" = String, Path), ("hold" = String, Path)),
    responses((status = 204, description = "Released"))
)]
async fn release_hold(
    OwnSandbox(sandbox): OwnSandbox,
    Path((_sandbox, hold)): Path<(String, HoldId)>,
) -> Result<StatusCode> {
    sandbox.release_hold(&hold).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns the host's metrics, for Prometheus. Only the operator may read them.
#[utoipa::path(
    get,
    path = "/metrics",
    responses(
        (status = 200, content_type = "application/openmetrics-text", description = "The metrics")
    )
)]
async fn get_metrics(_: Operator, State(app): State<App>) -> impl IntoResponse {
    ([(CONTENT_TYPE, OPEN_METRICS)], app.sandboxes.metrics())
}

fn describe(hold: dormouse_sandbox::Hold) -> Hold {
    Hold {
        id: hold.id.into(),
        expires_at: timestamp(hold.expires_at),
    }
}
