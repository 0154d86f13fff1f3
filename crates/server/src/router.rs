//! Merges our routes with E2B's, and wraps them in the middleware.
//!
//! The OpenAPI document is made from the same table as the router, so no route is missing from it.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn, from_fn_with_state, map_request, map_response};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use dormouse_http::contract::{self, DocumentedRoutes};
use dormouse_http::{App, OpenApiDocument, assets, devices, idempotency, previews, routes, unread};
use dormouse_http_common::error::Error;
use dormouse_http_common::task::finish_changes;
use dormouse_http_common::{NodeState, cutoff, room, trace};
use dormouse_node::Node;
use utoipa::OpenApi as _;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;

/// The most bytes of a plain-text error that become the message of a JSON one.
const MAX_PLAIN_ERROR: usize = 4096;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "dormouse",
        description = "An error is `{code, message}`, with the HTTP status as `code`."
    ),
    components(schemas(dormouse_api::ErrorBody, dormouse_api::process::ConnectError)),
    security(("key" = []), ("bearer" = []), ("cookie" = [])),
)]
struct Document;

/// Every documented route. Our routes and E2B's have different states, so they are two routers.
struct RouteTable {
    own: Router<App>,
    e2b: Router<Arc<Node>>,
    document: OpenApi,
}

impl RouteTable {
    /// A control route finishes its change even if its client goes away. A route that only talks
    /// to a sandbox ends with its client.
    fn new() -> Self {
        let (own, mut document) = OpenApiRouter::with_openapi(Document::openapi())
            .merge(routes::control_routes().layer(from_fn(finish_changes)))
            .merge(routes::model_routes())
            .split_for_parts();
        let (e2b, e2b_document) = dormouse_e2b::control_routes()
            .layer(from_fn(finish_changes))
            .merge(dormouse_e2b::sandbox_routes())
            .split_for_parts();
        document.merge(e2b_document);
        Self { own, e2b, document }
    }
}

/// Builds the server's router. A request passes through the layers from the last to the first.
pub(crate) fn router(app: &App) -> Router {
    let node = NodeState::node(app).clone();
    let table = RouteTable::new();
    let published = OpenApiDocument(Arc::new(complete(table.document.clone())));
    let documented = DocumentedRoutes {
        app: app.clone(),
        document: Arc::new(table.document),
    };

    let api = table
        .own
        .layer(Extension(published))
        .merge(table.e2b.with_state::<App>(node.clone()))
        .layer(from_fn_with_state(
            documented.clone(),
            idempotency::honour_key,
        ))
        .layer(from_fn_with_state(documented, contract::refuse_unknown))
        .layer(from_fn_with_state(node.clone(), room::keep_way_out));

    api.merge(dormouse_e2b::unsupported_routes().with_state::<App>(node))
        .fallback(assets::serve)
        .layer(map_response(error_as_json))
        .layer(from_fn_with_state(app.clone(), devices::recognise))
        .layer(map_response(assets::shield))
        .layer(from_fn(dormouse_e2b::allow_signed_urls))
        .layer(map_request(unread::drain))
        .layer(map_request(trace::record_route))
        .layer(from_fn_with_state(app.clone(), previews::divert))
        .layer(from_fn(cutoff::enforce))
        .layer(from_fn(trace::trace_request))
        .with_state(app.clone())
}

/// The OpenAPI document, as `GET /api/v1/openapi.json` serves it.
pub fn openapi() -> OpenApi {
    complete(RouteTable::new().document)
}

/// Adds what no single route declares: the idempotency header, and the ways to authenticate.
fn complete(mut document: OpenApi) -> OpenApi {
    idempotency::add_to_document(&mut document);

    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let cookie = SecurityScheme::ApiKey(ApiKey::Cookie(ApiKeyValue::new("dormouse_device")));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("key", header_scheme("X-API-Key"));
    components.add_security_scheme("bearer", bearer);
    components.add_security_scheme("cookie", cookie);
    components.add_security_scheme("sandbox", header_scheme("E2b-Sandbox-Id"));
    components.add_security_scheme("token", header_scheme("X-Access-Token"));
    document
}

fn header_scheme(name: &str) -> SecurityScheme {
    SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(name)))
}

/// Gives axum's own refusals, which are plain text or empty, the shape of the API's errors.
async fn error_as_json(response: Response) -> Response {
    let status = response.status();
    let content_type = response.headers().get(CONTENT_TYPE);
    let is_json = content_type.is_some_and(|kind| kind == "application/json");
    if status.as_u16() < 400 || is_json {
        return response;
    }

    let body = axum::body::to_bytes(response.into_body(), MAX_PLAIN_ERROR).await;
    let body = body.unwrap_or_default();
    if body.is_empty() {
        let message = "there is no such route; /api/v1/openapi.json lists them";
        return Error::new(status, message).into_response();
    }
    Error::new(status, String::from_utf8_lossy(&body)).into_response()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_route_that_takes_an_idempotency_key_exists() {
        let document = super::openapi();
        for route in dormouse_http::idempotency::listed_routes() {
            let item = document.paths.paths.get(route);
            assert!(item.is_some_and(|item| item.post.is_some()), "{route}");
        }
    }
}
