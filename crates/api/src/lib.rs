//! What a client and the server share: the bodies of the HTTP API, the layout of a home, and units
//! as people type them.
//!
//! This crate depends on no other of ours and has no Linux-only code, so a client can be built from
//! it alone. The doc comments on the bodies are the descriptions in the OpenAPI document, so write
//! them for a reader who sees no code.

pub mod approval;
pub mod automation;
pub mod browser;
pub mod chat;
pub mod device;
mod display;
pub mod event;
pub mod filesystem;
pub mod home;
pub mod host;
mod maps;
pub mod memory;
pub mod network;
pub mod process;
pub mod repository;
pub mod sandbox;
pub mod snapshot;
pub mod template;
pub mod tools;
pub mod units;
pub mod usage;
pub mod vault;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The body of every error, except on the process routes, whose errors are a `ConnectError`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    /// The HTTP status.
    pub code: u16,
    pub message: String,
}
