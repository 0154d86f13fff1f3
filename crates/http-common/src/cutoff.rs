//! Ends a request that is under way when the key, device or link that admitted it is revoked.
//!
//! [`enforce`] covers the handler and both bodies. An upgraded connection outlives its request, so the route that
//! upgrades it must serve it inside [`Cutoff::run`].

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Extensions, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use hyper::body::{Frame, SizeHint};
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::extract::header;

const REVOKED: &str = "the key, device or link that this request used has been revoked";

/// Every request has one in its extensions. It is never reached unless the request's authentication arms it.
#[derive(Clone, Default)]
pub struct Cutoff(Arc<SetOnce<CancellationToken>>);

impl Cutoff {
    pub fn of(request: &Extensions) -> Self {
        request
            .get::<Self>()
            .cloned()
            .expect("every router has the `enforce` layer")
    }

    /// Makes the request end when `revoked` is cancelled.
    pub fn arm(&self, revoked: &CancellationToken) {
        // Several extractors may authenticate one request, and they all find the same credential.
        let _ = self.0.set(revoked.clone());
    }

    async fn reached(self) {
        self.0.wait().await.cancelled().await;
    }

    /// Returns `None`, and drops `work`, if the cutoff comes first.
    pub async fn run<T>(self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.reached() => None,
            done = work => Some(done),
        }
    }

    fn guard(&self, body: Body, ends_cleanly: bool) -> Body {
        if body.is_end_stream() {
            return body;
        }
        Body::new(GuardedBody {
            body,
            cutoff: self.clone().reached().boxed().fuse(),
            ends_cleanly,
        })
    }
}

pub async fn enforce(mut request: Request, next: Next) -> Response {
    let cutoff = Cutoff::default();
    request.extensions_mut().insert(cutoff.clone());
    let request = request.map(|body| cutoff.guard(body, false));

    // A device that signs itself out revokes its own request, and must still hear that it worked.
    let response = if request.method() == Method::DELETE {
        Some(next.run(request).await)
    } else {
        cutoff.clone().run(next.run(request)).await
    };
    let Some(response) = response else {
        return Error::new(StatusCode::UNAUTHORIZED, REVOKED).into_response();
    };

    // An event stream may end anywhere. Any other body must break off, so that a part never passes for the whole.
    let is_event_stream =
        header(response.headers(), CONTENT_TYPE.as_str()) == Some("text/event-stream");
    response.map(|body| cutoff.guard(body, is_event_stream))
}

/// A body that yields nothing after the cutoff. Unlike a wrapped stream, it keeps the body's length and trailers.
struct GuardedBody {
    body: Body,
    cutoff: Fuse<BoxFuture<'static, ()>>,
    ends_cleanly: bool,
}

impl HttpBody for GuardedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let is_cut_off = self.cutoff.is_terminated() || self.cutoff.poll_unpin(cx).is_ready();
        if !is_cut_off {
            return Pin::new(&mut self.body).poll_frame(cx);
        }
        if self.ends_cleanly {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(Err(axum::Error::new(REVOKED))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn a_guarded_body_keeps_its_length_and_fails_for_good_once_revoked() {
        let cutoff = Cutoff::default();
        let mut body = cutoff.guard(Body::from("private"), false);
        assert_eq!(body.size_hint().exact(), Some(7));

        let revoked = CancellationToken::new();
        cutoff.arm(&revoked);
        revoked.cancel();

        assert!(body.frame().await.unwrap().is_err());
        assert!(body.frame().await.unwrap().is_err());
    }
}
