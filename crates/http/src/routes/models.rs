//! The server in a sandbox of the `model` template, under a user's own key, as OpenAI's clients want it.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use dormouse_templates::model;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::OwnSandbox;
use crate::error::{Error, Result};
use crate::{App, previews};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(predict))
        .routes(routes!(get_model, swap_model))
        .route("/api/v1/models/{id}/v1/{*rest}", axum::routing::any(relay))
}

/// All that follows the sandbox's name is its server's path.
async fn relay(
    sandbox: OwnSandbox,
    State(app): State<App>,
    mut request: Request,
) -> Result<Response> {
    let whole = request
        .uri()
        .path_and_query()
        .map(|whole| whole.as_str())
        .unwrap_or_default();
    *request.uri_mut() = format!("/{}", whole.splitn(6, '/').last().unwrap_or_default())
        .parse()
        .map_err(Error::invalid)?;
    let response =
        previews::forward_as_ours(&app, &*sandbox.serving(model::NAME)?, model::PORT, request)
            .await?;
    // A client would follow it, with the prompt and perhaps its key.
    match response.status().is_redirection() {
        true => Err(Error::new(
            StatusCode::BAD_GATEWAY,
            "the model's server answered with a redirect",
        )),
        false => Ok(response),
    }
}

/// `{prompt}` gives `{response, model}`. It wakes the sandbox. OpenAI's routes are beside this one, under `v1/`.
#[utoipa::path(post, path = "/api/v1/models/{id}/predict", params(("id" = String, Path)),
    request_body(content_type = "application/json"), responses((status = 200, description = "`{response, model}`")))]
async fn predict(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}

#[utoipa::path(get, path = "/api/v1/models/{id}/model", params(("id" = String, Path)),
    responses((status = 200, description = "`{model, path}`")))]
async fn get_model(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}

/// Swaps the model for `{path}` in the sandbox, or for the body itself, whose name is `?name=`. Requests under way finish.
#[utoipa::path(put, path = "/api/v1/models/{id}/model", params(("id" = String, Path), ("name" = Option<String>, Query)),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "`{model, path}`"), (status = 422, description = "It did not load, and the old one serves")))]
async fn swap_model(sandbox: OwnSandbox, app: State<App>, request: Request) -> Result<Response> {
    relay(sandbox, app, request).await
}
