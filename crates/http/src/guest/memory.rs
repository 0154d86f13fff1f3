//! Serves a guest its memory under `.dormouse.internal`: the git remote, the credentials for the
//! bucket, and the bucket itself.
//!
//! The sandbox's spec says which memory that is, so a guest can ask for no other.

use std::io;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use dormouse_agent::memory::{ARRIVAL_TIMEOUT, plain_endpoint};
use dormouse_gateway::Io;
use dormouse_http_common::error::{Error, Result};
use dormouse_memory::{Credentials, Memory, Storage};
use dormouse_node::Node;
use dormouse_sandbox::Sandbox;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;

use crate::routes::git;

const MAX_BUFFER_BYTES: usize = 128 * 1024;

/// What a sandbox has been granted of a memory.
#[derive(Clone)]
struct Grant {
    memory: Arc<Memory>,
    includes_credentials: bool,
}

impl Grant {
    /// Returns `None` if the sandbox has no memory, or if that has been erased.
    fn of(node: &Node, sandbox: &Sandbox) -> Option<Self> {
        let grant = sandbox.spec.memory.as_ref()?;
        Some(Self {
            memory: node.memories.by_id(&grant.id)?,
            includes_credentials: grant.credentials,
        })
    }
}

/// Serves the git remote and the credentials on one of a guest's connections.
pub async fn serve(node: &Node, sandbox: &Sandbox, guest: Box<dyn Io>) {
    let Some(grant) = Grant::of(node, sandbox) else {
        tracing::debug!("connection refused, since the sandbox has no memory");
        return;
    };
    let router: Router = Router::new()
        .route("/memory.git/info/refs", get(advertise_refs))
        .route("/memory.git/{service}", post(exchange_packs))
        .route("/credentials", get(bucket_credentials))
        .with_state(grant);

    let mut server = http1::Builder::new();
    server.max_buf_size(MAX_BUFFER_BYTES);
    let connection = server.serve_connection(TokioIo::new(guest), TowerToHyperService::new(router));
    match tokio::time::timeout(ARRIVAL_TIMEOUT, connection).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::debug!(%error, "a guest's connection to its memory failed"),
        Err(_) => tracing::debug!("a guest's connection to its memory timed out"),
    }
}

async fn advertise_refs(State(grant): State<Grant>, uri: Uri) -> Result<Response> {
    git::advertise(&grant.memory, &uri).await
}

async fn exchange_packs(
    State(grant): State<Grant>,
    Path(service): Path<String>,
    request: Request,
) -> Result<Response> {
    git::exchange(grant.memory, &service, request).await
}

async fn bucket_credentials(State(grant): State<Grant>) -> Result<Json<Credentials>> {
    if !grant.includes_credentials {
        let message = "this sandbox was not made with `--memory-credentials`";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    Ok(Json(grant.memory.credentials().await?))
}

/// Relays one of a guest's connections to the bucket, if that has a plain HTTP endpoint.
pub async fn serve_storage(node: &Node, sandbox: &Sandbox, guest: Box<dyn Io>) {
    if Grant::of(node, sandbox).is_none() {
        tracing::debug!("connection refused, since the sandbox has no memory");
        return;
    }
    if let Err(error) = relay_to_bucket(node.memories.storage(), guest).await {
        tracing::debug!(%error, "a guest's connection to the bucket failed");
    }
}

async fn relay_to_bucket(storage: &Storage, mut guest: Box<dyn Io>) -> io::Result<()> {
    let url = plain_endpoint(storage).ok_or(io::ErrorKind::NotFound)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port().unwrap_or(80);

    let mut bucket = TcpStream::connect((host, port)).await?;
    tokio::io::copy_bidirectional(&mut guest, &mut bucket).await?;
    Ok(())
}
