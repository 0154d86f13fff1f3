//! Reads and discards the rest of an upload that was refused part of the way through.
//!
//! Closing a connection with unread data resets it, and the client would then report a broken pipe
//! instead of our reason.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::Version;
use axum::http::header::EXPECT;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::runtime::Handle;

/// How long the rest of a body is read for. The response does not wait for that.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Middleware that makes a request's body drain itself if it is dropped before its end.
pub async fn drain(request: Request) -> Request {
    // HTTP/2 can stop one stream and still deliver its response.
    if request.version() > Version::HTTP_11 || request.body().is_end_stream() {
        return request;
    }
    let awaits_continue = request.headers().contains_key(EXPECT);
    request.map(|body| {
        Body::new(DrainOnDrop {
            body,
            is_arriving: !awaits_continue,
            runtime: Handle::current(),
        })
    })
}

struct DrainOnDrop {
    body: Body,
    /// Whether the client is sending. It is not after the body's end, nor while it waits for
    /// `100 Continue`.
    is_arriving: bool,
    /// The body may be dropped outside the runtime, on a thread that reads it as a file.
    runtime: Handle,
}

impl HttpBody for DrainOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.is_arriving = matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if self.is_arriving && !self.body.is_end_stream() {
            let body = std::mem::take(&mut self.body);
            self.runtime.spawn(discard(body));
        }
    }
}

async fn discard(mut body: Body) {
    let read_to_end = async { while let Some(Ok(_)) = body.frame().await {} };
    let drained = tokio::time::timeout(DRAIN_TIMEOUT, read_to_end).await;
    if drained.is_err() {
        tracing::debug!("gave up on the rest of a refused upload");
    }
}
