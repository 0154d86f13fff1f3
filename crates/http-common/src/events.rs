//! A numbered log, as server-sent events.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::extract::header;

/// Proxies drop connections that stay silent.
pub const KEEPALIVE: Duration = Duration::from_secs(15);

pub fn last_id<N: FromStr>(headers: &HeaderMap) -> Result<Option<N>> {
    let last = header(headers, "last-event-id")
        .filter(|id| !id.is_empty())
        .map(|id| id.trim().parse())
        .transpose();
    last.map_err(|_| Error::invalid("`Last-Event-ID` must be an event's number"))
}

/// `read` gives some of the events after a number, and none only if there are none. With `grown` the stream then waits
/// for more, until that closes.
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
            let mut text = String::new();
            while text.is_empty() {
                let page = read(after);
                for (seq, event) in page.await? {
                    text += &format!("id: {seq}\ndata: {}\n\n", serde_json::to_string(&event)?);
                    after = seq;
                }
                match &mut grown {
                    _ if !text.is_empty() => {}
                    None => return Ok(None),
                    Some(grown) => match tokio::time::timeout(KEEPALIVE, grown.changed()).await {
                        Ok(Ok(())) => {}
                        Ok(Err(_deleted)) => return Ok(None),
                        Err(_silence) => text += ":\n\n",
                    },
                }
            }
            anyhow::Ok(Some((text, (read, after, grown))))
        },
    );
    stream(pages)
}

/// The last header keeps nginx from holding events back.
pub fn stream(
    pages: impl futures_util::Stream<Item = anyhow::Result<String>> + Send + 'static,
) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, axum::body::Body::from_stream(pages)).into_response()
}
