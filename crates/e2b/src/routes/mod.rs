//! The tables of E2B's routes. The OpenAPI document is made from the same tables.

mod builds;
mod creation;
mod files;
mod filesystem;
mod lifetimes;
mod network;
mod processes;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod uploads;

use std::sync::Arc;

use axum::routing::any;
use dormouse_http_common::error::Error;
use dormouse_node::Node;
use utoipa_axum::router::OpenApiRouter;

/// The routes that manage sandboxes, snapshots, templates and secrets.
///
/// A change must not stop halfway when its client goes away, so serve these under the
/// `finish_changes` middleware.
pub fn control_routes() -> OpenApiRouter<Arc<Node>> {
    sandboxes::routes()
        .merge(secrets::routes())
        .merge(creation::routes())
        .merge(lifetimes::routes())
        .merge(network::routes())
        .merge(templates::routes())
        .merge(builds::routes())
        .merge(uploads::routes())
        .merge(snapshots::routes())
}

/// The routes for the processes and files inside a sandbox. A request ends when its client leaves.
pub fn sandbox_routes() -> OpenApiRouter<Arc<Node>> {
    processes::routes()
        .merge(files::routes())
        .merge(filesystem::routes())
}

/// The routes of E2B's that dormouse lacks. They answer with an error that says so.
pub fn unsupported_routes() -> axum::Router<Arc<Node>> {
    axum::Router::new()
        .route("/volumes", any(refuse_volumes))
        .route("/volumes/{*rest}", any(refuse_volumes))
        .route("/volumecontent/{*rest}", any(refuse_volumes))
}

async fn refuse_volumes() -> Error {
    Error::unsupported("volumes")
}
