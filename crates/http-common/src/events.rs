//! Sends a numbered log as server-sent events.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::Stream;
use serde::Serialize;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::extract::header;

/// How long a stream may stay silent. Proxies drop connections that are silent for longer.
pub const KEEPALIVE: Duration = Duration::from_secs(15);
/// A comment, which clients ignore.
const KEEPALIVE_TEXT: &str = ":\n\n";

/// The number of the last event that a reconnecting client has received.
pub fn last_id<N: FromStr>(headers: &HeaderMap) -> Result<Option<N>> {
    let text = header(headers, "last-event-id").unwrap_or_default();
    if text.is_empty() {
        return Ok(None);
    }
    match text.trim().parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(Error::invalid("`Last-Event-ID` must be an event's number")),
    }
}

/// Streams the events of a log that come after the number `after`.
///
/// `read` returns some of the events after a number, and an empty page only if there are none. At
/// the end of the log the stream ends, unless there is a `grown` channel. With one, the stream
/// waits for more events until that channel closes.
pub fn respond<N, T, F>(
    after: N,
    grown: Option<watch::Receiver<()>>,
    read: impl Fn(N) -> F + Send + 'static,
) -> Response
where
    N: Display + Copy + Send + 'static,
    T: Serialize,
    F: Future<Output = anyhow::Result<Vec<(N, T)>>> + Send,
{
    let pages = futures_util::stream::try_unfold(
        (read, after, grown),
        |(read, mut after, mut grown)| async move {
            loop {
                // `read` need not be `Sync`, so the call is kept out of the awaiting statement.
                let reading = read(after);
                let mut text = String::new();
                for (number, event) in reading.await? {
                    let data = serde_json::to_string(&event)?;
                    text += &format!("id: {number}\ndata: {data}\n\n");
                    after = number;
                }

                if text.is_empty() {
                    let Some(grown) = &mut grown else {
                        return Ok(None);
                    };
                    match tokio::time::timeout(KEEPALIVE, grown.changed()).await {
                        Ok(Ok(())) => continue,
                        Ok(Err(_log_deleted)) => return Ok(None),
                        Err(_silence) => text += KEEPALIVE_TEXT,
                    }
                }
                return anyhow::Ok(Some((text, (read, after, grown))));
            }
        },
    );
    stream(pages)
}

/// Responds with pages of text that are already in the format of server-sent events.
pub fn stream(pages: impl Stream<Item = anyhow::Result<String>> + Send + 'static) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Without this, nginx holds events back.
        ("x-accel-buffering", "no"),
    ];
    (headers, axum::body::Body::from_stream(pages)).into_response()
}
