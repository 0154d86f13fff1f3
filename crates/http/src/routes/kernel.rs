//! The guests' kernel. Only the operator may see it, or build or remove the lean one.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use dormouse_api::host::{Kernel, Progress};
use dormouse_http_common::auth::Operator;
use dormouse_http_common::error::Result;
use dormouse_http_common::routes;
use dormouse_node::kernel;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::progress::run_and_report;
use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_kernel, remove_kernel))
        .routes(routes!(build_kernel))
}

/// Says which kernel sandboxes run on. Only the operator may ask.
#[utoipa::path(get, path = "/api/v1/kernel", responses((status = 200, body = Kernel)))]
async fn get_kernel(_: Operator, State(app): State<App>) -> Json<Kernel> {
    let kind = kernel::in_use(&app);
    Json(Kernel { kind })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BuildQuery {
    /// If true, today's source is compiled even if the cache has a kernel.
    #[serde(default)]
    fresh: bool,
}

/// Compiles the lean kernel.
///
/// Once a guest has booted on it, every boot uses it. Only the operator may do this.
#[utoipa::path(
    post,
    path = "/api/v1/kernel/build",
    params(BuildQuery),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress))
)]
async fn build_kernel(
    _: Operator,
    State(app): State<App>,
    Query(query): Query<BuildQuery>,
) -> Response {
    run_and_report(|progress| kernel::build_lean(app.node().clone(), query.fresh, progress))
}

/// Removes the lean kernel, so that guests boot Debian's again. Only the operator may do this.
#[utoipa::path(delete, path = "/api/v1/kernel", responses((status = 204, description = "Removed")))]
async fn remove_kernel(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    kernel::remove_lean(&app).await?;
    Ok(StatusCode::NO_CONTENT)
}
