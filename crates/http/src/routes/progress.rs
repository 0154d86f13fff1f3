//! Reports a long job's progress in a response, as lines of JSON.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use dormouse_api::host::Progress;
use dormouse_http_common::error::Error;
use futures_util::stream;
use tokio::sync::watch;
use tracing::Instrument;

/// Runs a job to its end, whatever the client does.
///
/// `start` gets the callback to which the job reports. The response has a line each time that the
/// job gets further, and its last line says how the job ended. A slow client misses lines between.
pub fn run_and_report<F>(start: impl FnOnce(dormouse_templates::Progress) -> F) -> Response
where
    F: Future<Output = dormouse_node::Result<()>> + Send + 'static,
{
    // The first value is never sent, because the receiver waits for a change.
    let (sender, receiver) = watch::channel(Progress::Done);

    let job = start(callback_to(sender.clone()));
    let work = async move {
        let ending = match job.await {
            Ok(()) => Progress::Done,
            Err(error) => Progress::Failed {
                message: Error::from(error).message,
            },
        };
        sender.send_replace(ending);
    };
    tokio::spawn(work.in_current_span());

    let lines = stream::unfold(receiver, |mut receiver| async move {
        let line = next_line(&mut receiver).await?;
        Some((Ok::<_, Infallible>(line), receiver))
    });
    let headers = [(CONTENT_TYPE, "application/x-ndjson")];
    (headers, Body::from_stream(lines)).into_response()
}

fn callback_to(sender: watch::Sender<Progress>) -> dormouse_templates::Progress {
    Arc::new(move |fraction: f32, step: &str| {
        let step = step.to_owned();
        sender.send_replace(Progress::Working { fraction, step });
    })
}

/// Waits for the job to get further. Returns `None` once the job's ending has been sent.
async fn next_line(receiver: &mut watch::Receiver<Progress>) -> Option<String> {
    receiver.changed().await.ok()?;
    let progress = serde_json::json!(*receiver.borrow_and_update());
    Some(format!("{progress}\n"))
}
