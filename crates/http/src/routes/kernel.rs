//! The lean kernel. Only the operator may build or remove it.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use dormouse_api::host::{Kernel, Progress};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Operator;
use crate::error::{Error, Result};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_kernel, remove_kernel))
        .routes(routes!(build_kernel))
}

/// Operator only.
#[utoipa::path(get, path = "/api/v1/kernel", responses((status = 200, body = Kernel)))]
async fn get_kernel(_: Operator, State(app): State<App>) -> Json<Kernel> {
    let kind = if app.platform.has_lean_kernel() {
        "lean"
    } else {
        "debian"
    };
    Json(Kernel {
        kind: if app.sandboxes.has_vms() {
            kind
        } else {
            "host"
        }
        .into(),
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Compile {
    /// Compile today's source, even if the cache has a kernel.
    #[serde(default)]
    fresh: bool,
}

/// Compiles the lean kernel. Once a guest has booted on it, every boot uses it. Operator only.
#[utoipa::path(post, path = "/api/v1/kernel/build", params(Compile),
    responses((status = 200, content_type = "application/x-ndjson", body = Progress)))]
async fn build_kernel(
    _: Operator,
    State(app): State<App>,
    Query(Compile { fresh }): Query<Compile>,
) -> Response {
    super::library::report(async move |progress| {
        app.platform
            .build_lean_kernel(fresh, move |fraction, step| progress(fraction, step))
            .await?;
        app.sandboxes.sweep().await;
        Ok(())
    })
}

/// Goes back to Debian's kernel. Operator only.
#[utoipa::path(delete, path = "/api/v1/kernel", responses((status = 204, description = "Removed")))]
async fn remove_kernel(_: Operator, State(app): State<App>) -> Result<StatusCode> {
    if !app.platform.remove_lean_kernel().await? {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            "there is no lean kernel; `dormouse kernel build` makes it",
        ));
    }
    app.sandboxes.sweep().await;
    Ok(StatusCode::NO_CONTENT)
}
