//! Ends a request that is under way when the key, device or link that admitted it is revoked.
//!
//! [`enforce`] covers the handler and both bodies. An upgraded connection outlives its request, so
//! the route that upgrades it must serve it inside [`Cutoff::run`].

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

/// The moment at which a request must end. Every request has a cutoff in its extensions, which is
/// never reached unless the request's authentication arms it.
#[derive(Clone, Default)]
pub struct Cutoff(Arc<SetOnce<CancellationToken>>);

impl Cutoff {
    /// The cutoff of the request that has these extensions.
    pub fn of(request: &Extensions) -> Self {
        request
            .get::<Self>()
            .cloned()
            .expect("every router has the `enforce` layer")
    }

    /// Makes the request end when `revoked` is cancelled.
    pub fn arm(&self, revoked: &CancellationToken) {
        // Several extractors may authenticate one request, and all find the same credential.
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

    fn guard(&self, body: Body, ending: Ending) -> Body {
        if body.is_end_stream() {
            return body;
        }
        Body::new(GuardedBody {
            body,
            cutoff: self.clone().reached().boxed().fuse(),
            ending,
        })
    }
}

/// Middleware that gives a request its [`Cutoff`], and ends the request when that is reached.
pub async fn enforce(mut request: Request, next: Next) -> Response {
    let cutoff = Cutoff::default();
    request.extensions_mut().insert(cutoff.clone());
    let request = request.map(|body| cutoff.guard(body, Ending::Error));

    // A device that signs itself out revokes its own request, and must still hear that it worked.
    let response = if request.method() == Method::DELETE {
        Some(next.run(request).await)
    } else {
        cutoff.clone().run(next.run(request)).await
    };
    let Some(response) = response else {
        tracing::info!("request cut off by a revocation");
        return Error::new(StatusCode::UNAUTHORIZED, REVOKED).into_response();
    };

    let ending = match header(response.headers(), CONTENT_TYPE.as_str()) {
        Some("text/event-stream") => Ending::Clean,
        _ => Ending::Error,
    };
    response.map(|body| cutoff.guard(body, ending))
}

/// How a body ends at the cutoff.
#[derive(Clone, Copy)]
enum Ending {
    /// The body just ends, as an event stream may anywhere.
    Clean,
    /// The body breaks off, so that a part never passes for the whole.
    Error,
}

/// A body that yields nothing after the cutoff. Unlike a wrapped stream, it keeps the body's length
/// and trailers.
struct GuardedBody {
    body: Body,
    cutoff: Fuse<BoxFuture<'static, ()>>,
    ending: Ending,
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
        match self.ending {
            Ending::Clean => Poll::Ready(None),
            Ending::Error => Poll::Ready(Some(Err(axum::Error::new(REVOKED)))),
        }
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

    #[test]
    fn a_guarded_body_keeps_its_length() {
        let body = Cutoff::default().guard(Body::from("private"), Ending::Error);
        assert_eq!(body.size_hint().exact(), Some(7));
    }

    #[tokio::test]
    async fn a_guarded_body_fails_for_good_once_revoked() {
        let cutoff = Cutoff::default();
        let mut body = cutoff.guard(Body::from("private"), Ending::Error);

        let revoked = CancellationToken::new();
        cutoff.arm(&revoked);
        revoked.cancel();

        assert!(body.frame().await.unwrap().is_err());
        assert!(body.frame().await.unwrap().is_err());
    }
}
