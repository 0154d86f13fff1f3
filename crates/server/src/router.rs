//! The table of routes. The OpenAPI document is made from the same table, so a route cannot be missing from it.

mod agents;
mod audit;
pub(crate) mod automation;
mod browser;
mod builds;
mod chats;
mod connections;
mod contract;
mod creation;
mod desktop;
mod devices;
mod end_users;
mod files;
mod filesystem;
pub(crate) mod git;
mod host;
mod idempotency;
mod inbox;
mod kernel;
mod library;
mod lifetimes;
mod memory;
mod models;
mod network;
mod notes;
mod operations;
mod policy;
mod ports;
mod processes;
mod repositories;
mod sandboxes;
mod secrets;
mod skills;
mod snapshots;
mod templates;
mod terminal;
mod tools;
mod unsaved;
mod usage;
mod users;
mod vault;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;

use self::contract::Documented;
use crate::App;
use crate::error::Error;

pub(crate) use self::host::status;

#[derive(OpenApi)]
#[openapi(
    info(title = "dormouse", description = "An error is `{code, message}`, with the HTTP status as `code`."),
    components(schemas(dormouse_api::ErrorBody, dormouse_api::process::ConnectError)),
    security(("key" = []), ("bearer" = []), ("cookie" = [])),
)]
struct Document;

fn table() -> OpenApiRouter<App> {
    let control = host::routes()
        .merge(sandboxes::routes())
        .merge(secrets::routes())
        .merge(library::routes());
    let control = control
        .merge(creation::routes())
        .merge(lifetimes::routes())
        .merge(network::routes());
    let control = control.merge(templates::routes()).merge(builds::routes());
    let control = control.merge(snapshots::routes()).merge(usage::routes());
    let control = control
        .merge(policy::routes())
        .merge(audit::routes())
        .merge(ports::routes());
    let control = control
        .merge(devices::routes())
        .merge(inbox::routes())
        .merge(terminal::routes());
    let control = control.merge(users::routes()).merge(operations::routes());
    let control = control
        .merge(repositories::routes())
        .merge(automation::routes());
    let control = control
        .merge(memory::routes())
        .merge(notes::routes())
        .merge(git::routes())
        .merge(end_users::routes());
    let control = control
        .merge(tools::routes())
        .merge(connections::routes())
        .merge(skills::routes());
    let control = control.merge(browser::routes()).merge(vault::routes());
    let control = control.merge(desktop::routes()).merge(kernel::routes());
    let control = control
        .merge(agents::routes())
        .merge(chats::routes())
        .layer(middleware::from_fn(see_through));
    let inside = processes::routes()
        .merge(files::routes())
        .merge(filesystem::routes());
    OpenApiRouter::with_openapi(Document::openapi())
        .merge(control)
        .merge(inside)
        .merge(models::routes())
}

pub(crate) fn router(app: App) -> axum::Router {
    let no_volumes = |routes: axum::Router<App>, path| {
        routes.route(path, any(async || crate::e2b::unsupported("volumes")))
    };
    let (routes, document) = table().split_for_parts();
    let documented = Documented {
        app: app.clone(),
        document: Arc::new(document),
    };
    let routes = routes.layer(middleware::from_fn_with_state(
        documented.clone(),
        idempotency::honour_key,
    ));
    let routes = routes.layer(middleware::from_fn_with_state(
        documented,
        contract::refuse_unknown,
    ));
    let routes = routes.layer(middleware::from_fn_with_state(
        app.clone(),
        crate::ballast::keep_way_out,
    ));
    let routes = ["/volumes", "/volumes/{*rest}", "/volumecontent/{*rest}"]
        .into_iter()
        .fold(routes, no_volumes);
    let routes = routes
        .fallback(crate::app::serve)
        .layer(middleware::map_response(shape_error));
    let routes = routes.layer(middleware::from_fn_with_state(
        app.clone(),
        crate::devices::recognise,
    ));
    let routes = routes.layer(middleware::map_response(crate::app::shield));
    let routes = routes.layer(middleware::from_fn(crate::signed::allow_pages));
    let routes = routes.layer(middleware::map_request(crate::unread::drain));
    let routes = routes.layer(middleware::from_fn_with_state(
        app.clone(),
        crate::previews::divert,
    ));
    routes
        .layer(middleware::from_fn(crate::cutoff::enforce))
        .with_state(app)
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = table().into_openapi();
    idempotency::add_to_document(&mut document);
    let in_header = |name| SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(name)));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("key", in_header("X-API-Key"));
    components.add_security_scheme(
        "bearer",
        SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
    );
    components.add_security_scheme(
        "cookie",
        SecurityScheme::ApiKey(ApiKey::Cookie(ApiKeyValue::new("dormouse_device"))),
    );
    components.add_security_scheme("sandbox", in_header("E2b-Sandbox-Id"));
    components.add_security_scheme("token", in_header("X-Access-Token"));
    document
}

/// A handler is dropped when its client goes away. One that changes something must not stop halfway, so it gets a task.
async fn see_through(request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    in_own_task(next.run(request)).await
}

async fn in_own_task(work: impl Future<Output = Response> + Send + 'static) -> Response {
    let failed = |_| {
        Error::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request's task failed; see the server's log",
        )
        .into_response()
    };
    tokio::spawn(work).await.unwrap_or_else(failed)
}

/// The router's own refusals are plain text or empty.
async fn shape_error(response: Response) -> Response {
    let status = response.status();
    if status.as_u16() < 400
        || response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 4096)
        .await
        .unwrap_or_default();
    match String::from_utf8_lossy(&text) {
        text if text.is_empty() => Error::new(
            status,
            "there is no such route; /api/v1/openapi.json lists them",
        ),
        text => Error::new(status, text),
    }
    .into_response()
}
