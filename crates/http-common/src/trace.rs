//! Gives each request an id and a tracing span, and logs how the request ended.
//!
//! Invariant: a span names the matched route, such as `/api/v1/chats/{id}`, and never the request's
//! own path or query. Those can hold secrets, such as a webhook's token or a URL's signature.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{Extensions, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_base::UserId;
use tracing::{Instrument, Span, field};

/// The response header by which a client can find its request in the server's log.
pub const REQUEST_ID_HEADER: &str = "x-request-id";

/// What is learnt about a request on its way in. Every request has one in its extensions.
struct Trace {
    span: Span,
    /// Whether the request has reached the server's routes, and so is not for a preview.
    is_routed: AtomicBool,
    /// Several extractors may authenticate one request, and a field that is recorded twice is
    /// printed twice.
    user_recorded: Once,
}

/// The outermost middleware. It runs the request in a `request` span, and logs its end.
///
/// The elapsed time is that until the response's head is ready, since some bodies never end.
pub async fn trace_request(mut request: Request, next: Next) -> Response {
    let id = dormouse_base::new_id('r');
    let span = tracing::info_span!(
        "request",
        %id,
        method = %request.method(),
        route = field::Empty,
        user = field::Empty,
    );
    let trace = Arc::new(Trace {
        span: span.clone(),
        is_routed: AtomicBool::new(false),
        user_recorded: Once::new(),
    });
    request.extensions_mut().insert(trace.clone());

    let started = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;
    span.in_scope(|| log_end(&response, started));

    // A preview's response is its guest's, which may have request ids of its own.
    if trace.is_routed.load(Ordering::Relaxed)
        && let Ok(id) = HeaderValue::try_from(id)
    {
        response.headers_mut().insert(REQUEST_ID_HEADER, id);
    }
    response
}

/// Middleware for the requests that have not been diverted to a preview. It adds the matched route
/// to the span, and makes the response carry the request's id.
pub async fn record_route(request: Request) -> Request {
    if let Some(trace) = request.extensions().get::<Arc<Trace>>() {
        trace.is_routed.store(true, Ordering::Relaxed);
        if let Some(route) = request.extensions().get::<MatchedPath>() {
            trace.span.record("route", field::display(route.as_str()));
        }
    }
    request
}

/// Adds the user to the request's span, once authentication has found out who that is.
pub fn record_user(request: &Extensions, user: &UserId) {
    let Some(trace) = request.get::<Arc<Trace>>() else {
        return;
    };
    trace.user_recorded.call_once(|| {
        trace.span.record("user", field::display(user));
    });
}

fn log_end(response: &Response, started: Instant) {
    let status = response.status().as_u16();
    let elapsed = started.elapsed();
    if response.status().is_server_error() {
        tracing::warn!(status, ?elapsed, "request failed");
    } else {
        tracing::debug!(status, ?elapsed, "request ended");
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::routing::get;
    use axum::{Router, middleware};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    /// A router whose requests never reach `record_route`, as those for a preview do not.
    fn diverted() -> Router {
        Router::new().route("/", get(async || "hello"))
    }

    fn routed() -> Router {
        diverted().layer(middleware::map_request(record_route))
    }

    async fn request_id_from(router: Router) -> Option<HeaderValue> {
        let router = router.layer(middleware::from_fn(trace_request));
        let service = TowerToHyperService::new(router);
        let response = service.call(Request::new(Body::empty())).await.unwrap();
        response.headers().get(REQUEST_ID_HEADER).cloned()
    }

    #[tokio::test]
    async fn each_response_of_a_route_has_an_id_of_its_own() {
        let first = request_id_from(routed()).await.unwrap();
        let second = request_id_from(routed()).await.unwrap();
        assert_ne!(first, second);
    }

    #[tokio::test]
    async fn the_response_of_a_preview_gets_no_id() {
        assert_eq!(request_id_from(diverted()).await, None);
    }
}
