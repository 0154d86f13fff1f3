//! Relays requests to the server in a sandbox of the `model` template.
//!
//! The caller sends their own key and nothing else, which is all that OpenAI's clients can do.

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::any;
use dormouse_http_common::auth::OwnSandbox;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::routes;
use dormouse_templates::model;
use utoipa_axum::router::OpenApiRouter;

use crate::{App, previews};

/// The number of slashes in `/api/v1/models/{id}/`.
const SLASHES_IN_PREFIX: usize = 5;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(predict))
        .routes(routes!(get_model, swap_model))
        .route("/api/v1/models/{id}/v1/{*rest}", any(relay))
}

/// Answers `{prompt}` with `{response, model}`.
///
/// The request wakes the sandbox. OpenAI's routes are beside this one, under `v1/`.
#[utoipa::path(
    post,
    path = "/api/v1/models/{id}/predict",
    params(("id" = String, Path)),
    request_body(content_type = "application/json"),
    responses((status = 200, description = "`{response, model}`"))
)]
async fn predict(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}

/// Returns the name and the path of the model that a sandbox serves.
#[utoipa::path(
    get,
    path = "/api/v1/models/{id}/model",
    params(("id" = String, Path)),
    responses((status = 200, description = "`{model, path}`"))
)]
async fn get_model(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}

/// Swaps the model that a sandbox serves.
///
/// The body is either `{path}`, which names a file in the sandbox, or the model itself, which
/// `?name=` names. Requests that are under way finish.
#[utoipa::path(
    put,
    path = "/api/v1/models/{id}/model",
    params(("id" = String, Path), ("name" = Option<String>, Query)),
    request_body(content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "`{model, path}`"),
        (status = 422, description = "The new model did not load, and the old one still serves")
    )
)]
async fn swap_model(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}

async fn relay(
    sandbox: OwnSandbox,
    State(app): State<App>,
    mut request: Request,
) -> Result<Response> {
    *request.uri_mut() = uri_in_sandbox(request.uri())?;
    let sandbox = sandbox.serving(model::NAME)?;

    let response = previews::forward_as_ours(&app, &sandbox, model::PORT, request).await?;

    // A client would follow a redirect, with the prompt and perhaps with its key.
    if response.status().is_redirection() {
        tracing::warn!(sandbox = %sandbox.id, "redirect from a model's server refused");
        return Err(Error::new(
            StatusCode::BAD_GATEWAY,
            "the model's server answered with a redirect",
        ));
    }
    Ok(response)
}

/// All that follows the sandbox's id or name is the path and query for the model's server.
fn uri_in_sandbox(uri: &Uri) -> Result<Uri> {
    let whole = uri.path_and_query().map_or("", |whole| whole.as_str());
    let rest = whole
        .splitn(SLASHES_IN_PREFIX + 1, '/')
        .last()
        .unwrap_or_default();
    format!("/{rest}").parse::<Uri>().map_err(Error::invalid)
}
