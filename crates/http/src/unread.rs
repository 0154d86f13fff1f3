//! Reads and throws away what is left of an upload that was refused part of the way through.
//!
//! Closing the connection on it would reset that, and the client would report a broken pipe instead of our reason.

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

/// The reply does not wait for this.
const PATIENCE: Duration = Duration::from_secs(5);

struct Upload {
    body: Body,
    /// Not so after its end, nor while the client waits to be told to go on.
    is_arriving: bool,
    /// It may be dropped on a thread that reads it as a file.
    runtime: Handle,
}

pub async fn drain(request: Request) -> Request {
    // HTTP/2 can stop one stream and still deliver its reply.
    if request.version() > Version::HTTP_11 || request.body().is_end_stream() {
        return request;
    }
    let is_arriving = !request.headers().contains_key(EXPECT);
    request.map(|body| {
        Body::new(Upload {
            body,
            is_arriving,
            runtime: Handle::current(),
        })
    })
}

impl HttpBody for Upload {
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

impl Drop for Upload {
    fn drop(&mut self) {
        if self.is_arriving && !self.body.is_end_stream() {
            let mut body = std::mem::take(&mut self.body);
            let rest = async move { while let Some(Ok(_)) = body.frame().await {} };
            self.runtime
                .spawn(async { tokio::time::timeout(PATIENCE, rest).await });
        }
    }
}
