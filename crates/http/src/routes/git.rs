//! A memory over git's smart HTTP. For its owner, the key is also taken as the password that git asks for.

use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, WWW_AUTHENTICATE,
};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_memory::{Memory, Service};
use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::{ReaderStream, StreamReader};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnMemory;
use crate::error::{Error, Result};
use crate::extract::{header, query_values};

const MAX_WANTS: u64 = 4 << 20;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_refs))
        .routes(routes!(talk_git))
        .layer(middleware::from_fn(ask_for_password))
}

async fn ask_for_password(mut request: Request, next: Next) -> Response {
    let basic = header(request.headers(), AUTHORIZATION.as_str())
        .and_then(|value| BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok());
    // The key may be given as the user too.
    let key = basic.and_then(|pair| {
        HeaderValue::from_bytes(
            pair.rsplit(|&byte| byte == b':')
                .find(|part| !part.is_empty())?,
        )
        .ok()
    });
    request
        .headers_mut()
        .extend(key.map(|key| (axum::http::HeaderName::from_static("x-api-key"), key)));
    let mut response = next.run(request).await;
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(
            WWW_AUTHENTICATE,
            HeaderValue::from_static("Basic realm=\"dormouse\""),
        );
    }
    response
}

fn service(name: &[u8]) -> Result<Service> {
    let unknown = || {
        Error::new(
            StatusCode::NOT_FOUND,
            "this is a git repository; use `git clone`",
        )
    };
    str::from_utf8(name)
        .ok()
        .and_then(Service::named)
        .ok_or_else(unknown)
}

fn answer(service: Service, kind: &str, body: impl Into<Body>) -> Response {
    (
        [
            (
                CONTENT_TYPE,
                format!("application/x-{}-{kind}", service.name()),
            ),
            (CACHE_CONTROL, "no-store".into()),
        ],
        body.into(),
    )
        .into_response()
}

pub async fn advertise(memory: &Memory, uri: &Uri) -> Result<Response> {
    let service = service(
        &query_values(uri.query(), "service")
            .next()
            .unwrap_or_default(),
    )?;
    Ok(answer(
        service,
        "advertisement",
        memory.advertise(service).await?,
    ))
}

pub async fn exchange(memory: Arc<Memory>, name: &str, request: Request) -> Result<Response> {
    let (service, is_gzip) = (
        service(name.as_bytes())?,
        header(request.headers(), CONTENT_ENCODING.as_str()) == Some("gzip"),
    );
    let raw = StreamReader::new(
        request
            .into_body()
            .into_data_stream()
            .map_err(std::io::Error::other),
    );
    let body: Box<dyn AsyncRead + Send + Unpin> = if is_gzip {
        Box::new(GzipDecoder::new(raw))
    } else {
        Box::new(raw)
    };
    if service == Service::Push {
        // It is a task, so that a merge is never left halfway.
        let pushed = tokio::spawn(async move { memory.push(body).await })
            .await
            .map_err(Error::invalid)?;
        return Ok(answer(service, "result", pushed?));
    }
    let mut wants = Vec::new();
    body.take(MAX_WANTS)
        .read_to_end(&mut wants)
        .await
        .map_err(Error::invalid)?;
    let (file, permit) = memory.fetch(wants).await?;
    Ok(answer(
        service,
        "result",
        Body::from_stream(
            ReaderStream::with_capacity(file, 64 * 1024).inspect_ok(move |_| _ = &permit),
        ),
    ))
}

/// For `git clone https://HOST/api/v1/memory.git`.
#[utoipa::path(get, path = "/api/v1/memory.git/info/refs", params(("service" = String, Query)), responses((status = 200, description = "Git's refs")))]
async fn list_refs(OwnMemory(memory, _): OwnMemory, uri: Uri) -> Result<Response> {
    advertise(&memory, &uri).await
}

/// `git-upload-pack` or `git-receive-pack`.
#[utoipa::path(post, path = "/api/v1/memory.git/{service}", params(("service" = String, Path)),
    request_body(content_type = "application/octet-stream"), responses((status = 200, description = "Git's answer")))]
async fn talk_git(
    OwnMemory(memory, _): OwnMemory,
    Path(service): Path<String>,
    request: Request,
) -> Result<Response> {
    exchange(memory, &service, request).await
}
