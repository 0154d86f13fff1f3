//! The HTTP server that a guest talks to, for one connection.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::body::{Body, Reply, full};
use super::{grpc, heads};
use crate::Io;
use crate::limits::MAX_HEAD;
use crate::refusal::Refusal;
use crate::sniff::{HANDSHAKE_TIMEOUT, HttpVersion};
use crate::tap::{Hook, Tap};

pub const MAX_STREAMS: u32 = 100;
/// What one HTTP/2 stream may have on its way. A connection's window is that of all its streams
/// together, so that a stream which stalls holds up no other.
pub const STREAM_WINDOW: u32 = 128 * 1024;
pub const SEND_BUFFER: usize = 64 * 1024;
/// HTTP/2 frames may have four times their default size, for fewer trips through the relay.
pub const MAX_FRAME: u32 = 64 * 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a reply may stand still after the guest has closed its half of the connection. Such a
/// guest may be waiting or may have gone, and only a write shows which.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Spawns tasks that end with the guest's connection.
#[derive(Clone, Default)]
pub struct Tasks(CancellationToken);

impl Tasks {
    pub fn stop_on_drop(&self) -> DropGuard {
        self.0.clone().drop_guard()
    }
}

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// The body of a guest's request.
///
/// Whatever is left of it when it is dropped is read and thrown away. A client that is cut off in
/// its upload tends to report that, and not the reply that it was given.
pub struct GuestBody {
    /// The body, unless it has been read to its end.
    pub incoming: Option<Incoming>,
    tasks: Tasks,
}

impl GuestBody {
    pub fn has_ended(&self) -> bool {
        self.incoming.as_ref().is_none_or(Incoming::is_end_stream)
    }
}

impl Drop for GuestBody {
    fn drop(&mut self) {
        if let Some(incoming) = self.incoming.take()
            && !incoming.is_end_stream()
        {
            self.tasks.execute(timeout(DRAIN_TIMEOUT, drain(incoming)));
        }
    }
}

async fn drain(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}

/// The guest is owed a reply for as long as one of these exists.
pub struct PendingReply {
    _count: Arc<()>,
}

pub struct Server {
    version: HttpVersion,
    pub tasks: Tasks,
    /// Each [`PendingReply`] holds a reference to this.
    pending: Arc<()>,
    /// Tells an HTTP/2 connection to take no more requests.
    close: Notify,
}

impl Server {
    pub fn new(version: HttpVersion) -> Arc<Self> {
        Arc::new(Self {
            version,
            tasks: Tasks::default(),
            pending: Arc::default(),
            close: Notify::new(),
        })
    }

    pub fn pending_reply(&self) -> PendingReply {
        PendingReply {
            _count: self.pending.clone(),
        }
    }

    /// Answers the guest's requests until the connection ends or is upgraded.
    pub async fn serve<F: Future<Output = Reply> + Send + 'static>(
        &self,
        guest: Box<dyn Io>,
        answer: impl Fn(Request<GuestBody>) -> F + Send + Sync,
    ) -> hyper::Result<()> {
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let tasks = self.tasks.clone();
            let request = request.map(|body| GuestBody {
                incoming: Some(body),
                tasks,
            });
            let pending = self.pending_reply();
            let answering = Box::pin(answer(request));
            async move {
                let reply = answering.await;
                drop(pending);
                Ok::<_, Infallible>(reply)
            }
        });

        if self.version == HttpVersion::Http1 {
            let guest = Tap::new(guest, HalfClose::new(self.pending.clone()));
            let serving = http1_settings().serve_connection(TokioIo::new(guest), service);
            return serving.with_upgrades().await;
        }

        let serving = self
            .http2_settings()
            .serve_connection(TokioIo::new(guest), service);
        let mut serving = pin!(serving);
        tokio::select! {
            done = &mut serving => return done,
            () = self.close.notified() => serving.as_mut().graceful_shutdown(),
        }
        serving.await
    }

    fn http2_settings(&self) -> http2::Builder<Tasks> {
        let mut builder = http2::Builder::new(self.tasks.clone());
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
            .max_send_buf_size(SEND_BUFFER)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(MAX_HEAD)
            .auto_date_header(false);
        builder
    }

    /// Makes the reply that explains `refusal`. The connection takes no more requests after it, so
    /// a flood of them has to come by new connections.
    pub fn explain(&self, refusal: &Refusal, is_grpc: bool) -> Reply {
        let text = format!("dormouse: {}\n", refusal.reason);
        let mut reply = Response::new(Body::default());
        *reply.status_mut() = refusal.status;

        let plain_text = HeaderValue::from_static("text/plain; charset=utf-8");
        reply.headers_mut().insert(CONTENT_TYPE, plain_text);
        if refusal.status == StatusCode::TOO_MANY_REQUESTS {
            reply.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        if is_grpc {
            grpc::explain(reply.headers_mut(), refusal.status, text.trim_end());
        } else {
            *reply.body_mut() = full(text.into());
        }

        match self.version {
            HttpVersion::Http1 => {
                reply
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            HttpVersion::Http2 => self.close.notify_one(),
        }
        reply
    }
}

fn http1_settings() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEAD as usize)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder
}

/// Answers the guest's first request with `refusal`.
pub async fn refuse(guest: Box<dyn Io>, version: HttpVersion, refusal: Refusal) -> io::Result<()> {
    let server = Server::new(version);
    let _stop_tasks = server.tasks.stop_on_drop();
    let answer = |request: Request<GuestBody>| {
        let is_grpc = heads::is_grpc(request.headers());
        std::future::ready(server.explain(&refusal, is_grpc))
    };
    let served = timeout(HANDSHAKE_TIMEOUT, server.serve(guest, answer)).await?;
    served.map_err(io::Error::other)
}

/// What was wrong with a request, if `error` says that hyper has refused it as unreadable.
pub fn refusal_of_unreadable(error: &hyper::Error) -> Option<Refusal> {
    if !error.is_parse() {
        return None;
    }
    let reason = if error.is_parse_too_large() {
        format!(
            "a request may have 100 headers, of {} KiB together",
            MAX_HEAD / 1024
        )
    } else {
        format!("a request was malformed: {error}")
    };
    Some(Refusal::forbidden(reason))
}

/// Hides the end of the guest's sending from hyper, which would give up on a reply under way.
struct HalfClose {
    pending: Arc<()>,
    /// Runs from when the guest closed its half, or from the last write since then.
    deadline: Option<Pin<Box<Sleep>>>,
    is_write_stalled: bool,
}

impl HalfClose {
    fn new(pending: Arc<()>) -> Self {
        Self {
            pending,
            deadline: None,
            is_write_stalled: false,
        }
    }

    fn is_reply_owed(&self) -> bool {
        // The server and this hook have one reference each, and the rest are pending replies.
        self.is_write_stalled || Arc::strong_count(&self.pending) > 2
    }
}

impl Hook for HalfClose {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(io.poll_read(cx, out))?;
        let is_end = out.filled().len() == before;
        if is_end && self.is_reply_owed() {
            let deadline = self
                .deadline
                .get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED_TIMEOUT)));
            ready!(deadline.as_mut().poll(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn wrote(&mut self, _length: usize) {
        self.is_write_stalled = false;
        if let Some(deadline) = &mut self.deadline {
            deadline
                .as_mut()
                .reset(Instant::now() + HALF_CLOSED_TIMEOUT);
        }
    }

    fn write_stalled(&mut self) {
        self.is_write_stalled = true;
    }
}
