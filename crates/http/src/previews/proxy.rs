//! Requests for a port in a sandbox, which name it by their host, by a header, or by the port that they came to.
//!
//! Invariant: a request whose host names a sandbox never reaches the API's routes, and whatever a guest answers has
//! either an origin of its own or none.

mod access;
mod headers;
mod jar;
mod links;
mod listeners;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dormouse_api::process::{OWN_PORT, PORT_HEADER, SANDBOX_HEADER};
use dormouse_sandbox::Sandbox;
use hyper_util::rt::TokioIo;

pub use self::access::QUERY;
pub use self::headers::cookies;
pub use self::links::Links;
pub use self::listeners::Listeners;
use crate::App;
use crate::auth::Inside;
use crate::cutoff::Cutoff;
use crate::error::{Error, Result};
use crate::extract::header;

pub async fn divert(State(app): State<App>, mut request: Request, next: Next) -> Response {
    match named_by_host(request.headers()) {
        Some((id, OWN_PORT)) => {
            let path = request.uri().path();
            let is_inside = ["/health", "/envs", "/files"].contains(&path)
                || path.starts_with("/process.Process/")
                || path.starts_with("/filesystem.Filesystem/");
            let (true, Ok(id)) = (is_inside, id.parse()) else {
                return Error::new(
                    StatusCode::NOT_FOUND,
                    "this host has only a sandbox's processes and files",
                )
                .into_response();
            };
            request.headers_mut().insert(SANDBOX_HEADER, id);
            return next.run(request).await;
        }
        Some((id, port)) => return serve(&app, &id, port, request).await.into_response(),
        None => {}
    }
    match header(request.headers(), PORT_HEADER).map(str::parse::<u16>) {
        None | Some(Ok(OWN_PORT)) => next.run(request).await,
        Some(Ok(port @ 1..)) => serve_by_header(&app, port, request).await.into_response(),
        Some(_) => {
            Error::invalid("`E2b-Sandbox-Port` must be a number from 1 to 65535").into_response()
        }
    }
}

/// `<port>-<id>.<domain>`, under whatever domain leads here.
fn named_by_host(headers: &HeaderMap) -> Option<(String, u16)> {
    let (label, _) = header(headers, HOST.as_str())?.split_once('.')?;
    let (port, id) = label.split_once('-')?;
    let id = id.to_ascii_lowercase();
    let is_id = id.len() > 16
        && id.starts_with('s')
        && id.bytes().skip(1).all(|byte| byte.is_ascii_hexdigit());
    Some((id, port.parse().ok()?)).filter(|_| is_id)
}

/// On an origin that is the preview's alone.
async fn serve(app: &App, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let sandbox = app
        .sandboxes
        .get(id)
        .map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))?;
    if let Some(redirect) = access::admit(app, &sandbox, port, &mut request)? {
        return Ok(redirect);
    }
    let mut response = forward(app, &sandbox, port, request).await?;
    headers::confine(response.headers_mut());
    if !sandbox.spec.public {
        // Over plain HTTP nothing in a request shows that another preview's page wants this as a script or an image.
        response.headers_mut().insert(
            "cross-origin-resource-policy",
            HeaderValue::from_static("same-origin"),
        );
    }
    Ok(response)
}

/// As at E2B, headers name the sandbox and the port, and the request goes there whatever its path.
async fn serve_by_header(app: &App, port: u16, request: Request) -> Result<Response> {
    let named = header(request.headers(), SANDBOX_HEADER).and_then(|id| app.sandboxes.get(id).ok());
    let admitted = named.filter(|sandbox| access::admit_by_header(app, sandbox, port, &request));
    let (mut head, body) = request.into_parts();
    let sandbox = match admitted {
        Some(sandbox) => sandbox,
        None => Inside::from_request_parts(&mut head, app).await?.0,
    };
    forward_as_ours(app, &sandbox, port, Request::from_parts(head, body)).await
}

/// For an answer that comes from the server's own origin.
pub async fn forward_as_ours(
    app: &App,
    sandbox: &Sandbox,
    port: u16,
    request: Request,
) -> Result<Response> {
    let mut response = forward(app, sandbox, port, request).await?;
    headers::disarm(response.headers_mut());
    Ok(response)
}

/// Wakes the sandbox, which stays awake until the answer has ended, or the connection that it was upgraded to.
async fn forward(app: &App, sandbox: &Sandbox, port: u16, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    sandbox.admit_traffic().await?;
    headers::for_guest(app, sandbox, &mut head.headers).await?;
    if let Some(Ok(masked)) = sandbox
        .spec
        .request_host
        .as_ref()
        .map(|host| host.replace("${PORT}", &port.to_string()).parse())
    {
        let asked = head.headers.insert(HOST, masked);
        head.headers.extend(asked.map(|asked| {
            (
                axum::http::HeaderName::from_static("x-forwarded-host"),
                asked,
            )
        }));
    }
    if head.version == axum::http::Version::HTTP_2 {
        head.version = axum::http::Version::HTTP_11;
    }
    let mut request = Request::from_parts(head, body);
    let cutoff = Cutoff::of(request.extensions());
    let outer = hyper::upgrade::on(&mut request);

    let (stream, visit) = sandbox.visit(port).await?;
    let (visit, failed) = (Arc::new(visit), |error| {
        Error::new(
            StatusCode::BAD_GATEWAY,
            format!("port {port} gave no HTTP answer: {error}"),
        )
    });
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = client
        .max_buf_size(64 * 1024)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(failed)?;
    let held = visit.clone();
    tokio::spawn(async move { drop((connection.with_upgrades().await, held)) });
    let mut response = sender.send_request(request).await.map_err(failed)?;

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let inner = hyper::upgrade::on(&mut response);
        tokio::spawn(cutoff.run(async move {
            let _visit = visit;
            if let (Ok(outer), Ok(inner)) = (outer.await, inner.await) {
                let _ = tokio::io::copy_bidirectional(
                    &mut TokioIo::new(outer),
                    &mut TokioIo::new(inner),
                )
                .await;
            }
        }));
    } else {
        *response.version_mut() = axum::http::Version::HTTP_11;
        response
            .headers_mut()
            .remove(axum::http::header::CONNECTION);
    }
    Ok(response.map(Body::new))
}
