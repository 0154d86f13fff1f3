//! A memory over git's smart HTTP protocol.
//!
//! The owner may give their key as the password that git asks for. Guests reach [`advertise`] and
//! [`exchange`] through routes of their own.

use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_http_common::auth::OwnMemory;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{header, query_values};
use dormouse_http_common::routes;
use dormouse_http_common::task::run_to_end;
use dormouse_memory::{Memory, Service};
use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;

use super::bodies;
use crate::App;

/// The most that is read of a fetch's request, which lists the commits that git wants and has.
const MAX_FETCH_REQUEST_BYTES: u64 = 4 << 20;
const PACK_CHUNK_BYTES: usize = 64 * 1024;

/// The body of a request from git, decompressed.
type GitRequest = Box<dyn AsyncRead + Send + Unpin>;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_refs))
        .routes(routes!(talk_git))
        .layer(middleware::from_fn(accept_basic_auth))
}

/// Lists a memory's refs, which is the first step of `git clone https://HOST/api/v1/memory.git`.
#[utoipa::path(
    get,
    path = "/api/v1/memory.git/info/refs",
    params(("service" = String, Query)),
    responses((status = 200, description = "Git's refs"))
)]
async fn list_refs(OwnMemory(memory, _): OwnMemory, uri: Uri) -> Result<Response> {
    advertise(&memory, &uri).await
}

/// Serves a fetch (`git-upload-pack`) or a push (`git-receive-pack`).
#[utoipa::path(
    post,
    path = "/api/v1/memory.git/{service}",
    params(("service" = String, Path)),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "Git's answer"))
)]
async fn talk_git(
    OwnMemory(memory, _): OwnMemory,
    Path(service): Path<String>,
    request: Request,
) -> Result<Response> {
    exchange(memory, &service, request).await
}

/// Answers `info/refs` for the service that the query names.
pub async fn advertise(memory: &Memory, uri: &Uri) -> Result<Response> {
    let name = query_values(uri.query(), "service")
        .next()
        .unwrap_or_default();
    let service = parse_service(&String::from_utf8_lossy(&name))?;

    let refs = memory.advertise(service).await?;
    Ok(respond(service, "advertisement", Body::from(refs)))
}

/// Answers a fetch or a push.
pub async fn exchange(memory: Arc<Memory>, service: &str, request: Request) -> Result<Response> {
    let service = parse_service(service)?;
    let request = decompress(request);

    let result = if service == Service::Push {
        push(memory, request).await?
    } else {
        fetch(&memory, request).await?
    };
    Ok(respond(service, "result", result))
}

async fn push(memory: Arc<Memory>, request: GitRequest) -> Result<Body> {
    // In a task of its own, a merge is never left halfway.
    let outcome = run_to_end(async move { memory.push(request).await }).await?;
    Ok(Body::from(outcome?))
}

async fn fetch(memory: &Memory, request: GitRequest) -> Result<Body> {
    let mut wants = Vec::new();
    request
        .take(MAX_FETCH_REQUEST_BYTES)
        .read_to_end(&mut wants)
        .await
        .map_err(Error::invalid)?;

    let (pack, permit) = memory.fetch(wants).await?;
    // The closure owns the permit, so the permit lasts until the pack has been sent.
    let chunks = ReaderStream::with_capacity(pack, PACK_CHUNK_BYTES).inspect_ok(move |_| {
        let _held = &permit;
    });
    Ok(Body::from_stream(chunks))
}

fn parse_service(name: &str) -> Result<Service> {
    Service::named(name).ok_or_else(|| {
        Error::new(
            StatusCode::NOT_FOUND,
            "this is a git repository; use `git clone`",
        )
    })
}

fn decompress(request: Request) -> GitRequest {
    let is_gzip = header(request.headers(), CONTENT_ENCODING.as_str()) == Some("gzip");
    let raw = bodies::reader(request.into_body());
    if is_gzip {
        Box::new(GzipDecoder::new(raw))
    } else {
        Box::new(raw)
    }
}

/// `message_kind` is the last word of git's content type: `advertisement` or `result`.
fn respond(service: Service, message_kind: &str, body: Body) -> Response {
    let content_type = format!("application/x-{}-{message_kind}", service.name());
    let headers = [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store".to_owned()),
    ];
    (headers, body).into_response()
}

/// Takes git's password as the request's key, and makes git ask for one if it has sent none.
async fn accept_basic_auth(mut request: Request, next: Next) -> Response {
    if let Some(key) = key_in_basic_auth(request.headers()) {
        request.headers_mut().append("x-api-key", key);
    }

    let mut response = next.run(request).await;
    if response.status() == StatusCode::UNAUTHORIZED {
        let challenge = HeaderValue::from_static("Basic realm=\"dormouse\"");
        response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    }
    response
}

/// The key is the password, or the user's name if there is no password.
fn key_in_basic_auth(headers: &HeaderMap) -> Option<HeaderValue> {
    let encoded = header(headers, AUTHORIZATION.as_str())?.strip_prefix("Basic ")?;
    let user_and_password = BASE64_STANDARD.decode(encoded).ok()?;
    let key = user_and_password
        .rsplit(|&byte| byte == b':')
        .find(|part| !part.is_empty())?;
    HeaderValue::from_bytes(key).ok()
}
