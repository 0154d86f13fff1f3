//! What keeps sandboxes awake, and what they take of the host.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dormouse_api::units::timestamp;
use dormouse_api::usage::{Hold, NewHold, Sample};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Operator, OwnSandbox};
use crate::error::Result;
use crate::extract::Body;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_holds, add_hold))
        .routes(routes!(release_hold))
        .routes(routes!(get_sandbox_metrics))
        .routes(routes!(get_metrics))
}

fn describe(hold: dormouse_sandbox::Hold) -> Hold {
    Hold {
        id: hold.id,
        expires_at: timestamp(hold.expires_at),
    }
}

#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/holds", params(("id" = String, Path)), responses((status = 200, body = [Hold])))]
async fn list_holds(OwnSandbox(sandbox): OwnSandbox) -> Json<Vec<Hold>> {
    Json(sandbox.holds().into_iter().map(describe).collect())
}

/// Wakes the sandbox, and keeps it from falling asleep by itself.
#[utoipa::path(post, path = "/api/v1/sandboxes/{id}/holds", params(("id" = String, Path)), request_body = NewHold,
    responses((status = 201, body = Hold)))]
async fn add_hold(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<NewHold>,
) -> Result<(StatusCode, Json<Hold>)> {
    Ok((
        StatusCode::CREATED,
        Json(describe(
            sandbox
                .add_hold(Duration::from_secs(new.seconds), new.pid)
                .await?,
        )),
    ))
}

#[utoipa::path(delete, path = "/api/v1/sandboxes/{id}/holds/{hold}", params(("id" = String, Path), ("hold" = String, Path)),
    responses((status = 204, description = "Released")))]
async fn release_hold(
    OwnSandbox(sandbox): OwnSandbox,
    Path((_, hold)): Path<(String, String)>,
) -> Result<StatusCode> {
    Ok(sandbox
        .release_hold(&hold)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

/// In Unix seconds.
#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

/// A sample for each 5 seconds of the last 10 minutes that it was awake, as the host sees it. It wakes nothing.
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", params(("id" = String, Path), Span), responses((status = 200, body = [Sample])))]
async fn get_sandbox_metrics(
    OwnSandbox(sandbox): OwnSandbox,
    Query(span): Query<Span>,
) -> Json<Vec<Sample>> {
    let describe = |sample: dormouse_sandbox::Sample| Sample {
        timestamp: timestamp(sample.time),
        timestamp_unix: sample.time / 1000,
        cpu_count: sandbox.spec.cpus,
        cpu_used_pct: sample.cpu_percent,
        mem_used: sample.own_ram,
        mem_cache: sample.shared_ram,
        mem_total: sandbox.spec.ram_mib << 20,
        disk_used: sample.disk,
        disk_total: sandbox.spec.disk_mib << 20,
    };
    let span = span.start.unwrap_or_default()..=span.end.unwrap_or(i64::MAX);
    Json(
        sandbox
            .samples()
            .into_iter()
            .map(describe)
            .filter(|sample| span.contains(&sample.timestamp_unix))
            .collect(),
    )
}

/// For Prometheus. Operator only.
#[utoipa::path(get, path = "/metrics", responses((status = 200, content_type = "application/openmetrics-text", description = "The metrics")))]
async fn get_metrics(_: Operator, State(app): State<App>) -> impl IntoResponse {
    ([(CONTENT_TYPE, OPEN_METRICS)], app.sandboxes.metrics())
}
