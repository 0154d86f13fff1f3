//! Routes about the server itself: its health, its status, its OpenAPI document and its shutdown.

use axum::Json;
use axum::extract::{Extension, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::host::ServerStatus;
use dormouse_api::process::SANDBOX_HEADER;
use dormouse_base::SandboxId;
use dormouse_http_common::auth::{ActingAsSelf, Operator, access_token_holder};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_http_common::routes;
use dormouse_node::Node;
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;

use crate::contract::OpenApiDocument;
use crate::state::{App, status};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(get_openapi))
        .routes(routes!(get_status))
        .routes(routes!(shut_down))
}

/// Checks that the server is up. With `E2b-Sandbox-Id`, checks that this sandbox is running.
#[utoipa::path(
    get,
    path = "/health",
    security(()),
    responses(
        (status = 200, description = "The server or the sandbox is up"),
        (status = 502, description = "The sandbox is paused, or gone"),
    ),
)]
async fn health(State(app): State<App>, headers: HeaderMap) -> Result<Json<Value>> {
    if let Some(id) = header(&headers, SANDBOX_HEADER) {
        check_running(&app, &SandboxId::from(id), &headers).await?;
    }
    Ok(Json(json!({"status": "ok"})))
}

async fn check_running(node: &Node, id: &SandboxId, headers: &HeaderMap) -> Result<()> {
    let sandbox = node.sandboxes.get(id).map_err(not_running)?;

    // Traffic resumes a sandbox that resumes by itself, so a stranger's check must not count.
    let may_send_traffic = sandbox.spec.public || access_token_holder(node, headers, id).is_some();
    if may_send_traffic {
        sandbox.admit_traffic().await?;
    }
    if !sandbox.is_running() {
        return Err(not_running(dormouse_sandbox::Error::Paused(id.into())));
    }
    Ok(())
}

fn not_running(error: dormouse_sandbox::Error) -> Error {
    Error::new(StatusCode::BAD_GATEWAY, error.to_string())
}

/// Returns the OpenAPI document of every route.
#[utoipa::path(
    get,
    path = "/api/v1/openapi.json",
    responses((status = 200, description = "This document")),
)]
async fn get_openapi(_: ActingAsSelf, Extension(document): Extension<OpenApiDocument>) -> Response {
    Json(&*document.0).into_response()
}

/// Returns the server's version, its driver, and notices of what its operator should know.
#[utoipa::path(get, path = "/api/v1/status", responses((status = 200, body = ServerStatus)))]
async fn get_status(_: ActingAsSelf, State(app): State<App>) -> Json<ServerStatus> {
    Json(status(&app))
}

/// Puts every sandbox to sleep and stops the server. Operator only.
#[utoipa::path(
    post,
    path = "/api/v1/shutdown",
    responses(
        (status = 202, description = "Every sandbox has stopped, and the server is about to"),
        (
            status = 409,
            description = "The server stops, but the sandboxes that the message names have not \
                stopped cleanly"
        ),
    ),
)]
async fn shut_down(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    let failures = request_shutdown(&app).await;
    if !failures.is_empty() {
        let failures = failures.join("\n");
        let message =
            format!("the server stops, but not every sandbox has stopped cleanly:\n{failures}");
        // The status is not 507, because that would be retried at the ballast's cost.
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    Ok(StatusCode::ACCEPTED)
}

/// Asks the server to stop. Returns a line about each sandbox that did not stop cleanly.
async fn request_shutdown(node: &Node) -> Vec<String> {
    let mut report = node.shutdown_report.subscribe();
    node.shutdown.notify_one();
    // The wait cannot fail, since the node holds the sender.
    let _ = report.wait_for(|report| report.is_some()).await;
    let failures = report.borrow().clone();
    failures.unwrap_or_default()
}
