//! E2B's API: its control routes, its in-sandbox protocol, and the quirks of its SDKs.
//!
//! This crate translates E2B's requests into calls of `dormouse_node` and of the sandbox's link.
//! It is the only crate that tells E2B's SDKs from other clients, which it does once for each
//! request, in the `Quirks` extractor. It knows nothing of chats, devices or previews.
//!
//! A few `/api/v1` routes are here too, because they share their code with E2B's.

mod connect;
mod names;
mod query;
mod quirks;
mod routes;
mod signed;

pub use routes::{control_routes, sandbox_routes, unsupported_routes};
pub use signed::allow_signed_urls;
