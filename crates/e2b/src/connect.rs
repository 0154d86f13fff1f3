//! What the routes of the Connect protocol share: the caller's wishes in headers, and streamed answers.

use std::convert::Infallible;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use dormouse_api::process::{EndOfStream, Envelope, STREAM_TYPE, user_from_basic};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;

use crate::error::Error;
use crate::extract::header;

/// Proxies drop connections that stay silent for longer.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Call {
    /// From `Authorization: Basic`.
    pub user: Option<String>,
    pub keepalive: Duration,
    pub timeout_ms: Option<u64>,
    began: Instant,
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let number = |name| {
            header(&parts.headers, name)?
                .parse::<u64>()
                .ok()
                .filter(|&number| number > 0)
        };
        Ok(Self {
            user: header(&parts.headers, AUTHORIZATION.as_str())
                .and_then(user_from_basic)
                .filter(|user| !user.is_empty()),
            keepalive: number("keepalive-ping-interval").map_or(KEEPALIVE, |seconds| {
                Duration::from_secs(seconds).min(KEEPALIVE)
            }),
            // The protocol allows ten digits.
            timeout_ms: number("connect-timeout-ms").map(|millis| millis.min(9_999_999_999)),
            began: Instant::now(),
        })
    }
}

impl Call {
    /// Returns once the caller's time is up, which may be never.
    pub async fn expired(&self) -> Error {
        let Some(millis) = self.timeout_ms else {
            return std::future::pending().await;
        };
        tokio::time::sleep_until(self.began + Duration::from_millis(millis)).await;
        Error::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the call's timeout of {millis} ms has passed"),
        )
    }
}

pub fn end<T>(error: Option<Error>) -> Envelope<T> {
    Envelope::End(EndOfStream {
        error: error.map(Error::into_connect),
    })
}

pub fn respond<T: Serialize>(
    envelopes: impl Stream<Item = Envelope<T>> + Send + 'static,
) -> Response {
    let body = axum::body::Body::from_stream(envelopes.map(|envelope| envelope.encode()));
    (
        [
            (CONTENT_TYPE.as_str(), STREAM_TYPE),
            ("x-accel-buffering", "no"),
        ],
        body,
    )
        .into_response()
}

/// A stream says that it has failed in its last message, and not by its status.
pub fn failed(error: Error) -> Response {
    respond(stream::iter([end::<()>(Some(error))]))
}
