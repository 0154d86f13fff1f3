//! Serves the GraphQL endpoint of tools to a guest, whose `tools` command is a client of it.

use axum::body::Body;
use axum::http::{Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_agent::toolbox::caller_in;
use dormouse_browser::LEASE_LABEL;
use dormouse_gateway::Io;
use dormouse_http_common::error::Error;
use dormouse_link::message::CALLER_HEADER;
use dormouse_sandbox::Sandbox;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};

use crate::state::App;

const MAX_BUFFER_BYTES: usize = 64 * 1024;

/// Serves one of a guest's connections until it closes.
pub async fn serve(app: &App, sandbox: &Sandbox, guest: Box<dyn Io>) {
    let service = service_fn(|request: Request<Incoming>| answer(app, sandbox, request));
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .max_buf_size(MAX_BUFFER_BYTES);

    let connection = server.serve_connection(TokioIo::new(guest), service);
    if let Err(error) = connection.await {
        tracing::debug!(%error, "a guest's connection for tools failed");
    }
}

/// An error closes the connection without a response, which makes the guest try again.
async fn answer(
    app: &App,
    sandbox: &Sandbox,
    request: Request<Incoming>,
) -> Result<Response, dormouse_agent::Error> {
    if request.method() != Method::POST || !request.uri().path().ends_with("/graphql") {
        let refusal = Error::new(StatusCode::NOT_FOUND, "there is only `POST /graphql` here");
        return Ok(refusal.into_response());
    }
    // Any page that is open in the browser could make the call.
    if sandbox.spec.labels.contains_key(LEASE_LABEL) {
        tracing::debug!("tool call from a browser's sandbox refused");
        let refusal = Error::new(StatusCode::FORBIDDEN, "a browser's sandbox has no tools");
        return Ok(refusal.into_response());
    }

    let claimed_caller = request
        .headers()
        .get(CALLER_HEADER)
        .and_then(|value| value.to_str().ok())
        .map(str::to_owned);
    let caller = caller_in(&app.agent, sandbox, claimed_caller.as_deref()).await?;
    Ok(app.graphql().answer(caller, request.map(Body::new)).await)
}
