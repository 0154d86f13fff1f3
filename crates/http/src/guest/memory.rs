//! What a guest finds under `.dormouse.internal`. Its link says whose memory it is, so it needs no key.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use dormouse_gateway::Io;
use dormouse_memory::{Memory, Storage};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;

use crate::error::Error;
use crate::routes::git;

pub const MEMORY: &str = "memory.dormouse.internal";
/// Stands for an endpoint that speaks plain HTTP, and so is on the operator's own network.
pub const STORAGE: &str = "storage.dormouse.internal";
/// The script writes it. It has AWS's tools ask [`MEMORY`] whenever they need credentials.
const AWS_CONFIG: &str = "/memory/.git/aws";

fn plain_endpoint(storage: &Storage) -> Option<url::Url> {
    storage
        .bucket
        .as_ref()?
        .endpoint
        .as_ref()?
        .parse::<url::Url>()
        .ok()
        .filter(|url| url.scheme() == "http")
}

/// None of them is secret.
pub fn variables(memory: &Memory, storage: &Storage) -> Vec<(String, String)> {
    let Some(bucket) = &storage.bucket else {
        return Vec::new();
    };
    let endpoint = plain_endpoint(storage)
        .map(|url| format!("http://{STORAGE}{}", url.path().trim_end_matches('/')))
        .or(bucket.endpoint.clone());
    let always = [
        ("AWS_CONFIG_FILE", AWS_CONFIG.into()),
        ("AWS_REGION", bucket.region.clone()),
        ("AWS_DEFAULT_REGION", bucket.region.clone()),
        ("DORMOUSE_MIRROR", memory.status().mirror),
        ("DORMOUSE_OBSERVATIONS", memory.added_observations()),
    ];
    always
        .into_iter()
        .chain(endpoint.map(|url| ("AWS_ENDPOINT_URL", url)))
        .map(|(name, value)| (name.into(), value))
        .collect()
}

pub async fn carry_to_storage(storage: &Storage, mut guest: Box<dyn Io>) -> std::io::Result<()> {
    let url = plain_endpoint(storage).ok_or(std::io::ErrorKind::NotFound)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let mut socket = tokio::net::TcpStream::connect((host, url.port().unwrap_or(80))).await?;
    tokio::io::copy_bidirectional(&mut guest, &mut socket)
        .await
        .map(drop)
}

pub async fn serve(memory: Arc<Memory>, has_credentials: bool, guest: Box<dyn Io>) {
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
    let _ = tokio::time::timeout(super::clones::ARRIVING.1, serving).await; // The guest sees how it ended.
}
