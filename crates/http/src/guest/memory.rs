//! What a guest finds under `.dormouse.internal`. Its link says whose memory it is, so it needs no key.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use dormouse_agent::memory::{ARRIVAL_TIMEOUT, plain_endpoint};
use dormouse_gateway::Io;
use dormouse_memory::{Memory, Storage};
use dormouse_sandbox::Sandbox;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;

use crate::App;
use crate::error::Error;
use crate::routes::git;

fn memory_of(app: &App, sandbox: &Sandbox) -> Option<Arc<Memory>> {
    app.memories.by_id(&sandbox.spec.memory.as_ref()?.id)
}

pub async fn serve_storage(app: &App, sandbox: &Sandbox, guest: Box<dyn Io>) {
    if memory_of(app, sandbox).is_some()
        && let Err(error) = carry_to_storage(app.memories.storage(), guest).await
    {
        tracing::debug!(%error, "a guest's connection to the bucket failed");
    }
}

async fn carry_to_storage(storage: &Storage, mut guest: Box<dyn Io>) -> std::io::Result<()> {
    let url = plain_endpoint(storage).ok_or(std::io::ErrorKind::NotFound)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let mut socket = tokio::net::TcpStream::connect((host, url.port().unwrap_or(80))).await?;
    tokio::io::copy_bidirectional(&mut guest, &mut socket)
        .await
        .map(drop)
}

pub async fn serve(app: &App, sandbox: &Sandbox, guest: Box<dyn Io>) {
    let Some(memory) = memory_of(app, sandbox) else {
        return;
    };
    let has_credentials = sandbox
        .spec
        .memory
        .as_ref()
        .is_some_and(|grant| grant.credentials);
    type Own = State<Arc<Memory>>;
    let credentials = move |State(memory): Own| async move {
        match has_credentials {
            true => memory
                .credentials()
                .await
                .map(Json)
                .map_err(Error::from)
                .into_response(),
            false => Error::new(
                StatusCode::FORBIDDEN,
                "this sandbox was not made with `--memory-credentials`",
            )
            .into_response(),
        }
    };
    let exchange = |State(memory): Own, Path(service): Path<String>, request: Request| async move {
        git::exchange(memory, &service, request).await
    };
    let routes = axum::Router::new()
        .route(
            "/memory.git/info/refs",
            get(|State(memory): Own, uri: Uri| async move { git::advertise(&memory, &uri).await }),
        )
        .route("/memory.git/{service}", post(exchange))
        .route("/credentials", get(credentials));
    let mut server = hyper::server::conn::http1::Builder::new();
    let service = TowerToHyperService::new(routes.with_state(memory));
    let serving = server
        .max_buf_size(128 * 1024)
        .serve_connection(TokioIo::new(guest), service);
    let _ = tokio::time::timeout(ARRIVAL_TIMEOUT, serving).await; // The guest sees how it ended.
}
