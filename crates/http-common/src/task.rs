//! Lets a request's work finish even if its client goes away.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tracing::Instrument;

use crate::error::{Error, Result};

/// Middleware that runs each request which may change something in a task of its own. A handler is
/// otherwise dropped when its client disconnects, and would leave its change half made.
pub async fn finish_changes(request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    in_own_task(next.run(request)).await
}

/// Makes a response with [`run_to_end`].
pub async fn in_own_task(work: impl Future<Output = Response> + Send + 'static) -> Response {
    run_to_end(work).await.into_response()
}

/// Runs `work` in the current tracing span, in a task that goes on if the caller is dropped. A
/// panic becomes an internal error.
pub async fn run_to_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    match tokio::spawn(work.in_current_span()).await {
        Ok(output) => Ok(output),
        Err(error) => {
            tracing::error!(%error, "the request's task failed");
            let message = "the request's task failed; see the server's log";
            Err(Error::new(StatusCode::INTERNAL_SERVER_ERROR, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn buggy() {
        panic!("a bug");
    }

    #[tokio::test]
    async fn a_panic_is_the_servers_fault() {
        let error = run_to_end(buggy()).await.unwrap_err();
        assert_eq!(error.status, StatusCode::INTERNAL_SERVER_ERROR);
    }
}
