//! The server: opens a node, puts our routes and E2B's in front of it, and serves until stopped.
//!
//! This crate holds only the listeners, the signals and the order of the middleware. The services
//! are wired in `dormouse_node`, and the routes are in `dormouse_http` and `dormouse_e2b`.

mod router;
mod start;

pub use dormouse_http::assets::Asset;
pub use dormouse_node::config::{Driver, parse_domain, parse_https_listen, parse_listen};
pub use dormouse_node::doctor::{Check, Verdict, doctor};
pub use dormouse_node::home::{lock, running_sandboxes};
pub use dormouse_node::machines::{configured_driver, container_runtime, platform, vmm_settings};
pub use router::openapi;
pub use start::{Embedded, Ending, Options, Server};
