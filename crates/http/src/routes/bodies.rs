//! Helpers for the bodies of requests and responses, which several routes share.

use std::io::{self, Read};

use axum::body::Body;
use futures_util::TryStreamExt;
use serde::Serialize;
use serde_json::Value;
use tokio::io::AsyncBufRead;
use tokio_util::io::{StreamReader, SyncIoBridge};

/// Reads a request's body as it arrives. Whoever reads it must set a limit.
pub fn reader(body: Body) -> impl AsyncBufRead + Send + Unpin + 'static {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other))
}

/// Reads a request's body as it arrives, on a thread that may block. Whoever reads it must set a
/// limit.
pub fn blocking_reader(body: Body) -> impl Read + Send + 'static {
    SyncIoBridge::new(reader(body))
}

/// The name that serde gives an enum's variant, for a body that has it as a string.
///
/// A variant with fields has no such name, and gives the empty string.
pub fn variant_name(variant: impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(Value::String(name)) => name,
        _ => String::new(),
    }
}
