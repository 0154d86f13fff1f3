//! What the routes of the Connect protocol share: a call's headers, and streamed responses.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::process::{EndOfStream, Envelope, STREAM_TYPE, user_from_basic};
use dormouse_http_common::error::{Error, RpcError};
use dormouse_http_common::extract::header;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

/// Proxies drop connections that stay silent for longer than this.
const MAX_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// The protocol allows a timeout of ten digits.
const MAX_TIMEOUT_MS: u64 = 9_999_999_999;

/// The result of a call that is not streamed.
pub type Unary<T> = Result<Json<T>, RpcError>;

/// The options that a Connect call has in its headers.
pub struct Call {
    /// The user in the sandbox to act as, from `Authorization: Basic`.
    pub user: Option<String>,
    /// The longest that a streamed response may stay silent.
    pub keepalive_interval: Duration,
    pub timeout_ms: Option<u64>,
    started_at: Instant,
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let headers = &parts.headers;
        let user = header(headers, AUTHORIZATION.as_str()).and_then(user_from_basic);
        let keepalive_interval = match positive_number(headers, "keepalive-ping-interval") {
            Some(seconds) => Duration::from_secs(seconds).min(MAX_KEEPALIVE_INTERVAL),
            None => MAX_KEEPALIVE_INTERVAL,
        };
        let timeout_ms = positive_number(headers, "connect-timeout-ms");

        Ok(Self {
            user: user.filter(|user| !user.is_empty()),
            keepalive_interval,
            timeout_ms: timeout_ms.map(|millis| millis.min(MAX_TIMEOUT_MS)),
            started_at: Instant::now(),
        })
    }
}

fn positive_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    let number: u64 = header(headers, name)?.parse().ok()?;
    (number > 0).then_some(number)
}

impl Call {
    /// Returns an error once the call's timeout has passed. Without a timeout it never returns.
    pub async fn timed_out(&self) -> Error {
        let Some(millis) = self.timeout_ms else {
            return std::future::pending().await;
        };
        tokio::time::sleep_until(self.started_at + Duration::from_millis(millis)).await;
        Error::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the call's timeout of {millis} ms has passed"),
        )
    }
}

/// The response of a call that has nothing to return.
pub fn empty_response() -> Json<Value> {
    Json(json!({}))
}

/// The last envelope of a stream that has succeeded.
pub fn end_of_stream<T>() -> Envelope<T> {
    Envelope::End(EndOfStream { error: None })
}

/// The last envelope of a stream that has failed.
pub fn end_with_error<T>(error: Error) -> Envelope<T> {
    Envelope::End(EndOfStream {
        error: Some(error.into_connect()),
    })
}

/// Sends each envelope as soon as it is ready, and asks proxies not to buffer them.
pub fn stream_response<T: Serialize>(
    envelopes: impl Stream<Item = Envelope<T>> + Send + 'static,
) -> Response {
    let headers = [("content-type", STREAM_TYPE), ("x-accel-buffering", "no")];
    let body = Body::from_stream(envelopes.map(|envelope| envelope.encode()));
    (headers, body).into_response()
}

/// The response of a streamed call that failed before its first message.
///
/// A stream reports a failure in its last envelope, and not by its status.
pub fn failed_stream(error: Error) -> Response {
    stream_response(stream::iter([end_with_error::<()>(error)]))
}
