//! The server's own HTTP surface: the `/api/v1` routes, device sign-in, previews, HTTPS, the app's
//! files, and the services that guests call.
//!
//! Start with [`App`], the state of every route, and [`routes`]. A route parses its request, calls
//! one function and answers: what an operation does belongs to `dormouse_node` and the crates
//! beneath it. This crate knows nothing of E2B's routes. `dormouse_server` merges the two sets,
//! and stacks the middleware that the modules here export.

pub mod assets;
pub mod contract;
mod cookies;
pub mod devices;
mod embedded;
mod graphql;
pub mod guest;
pub mod https;
pub mod idempotency;
mod pairings;
pub mod previews;
pub mod routes;
mod state;
pub mod unread;
mod websocket;

pub use contract::OpenApiDocument;
pub use state::{App, status};
