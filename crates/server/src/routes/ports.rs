//! Requests for a port in a sandbox. As at E2B, a header names the port, and the request goes there whatever its path.

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_SECURITY_POLICY};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dormouse_api::process::{OWN_PORT, PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER};
use hyper_util::rt::TokioIo;

use crate::App;
use crate::auth::Inside;
use crate::error::{Error, Result};
use crate::extract::header;

pub async fn divert(State(app): State<App>, request: Request, next: Next) -> Response {
    match header(request.headers(), PORT_HEADER).map(str::parse::<u16>) {
        None | Some(Ok(OWN_PORT)) => next.run(request).await,
        Some(Ok(port @ 1..)) => forward(&app, port, request).await.into_response(),
        Some(_) => Error::invalid("`E2b-Sandbox-Port` must be a number from 1 to 65535").into_response(),
    }
}

/// Wakes the sandbox, which stays awake until the answer has ended, or the connection that it was upgraded to.
async fn forward(app: &App, port: u16, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let Inside(sandbox) = Inside::from_request_parts(&mut head, app).await?;
    // The port's own service may want the header, but never a key to this server.
    let bearer = header(&head.headers, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    if let Some((_, key)) = bearer
        && app.store.user_with_key(key.trim()).await?.is_some()
    {
        head.headers.remove(AUTHORIZATION);
    }
    let mut request = Request::from_parts(head, body);
    for ours in [SANDBOX_HEADER, TOKEN_HEADER, PORT_HEADER, "x-api-key"] {
        request.headers_mut().remove(ours);
    }
    let outer = hyper::upgrade::on(&mut request);

    let lease = std::sync::Arc::new(sandbox.wake().await?);
    let failed = |error| Error::new(StatusCode::BAD_GATEWAY, format!("port {port} gave no HTTP answer: {error}"));
    let pipe = TokioIo::new(lease.guest.connect(port).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(pipe).await.map_err(failed)?;
    let held = lease.clone();
    tokio::spawn(async move { drop((connection.with_upgrades().await, held)) });
    let mut response = sender.send_request(request).await.map_err(failed)?;

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let inner = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _lease = lease;
            if let (Ok(outer), Ok(inner)) = (outer.await, inner.await) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut TokioIo::new(inner)).await;
            }
        });
    } else {
        response.headers_mut().remove(CONNECTION);
    }
    // The guest's answer comes from the server's own origin, and must have none of its rights.
    response.headers_mut().remove("set-cookie");
    response.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    Ok(response.map(Body::new))
}
