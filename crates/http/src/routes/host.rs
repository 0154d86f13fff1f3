//! The server itself.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::host::ServerStatus;
use dormouse_api::process::SANDBOX_HEADER;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, Operator, access_token_holder};
use crate::error::{Error, Result};
use crate::extract::header;
use crate::machines::CONTAINER_OFFER;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(get_openapi))
        .routes(routes!(get_status))
        .routes(routes!(shut_down))
}

/// With `E2b-Sandbox-Id` it is about that sandbox.
#[utoipa::path(get, path = "/health", security(()), responses(
    (status = 200, description = "It is up"),
    (status = 502, description = "The sandbox is paused, or gone"),
))]
async fn health(State(app): State<App>, headers: HeaderMap) -> Result<Json<serde_json::Value>> {
    if let Some(id) = header(&headers, SANDBOX_HEADER) {
        let stopped =
            |error: dormouse_sandbox::Error| Error::new(StatusCode::BAD_GATEWAY, error.to_string());
        let sandbox = app.sandboxes.get(id).map_err(stopped)?;
        if sandbox.spec.public || access_token_holder(&app, &headers, id).is_some() {
            sandbox.admit_traffic().await?;
        }
        sandbox
            .is_running()
            .then_some(())
            .ok_or_else(|| stopped(dormouse_sandbox::Error::Paused(id.into())))?;
    }
    Ok(Json(serde_json::json!({"status": "ok"})))
}

#[utoipa::path(get, path = "/api/v1/openapi.json", responses((status = 200, description = "This document")))]
async fn get_openapi(_: Caller) -> Json<utoipa::openapi::OpenApi> {
    Json(super::openapi())
}

const OUTDATED_LEAN_KERNEL: &str = "the lean kernel was built by an earlier release, so guests boot Debian's; run `dormouse kernel build` again";
const AFTER_FAILED_TRIAL: &str = "each start tries it again, unless `vmm.acceleration` is `\"kvm\"` to use it anyway, or `\"emulation\"` to go without";

pub fn status(app: &App) -> ServerStatus {
    let driver = app.platform.driver();
    let mut rejected = app.platform.rejected().to_vec();
    let emulated = (!driver.accelerated()).then(|| {
        let (why, advice) = match (&app.no_kvm, rejected.pop()) {
            (Some(no_kvm), _) => (no_kvm.why.clone(), &*no_kvm.advice),
            (None, Some(why)) => (format!("{why}; {AFTER_FAILED_TRIAL}"), CONTAINER_OFFER),
            (None, None) => ("KVM has not been tried yet".into(), CONTAINER_OFFER),
        };
        format!("guests are emulated, which is slower than KVM and isolates less ({why}); {advice}")
    });
    // Where KVM does not work, nothing is lost without Firecracker.
    let no_firecracker = app.no_firecracker.clone().filter(|_| driver.accelerated());
    let unconfined = driver
        .unconfined()
        .map(|why| format!("VMMs are not confined to their own files, since {why}"));
    let https = app.https.as_ref().map(|https| https.status());
    let troubles = https
        .iter()
        .filter_map(|https| https.problem.clone())
        .chain(app.backups.notice())
        .chain(
            app.platform
                .has_outdated_lean_kernel()
                .then(|| OUTDATED_LEAN_KERNEL.into()),
        );
    // Anyone may read this, so it says nothing of whose they are.
    let troubled = app
        .memories
        .all()
        .iter()
        .filter(|memory| !memory.problems().is_empty())
        .count();
    let troubles = troubles.chain((troubled > 0).then(|| {
        format!("memories that are behind: {troubled}; `dormouse memory status` and the server's log say why")
    }));
    ServerStatus {
        url: app.url.clone(),
        pid: std::process::id(),
        driver: driver.name().into(),
        accelerated: driver.accelerated(),
        version: env!("CARGO_PKG_VERSION").into(),
        notices: emulated
            .into_iter()
            .chain(rejected)
            .chain(no_firecracker)
            .chain(unconfined)
            .chain(app.notices.clone())
            .chain(troubles)
            .collect(),
        public_url: app.public_url.clone(),
        https,
        started_at: app.started_at,
    }
}

#[utoipa::path(get, path = "/api/v1/status", responses((status = 200, body = ServerStatus)))]
async fn get_status(_: Caller, State(app): State<App>) -> Json<ServerStatus> {
    Json(status(&app))
}

/// Puts every sandbox to sleep and stops the server. Operator only.
#[utoipa::path(post, path = "/api/v1/shutdown", responses(
    (status = 202, description = "Every sandbox has stopped, and the server is about to"),
    (status = 409, description = "The server stops, but the sandboxes that the message names have not stopped cleanly")))]
async fn shut_down(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    let mut reports = app.shutdown_report.subscribe();
    app.shutdown.notify_one();
    let _ = reports.wait_for(|report| report.is_some()).await; // `app` holds the sender.
    let report = reports.borrow().clone().unwrap_or_default();
    if !report.is_empty() {
        // Not 507, which would be tried again at the ballast's cost.
        let message = format!(
            "the server stops, but not every sandbox has stopped cleanly:\n{}",
            report.join("\n")
        );
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    Ok(StatusCode::ACCEPTED)
}
