//! Our own routes. E2B's are in `dormouse_e2b`.
//!
//! # Adding a route
//!
//! `chats.rs` is the example to copy. A handler parses, calls one function and answers.
//!
//! 1. Define the request's and the response's bodies in `dormouse_api`, which clients share.
//! 2. Write the work as a function of `dormouse_node`, unless one call of a lower crate does it
//!    all. Rules and operations of several steps belong there, and know nothing of HTTP.
//! 3. Write the handler in the file for its subject:
//!    - Its first argument is an extractor from `dormouse_http_common::auth`, which decides who
//!      may call it: `ActingAsSelf`, `Operator`, `OwnChat` and so on. Without one, anybody may.
//!    - Its `#[utoipa::path]` gives the method, the path and the types. Under `/api/v1`, a query
//!      parameter or a body that is not declared there is refused.
//!    - Its name is the OpenAPI operation id, and its doc comment is the API's reference.
//!    - `?` gives any lower crate's error its status.
//! 4. Add the handler to that file's `routes()`. One `routes!` takes the handlers of one path. A
//!    new file is also declared here, and merged into [`control_routes`].
//! 5. Say who may call the route in the table in `crates/dormouse/tests/vm/api/routes.rs`. A test
//!    tries every route as a stranger, and fails for one that the table lacks.
//! 6. Run `make generate`, and commit `docs/openapi.json`.
//!
//! The router and the OpenAPI document are made from the same table, so a handler cannot be
//! missing from the document. A route that answers 201 honours `Idempotency-Key` by itself.

mod agents;
mod audit;
mod automation;
mod bodies;
mod browser;
mod chat_files;
mod chats;
mod connections;
mod desktop;
mod devices;
mod end_users;
pub(crate) mod git;
mod host;
mod inbox;
mod kernel;
mod library;
mod live_view;
mod memory;
mod models;
mod notes;
mod operations;
mod policy;
mod ports;
mod progress;
mod repositories;
mod skills;
mod terminal;
mod tools;
mod unsaved;
mod usage;
mod users;
mod vault;

use utoipa_axum::router::OpenApiRouter;

use crate::App;

/// All of our routes but those of [`model_routes`].
///
/// The server runs a request that changes something in a task of its own, so that these handlers
/// do not stop halfway when their client goes away.
pub fn control_routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        // The host and its users
        .merge(host::routes())
        .merge(operations::routes())
        .merge(users::routes())
        .merge(end_users::routes())
        .merge(devices::routes())
        .merge(library::routes())
        .merge(kernel::routes())
        // Sandboxes
        .merge(usage::routes())
        .merge(policy::routes())
        .merge(audit::routes())
        .merge(ports::routes())
        .merge(terminal::routes())
        .merge(desktop::routes())
        // Agents and chats
        .merge(repositories::routes())
        .merge(agents::routes())
        .merge(chats::routes())
        .merge(chat_files::routes())
        .merge(inbox::routes())
        .merge(automation::routes())
        // Memory
        .merge(memory::routes())
        .merge(notes::routes())
        .merge(unsaved::routes())
        .merge(git::routes())
        // Tools and browsers
        .merge(tools::routes())
        .merge(connections::routes())
        .merge(skills::routes())
        .merge(browser::routes())
        .merge(vault::routes())
}

/// The routes that are relayed to a model's server. A request to one ends with its client.
pub fn model_routes() -> OpenApiRouter<App> {
    models::routes()
}
