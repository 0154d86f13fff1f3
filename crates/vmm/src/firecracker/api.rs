//! Firecracker's two Unix sockets: its HTTP API, and the host's end of vsock.

use std::io;
use std::path::Path;

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const MAX_ANSWER: usize = 1 << 20;
const MAX_GREETING: usize = 32;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Makes one call of the API. A `Null` body is left out, and an answer with no body is `Null`.
pub async fn call(socket: UnixStream, method: &str, path: &str, body: Value) -> io::Result<Value> {
    let (sender, connection) = http1::handshake(TokioIo::new(socket))
        .await
        .map_err(io::Error::other)?;
    let body = if body.is_null() {
        String::new()
    } else {
        body.to_string()
    };
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, "application/json")
        .body(body)
        .map_err(io::Error::other)?;

    // The connection ends once the exchange has dropped its sender.
    let (response, _) = tokio::join!(exchange(sender, request), connection);
    let (status, bytes) = response.map_err(io::Error::other)?;

    let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    if status.is_success() {
        return Ok(answer);
    }
    let fault = answer["fault_message"].as_str().unwrap_or(status.as_str());
    Err(io::Error::other(format!(
        "Firecracker refused `{method} {path}`: {fault}"
    )))
}

async fn exchange(
    mut sender: SendRequest<String>,
    request: Request<String>,
) -> Result<(StatusCode, Bytes), BoxError> {
    let (head, body) = sender.send_request(request).await?.into_parts();
    let bytes = Limited::new(body, MAX_ANSWER).collect().await?.to_bytes();
    Ok((head.status, bytes))
}

/// Connects to a port that the guest listens on.
pub async fn connect_vsock(socket: &Path, port: u32) -> io::Result<UnixStream> {
    let mut pipe = UnixStream::connect(socket).await?;
    pipe.write_all(format!("CONNECT {port}\n").as_bytes())
        .await?;
    // A byte at a time, since what follows the line is the guest's.
    let mut line = Vec::new();
    while !line.ends_with(b"\n") && line.len() < MAX_GREETING {
        line.push(pipe.read_u8().await?);
    }
    if line.starts_with(b"OK ") {
        Ok(pipe)
    } else {
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}
