//! Reads the body of another server's reply, within a limit.

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

#[derive(Debug, thiserror::Error)]
#[error("its answer is cut short, or over {limit_mib} MiB")]
pub struct IncompleteBody {
    limit_mib: usize,
}

/// Reads a whole body of up to `limit` bytes.
pub async fn read_body(body: Incoming, limit: usize) -> Result<Vec<u8>, IncompleteBody> {
    match Limited::new(body, limit).collect().await {
        Ok(collected) => Ok(collected.to_bytes().into()),
        Err(_) => Err(IncompleteBody {
            limit_mib: limit >> 20,
        }),
    }
}
