//! Lets a request's work finish even if its client goes away.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tracing::Instrument;

use crate::error::Error;

/// Middleware that runs each request which may change something in a task of its own. A handler is
/// otherwise dropped when its client disconnects, and would leave its change half made.
pub async fn finish_changes(request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    in_own_task(next.run(request)).await
}

/// Runs `work` in the current tracing span, in a task that goes on if the caller is dropped.
pub async fn in_own_task(work: impl Future<Output = Response> + Send + 'static) -> Response {
    match tokio::spawn(work.in_current_span()).await {
        Ok(response) => response,
        Err(error) => {
            tracing::error!(%error, "the request's task failed");
            let message = "the request's task failed; see the server's log";
            Error::new(StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
        }
    }
}
